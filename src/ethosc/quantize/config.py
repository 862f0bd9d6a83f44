"""What the user asks of quantization. Both doors take settings by module name and type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ethosc.errors import InputError
from ethosc.graph.model import Call, Model, type_name
from ethosc.graph.saturation import Ranges
from ethosc.graph.signature import Signature
from ethosc.graph.structure import Structure
from ethosc.ir import INT8, INT16, DType
from ethosc.metrics import Metric
from ethosc.quantize.plan import range_owners

T = TypeVar("T")


@dataclass(frozen=True)
class QuantConfig:
    precision: DType | None = None
    """None is automatic: int8, with int16 where that is nearly free or is needed."""
    by_module: Mapping[str | type, DType | None] = field(default_factory=dict)
    """None leaves a module in float."""
    min_sqnr: float | None = None
    weight_loss: float | None = None
    ranges: Ranges = field(default_factory=dict)
    time_budget: float | None = None
    """In seconds."""
    metric: Metric | None = None
    min_metric: float | None = None
    calibrate: bool | None = None
    """If false, only what the model has already quantized goes to the NPU. None asks the model."""

    @property
    def has_goal(self) -> bool:
        """Whether the user has said how accurate the file must be."""
        return self.min_sqnr is not None or self.min_metric is not None

    @property
    def searches(self) -> bool:
        """Whether tensors may become int16 that the user has not set so."""
        return self.precision is None or self.has_goal

    def calibrates(self, model: Model) -> bool:
        return not model.is_quantized if self.calibrate is None else self.calibrate

    def require_applies(self, model: Model) -> None:
        if missing := unmatched(self.by_module, model.calls):
            raise InputError(f"the model has no module named, or of the type, {', '.join(missing)}")
        asked = self.has_goal or self.by_module or self.ranges or self.precision is INT16
        if asked and not self.calibrates(model):
            raise InputError(
                "the model is already quantized, so its precision and ranges cannot be chosen "
                "here; give the float model, or choose them in the quantizer"
            )

    def with_float_modules(self, model: Model) -> Model:
        def rule(old: Call, call: Call) -> Call | None:
            if old.scope and old.inputs and setting_for(old, self.by_module, INT8) is None:
                return replace(call, scope=replace(old.scope, stays_float=True))
            return None

        return model.rewrite(rule) if None in self.by_module.values() else model

    def dtypes(self, structure: Structure, signature: Signature) -> dict[Call, DType]:
        """The ranges that must be int16, and those of the edges whose type is given."""

        def is_wide(call: Call) -> bool:
            return setting_for(call, self.by_module, self.precision) is INT16

        owner, edges = range_owners(structure), structure.model.edges(signature)
        given = {owner[x]: spec.integer for x, spec in edges if spec.integer and x in owner}
        return dict.fromkeys(ranges_around(structure, is_wide), INT16) | given


def matches(key: str | type, path: str, kind: str) -> bool:
    """A string is a module's path, or else the name of its class."""
    if isinstance(key, type):
        return type_name(key) == kind
    return key == path or path.startswith(f"{key}.") or key == kind.rpartition(".")[2]


def setting_for(call: Call, settings: Mapping[str | type, T], default: T) -> T:
    """A name beats a type. Within each, the innermost module wins."""
    modules = call.scope.modules if call.scope else ()
    names = sorted((key for key in settings if isinstance(key, str)), key=len, reverse=True)
    for keys in names, [key for key in settings if not isinstance(key, str)]:
        for path, kind in reversed(modules):
            for key in keys:
                if matches(key, path, kind):
                    return settings[key]
    return default


def unmatched(keys: Iterable[str | type], calls: Iterable[Call]) -> list[str]:
    modules = {module for call in calls if call.scope for module in call.scope.modules}
    missing = (key for key in keys if not any(matches(key, *module) for module in modules))
    return [key if isinstance(key, str) else key.__name__ for key in missing]


def ranges_around(structure: Structure, chosen: Callable[[Call], bool]) -> set[Call]:
    """The owners of the ranges that the chosen calls read and write."""
    owner = range_owners(structure)
    calls = (call for call in structure.model.calls if call.inputs and chosen(call))
    return {owner[x] for call in calls for x in (call, *call.inputs) if x in owner}
