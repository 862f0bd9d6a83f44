"""A torchao quantizer that rounds where the NPU does, by the same plan as `ethosc.compile`."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import fx
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    Quantizer,
    SharedQuantizationSpec,
)

from ethosc import torch_private
from ethosc.dropin import config as configs
from ethosc.dropin.probes import OutputProbe, StateProbe
from ethosc.dropin.rewrite import Rewriter, functional
from ethosc.dropin.selection import Selection
from ethosc.errors import CompileWarning, InputError
from ethosc.graph.expand.layers import TRANSPOSED_CONVS
from ethosc.graph.model import Call, Model, is_dynamic
from ethosc.graph.signature import output_name
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait
from ethosc.importers.torch import mutation
from ethosc.messages import quiet
from ethosc.quantize.calibration.bounds import required_ranges
from ethosc.quantize.plan import plan, range_owners

_ANNOTATION = "quantization_annotation"


class EthosUQuantizer(Selection, Quantizer):  # type: ignore[misc]
    def __init__(self, compile_spec: Any = None, use_composable_quantizer: bool = True) -> None:
        """ExecuTorch has two quantizers to choose from. This one takes the settings of both."""
        super().__init__()
        self.compile_spec, self.use_composable_quantizer = compile_spec, use_composable_quantizer
        self._others: list[Any] = []
        self._written: tuple[Rewriter, dict[Call, fx.Node]] | None = None

    @property
    def tosa_spec(self) -> Any:
        return getattr(self.compile_spec, "tosa_spec", None)

    def add_quantizer(self, quantizer: Any) -> Self:
        """Adds a quantizer that annotates the graph first. Its annotations take precedence."""
        if not isinstance(quantizer, Quantizer):
            raise InputError(f"expected a torchao Quantizer, not {quantizer!r}")
        if hasattr(quantizer, "node_finder"):
            return self.set_node_finder(quantizer.quantization_config, quantizer.node_finder)
        self._others.insert(0, quantizer)
        return self

    @torch_private.without_autocast()
    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        """Decomposes the ops whose intermediate values need ranges. Parameters are not folded."""
        if self._quantizes_nothing and not self._others:
            raise InputError("the quantizer has nothing to quantize: call set_global(config) first")
        self._select_nodes(model)
        inputs = {node.name for node in model.graph.find_nodes(op="placeholder")}
        for name in sorted(inputs & mutation.written(model)):
            message = (
                f"The model changes its input {name} in place, and the quantized one does not. "
                "If it is state, return its new value, or keep it in a buffer."
            )
            warnings.warn(message, CompileWarning, stacklevel=3)
        with quiet():
            rewriter = Rewriter(functional(model))
        self._check_modules(rewriter.model.calls)
        for call in rewriter.model.calls:
            is_unset = self._others and not self._is_chosen(call)
            if call.scope and call.inputs and self._config(call) is None and not is_unset:
                call.scope = replace(call.scope, stays_float=True)
        self._written = rewriter, rewriter.write()
        return rewriter.module

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        if self._written is None:
            raise InputError("use the quantizer through prepare_pt2e or prepare_qat_pt2e")
        (rewriter, nodes), self._written = self._written, None
        for other in self._others:
            other.annotate(model)
        self._annotate_weights(rewriter.model, nodes)
        specs = self._annotations(rewriter)
        for call in rewriter.state:
            probe = StateProbe(call.name, model.get_buffer(call.name))
            nodes[call] = probe.insert(model, nodes[call])
        for call, name in _watched(rewriter, specs).items():
            if _ANNOTATION not in nodes[call].meta or not _annotation(nodes[call]).output_qspec:
                probe = OutputProbe(name, call, recent=configs.is_qat(specs[call]))
                nodes[call] = probe.insert(model, nodes[call])
        for call, spec in specs.items():
            annotation = _annotation(nodes[call])
            own = SharedQuantizationSpec(nodes[spec]) if isinstance(spec, Call) else spec
            annotation.output_qspec = annotation.output_qspec or own
        model.recompile()
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Whatever cannot run on the NPU is reported when the program is lowered."""

    def _quantize_with_submodules(
        self,
        model: fx.GraphModule,
        calibration_samples: Iterable[tuple[Any, ...]],
        is_qat: bool = False,
        fold_quantize: bool = True,
    ) -> fx.GraphModule:
        """Arm's scripts call this for control flow. Its branches stay in float here."""
        prepared = (prepare_qat_pt2e if is_qat else prepare_pt2e)(model, self)
        for sample in calibration_samples:
            prepared(*sample)
        return convert_pt2e(prepared, fold_quantize=fold_quantize)

    def _annotate_weights(self, model: Model, nodes: Mapping[Call, fx.Node]) -> None:
        for call in model.calls:
            has_weights = call.has(Trait.WEIGHTED) and not is_dynamic(call.args[1])
            if has_weights and (config := self._config(call)):
                axis: int | None = 0
                if call.op in TRANSPOSED_CONVS.values():
                    axis = 1 if call.args[6] == 1 else None
                x, weight = nodes[call].args[:2]
                # torchao's batch norm fusion reads this map by position.
                specs = {x: None, weight: configs.weight_spec(config, axis)}
                annotation = _annotation(nodes[call])
                annotation.input_qspec_map = annotation.input_qspec_map or specs

    def _annotations(self, rewriter: Rewriter) -> dict[Call, Any]:
        """For each call that is rounded, a spec, or else the call whose observer it shares."""
        model, structure = rewriter.model, Structure(rewriter.model)
        owner = range_owners(structure)
        chosen = self._layer_specs(model, owner)
        edges = {
            x: spec for x, spec in self._edge_specs(rewriter).items() if owner.get(x) in chosen
        }
        fixed = {owner[x]: spec for x, spec in edges.items()}
        needs = {x: need for x, need in plan(structure).items() if x in chosen}
        groups: dict[Call, Hashable] = {x: x.group or x for x in needs}
        for old, new in rewriter.updates:
            # Rounding to one scale and then to another would add to the error at every step.
            first, second = owner.get(old), owner.get(new)
            if first in needs and second in needs and not fixed.keys() & {first, second}:
                wide = any(needs[x].wide or chosen[x].dtype == torch.int16 for x in (first, second))
                needs |= {
                    x: replace(needs[x], wide=wide, whole_range=True) for x in (first, second)
                }
                if first.group is None and second.group is None:
                    groups[second] = groups[first]
        required: dict[Hashable, list[float]] = {}
        for call, ends in required_ranges(structure, owner, parameters=rewriter.parameters).items():
            required.setdefault(groups.get(call), []).extend(ends)
        leaders: dict[Hashable, Call] = {}
        specs: dict[Call, Any] = {}
        for call, need in needs.items():
            # An observer cannot see a lookup table's function, so it must not clip its input.
            whole = need.whole_range or call in structure.sources
            need = replace(need, whole_range=whole, wide=need.wide and call not in fixed)
            leader = call if call in fixed else leaders.setdefault(groups[call], call)
            given = fixed.get(call, chosen[call])
            spec = configs.activation_spec(given, need, required.get(groups[call], ()))
            specs[call] = spec if leader is call else leader
        # The partitioner detects a uint8 input or output from the adjacent (de)quantize op.
        unsigned = (x for x, spec in edges.items() if spec.dtype == torch.uint8)
        return {x: owner[x] for x in unsigned} | specs

    def _layer_specs(self, model: Model, owner: Mapping[Call, Call]) -> dict[Call, Any]:
        """For each range, the widest spec of the calls that write or read it."""
        chosen: dict[Call, Any] = {}
        for call in model.calls:
            if call.inputs and (config := self._config(call)):
                for x in filter(owner.__contains__, (call, *call.inputs)):
                    spec = configs.activation_of(config, written=x is call)
                    if spec.dtype.itemsize > chosen.setdefault(owner[x], spec).dtype.itemsize:
                        chosen[owner[x]] = spec
        return chosen

    def _edge_specs(self, rewriter: Rewriter) -> dict[Call, Any]:
        """Quantization specs for the model's inputs and outputs, excluding state tensors."""
        inputs = zip(rewriter.model.inputs, self._by_input, strict=False)
        specs = {x: configs.activation_of(config, written=False) for x, config in inputs if config}
        if config := self._for_outputs:
            results = (x for x in rewriter.results if isinstance(x, Call))
            specs |= dict.fromkeys(results, configs.activation_of(config, written=True))
        return specs


def _watched(rewriter: Rewriter, specs: Mapping[Call, Any]) -> dict[Call, str]:
    """Maps the call that sets each output's range to the output's name."""
    owner = range_owners(Structure(rewriter.model))
    outputs = {
        owner.get(x): output_name(i) for i, x in enumerate(rewriter.results) if isinstance(x, Call)
    }
    return {x: name for x, name in outputs.items() if x and x in specs and x.inputs}


def _annotation(node: fx.Node) -> Any:
    fresh = QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True)
    return node.meta.setdefault(_ANNOTATION, fresh)
