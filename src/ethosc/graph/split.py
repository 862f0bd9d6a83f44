"""Splits a concatenated output into separate outputs, so that each has its own scale.

A detector joins boxes and scores in one tensor. In int8, the range of the boxes leaves the scores
only one or two quantization levels. The graph shows where an output can be split, and the data
shows where it needs to be.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.parts import narrow
from ethosc.graph.model import Call, Model, aten, map_leaves
from ethosc.graph.signature import Signature, Split
from ethosc.graph.traits import Trait

# Parts stay together while that costs neither of them more than two bits.
MAX_RANGE_RATIO = 4.0
_DEPTH = 32


def find_split(index: int, output: Any, peaks: Tensor) -> Split | None:
    """`peaks` holds the largest magnitude that each element of the output had in the data."""
    if not isinstance(output, Call) or not output.is_float:
        return None
    while _is_elementwise(output) and not _is_probability(output):
        output = next(x for x in output.inputs if x.shape == output.shape)
    sources, labels = _sources(output)
    is_probability = torch.tensor([_is_probability(x) for x in sources])[labels]
    peaks = torch.where(is_probability, 1.0, peaks.nan_to_num(0, 0))
    options = [_cut(labels, is_probability, peaks, axis) for axis in range(output.ndim)]
    axis = max(range(output.ndim), key=lambda axis: options[axis][0], default=None)
    if axis is None or len(sizes := options[axis][1]) < 2:
        return None
    return Split(index, axis, tuple(sizes))


def with_splits(
    model: Model, signature: Signature, splits: Sequence[Split]
) -> tuple[Model, Signature]:
    signature = replace(signature, splits=tuple(splits))
    outputs, specs = list(model.outputs), list(signature.outputs)
    for index, axis, sizes in sorted(splits, reverse=True):
        whole, spec, starts = outputs[index], specs[index], itertools.accumulate(sizes, initial=0)
        parts = [
            _part(whole, axis, start, size).attribute(whole.scope)
            for start, size in zip(starts, sizes, strict=False)
        ]
        outputs[index : index + 1] = parts
        specs[index : index + 1] = [
            replace(spec, name=f"{spec.name}_{n}", shape=x.shape) for n, x in enumerate(parts)
        ]
    position = signature.unsplit_positions(len(model.outputs)).index
    state = tuple(replace(tie, output=position(tie.output)) for tie in signature.state)
    return Model(model.inputs, tuple(outputs)), replace(
        signature, outputs=tuple(specs), state=state
    )


def split_values(outputs: Sequence[Any], splits: Sequence[Split]) -> list[Any]:
    """Splits the original model's outputs in the same way as `with_splits` does."""
    values = list(outputs)
    for index, axis, sizes in sorted(splits, reverse=True):
        values[index : index + 1] = values[index].split(list(sizes), axis)
    return values


def _part(x: Any, axis: int, start: int, length: int) -> Any:
    """Computes a slice of x from x's own inputs, so that the joined tensor is never stored."""
    if not isinstance(x, Call):
        return x.narrow(axis, start, length)
    if not _is_elementwise(x):
        part = narrow(x, axis, start, length, _DEPTH)
        return part if isinstance(part, Call) else x.narrow(axis, start, length)

    def operand(leaf: Any) -> Any:
        own = axis - x.ndim
        varies = isinstance(leaf, Call | Tensor) and leaf.ndim >= -own and leaf.shape[own] > 1
        return _part(leaf, own % leaf.ndim, start, length) if varies else leaf

    args, kwargs = map_leaves(operand, (x.args, x.kwargs))
    return replace(
        x, args=args, kwargs=kwargs, shape=(*x.shape[:axis], length, *x.shape[axis + 1 :])
    )


def _is_elementwise(call: Call) -> bool:
    """Whether the call is pointwise, with only one computed input of the result's full shape."""
    whole = {x for x in call.inputs if x.shape == call.shape}
    return call.has(Trait.POINTWISE) and len(whole) == 1


def _is_probability(x: Any) -> bool:
    return isinstance(x, Call) and x.op in (aten.sigmoid.default, aten.softmax.int)


def _only_places(call: Call) -> bool:
    return call.op is aten.cat.default or call.has(Trait.MOVES)


def _sources(output: Call) -> tuple[list[Any], Tensor]:
    """The tensors that the output is joined from, and each element's index into that list."""
    sources: list[Any] = []

    def new(x: Any) -> Tensor:
        sources.append(x)
        return torch.full(x.shape, len(sources) - 1, dtype=torch.int32)

    @functools.cache
    def labels(call: Call, depth: int) -> Tensor:
        if not depth or not _only_places(call):
            return new(call)
        if call.op is aten.cat.default:
            parts = [labels(x, depth - 1) if isinstance(x, Call) else new(x) for x in call.args[0]]
            return torch.cat(parts, call.args[1])
        return call.compute(lambda x: labels(x, depth - 1))

    found = labels(output, _DEPTH)
    return sources, found


def _cut(
    labels: Tensor, is_probability: Tensor, peaks: Tensor, axis: int
) -> tuple[tuple[int, float], list[int]]:
    """How much cutting along this axis helps, and the sizes of the parts."""
    labels, is_probability, peaks = (
        x.movedim(axis, 0).reshape(x.shape[axis], -1) for x in (labels, is_probability, peaks)
    )
    edges = [0, *((labels[1:] != labels[:-1]).any(1).nonzero().flatten() + 1).tolist(), len(labels)]
    parts: list[tuple[int, bool, list[float]]] = []
    for start, end in itertools.pairwise(edges):
        is_scores, peak = bool(is_probability[start:end].all()), float(peaks[start:end].max())
        if parts and parts[-1][1] == is_scores and _ratio([*parts[-1][2], peak]) <= MAX_RANGE_RATIO:
            parts[-1] = parts[-1][0] + end - start, is_scores, [*parts[-1][2], peak]
        else:
            parts.append((end - start, is_scores, [peak]))
    kinds = len({is_scores for _, is_scores, _ in parts})
    return (kinds, _ratio([max(each) for *_, each in parts])), [size for size, *_ in parts]


def _ratio(peaks: Sequence[float]) -> float:
    """A part that is all zeros fits any range."""
    return max(peaks) / min(filter(None, peaks), default=1.0)
