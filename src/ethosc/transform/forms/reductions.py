"""Forms of sums and extremes over any axes.

The NPU sums along channels, or slides a window over pixels. It is quick only with many pixels
and channels in flight, so a long reduction is done in stages.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, INT16, INT32, Node, Reduce, Requant, Span
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms
from ethosc.transform.shapes import ceil_div, grid, merge_runs, nearest_divisor

# So many rows keep the NPU busy in a sum along channels.
BUSY_ROWS = 16
MAX_HALVED = 256


@forms(Reduce)
def reduce_forms(node: Node[Reduce], limits: Limits) -> Iterator[Form]:
    op, x = node.op, node.inputs[0]
    runs = merge_runs(x.shape, [axis in op.axes for axis in range(x.rank)])
    shape = tuple(size for size, _ in runs)
    axes = tuple(axis for axis, (_, reduced) in enumerate(runs) if reduced)
    if not axes:
        offers: Iterator[Form] = iter([("nothing to reduce", partial(_finish, op, x))])
    elif len(axes) > 1:
        offers = _several_axes(op, ir.reshape(x, *shape), axes)
    else:
        offers = _one_axis(op, ir.reshape(x, *ir.around(shape, axes[0])), limits)
    for name, build in offers:
        yield name, lambda build=build: ir.reshape(build(), *node.shape)  # type: ignore[misc]


def _finish(op: Reduce, total: Node) -> Node:
    """What is left of `op` once everything is reduced."""
    if not isinstance(op, ir.Sum):
        return total
    total = ir.reshape(total, -1)
    if op.offset:
        wide = total if total.dtype is INT32 else ir.Rescale(0, Requant.unit(INT32))(total)
        total = ir.Add((1, 1), (0, 0), Requant.unit(INT32))(wide, ir.scalar(op.offset, wide))
    return ir.Rescale(0, op.out)(total)


def _stage(op: Reduce, x: Node, axis: int) -> Node:
    """A part of `op`'s work, with nothing rounded."""
    if not isinstance(op, ir.Sum):
        return replace(op, axes=(axis,))(x)
    small = x.dtype is INT8 and x.shape[axis] <= 256
    return ir.Sum((axis,), 0, Requant.unit(INT16 if small else INT32))(x)


def _in_turn(op: Reduce, x: Node, first: int, *rest: int) -> Node:
    return replace(op, axes=rest)(_stage(op, x, first))


def _several_axes(op: Reduce, x: Node, axes: tuple[int, ...]) -> Iterator[Form]:
    for first in sorted(axes, key=lambda axis: -x.shape[axis])[:2]:
        yield f"axis {first} first", partial(_in_turn, op, x, first, *sorted(set(axes) - {first}))


def _one_axis(op: Reduce, x: Node, limits: Limits) -> Iterator[Form]:
    outer, length, inner = x.shape
    is_sum = isinstance(op, ir.Sum)
    tall = limits.conv_height if is_sum else limits.pool_height
    if is_sum and inner == 1:
        assert isinstance(op, ir.Sum)
        if length > limits.axis or (outer < BUSY_ROWS and length >= 256):
            for rows in BUSY_ROWS, 4 * BUSY_ROWS:
                count = max(rows / outer, 2, 2 * length / limits.axis)
                yield from _staged(op, x, count, inner_first=True)
        if length <= limits.axis:
            yield "channels", partial(_along_channels, op, x)
        if x.dtype is not INT32 and length <= limits.conv_area and outer > 1:
            yield "convolution", partial(_window, op, ir.reshape(x, 1, *grid(outer), length), None)
        return
    if x.dtype is not INT32:
        if outer == 1 and length <= tall and inner > 1:
            lanes = max((n for n in (8, 16) if inner % n == 0), default=nearest_divisor(inner, 16))
            yield "down rows", partial(_window, op, ir.reshape(x, 1, length, -1, lanes), 1)
        if length <= limits.conv_area:
            yield "along rows", partial(_window, op, ir.reshape(x, 1, *x.shape), 2)
        if length > 32:
            if outer == 1 or inner < limits.brick:
                lanes = limits.brick // math.gcd(inner, limits.brick)
                wanted = min(tall, length / 4) if outer == 1 else length / lanes
                yield from _staged(op, x, wanted, inner_first=False)
            if inner > 1 or length > limits.conv_area:
                yield from _staged(op, x, max(4, length / 64), inner_first=True)
    if is_sum:
        # A window whose channels fill the lanes is done before a transposition would be.
        has_window = x.dtype is not INT32 and length <= limits.conv_area
        if limits.transpose or inner < limits.brick or not has_window:
            yield "moved last", lambda: replace(op, axes=(2,))(ir.transpose(x, 0, 2, 1))
    elif outer > 1 and inner < limits.brick:
        yield "moved first", lambda: replace(op, axes=(0,))(ir.transpose(x, 1, 0, 2))
        if inner == 1 and outer >= BUSY_ROWS and length <= MAX_HALVED:
            yield "halves", partial(_by_halves, op, x)


def _by_halves(op: Reduce, x: Node) -> Node:
    """A pool over channels uses one lane of the NPU. Comparing two runs of them uses all.

    The runs overlap if the length is odd, which does no harm to an extreme.
    """
    source = ir.past_reshape(x)
    as_stored = source.rank == 4 and source.shape[::3] == (1, x.shape[1])
    x = source if as_stored else ir.reshape(x, 1, 1, *x.shape[:2])
    while (length := x.shape[3]) > 1:
        half = ceil_div(length, 2)
        x = _pairwise(op)(ir.narrow(x, 3, 0, half), ir.narrow(x, 3, length - half, half))
    return x


def _pairwise(op: Reduce) -> ir.Binary:
    if isinstance(op, ir.Sum):
        return ir.Add((1, 1), (0, 0), Requant.unit(INT32))
    return ir.Minimum() if isinstance(op, ir.Min) else ir.Maximum()


def _staged(op: Reduce, x: Node, wanted: float, *, inner_first: bool) -> Iterator[Form]:
    """Views the axis as (count, rest) with about the wanted count, and reduces each in turn."""
    outer, length, inner = x.shape
    count = nearest_divisor(length, wanted)
    order = (2, 1) if inner_first else (1, 2)
    if 1 < count < length and wanted / 32 <= count <= wanted * 32:
        split = ir.reshape(x, outer, count, -1, inner)
        yield f"{count} parts {order}", partial(_in_turn, op, split, *order)
    if not wanted / 2 <= count <= wanted * 2 and length > 256 and 1 < round(wanted) < length:
        yield f"{round(wanted)} parts and a rest", partial(_with_rest, op, x, round(wanted), order)


def _with_rest(op: Reduce, x: Node, count: int, order: tuple[int, int]) -> Node:
    outer, length, inner = x.shape
    even = length - length % count
    whole = replace(op, offset=0, out=Requant.unit(INT32)) if isinstance(op, ir.Sum) else op
    main = _in_turn(whole, ir.reshape(ir.narrow(x, 1, 0, even), outer, count, -1, inner), *order)
    rest = replace(whole, axes=(1,))(ir.narrow(x, 1, even, length - even))
    return _finish(op, _pairwise(op)(ir.reshape(main, -1), ir.reshape(rest, -1)))


def _along_channels(op: ir.Sum, x: Node) -> Node:
    x = ir.reshape(x, 1, *grid(x.shape[0]), x.shape[1])
    if op.offset:
        return _finish(op, ir.SumChannels(Requant.unit(INT32))(x))
    return ir.SumChannels(op.out)(x)


def _window(op: Reduce, x: Node, axis: int | None) -> Node:
    """One window over all of an axis of NHWC, or for None a sum of each pixel's channels."""
    rows, columns = (Span(x.shape[a] if a == axis else 1) for a in (1, 2))
    if isinstance(op, ir.Min) and axis:
        return ir.MinAlong(axis)(x)
    if not isinstance(op, ir.Sum):
        return ir.MaxPool(rows, columns)(x)
    outputs, inputs = (1, x.shape[3]) if axis is None else (x.shape[3], 1)
    weights = np.ones((outputs, rows.kernel, columns.kernel, inputs), np.int8)
    conv = ir.Conv(rows, columns, weights, np.full(outputs, op.offset), outputs, 0, op.out)
    if x.dtype is INT8:
        return conv(x)
    bits = ir.conv_multiplier_bits(x.dtype)
    return ir.Rescale(0, op.out)(replace(conv, out=Requant.unit(INT32, bits=bits))(x))
