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
"""Maps the name of an input or an output to its minimum and maximum."""


@dataclass(frozen=True, eq=False)
class Saturation:
    """A fixed range, which is shared by all calls that have this object as their `group`."""

    low: float
    high: float

    def quant(self, dtype: DType) -> QParams:
        # If the extreme quantized values lie just inside the range, the type itself saturates and
        # the NPU needs no clamp. The factor allows for int16 reaching -32768 but only +32767.
        shrink = INT16.max / -INT16.min
        return QParams.covering(self.low * shrink, self.high * shrink, dtype)

    def clamp(self, x: Call) -> Call:
        call = apply(aten.clamp.default, x, self.low, self.high)
        call.group = self
        return call.attribute(x.scope)


def saturate(model: Model, signature: Signature, ranges: Ranges) -> Model:
    """Clamps the named inputs and outputs.

    A range that is given for a state's input also applies to its output, and the other way round.
    """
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
                f"{name} cannot be given a range, since it is constant or is not a float tensor"
            )
        stated |= dict.fromkeys(named, Saturation(low, high))
    for tie in signature.state:
        ends = tie.input, count + tie.output
        given = [stated[index] for index in ends if index in stated]
        if len({(x.low, x.high) for x in given}) > 1:
            raise InputError(
                f"the input and output of the state {specs[tie.input].name} must have one range"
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
    """The ranges that `saturate` applied to this model, by input or output name."""
    edges = ((call.group, spec.name) for call, spec in model.edges(signature))
    return {name: (x.low, x.high) for x, name in edges if isinstance(x, Saturation)}


def clamped(values: Sequence[Any], specs: Sequence[TensorSpec], ranges: Ranges) -> list[Any]:
    """Clamps the original model's inputs or outputs to the ranges that the compiled model has."""
    return [
        x.clamp(*ranges[spec.name]) if spec.name in ranges else x
        for x, spec in zip(values, specs, strict=False)
    ]
