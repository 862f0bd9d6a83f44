"""Max and average pooling in one, two and three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ethosc import ir
from ethosc.graph.expand.layers import each_axis
from ethosc.graph.model import aten
from ethosc.graph.qparams import QParams
from ethosc.ir import INT16, Span
from ethosc.lower.arithmetic import multiply, nearest_weights, total, weigh
from ethosc.lower.registry import Context, lowers
from ethosc.lower.rules.convolution import channels_first, channels_last
from ethosc.lower.value import Value

_MAX_POOLS = {aten.max_pool1d.default: 1, aten.max_pool2d.default: 2, aten.max_pool3d.default: 3}
_AVG_POOLS = {aten.avg_pool1d.default: 1, aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}


def _spans(ctx: Context, x: Value, rank: int, kernel: Any, stride: Any, *rest: Any) -> list[Span]:
    """The window of each axis. End padding is derived from the output size, to cover ceil mode."""
    values = (each_axis(value, rank) for value in (kernel, stride or kernel, *rest))
    spans = []
    for size, steps, k, s, d, p in zip(x.shape[-rank:], ctx.shape[-rank:], *values, strict=True):
        spans.append(Span(k, s, d, p, max(Span(k, s, d).reach(steps) - p - size, 0)))
    return spans


def _tiles(x: Value, spans: Sequence[Span], limit: int) -> tuple[Value, tuple[int, ...]] | None:
    """Reshapes x so that pooling becomes a reduction, and returns it with the axes to reduce.

    Returns None unless the windows tile x without overlaps or gaps, at a stride above `limit`.
    """
    if any(s != Span(s.kernel, s.kernel) for s in spans) or all(s.stride <= limit for s in spans):
        return None
    shape = [x.shape[0]]
    for axis, span in enumerate(spans, 1):
        steps = span.steps(x.shape[axis])
        x = x.moved(ir.narrow, axis, 0, steps * span.kernel)
        shape += [steps, span.kernel]
    return x.reshape(*shape, -1), tuple(range(2, len(shape), 2))


def _slide(
    x: Value, spans: list[Span], window: Callable[[Value, Span, Span, bool], Value]
) -> Value:
    """Applies `window(x, rows, columns, is_last)` to x, which is (batch, *space, channels).

    A 3-D pool takes two passes: one along the depth, and then one over the rows and columns.
    """
    batch, *space, channels = x.shape
    steps = [span.steps(size) for span, size in zip(spans, space, strict=True)]
    if len(spans) == 3:
        x = window(x.reshape(batch, space[0], -1, channels), spans[0], Span(), False)
    rows, columns = [Span(), *spans][-2:]
    planes = x.reshape(-1, *[1, *space][-2:], channels)
    return window(planes, rows, columns, True).reshape(batch, *steps, channels)


@lowers(*_MAX_POOLS)
def max_pool(
    ctx: Context, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Value:
    rank = _MAX_POOLS[ctx.op]
    spans = _spans(ctx, x, rank, kernel, stride, dilation, padding)
    x = channels_last(x, rank)
    if tiled := _tiles(x, spans, ctx.limits.stride):
        result = tiled[0].moved(ir.Max(tiled[1])).reshape(x.shape[0], *ctx.shape[-rank:], -1)
    else:
        result = _slide(x, spans, lambda y, rows, columns, _: y.moved(ir.MaxPool(rows, columns)))
    return channels_first(result, ctx.shape)


@lowers(*_AVG_POOLS)
def avg_pool(ctx: Context, x: Value, kernel: Any, stride: Any, padding: Any, *rest: Any) -> Value:
    """Each window is summed exactly, and then rounded to the output's scale."""
    rank = _AVG_POOLS[ctx.op]
    spans = _spans(ctx, x, rank, kernel, stride, 1, padding)
    means = ctx.op(torch.ones(1, 1, *x.shape[-rank:]), kernel, stride, padding, *rest).numpy()[0, 0]
    x = channels_last(x, rank)
    gains = means / elements_inside(x.shape[1:-1], spans)
    gain, uniform = float(gains.max()), np.allclose(gains, gains.max(), rtol=1e-5)
    if tiled := _tiles(x, spans, ctx.limits.stride):
        result = total(*tiled, ctx.out, gain)[0].reshape(x.shape[0], *ctx.shape[-rank:], -1)
        return channels_first(result, ctx.shape)

    def window(y: Value, rows: Span, columns: Span, is_last: bool) -> Value:
        weight = gain if is_last else 1.0
        reach = y.quant.peak * y.quant.scale * rows.kernel * columns.kernel * weight
        out = ctx.out if is_last and uniform else QParams.covering(-reach, reach, INT16)
        ones = np.full((y.shape[3], rows.kernel, columns.kernel, 1), weight)
        weights, bias, requant = weigh(y.quant, nearest_weights(ones), out)
        op = ir.Conv(rows, columns, weights, bias, y.shape[3], y.quant.zero_point, requant)
        return Value(op(y.node), out)

    result = _slide(x, spans, window)
    if not uniform:
        # Windows at the edges are divided by less than the others.
        result = multiply(result, gains[..., None] / gain, ctx.out)
    return channels_first(result, ctx.shape)


def elements_inside(sizes: Sequence[int], spans: Sequence[Span]) -> np.ndarray:
    """How many elements of each window are not padding."""
    counts = []
    for size, span in zip(sizes, spans, strict=True):
        starts = np.arange(span.steps(size)) * span.stride - span.before
        counts.append(np.minimum(starts + span.kernel, size) - np.maximum(starts, 0))
    return np.asarray(math.prod(np.ix_(*counts)))
