"""Forms that hold for any sliding window, convolution and max pool alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import Node, Span, Window
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms, native
from ethosc.transform.shapes import ceil_div, divisors

AXES = (1, 2)
MAX_PIECES = 64
MAX_TAPS = 8


def kernel_fits(op: Window, limits: Limits) -> bool:
    conv = isinstance(op, ir.Conv)
    height = limits.conv_height if conv else limits.pool_height
    area = limits.conv_area if conv else limits.pool_area
    return op.rows.extent <= height and op.rows.extent * op.columns.extent <= area


def dilation_fits(op: Window, axis: int, limits: Limits) -> bool:
    return op.span(axis).dilation <= (limits.dilation if isinstance(op, ir.Conv) else 1)


def geometry_fits(node: Node[Window], limits: Limits) -> bool:
    op, x = node.op, node.inputs[0]
    steps = all(op.span(a).stride <= limits.stride and dilation_fits(op, a, limits) for a in AXES)
    return steps and kernel_fits(op, limits) and max(*x.shape, *node.shape) <= limits.axis


def exact_span(node: Node[Window], axis: int) -> Span:
    """The span with no idle stride or dilation, and `after` just what the last step reads.

    That is negative where the last positions are never read.
    """
    span, steps = node.op.span(axis), node.shape[axis]
    stride, dilation = span.stride if steps > 1 else 1, span.dilation if span.kernel > 1 else 1
    after = span.reach(steps) - span.before - node.inputs[0].shape[axis]
    return Span(span.kernel, stride, dilation, span.before, after)


def is_exact(node: Node[Window]) -> bool:
    return all(exact_span(node, axis) == node.op.span(axis) for axis in AXES)


def padding_fits(span: Span, limits: Limits) -> bool:
    return max(span.before, span.after) <= min(span.extent - 1, limits.padding)


def is_ready(node: Node[Window], limits: Limits) -> bool:
    """Nothing about the window itself is left to mend."""
    padded = all(padding_fits(node.op.span(axis), limits) for axis in AXES)
    return is_exact(node) and geometry_fits(node, limits) and padded


def padded(op: Window, x: Node, axis: int, size: int) -> Node:
    """`x` with the window's padding written out, and then cut or padded to `size`."""
    before, value = op.span(axis).before, op.padding_value(x.dtype)
    after = size - before - x.shape[axis]
    if size <= before:
        return ir.narrow(ir.pad(x, axis, before, 0, value), axis, 0, size)
    return ir.pad(x, axis, before, after, value)


def unpadded(span: Span) -> Span:
    return replace(span, before=0, after=0)


@native(ir.MaxPool)
def max_pool_is_native(node: Node[ir.MaxPool], limits: Limits) -> bool:
    return is_ready(node, limits)


@forms(Window)
def window_forms(node: Node[Window], limits: Limits) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    if not is_exact(node):
        yield "exact", partial(_exact, node)
        return
    if geometry_fits(node, limits):
        if not is_ready(node, limits):
            yield "written padding", partial(_written_padding, node, limits)
        elif _is_line(node) and op.rows != op.columns and kernel_fits(op.transposed(), limits):
            yield "swapped", partial(swapped, node)
        return
    if not dilation_fits(op, 1, limits) and op.rows.stride == op.columns.stride == 1:
        yield "rows side by side", partial(_rows_side_by_side, node)
    wide_dilation = dilation_fits(op, 1, limits) and not dilation_fits(op, 2, limits)
    tall_kernel = not kernel_fits(op, limits) and kernel_fits(op.transposed(), limits)
    # Each of these must be mended on the other axis, so both at once would swap for ever.
    swap_for_dilation = wide_dilation and op.rows.stride == op.columns.stride == 1
    if swap_for_dilation or (tall_kernel and dilation_fits(op, 1, limits)):
        yield "swapped", partial(swapped, node)
    dense_conv = isinstance(op, ir.Conv) and op.groups == 1
    dilations_fit = all(dilation_fits(op, axis, limits) for axis in AXES)
    for axis in AXES:
        span, steps = op.span(axis), node.shape[axis]
        if span.stride > limits.stride and not dense_conv:
            if steps <= MAX_PIECES:
                yield f"each step of axis {axis}", partial(_in_pieces, node, axis, 1)
            stride = max(d for d in divisors(span.stride) if d <= limits.stride)
            yield f"subsampled axis {axis}", partial(_subsampled, node, axis, stride)
        elif 1 < span.stride <= limits.stride and not dilations_fit:
            yield f"subsampled axis {axis}", partial(_subsampled, node, axis, 1)
        if max(x.shape[axis], steps) > limits.axis and span.extent < limits.axis:
            count = (limits.axis - span.extent) // span.stride + 1
            yield f"pieces of axis {axis}", partial(_in_pieces, node, axis, count)


def _is_line(node: Node[Window]) -> bool:
    """One-dimensional data can run down the rows or along the columns, for free."""
    x = node.inputs[0]
    return (x.shape[1] == 1) != (x.shape[2] == 1) and 1 in node.shape[1:3] and x.size > 256


def _exact(node: Node[Window]) -> Node:
    op, x = node.op, node.inputs[0]
    for axis in AXES:
        span = exact_span(node, axis)
        if x.shape[axis] + span.after < 1:
            x, span = padded(op, x, axis, span.reach(node.shape[axis])), unpadded(span)
        x = ir.pad(x, axis, 0, min(span.after, 0), 0)
        op = op.with_span(axis, replace(span, after=max(span.after, 0)))
    return op(x)


def _written_padding(node: Node[Window], limits: Limits) -> Node:
    op, x = node.op, node.inputs[0]
    for axis in AXES:
        if not padding_fits(span := op.span(axis), limits):
            x = padded(op, x, axis, span.reach(node.shape[axis]))
            op = op.with_span(axis, unpadded(span))
    return op(x)


def swapped(node: Node[Window]) -> Node:
    """The same result, computed with rows and columns exchanged."""
    swap = 0, 2, 1, 3
    return ir.transpose(node.op.transposed()(ir.transpose(node.inputs[0], *swap)), *swap)


def _rows_side_by_side(node: Node[Window]) -> Node:
    """With d rows laid side by side as one, a dilation of d is none."""
    op, x = node.op, node.inputs[0]
    rows, columns, d = op.rows, op.columns, op.rows.dilation
    # Neighbouring rows share the padding between them.
    gap = max(columns.before, columns.after, node.shape[2] - x.shape[2])
    x = ir.pad(x, 2, 0, gap, op.padding_value(x.dtype))
    steps = ceil_div(node.shape[1], d)
    before = rows.before // d
    if rows.before % d:
        x, before = padded(op, x, 1, (steps + rows.kernel - 1) * d), 0
    x = ir.pad(x, 1, 0, -x.shape[1] % d, op.padding_value(x.dtype))
    n, height, width, c = x.shape
    after = max(steps + rows.kernel - 1 - before - height // d, 0)
    op = op.with_span(1, Span(rows.kernel, 1, 1, before, after))
    op = op.with_span(2, replace(columns, after=max(columns.extent - 1 - columns.before, 0)))
    y = op(ir.reshape(x, n, height // d, d * width, c))
    y = ir.reshape(ir.narrow(y, 2, 0, d * width), n, -1, width, node.shape[3])
    return ir.narrow(ir.narrow(y, 1, 0, node.shape[1]), 2, 0, node.shape[2])


def _subsampled(node: Node[Window], axis: int, stride: int) -> Node:
    span = node.op.span(axis)
    dense = node.op.with_span(axis, replace(span, stride=stride))(*node.inputs)
    return ir.take(dense, axis, np.arange(node.shape[axis]) * (span.stride // stride))


def _in_pieces(node: Node[Window], axis: int, count: int) -> Node:
    """`count` steps at a time, each from its own slice."""
    span, steps = node.op.span(axis), node.shape[axis]
    x = padded(node.op, node.inputs[0], axis, span.reach(steps))
    op = node.op.with_span(axis, unpadded(span))
    pieces = [
        op(ir.narrow(x, axis, first * span.stride, span.reach(min(count, steps - first))))
        for first in range(0, steps, count)
    ]
    return ir.concat(pieces, axis)


def taps(node: Node[Window], axis: int) -> list[Node]:
    """What each place in the kernel reads, along one axis."""
    span, steps = node.op.span(axis), node.shape[axis]
    x = padded(node.op, node.inputs[0], axis, span.reach(steps))
    starts = np.arange(steps) * span.stride
    return [ir.take(x, axis, starts + tap * span.dilation) for tap in range(span.kernel)]


def kernel_halves(node: Node[Window], axis: int) -> Iterator[tuple[slice, Span, Node]]:
    """Each half of the kernel along an axis: its taps, its span, and the input that it reads."""
    span, steps = node.op.span(axis), node.shape[axis]
    x = padded(node.op, node.inputs[0], axis, span.reach(steps))
    for half in slice(0, span.kernel // 2), slice(span.kernel // 2, span.kernel):
        part = Span(half.stop - half.start, span.stride, span.dilation)
        yield half, part, ir.narrow(x, axis, half.start * span.dilation, part.reach(steps))


@forms(ir.MaxPool)
def max_pool_forms(node: Node[ir.MaxPool], limits: Limits) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    if not is_exact(node):
        return
    fits = geometry_fits(node, limits)
    if Span() not in (op.rows, op.columns):
        if not fits or op.rows.kernel * op.columns.kernel > 9:
            yield "separated", lambda: op.with_span(1, Span())(op.with_span(2, Span())(x))
        return
    axis = 2 if op.rows == Span() else 1
    span = op.span(axis)
    if fits:
        return
    if span.stride >= span.kernel and span.dilation == 1:
        yield "tiles", partial(_tiles, node, axis)
    if span.kernel <= MAX_TAPS:
        yield "taps", lambda: functools.reduce(ir.Maximum(), taps(node, axis))
    elif not kernel_fits(op, limits):
        halves = kernel_halves(node, axis)
        yield "halves", lambda: ir.Maximum()(*(op.with_span(axis, s)(y) for _, s, y in halves))


def _tiles(node: Node[ir.MaxPool], axis: int) -> Node:
    """Windows that do not overlap are a reduction over a new axis."""
    span, steps = node.op.span(axis), node.shape[axis]
    x = padded(node.op, node.inputs[0], axis, steps * span.stride)
    x = ir.reshape(x, math.prod(x.shape[:axis]) * steps, span.stride, -1)
    return ir.reshape(ir.Max((1,))(ir.narrow(x, 1, 0, span.kernel)), *node.shape)
