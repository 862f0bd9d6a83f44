"""Forms of a convolution that rearrange its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, INT32, Conv, Node, Requant, Span
from ethosc.target import Limits
from ethosc.transform.forms import windows
from ethosc.transform.forms.registry import Form, forms, legal, native
from ethosc.transform.shapes import ceil_div, divisors, grid
from ethosc.transform.vela.restrictions import has_empty_phase, has_wide_dilation

# Spreading grouped weights over all channels is tried up to this many of them.
MAX_DENSE_CHANNELS = 128
MAX_FOLDED_WEIGHTS = 1 << 17
MAX_GROUPS = 64
MAX_PHASES = 256


def _weights_fit(op: Conv, limits: Limits) -> bool:
    if op.weights[0].size * 127 <= limits.weight_sum:
        return True
    return np.abs(op.weights, dtype=np.int32).sum((1, 2, 3)).max() <= limits.weight_sum


@native(Conv)
def conv_is_native(node: Node[Conv], limits: Limits) -> bool:
    op = node.op
    plain = op.groups == 1 or op.is_depthwise
    return plain and windows.is_ready(node, limits) and _weights_fit(op, limits)


@legal(Conv)
def conv_is_legal(node: Node[Conv], limits: Limits) -> bool:
    return conv_is_native(node, limits) or _runs_in_phases(node, limits)


def _runs_in_phases(node: Node[Conv], limits: Limits) -> bool:
    """Vela splits a wide dilation into an operation for each phase of the rows and columns.

    Each reads and writes its own pixels where they lie, so nothing is copied.
    """
    op, (x,) = node.op, node.inputs
    if not has_wide_dilation(node) or op.rows.dilation * op.columns.dilation > MAX_PHASES:
        return False
    if x.shape[0] > 1 or op.rows.stride > 1 or op.columns.stride > 1 or has_empty_phase(node):
        return False
    return conv_is_native(node, replace(limits, dilation=MAX_PHASES))


@forms(Conv)
def conv_forms(node: Node[Conv], limits: Limits) -> Iterator[Form]:
    if not windows.is_exact(node):
        return
    if node.op.groups > 1 and not node.op.is_depthwise:
        yield from _ungrouped(node)
    elif windows.geometry_fits(node, limits) and _weights_fit(node.op, limits):
        if windows.is_ready(node, limits):
            yield from _faster(node, limits)
    else:
        yield from _within_limits(node, limits)
        if _runs_in_phases(node, limits):
            yield "phases", lambda: node


def _ungrouped(node: Node[Conv]) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    outputs = len(op.weights)
    if op.weights.shape[3] == 1:
        copies = np.arange(outputs) // (outputs // op.groups)
        yield "copied channels", lambda: replace(op, groups=outputs)(ir.take(x, 3, copies))
    if x.shape[3] <= MAX_DENSE_CHANNELS:
        yield "dense", lambda: _dense(op)(x)
    if op.weights.shape[3] > 1:
        # Neighbouring groups may share one convolution, which fills the NPU's lanes.
        counts = [n for n in divisors(op.groups)[1:] if x.shape[3] // n >= 8 and n <= MAX_GROUPS]
        for count in counts[:-3:-1] or divisors(op.groups)[1:2]:
            yield f"{count} groups", partial(_by_group, node, count)


def _dense(op: Conv) -> Conv:
    outputs, rows, columns, inputs = op.weights.shape
    weights = np.zeros((outputs, rows, columns, op.groups, inputs), op.weights.dtype)
    weights[np.arange(outputs), :, :, np.arange(outputs) // (outputs // op.groups)] = op.weights
    return replace(op, weights=weights.reshape(outputs, rows, columns, -1), groups=1)


def _by_group(node: Node[Conv], count: int) -> Node:
    op, x = node.op, node.inputs[0]
    width = x.shape[3] // count
    parts = [
        _dense(op.select(outputs, op.groups // count))(ir.narrow(x, 3, index * width, width))
        for index, outputs in enumerate(np.split(np.arange(node.shape[3]), count))
    ]
    return ir.concat(parts, 3)


def _faster(node: Node[Conv], limits: Limits) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    n, height, width, outputs = node.shape
    pixels = n * height * width
    if op.is_pointwise:
        for shape in {"grid": grid(pixels), "row": (1, pixels)}.items():
            idle_lanes = n > 1 or height % 2 or width % 2
            if idle_lanes and (1, *shape[1]) != x.shape[:3] and max(shape[1]) <= limits.axis:
                yield shape[0], partial(_regridded, node, shape[1])
    elif height == 1 and width % 2 and op.columns.after + op.columns.stride < op.columns.extent:
        # One row is computed four pixels at a time only if its width is even.
        longer = replace(op.columns, after=op.columns.after + op.columns.stride)
        yield "even", lambda: ir.narrow(op.with_span(2, longer)(x), 2, 0, width)
    thin = x.shape[3] % limits.brick or outputs % limits.brick
    if thin and pixels >= 64 and min(x.shape[3], outputs) < 2 * limits.brick:
        factors = [2, 4, 8, 16] if min(x.shape[3], outputs) < 8 else [2, 4]
        for factor in factors:
            yield from _offer_fold(node, factor * op.columns.stride, factor)
        if op.columns.stride > 1:
            yield from _offer_fold(node, op.columns.stride, 1)
        if op.is_depthwise and x.shape[3] < 8:
            yield "dense", lambda: _dense(op)(x)


def _regridded(node: Node[Conv], pixels: tuple[int, int]) -> Node:
    return ir.reshape(node.op(ir.reshape(node.inputs[0], 1, *pixels, -1)), *node.shape)


def _within_limits(node: Node[Conv], limits: Limits) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    pixels = math.prod(node.shape[:3])
    if op.is_pointwise and max(x.shape[:3]) > limits.axis >= max(grid(pixels)):
        yield "grid", partial(_regridded, node, grid(pixels))
        return
    if node.shape[3] > limits.axis:
        yield "output halves", partial(_output_halves, node)
        return
    stride = op.columns.stride
    if stride > limits.stride or x.shape[2] > limits.axis:
        for factor in (1, 2, 4, 8):
            if factor * stride > 1 and (factor == 1 or node.shape[3] * factor <= 32):
                yield from _offer_fold(node, factor * stride, factor)
    if op.groups == 1 and op.rows.stride > limits.stride >= stride:
        yield "rows into channels", partial(_rows_into_channels, node)
    for axis in windows.AXES:
        span = op.span(axis)
        if span.dilation > limits.dilation:
            if span.dilation <= 16:
                yield f"stuffed axis {axis}", partial(_stuffed, node, axis, limits)
            if op.groups == 1 and span.kernel <= windows.MAX_TAPS:
                yield f"taps of axis {axis}", partial(_taps_into_channels, node, axis)
    steps_fit = max(op.rows.dilation, op.columns.dilation) <= limits.dilation
    if steps_fit and not windows.kernel_fits(op, limits):
        tall = op.rows.extent > min(limits.conv_height, op.columns.extent)
        yield from _offer_halves(node, 1 if tall else 2)
    elif x.shape[3] > limits.axis or not _weights_fit(op, limits):
        yield from _offer_halves(node, 3)


def _offer_fold(node: Node[Conv], inward: int, outward: int) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    columns = ceil_div(op.columns.extent + (outward - 1) * op.columns.stride, inward) + 1
    size = node.shape[3] * outward * op.rows.kernel * columns * x.shape[3] * inward
    needed = op.groups == 1 and outward == 1
    if needed or (size <= MAX_FOLDED_WEIGHTS and node.shape[2] >= 2 * outward):
        yield f"fold {inward} to {outward}", partial(_folded, node, inward, outward)


def _folded(node: Node[Conv], inward: int, outward: int) -> Node:
    """`inward` columns of the input become channels of one, and `outward` of the output.

    That fills the lanes of thin layers, and turns a stride of inward / outward into 1.
    """
    op, x = _dense(node.op), node.inputs[0]
    span, steps = op.columns, ceil_div(node.shape[2], outward)
    phase, tap = np.meshgrid(np.arange(outward), np.arange(span.kernel), indexing="ij")
    offset = phase * span.stride + tap * span.dilation
    x, rows_read = _uncropped(x, inward, span), x.shape[1]
    if x.shape[2] % inward:
        x = windows.padded(op, x, 2, ceil_div(span.before + x.shape[2], inward) * inward)
    else:
        offset -= span.before
    column, place = np.divmod(offset, inward)
    before, kernel = -int(column.min()), int(column.max() - column.min()) + 1
    outputs, rows, _, inputs = op.weights.shape
    weights = np.zeros((outward, outputs, rows, kernel, inward, inputs), op.weights.dtype)
    weights[phase, :, :, column + before, place] = op.weights.transpose(2, 0, 1, 3)[tap]
    width = x.shape[2] // inward
    after = max(steps + kernel - 1 - before - width, 0)
    op = replace(
        op.select(np.tile(np.arange(outputs), outward)),
        weights=weights.reshape(outward * outputs, rows, kernel, inward * inputs),
        columns=Span(kernel, 1, 1, before, after),
    )
    x = ir.narrow(ir.reshape(x, *x.shape[:2], width, -1), 1, 0, rows_read)
    y = _depthwise_if_diagonal(op)(x)
    return ir.narrow(ir.reshape(y, *node.shape[:2], -1, outputs), 2, 0, node.shape[2])


def _uncropped(x: Node, inward: int, span: Span) -> Node:
    """Columns that were cut off because no window reads them will do in place of padding."""
    cut = x.match(ir.Slice)
    if not cut or any(cut.op.start) or span.after:
        return x
    (whole,) = cut.inputs
    fills = whole.shape[2] == ceil_div(x.shape[2], inward) * inward
    return whole if fills and whole.shape[::3] == x.shape[::3] else x


def _depthwise_if_diagonal(op: Conv) -> Conv:
    outputs, *_, inputs = op.weights.shape
    if outputs != inputs:
        return op
    diagonal = np.moveaxis(op.weights.diagonal(0, 0, 3), 2, 0)[..., None]
    if np.count_nonzero(diagonal) < np.count_nonzero(op.weights):
        return op
    return replace(op, weights=diagonal, groups=outputs)


def _rows_into_channels(node: Node[Conv]) -> Node:
    """Each run of `stride` rows becomes the channels of one row."""
    op, span = node.op, node.op.rows
    stride, kernel = span.stride, ceil_div(span.extent, span.stride)
    x = windows.padded(op, node.inputs[0], 1, (node.shape[1] + kernel - 1) * stride)
    n, height, width, inputs = x.shape
    x = ir.transpose(ir.reshape(x, -1, stride, width, inputs), 0, 2, 1, 3)
    outputs, _, columns, _ = op.weights.shape
    weights = np.zeros((outputs, kernel * stride, columns, inputs), op.weights.dtype)
    weights[:, : span.extent : span.dilation] = op.weights
    weights = weights.reshape(outputs, kernel, stride, columns, inputs).transpose(0, 1, 3, 2, 4)
    op = replace(op, weights=weights.reshape(outputs, kernel, columns, -1), rows=Span(kernel))
    return op(ir.reshape(x, n, height // stride, width, -1))


def _stuffed(node: Node[Conv], axis: int, limits: Limits) -> Node:
    """Zero weights fill the gaps of a dilation."""
    op, span = node.op, node.op.span(axis)
    dilation = max(d for d in divisors(span.dilation) if d <= limits.dilation)
    gap = span.dilation // dilation
    kernel = (span.kernel - 1) * gap + 1
    weights = np.zeros(ir.resized(op.weights.shape, axis, kernel), op.weights.dtype)
    weights.swapaxes(0, axis)[::gap] = op.weights.swapaxes(0, axis)
    span = replace(span, kernel=kernel, dilation=dilation)
    return replace(op.with_span(axis, span), weights=weights)(*node.inputs)


def _taps_into_channels(node: Node[Conv], axis: int) -> Node:
    op = node.op
    weights = np.concatenate(np.split(op.weights, op.span(axis).kernel, axis), 3)
    return replace(op.with_span(axis, Span()), weights=weights)(
        ir.concat(windows.taps(node, axis), 3)
    )


def _output_halves(node: Node[Conv]) -> Node:
    op, x = node.op, node.inputs[0]
    parts = [
        op.select(half, len(half))(ir.take(x, 3, half)) if op.is_depthwise else op.select(half)(x)
        for half in np.array_split(np.arange(node.shape[3]), 2)
    ]
    return ir.concat(parts, 3)


def _offer_halves(node: Node[Conv], axis: int) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    magnitudes = np.abs(op.weights, dtype=np.int64).sum((1, 2, 3))
    largest = magnitudes * (255 if x.dtype is INT8 else 32768) + np.abs(op.bias)
    if largest.max() <= INT32.max or x.dtype is INT8:
        yield f"halves of axis {axis}", partial(_halves, node, axis)


def _halves(node: Node[Conv], axis: int) -> Node:
    """Two convolutions with half of the weights each, added in int32."""
    op, x = node.op, node.inputs[0]
    raw = replace(op, out=Requant.unit(INT32, bits=ir.conv_multiplier_bits(x.dtype)))
    if axis == 3:
        pieces = [(c, raw, ir.take(x, 3, c)) for c in np.array_split(np.arange(x.shape[3]), 2)]
    else:
        pieces = [
            (np.arange(half.start, half.stop), raw.with_span(axis, span), source)
            for half, span, source in windows.kernel_halves(node, axis)
        ]
    halves = [
        replace(part, weights=op.weights.take(chosen, axis), bias=op.bias * index)(source)
        for index, (chosen, part, source) in enumerate(pieces)
    ]
    return ir.Rescale(0, op.out)(ir.Add((1, 1), (0, 0), Requant.unit(INT32))(*halves))
