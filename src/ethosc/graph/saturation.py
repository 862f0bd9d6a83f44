"""Inputs, outputs and states that saturate at a stated range, instead of a calibrated one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ethosc.errors import InputError
from ethosc.graph.model import Call, Model, apply, aten
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import Signature, TensorSpec
from ethosc.ir import INT16, DType

Ranges = Mapping[str, tuple[float, float]]
"""The least and the greatest value, by the name of an input or an output."""


@dataclass(frozen=True, eq=False)
class Saturation:
    """As the `group` of calls, it fixes the range that they share."""

    low: float
    high: float

    def quant(self, dtype: DType) -> QParams:
        # With its last levels just inside the range, the type itself saturates, and the NPU needs
        # no clamp. int16 has one more level below zero than above it, hence this factor.
        shrink = INT16.max / -INT16.min
        return QParams.covering(self.low * shrink, self.high * shrink, dtype)

    def clamp(self, x: Call) -> Call:
        call = apply(aten.clamp.default, x, self.low, self.high)
        call.group = self
        return call.attribute(x.scope)


def saturate(model: Model, signature: Signature, ranges: Ranges) -> Model:
    """The model, clamped at the named edges. Either end of a state stands for both."""
    specs = (*signature.inputs, *signature.outputs)
    edges, count = (*model.inputs, *model.outputs), len(model.inputs)
    stated: dict[int, Saturation] = {}
    for name, (low, high) in ranges.items():
        named = [index for index, spec in enumerate(specs) if spec.name == name]
        if not named:
            known = ", ".join(dict.fromkeys(spec.name for spec in specs))
            raise InputError(f"ranges names {name!r}, but the model has only {known}")
        if not all(specs[index].is_float and isinstance(edges[index], Call) for index in named):
            raise InputError(
                f"{name} cannot be given a range, since it is no computed float tensor"
            )
        stated |= dict.fromkeys(named, Saturation(low, high))
    for tie in signature.state:
        ends = tie.input, count + tie.output
        given = [stated[index] for index in ends if index in stated]
        if len({(x.low, x.high) for x in given}) > 1:
            raise InputError(
                f"the two ends of the state {specs[tie.input].name} must have one range"
            )
        stated |= dict.fromkeys(ends, given[0]) if given else {}

    groups = {edges[index]: group for index, group in stated.items() if index < count}
    inputs = {old: replace(old, group=group) for old, group in groups.items()}
    clamped = model.rewrite(
        lambda old, _: groups[old].clamp(inputs[old]) if old in groups else None
    )
    outputs = (
        stated[index].clamp(x) if index in stated and isinstance(x, Call) else x
        for index, x in enumerate(clamped.outputs, count)
    )
    return Model(tuple(inputs.get(x, x) for x in model.inputs), tuple(outputs))


def ranges_of(model: Model, signature: Signature) -> dict[str, tuple[float, float]]:
    """Where the edges of a model that came from `saturate` do so."""
    edges = ((call.group, spec.name) for call, spec in model.edges(signature))
    return {name: (x.low, x.high) for x, name in edges if isinstance(x, Saturation)}


def clamped(values: Sequence[Any], specs: Sequence[TensorSpec], ranges: Ranges) -> list[Any]:
    """The tensors that go into the original or come out of it, saturated as the file's are."""
    return [
        x.clamp(*ranges[spec.name]) if spec.name in ranges else x
        for x, spec in zip(values, specs, strict=False)
    ]
