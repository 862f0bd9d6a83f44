"""A torchao quantizer that rounds where the NPU does, by the same plan as `ethosc.compile`."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Self

from torch import fx
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    Quantizer,
    SharedQuantizationSpec,
)

from ethosc.dropin import config as configs
from ethosc.dropin.rewrite import Rewriter, functional
from ethosc.errors import CompileWarning, InputError
from ethosc.graph.expand.layers import TRANSPOSED_CONVS
from ethosc.graph.model import Call, Model, is_dynamic
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait
from ethosc.quantize.config import setting_for, unmatched
from ethosc.quantize.plan import plan, range_owners

_ANNOTATION = "quantization_annotation"


class EthosUQuantizer(Quantizer):  # type: ignore[misc]
    """In every setter, a config of None leaves that part of the model in float."""

    def __init__(self, compile_spec: Any = None) -> None:
        super().__init__()
        self.compile_spec = compile_spec
        self._global: Any = None
        self._io: Any = None
        self._by_module: dict[str | type, Any] = {}
        self._written: tuple[Model, dict[Call, fx.Node]] | None = None

    def set_global(self, quantization_config: Any) -> Self:
        self._global = configs.require_config(quantization_config)
        return self

    def set_io(self, quantization_config: Any) -> Self:
        """For the model's inputs and outputs. With None, they follow the layers beside them."""
        self._io = configs.require_config(quantization_config)
        return self

    def set_module_type(self, module_type: type, quantization_config: Any) -> Self:
        self._by_module[module_type] = configs.require_config(quantization_config)
        return self

    def set_module_name(self, module_name: str, quantization_config: Any) -> Self:
        self._by_module[module_name] = configs.require_config(quantization_config)
        return self

    def _config(self, call: Call) -> Any:
        return setting_for(call, self._by_module, self._global)

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        """Opens up the ops whose inner values need ranges. No parameter is folded away."""
        if self._global is None and not any(self._by_module.values()):
            raise InputError("the quantizer has nothing to quantize: call set_global(config) first")
        rewriter = Rewriter(functional(model))
        for name in unmatched(self._by_module, rewriter.model.calls):
            message = f"The quantizer has a setting for {name}, but the graph has no such module."
            warnings.warn(message, CompileWarning, stacklevel=3)
        for call in rewriter.model.calls:
            if call.scope and call.inputs and self._config(call) is None:
                call.scope = replace(call.scope, stays_float=True)
        self._written = rewriter.model, rewriter.write()
        return rewriter.module

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        if self._written is None:
            raise InputError("use the quantizer through prepare_pt2e or prepare_qat_pt2e")
        (captured, nodes), self._written = self._written, None
        structure = Structure(captured)
        chosen = self._range_configs(structure)
        groups: dict[Hashable, fx.Node] = {}
        for call, need in plan(structure).items():
            if call in chosen:
                # Without the curve to judge by, clipping what a table reads is a gamble.
                need = replace(need, whole_range=need.whole_range or call in structure.sources)
                leader = groups.setdefault(call.group or call, nodes[call])
                spec = configs.activation_spec(
                    chosen[call], need, is_state=nodes[call].op == "get_attr"
                )
                annotation = _annotation(nodes[call])
                annotation.output_qspec = (
                    spec if leader is nodes[call] else SharedQuantizationSpec(leader)
                )
        for call in captured.calls:
            if (
                call.has(Trait.WEIGHTED)
                and not is_dynamic(call.args[1])
                and (config := self._config(call))
            ):
                axis = (
                    (1 if call.args[6] == 1 else None)
                    if call.op in TRANSPOSED_CONVS.values()
                    else 0
                )
                x, weight = nodes[call].args[:2]
                # torchao's batch norm fusion reads this map by position.
                specs = {x: None, weight: configs.weight_spec(config, axis)}
                _annotation(nodes[call]).input_qspec_map = specs
        return model

    def _range_configs(self, structure: Structure) -> dict[Call, Any]:
        """For each range, the widest config of the calls that write or read it."""
        model, owner = structure.model, range_owners(structure)
        chosen: dict[Call, Any] = {}
        for call in model.calls:
            if call.inputs and (config := self._config(call)):
                for x in filter(None, map(owner.get, (call, *call.inputs))):
                    if x not in chosen or configs.is_wide(config) > configs.is_wide(chosen[x]):
                        chosen[x] = config
        edges = (owner[x] for x in (*model.inputs, *model.results) if owner.get(x) in chosen)
        return chosen | (dict.fromkeys(edges, self._io) if self._io else {})

    def validate(self, model: fx.GraphModule) -> None:
        """Whatever cannot run on the NPU is reported when the program is lowered."""


def _annotation(node: fx.Node) -> Any:
    fresh = QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True)
    return node.meta.setdefault(_ANNOTATION, fresh)
