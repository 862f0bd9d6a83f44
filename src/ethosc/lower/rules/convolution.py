"""Linear layers, and convolutions in one, two and three dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.graph.expand.layers import CONVS, TRANSPOSED_CONVS, each_axis
from ethosc.graph.model import aten
from ethosc.ir import Conv, Node, Span
from ethosc.lower.arithmetic import nearest_weights, weigh
from ethosc.lower.registry import Context, lowers
from ethosc.lower.value import Unsupported, Value


def channels_last(x: Value, dimensions: int) -> Value:
    """Reshapes x to (batch, *space, channels), whether or not it has a batch axis."""
    return x.reshape(-1, *x.shape[-dimensions - 1 :]).move_axis(1, -1)


def channels_first(x: Value, shape: ir.Shape) -> Value:
    return x.move_axis(-1, 1).reshape(*shape)


def _template(ctx: Context, x: Any, weight: Any, bias: Any, groups: int) -> Conv:
    """A `Conv` with its spans still unset. `weight` is (outputs, inputs per group, *kernel)."""
    if not isinstance(x, Value) or isinstance(weight, Value) or isinstance(bias, Value):
        raise Unsupported("its weights are computed at run time")
    levels, offsets, requant = weigh(x.quant, ctx.weights or nearest_weights(weight, bias), ctx.out)
    weights = np.moveaxis(levels, 1, -1)
    if ctx.double_round and x.dtype is ctx.out.dtype is ir.INT8:
        requant = replace(requant, double_round=True)
    return Conv(Span(), Span(), weights, offsets, groups, x.quant.zero_point, requant)


def convolve(x: Node, op: Conv, spans: Sequence[Span]) -> Node:
    """Applies `op` to x, which is (batch, *space, channels). Negative padding crops."""
    spans = list(spans)
    for axis, span in enumerate(spans, 1):
        if min(span.before, span.after) <= -x.shape[axis] + max(-span.before, -span.after, 0):
            size = x.shape[axis] + span.before + span.after
            x = ir.pad(x, axis, max(span.before, 0), max(span.after, 0), op.zero_point)
            x, span = (
                ir.narrow(x, axis, max(-span.before, 0), size),
                replace(span, before=0, after=0),
            )
        x = ir.pad(x, axis, min(span.before, 0), min(span.after, 0), 0)
        spans[axis - 1] = replace(span, before=max(span.before, 0), after=max(span.after, 0))
    batch, *space, channels = x.shape
    steps = [span.steps(size) for span, size in zip(spans, space, strict=True)]
    weights = op.weights
    if len(spans) == 1:
        x, weights = ir.reshape(x, batch, 1, *space, channels), weights[:, None]
        spans.insert(0, Span())
    elif len(spans) == 3:
        # For 3-D, the input planes that an output plane reads are stacked as channels of a group.
        depth = spans.pop(0)
        x = ir.pad(x, 1, depth.before, depth.after, op.zero_point)
        planes = [
            ir.take(x, 1, np.arange(steps[0]) * depth.stride + tap * depth.dilation)
            for tap in range(depth.kernel)
        ]
        grouped = [
            ir.reshape(plane, -1, *space[1:], op.groups, weights.shape[-1]) for plane in planes
        ]
        x = ir.reshape(ir.concat(grouped, 4), -1, *space[1:], channels * depth.kernel)
        weights = np.concatenate(list(weights.swapaxes(0, 1)), -1)
    result = replace(op, rows=spans[0], columns=spans[1], weights=weights)(x)
    return ir.reshape(result, batch, *steps, -1)


@lowers(aten.linear.default)
def linear(ctx: Context, x: Value, weight: np.ndarray, bias: np.ndarray | None) -> Value:
    op = _template(ctx, x, weight, bias, 1)
    op = replace(op, weights=op.weights[:, None, None])
    return Value(op(ir.reshape(x.node, 1, 1, -1, x.shape[-1])), ctx.out).reshape(*ctx.shape)


@lowers(*CONVS.values())
def conv(
    ctx: Context, x: Value, weight: np.ndarray, bias: np.ndarray | None, stride: Any, padding: Any,
    dilation: Any, groups: int,
) -> Value:  # fmt: skip
    """Constant weights; any stride, dilation, groups, kernel size and padding."""
    op, rank = _template(ctx, x, weight, bias, groups), len(weight.shape) - 2
    geometry = (each_axis(value, rank) for value in (stride, dilation, padding, padding))
    spans = list(map(Span, weight.shape[2:], *geometry))
    result = convolve(channels_last(x, rank).node, op, spans)
    return channels_first(Value(result, ctx.out), ctx.shape)


@lowers(*TRANSPOSED_CONVS.values())
def transposed_conv(
    ctx: Context, x: Value, weight: np.ndarray, bias: np.ndarray | None, stride: Any, padding: Any,
    output_padding: Any, groups: int, dilation: Any,
) -> Value:  # fmt: skip
    """Constant weights; any stride, dilation, groups and output padding.

    A phase is the set of outputs whose positions are equal modulo the stride. Each phase is a plain
    convolution of the input, and the phases are then interleaved.
    """
    if isinstance(weight, np.ndarray):
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = by_group.reshape(-1, *by_group.shape[2:])
    op, rank = _template(ctx, x, weight, bias, groups), len(weight.shape) - 2
    geometry = (each_axis(value, rank) for value in (stride, padding, dilation))
    result = convolve_transposed(channels_last(x, rank).node, op, ctx.shape[-rank:], *geometry)
    return channels_first(Value(result, ctx.out), ctx.shape)


def convolve_transposed(
    source: Node, op: Conv, sizes: Sequence[int], strides: Sequence[int], paddings: Sequence[int],
    dilations: Sequence[int],
) -> Node:  # fmt: skip
    """The transpose of `op` over (batch, *space, channels), with a result of these sizes."""
    rank, groups, kernel = len(sizes), op.groups, op.weights.shape[1:-1]
    steps = [math.ceil(size / s) for size, s in zip(sizes, strides, strict=True)]
    # The phases of the last axis can be channels of one convolution, unless there are groups.
    packed = strides[-1] if groups == 1 else 1
    counts = [*strides[:-1], strides[-1] // packed]
    parts = []
    for phase in itertools.product(*map(range, counts)):
        weights, spans = op.weights[None], []
        for axis in range(rank):
            phases = (
                np.arange(packed) + phase[axis] if axis == rank - 1 else np.array([phase[axis]])
            )
            taps, first = _taps(
                phases + paddings[axis], kernel[axis], strides[axis], dilations[axis]
            )
            # Index -1 is the tap of zeros that is added here.
            padded = np.insert(weights[0], weights.shape[2 + axis], 0, 1 + axis)
            weights = np.stack([padded.take(row, 1 + axis) for row in taps])
            after = steps[axis] + taps.shape[1] - 1 + first - source.shape[1 + axis]
            spans.append(Span(taps.shape[1], 1, 1, -first, after))
        part = op.select(np.tile(np.arange(len(op.weights)), packed), groups)
        part = replace(part, weights=weights.reshape(-1, *weights.shape[2:]))
        parts.append(convolve(source, part, spans))
    for axis, count in reversed(list(enumerate(counts, 1))):
        parts = [interleave(parts[i : i + count], axis) for i in range(0, len(parts), count)]
    result = ir.reshape(parts[0], *parts[0].shape[:-2], -1, len(op.weights))
    for axis, size in enumerate(sizes, 1):
        result = ir.narrow(result, axis, 0, size)
    return result


def _taps(positions: np.ndarray, kernel: int, stride: int, dilation: int) -> tuple[np.ndarray, int]:
    """The kernel tap that each output position applies to each of a run of inputs, or -1 for none.

    Also returns the offset of the first of those inputs.
    """
    offsets, remainders = np.divmod(positions[:, None] - np.arange(kernel) * dilation, stride)
    rows, used = np.nonzero(remainders == 0)
    reached = offsets[rows, used]
    first, last = (int(reached.min()), int(reached.max())) if len(reached) else (0, 0)
    taps = np.full((len(positions), last - first + 1), -1)
    taps[rows, reached - first] = used
    return taps, first


def interleave(parts: list[Node], axis: int) -> Node:
    shape = parts[0].shape
    stacked = [ir.reshape(part, *ir.resized(shape, axis, shape[axis], 1)) for part in parts]
    return ir.reshape(ir.concat(stacked, axis + 1), *ir.resized(shape, axis, -1))
