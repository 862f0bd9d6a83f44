"""Outputs with known bounds, such as probabilities, and the room that their logits need.

A detector is often calibrated on data in which it never fires. Ranges from that data alone would
end just above the background, and the compiled model could then never fire either.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import INPUT, PARAMETER, Call, aten
from ethosc.graph.qparams import QParams
from ethosc.graph.saturation import Saturation
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait
from ethosc.ir import INT8, postorder
from ethosc.metrics import DORMANT
from ethosc.quantize.outputs import AVERAGES

Interval = tuple[float, float]

_SQUASHES = (aten.sigmoid.default, aten.hardsigmoid.default, aten.tanh.default)
# A value counts as having reached its bound within half a step of int8.
_NEAR = 0.5 / (INT8.max - INT8.min)
_SOFTMAXES = {aten.softmax.int: (0.0, 1.0), aten.log_softmax.int: (math.log(_NEAR), 0.0)}
# Functions are tried at these values, which are densest near zero.
_GRID = np.sinh(np.linspace(-12, 12, 4001))


def required_ranges(
    structure: Structure,
    owners: Mapping[Call, Call],
    seen: Callable[[Call], Interval] | None = None,
    parameters: Mapping[Call, Tensor] | None = None,
    probabilities: Iterable[Call] = (),
) -> dict[Call, Interval]:
    """For each of the `owners` of a range, the values that it must hold even if calibration has
    not `seen` them. A softmax is left out without `seen`, since its logits have no fixed scale.

    A trainable model needs the present values of its `parameters`. Any further `probabilities`
    keep their bounds as outputs do.
    """
    results = [*structure.model.results, *probabilities]
    calls = postorder(results, lambda call: _passed_on(call, structure))
    bounds: dict[Call, Interval] = {}
    logits: dict[Call, Interval] = {}
    for call in filter(lambda x: x.is_float and x.group is None, calls):
        source = structure.source.get(call)
        known = [bounds[x] for x in _passed_on(call, structure) if x in bounds]
        if call.op in _SOFTMAXES and seen and can_decide(call, seen):
            # Any class must be able to beat the highest score that was seen.
            bounds[call] = _SOFTMAXES[call.op]
            logits[call.inputs[0]] = 0.0, seen(call.inputs[0])[1] - math.log(_NEAR)
        elif source and known:
            (curve,) = function_of(source, [call], parameters)(np.linspace(*known[0]))
            if np.abs(curve).max() <= np.abs(known[0]).max() or _is_straight(curve):
                bounds[call] = curve.min(), curve.max()
        elif source and source.is_float and (found := _squashed(call, source, parameters)):
            bounds[call], logits[source] = found
        elif call.op is aten.mul.Tensor and len(known) == 2:
            bounds[call] = _hull([np.outer(known[0], known[1]).ravel()])
        elif known and call.op is not aten.mul.Tensor:
            bounds[call] = _hull(known)

    required: dict[Call, Interval] = {}

    def require(call: Call, ends: Interval) -> None:
        if (owner := owners.get(call)) and owner.op != INPUT:
            required[owner] = _hull([ends, required.get(owner, (0, 0))])

    needed = [x for x in results if _is_open(x, bounds)]
    for call in postorder(
        needed, lambda x: _passed_on(x, structure) if _is_open(x, bounds) else []
    ):
        if call in bounds:
            require(call, bounds[call])
        for x in postorder([call], _averaged) if call in logits else ():
            require(x, logits[call])
    return required


def holding(quant: QParams, values: Iterable[float]) -> QParams:
    """The range, widened if need be to hold the values."""
    ends = _hull([(quant.low, quant.high), values])
    return quant if ends == (quant.low, quant.high) else QParams.covering(*ends, quant.dtype)


def function_of(
    source: Call, ends: Iterable[Call], parameters: Mapping[Call, Tensor] | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """From values of `source` to a row of results for each of these pointwise functions of it."""
    ends = list(ends)
    steps = postorder(ends, lambda call: [x for x in call.inputs if x is not source])

    def function(points: np.ndarray) -> np.ndarray:
        values = {**(parameters or {}), source: torch.from_numpy(points).to(source.dtype)}
        for call in (x for x in steps if x.op != PARAMETER):
            values[call] = call.compute(values.__getitem__).flatten()
        return torch.stack([values[call] for call in ends]).double().numpy()

    return function


def _is_open(call: Call, bounds: dict[Call, Interval]) -> bool:
    return call in bounds or isinstance(call.group, Saturation)


def _passed_on(call: Call, structure: Structure) -> list[Call]:
    """The tensors from whose bounds those of the call follow."""
    if isinstance(call.group, Saturation):
        return call.inputs
    if call in structure.source:
        return [structure.source[call]]
    passes = call.has(Trait.SELECTS | Trait.JOINS | Trait.SOFTMAX) or call.op in AVERAGES
    passes |= call.op in (aten.clone.default, aten.mul.Tensor)
    return [x for x in call.inputs if x.is_float] if passes else []


def _averaged(call: Call) -> list[Call]:
    """The tensors that must go as far as the call does, for it to get there."""
    sums = call.op in (aten.add.Tensor, aten.sub.Tensor, aten.sum.dim_IntList, *AVERAGES)
    passes = sums or call.has(Trait.SELECTS | Trait.JOINS | Trait.CLAMPS)
    return [x for x in call.inputs if x.is_float] if passes else []


def _squashed(
    call: Call, source: Call, parameters: Mapping[Call, Tensor] | None
) -> tuple[Interval, Interval] | None:
    """If a function of one tensor levels off on both sides: its bounds, and where it reaches them.

    A clamp far from zero is more often a guard than a scale, so it does not count. Nor does the
    bound that only a guard gives a division, as in the odds p / (1 - p + eps).
    """
    steps = postorder([call], lambda each: [x for x in each.inputs if x is not source])
    (results,) = function_of(source, [call], parameters)(_GRID)
    if not np.isfinite(results).all() or (results[[0, -1]] != results[[1, -2]]).any():
        return None
    low, high = sorted(results[[0, -1]])
    divides = any(x.has(Trait.INVERTS) or x.op is aten.div.Tensor for x in steps)
    if not (-1 <= low < high <= 1 or (any(x.op in _SQUASHES for x in steps) and not divides)):
        return None
    margin = _NEAR * (high - low)
    (inside,) = np.nonzero((results > low + margin) & (results < high - margin))
    if not len(inside) or inside[0] == 0 or inside[-1] == len(_GRID) - 1:
        return None
    return (low, high), (_GRID[inside[0] - 1], _GRID[inside[-1] + 1])


def can_decide(softmax: Call, seen: Callable[[Call], Interval]) -> bool:
    """Whether any class can win outright. It cannot if the layers that make the scores are too weak
    for that, even when each of their inputs is at the end of its range that suits the class."""
    earlier = postorder(softmax.inputs, _averaged)
    if all(call.op == INPUT or _averaged(call) for call in earlier):
        # The scores are the model's own input, whose range is that of the user's data.
        return False
    if softmax.op is aten.softmax.int and seen(softmax)[1] > 0.5:
        return True
    for call in earlier:
        if layer := Layer.of(call):
            rows, (low, high) = layer.weight.float().flatten(1), seen(call.args[0])
            best = torch.where(rows > rows.mean(0), high, low)
            if ((best @ rows.T + layer.bias).softmax(1).diagonal() > 1 - DORMANT).any():
                return True
        elif call.op != INPUT and not _averaged(call):
            return any(x.op != INPUT for x in call.inputs)
    return False


def _is_straight(results: np.ndarray) -> bool:
    return bool(
        np.allclose(results, np.linspace(results[0], results[-1], len(results)), atol=_NEAR)
    )


def _hull(intervals: Iterable[Iterable[float]]) -> Interval:
    ends = [float(end) for interval in intervals for end in interval]
    return min(ends), max(ends)
