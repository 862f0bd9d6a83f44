"""Gathers and scatters at indices that may be known only at run time.

The U85 has DMA transfers for these. Other chips compare each index with every position to make a
mask. They then keep or drop each element with a minimum and a maximum, which is exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.graph.model import aten
from ethosc.graph.qparams import INDEX, MASK
from ethosc.ir import INT8, INT16, INT32, DType, Node, Requant, Shape
from ethosc.lower.arithmetic import convert
from ethosc.lower.integers import as_int32, between, plus, times
from ethosc.lower.registry import Context, lowers
from ethosc.lower.rules.movement import rearrange
from ethosc.lower.tables import levels
from ethosc.lower.value import Unsupported, Value

# Limits for chips that use masks. There, each index costs a pass over the whole tensor, and the
# writes happen one after another.
MAX_MASKED_ELEMENTS = 1 << 20
MAX_MASKED_WRITES = 64
# Rows shorter than this are not worth one DMA transfer each.
MIN_ROW = 8


@lowers(aten.embedding.default)
def embedding(ctx: Context, table: Value | np.ndarray, indices: Any, *_: Any) -> Value:
    """int64 indices are cast to int32 on the CPU. Computed indices need a U85."""
    table = _stored(ctx, table)
    if not isinstance(indices, Value):
        return index_select(ctx, table, 0, indices)
    if not ctx.limits.gather:
        raise Unsupported("this chip cannot gather")
    places = _valid(indices, table.shape[0], wraps=True)
    return table.moved(ir.Gather(), ir.reshape(places, -1)).reshape(*ctx.shape)


@lowers(aten.index_select.default)
def index_select(ctx: Context, x: Value | np.ndarray, dim: int, indices: Any) -> Value:
    x = _stored(ctx, x)
    x = x.reshape(*x.shape or (1,))
    dim %= x.rank
    if not isinstance(indices, Value):
        return x.moved(ir.take, dim, indices.ravel()).reshape(*ctx.shape)
    return _read(ctx, x, dim, _along(_valid(indices, x.shape[dim]), x.rank, dim))


@lowers(aten.gather.default)
def gather(ctx: Context, x: Any, dim: int, indices: Any, **kwargs: Any) -> Value:
    if not isinstance(indices, Value):
        return rearrange(ctx, x, dim, indices, **kwargs)
    x, shape = _stored(ctx, x), indices.shape or (1,)
    x = x.reshape(*x.shape or (1,))
    dim %= x.rank
    for axis, size in enumerate(shape):
        x = x if axis == dim else x.moved(ir.narrow, axis, 0, size)
    return _read(
        ctx, x, dim, _valid(_unrepeated(ir.reshape(indices.node, *shape), dim), x.shape[dim])
    )


@lowers(aten.index.Tensor, aten.take.default)
def index(ctx: Context, x: Any, indices: Any) -> Value:
    """A boolean mask that is used as an index must be constant."""
    given = [indices] if ctx.op is aten.take.default else indices
    if not any(isinstance(each, Value) for each in given):
        return rearrange(ctx, x, indices)
    x = _stored(ctx, x)
    x = x.reshape(-1) if ctx.op is aten.take.default else x
    merged, axis, _, places = _merged(x, given)
    return _read(ctx, merged, axis, _along(places, merged.rank, axis))


@lowers(aten.index_copy.default)
def index_copy(ctx: Context, old: Any, dim: int, indices: Value, new: Any) -> Value:
    """If an index repeats, the last write wins.
    On the U55 and U65, at most 64 indices may be computed."""
    old, new = _alike(ctx, old, new)
    old = old.reshape(*old.shape or (1,))
    dim %= old.rank
    places = _along(_valid(indices, old.shape[dim]), old.rank, dim)
    new = new.reshape(*ir.resized(old.shape, dim, -1))
    return _write(ctx, old, dim, places, new).reshape(*ctx.shape)


@lowers(aten.scatter.src)
def scatter(ctx: Context, old: Any, dim: int, indices: Value, new: Any) -> Value:
    """On the U55 and U65, at most 64 indices along the axis may be computed."""
    old, new = (x.reshape(*x.shape or (1,)) for x in _alike(ctx, old, new))
    shape = indices.shape or (1,)
    dim %= old.rank
    if ir.resized(shape, dim) != ir.resized(old.shape, dim):
        raise Unsupported("its indices do not cover the other axes")
    for axis, size in enumerate(shape):
        new = new.moved(ir.narrow, axis, 0, size)
    places = _valid(_unrepeated(ir.reshape(indices.node, *shape), dim), old.shape[dim])
    return _write(ctx, old, dim, places, new).reshape(*ctx.shape)


@lowers(aten.index_put.default)
def index_put(ctx: Context, old: Any, indices: list[Any], new: Any, accumulate: bool) -> Value:
    """Accumulating needs constant indices. A computed mask can only write a single number.
    On the U55 and U65, at most 64 indices may be computed."""
    if accumulate:
        raise Unsupported("it accumulates at positions that are computed at run time")
    old, new = _alike(ctx, old, new)
    merged, axis, order, places = _merged(old, indices)
    shape = ir.resized(merged.shape, axis, *places.shape)
    new = new.reshape(*((1,) * len(shape) + new.shape)[new.rank :])
    for repeated, size in enumerate(shape):
        new = new if new.shape[repeated] == size else new.moved(ir.take, repeated, [0] * size)
    new = new.reshape(*ir.resized(merged.shape, axis, -1))
    result = _write(ctx, merged, axis, _along(places, merged.rank, axis), new)
    return result.reshape(*(old.shape[a] for a in order)).moved(ir.transpose, *np.argsort(order))


def _stored(ctx: Context, x: Value | np.ndarray) -> Value:
    return x if isinstance(x, Value) else Value.constant(_fitting(ctx, x), ctx.out)


def _fitting(ctx: Context, x: np.ndarray) -> np.ndarray:
    return as_int32(x).op.value if ctx.out == INDEX else x


def _alike(ctx: Context, old: Any, new: Any) -> tuple[Value, Value]:
    if isinstance(old, Value) and isinstance(new, Value) and old.quant == new.quant:
        return old, new
    return convert(_stored(ctx, old), ctx.out), convert(_stored(ctx, new), ctx.out)


def _valid(indices: Any, size: int, *, wraps: bool = False) -> Node:
    """Clamps indices to [0, size), since the NPU cannot raise an error for one out of bounds.

    With `wraps`, a negative index first counts from the end.
    """
    if not isinstance(indices, Value | Node):
        return as_int32(indices % size)
    if wraps:
        indices = plus(indices, times(between(indices, -1, 0), size), -1)
    return between(indices, 0, size - 1)


def _along(places: Node, rank: int, axis: int) -> Node:
    return ir.reshape(places, *ir.resized((1,) * rank, axis, -1))


def _unrepeated(places: Node, axis: int) -> Node:
    """Undoes any expansion of the indices along other axes, so that each selects a whole row."""
    while (
        (take := places.match(ir.Take))
        and take.op.axis != axis
        and take.inputs[0].shape[take.op.axis] == 1
    ):
        places = take.inputs[0]
    return places


def _merged(x: Value, indices: Sequence[Any]) -> tuple[Value, int, list[int], Node]:
    """Merges the indexed axes of x into one, placed where PyTorch puts them in the result.

    Returns the merged tensor, the merged axis, the permutation that was applied to x's axes, and
    the flat indices along the merged axis.
    """
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    for each in map(indices.__getitem__, axes):
        if each.quant == MASK if isinstance(each, Value) else each.dtype.kind in "bu":
            raise Unsupported("the size of its result depends on a mask")
    front = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    order = [axis for axis in range(x.rank) if axis not in axes]
    sizes = [x.shape[axis] for axis in order]
    order[front:front] = axes
    places = None
    for axis in axes:
        more = _valid(indices[axis], x.shape[axis], wraps=True)
        places = more if places is None else plus(times(places, x.shape[axis]), more)
    assert places is not None
    merged = x.moved(ir.transpose, *order).reshape(*sizes[:front], -1, *sizes[front:])
    return merged, front, order, places


def _row_numbers(shape: Shape, axis: int, places: Node) -> tuple[Node, int]:
    """Converts indices to row numbers, and returns those with the length of a row.

    A row is made of the trailing axes along which the indices do not vary.
    """
    lead = max([axis, *(a for a, size in enumerate(places.shape) if size > 1)]) + 1
    numbers = np.arange(math.prod(shape[:lead])).reshape(shape[:lead]).take([0], axis)
    places = times(ir.reshape(places, *places.shape[:lead]), math.prod(shape[axis + 1 : lead]))
    places = plus(places, numbers) if numbers.size > 1 else places
    return ir.reshape(places, -1), math.prod(shape[lead:])


def _read(ctx: Context, x: Value, axis: int, places: Node) -> Value:
    """Gathers along `axis`.

    `places` has x's rank, with size 1 on the axes that it broadcasts over.
    """
    shape = ir.resized(x.shape, axis, places.shape[axis])
    if not ctx.limits.gather:
        _require_maskable(x, places.shape[axis], MAX_MASKED_ELEMENTS // x.node.size)
        wanted = ir.reshape(places, *ir.resized(places.shape, axis, 1, places.shape[axis]))
        masks, _ = _masks(wanted, axis, x.shape[axis], x.dtype)
        kept = ir.Minimum()(ir.reshape(x.node, *ir.resized(x.shape, axis, -1, 1)), masks)
        return Value(ir.Max((axis,))(kept), x.quant).reshape(*ctx.shape)
    if axis and places.size == places.shape[axis] and math.prod(shape[axis + 1 :]) < MIN_ROW:
        first, moved = x.move_axis(axis, 0), ir.move_axis(places, axis, 0)
        result = _read(replace(ctx, shape=(shape[axis], *first.shape[1:])), first, 0, moved)
        return result.move_axis(0, axis).reshape(*ctx.shape)
    rows, length = _row_numbers(x.shape, axis, places)
    return x.reshape(-1, length).moved(ir.Gather(), rows).reshape(*ctx.shape)


def _write(ctx: Context, old: Value, axis: int, places: Node, new: Value) -> Value:
    """Scatters along `axis`. `places` is as for `_read`, and `new` has the shape of its result."""
    if ctx.limits.gather:
        rows, length = _row_numbers(old.shape, axis, places)
        written = ir.reshape(new.node, -1, length)
        return old.reshape(-1, length).moved(ir.Scatter(), rows, written).reshape(*old.shape)
    _require_maskable(old, places.shape[axis], MAX_MASKED_WRITES)
    result = old.node
    for turn in range(places.shape[axis]):
        put, keep = _masks(ir.narrow(places, axis, turn, 1), axis, old.shape[axis], old.dtype)
        row = ir.Minimum()(ir.narrow(new.node, axis, turn, 1), put)
        result = ir.Maximum()(ir.Minimum()(result, keep), row)
    return Value(result, old.quant)


def _require_maskable(x: Value, count: int, most: int) -> None:
    if x.dtype is INT32:
        raise Unsupported("this chip cannot move int32 elements by run-time positions")
    if count > most:
        raise Unsupported(
            f"this chip has no gather or scatter, and masks for {count:,} positions among "
            f"{x.node.size:,} elements would be slower than the CPU"
        )


def _masks(places: Node, axis: int, size: int, dtype: DType) -> tuple[Node, Node]:
    """Returns a mask and its inverse.

    The mask holds the type's maximum at the indexed positions along `axis`, and its minimum
    elsewhere.
    """
    distance = plus(
        places, np.arange(size).reshape(ir.resized((1,) * places.rank, axis, size)), -1, INT8
    )

    def mask(high: np.ndarray) -> Node:
        narrow = ir.Table(np.where(high, INT8.max, INT8.min).astype(np.int8))(distance)
        return narrow if dtype is INT8 else ir.Rescale(0, Requant.of(512, 0, INT16))(narrow)

    return mask(levels(INT8) == 0), mask(levels(INT8) != 0)
