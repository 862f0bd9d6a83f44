"""Sums, means, extremes and their positions, variances and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.graph.model import aten
from ethosc.graph.qparams import INDEX, MASK, QParams
from ethosc.ir import INT8, INT16, INT32, Requant
from ethosc.lower.arithmetic import scaling, total, widen
from ethosc.lower.registry import Context, lowers
from ethosc.lower.tables import of_total
from ethosc.lower.value import Unsupported, Value

# A matrix that subtracts the mean has the count less one on its diagonal, which must fit int8.
MAX_CENTRING_MATRIX = 128
# That matrix is one operation in place of three, but it is read from flash, with ten bytes of bias
# and scale for each of its rows. It takes about this many rows of input to repay the reading.
MIN_CENTRING_ROWS = 16
# One level of an int8 score is so many steps of its key. Positions must stay under half of that.
_KEY_STEP = 128
_DIGIT = {INT8: 128, INT16: 4096}


def axes_of(x: Value, dims: Sequence[int] | int | None) -> tuple[int, ...]:
    """No dims means all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return tuple(sorted(dim % x.rank for dim in dims)) if x.rank else ()


def count_of(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


@lowers(aten.sum.dim_IntList, aten.mean.dim)
def sum_or_mean(ctx: Context, x: Value, dims: list[int] | None, keepdim: bool, **_: Any) -> Value:
    """Any axes and size. Summed exactly in int32, and rounded once."""
    if ctx.out == INDEX and x.quant != MASK:
        raise Unsupported("it casts floats to integers")
    axes = axes_of(x, dims)
    gain = 1 / count_of(x, axes) if ctx.op is aten.mean.dim else 1.0
    return total(x, axes, ctx.out, gain)[0].reshape(*ctx.shape)


@lowers(aten.amax.default, aten.amin.default)
def extreme(ctx: Context, x: Value, dims: list[int], keepdim: bool) -> Value:
    if ctx.op is aten.amin.default and ctx.limits.minimum:
        return x.moved(ir.Min(axes_of(x, dims))).reshape(*ctx.shape)
    greatest = ir.Max(axes_of(x, dims))
    if ctx.op is aten.amax.default:
        return x.moved(greatest).reshape(*ctx.shape)
    return x.moved(_reversed).moved(greatest).moved(_reversed).reshape(*ctx.shape)


def _reversed(x: ir.Node) -> ir.Node:
    """Level n becomes -1 - n. A negation would merge the two lowest levels."""
    if x.dtype is INT8:
        return ir.Mul((-1, 0), Requant.unit(INT8))(x, ir.scalar(-1, x))
    return ir.Add((1, -1), (0, 0), Requant.unit(x.dtype))(ir.scalar(-1, x), x)


@lowers(aten.argmax.default, aten.argmin.default)
def position_of_extreme(ctx: Context, x: Value, dim: int | None, keepdim: bool) -> Value:
    """Any depth; the first of equal levels wins. An int64 result is cast from int32 on the CPU."""
    if dim is None or not x.rank:
        x, dim = x.reshape(-1), 0
    scores = x.node if ctx.op is aten.argmax.default else _reversed(x.node)
    axis, length = dim % x.rank, x.shape[dim]
    if x.dtype is INT8 and length <= _KEY_STEP // 2:
        return Value(_position_by_key(scores, axis), INDEX).reshape(*ctx.shape)
    dtype = INT8 if x.dtype is INT8 and length <= _DIGIT[INT8] else INT16
    base, greatest = _DIGIT[dtype], ir.Max((axis,))
    positions = np.arange(length).reshape(ir.resized((1,) * x.rank, axis, length))
    best, index = greatest(scores), None
    # Digit by digit: the places still in the running score minus their digit, and the rest less.
    for power in reversed(range(math.ceil(math.log(max(length, 2), base) - 1e-12))):
        running = ir.Add((1, -1), (0, 0), Requant.of(base, 0, dtype))(scores, best)
        digits = ir.Const((-(positions // base**power % base)).astype(dtype.numpy))()
        scores = ir.Minimum()(running, digits)
        best = greatest(scores)
        digit: ir.Node = ir.Mul((0, 0), Requant.unit(INT32))(best, ir.scalar(-1, best))
        if index is not None:
            shifted = ir.ShiftLeft()(index, ir.scalar(base.bit_length() - 1, index))
            digit = ir.Add((1, 1), (0, 0), Requant.unit(INT32))(shifted, digit)
        index = digit
    assert index is not None
    return Value(index, INDEX).reshape(*ctx.shape)


def _position_by_key(scores: ir.Node, axis: int) -> ir.Node:
    """Each int8 score becomes an int16 key, with its position taken from the low bits.

    The greatest key rounds to the greatest score, and falls short of it by the position.
    """
    shape = ir.resized((1,) * scores.rank, axis, scores.shape[axis])
    positions = ir.Const(np.arange(scores.shape[axis], dtype=np.int8).reshape(shape))()
    gains, step = ir.add_gains(_KEY_STEP, -1, INT8)
    key = ir.Max((axis,))(ir.Add(gains, (0, 0), Requant.of(step, 0, INT16))(scores, positions))
    key = ir.reshape(key, -1)
    best = ir.Rescale(0, Requant.of(1 / _KEY_STEP, 0, INT8))(key)
    whole = ir.Mul((0, -1), Requant.unit(INT16))(best, ir.scalar(_KEY_STEP - 1, best))
    position = ir.Add((1, -1), (0, 0), Requant.unit(INT8))(whole, key)
    return ir.Rescale(0, Requant.unit(INT32))(position)


def centre(x: Value, axes: tuple[int, ...]) -> Value:
    """x less its mean, as int16."""
    count = count_of(x, axes)
    small = 1 < count <= MAX_CENTRING_MATRIX and x.node.size >= MIN_CENTRING_ROWS * count
    if x.dtype is INT8 and small and count in (x.shape[axis] for axis in axes):
        matrix = (count * np.eye(count) - 1).astype(np.int8)
        op = ir.Resample(
            max(axes, key=x.shape.__getitem__), matrix, 0, Requant.of(128 / count, 0, INT16)
        )
        return Value(op(x.node), x.quant.wide)
    wide = widen(x)
    mean = total(x, axes, wide.quant, 1 / count)[0]
    halving = 1 if x.dtype is INT8 else 2
    difference = ir.Add((1, -1), (0, 0), Requant.of(1 / halving, 0, INT16))(wide.node, mean.node)
    return Value(difference, QParams(wide.quant.scale * halving, 0, INT16))


def sum_of_squares(
    x: Value, axes: tuple[int, ...], out: QParams | None = None, gain: float = 1.0
) -> tuple[Value, int]:
    """As `total` returns it."""
    peak = x.quant.peak**2
    shift = max(math.ceil(math.log2(min(count_of(x, axes), 256) * (peak + 1) / 2**31)), 0)
    zero_point = x.quant.zero_point
    if x.dtype is INT16:
        shift = max(shift, 2)
    dtype = INT16 if peak <= INT16.max else INT32
    op = ir.Mul((zero_point, zero_point), Requant.of(2.0**-shift, 0, dtype))
    squares = Value(op(x.node, x.node), QParams(x.quant.scale**2 * 2**shift, 0, dtype))
    return total(squares, axes, out, gain, (peak >> shift) + 1)


def variance(x: Value, axes: tuple[int, ...], centred: Value) -> tuple[Value, int]:
    """The mean of the squares of `centred`, as `total` returns it.

    For int8, the mean square less the squared mean is exact enough, and its squares are narrower.
    """
    count = count_of(x, axes)
    if x.dtype is not INT8:
        return sum_of_squares(centred, axes, gain=1 / count)
    stored, unit = Value(x.node, QParams(1.0, 0, INT8)), 2.0**-14
    mean = total(stored, axes, QParams(unit / 2, 0, INT32), 1 / count)[0].node
    mean_square = sum_of_squares(stored, axes, QParams(unit, 0, INT32), 1 / count)[0].node
    squared = ir.Mul((0, 0), Requant.of(unit / 4, 0, INT32))(mean, mean)
    difference = ir.Add((1, -1), (0, 0), Requant.unit(INT32))(mean_square, squared)
    result = ir.Maximum()(difference, ir.scalar(0, difference))
    return Value(result, QParams(x.quant.scale**2 * unit, 0, INT32)), 1 << 28


@lowers(aten.var.correction, aten.std.correction)
def spread(
    ctx: Context, x: Value, dims: Any, *, correction: float | None = None, keepdim: bool = False
) -> Value:
    axes = axes_of(x, dims)
    freedom = count_of(x, axes) - (1 if correction is None else correction)
    if freedom <= 0:
        raise Unsupported("it has no degrees of freedom, so its result is not a number")
    result, most = variance(x, axes, centre(x, axes))
    step = result.quant.scale * count_of(x, axes) / freedom
    if ctx.op is aten.std.correction:
        unbiased = Value(result.node, QParams(step, 0, INT32))
        return of_total(unbiased, 0, most, np.sqrt, ctx.out).reshape(*ctx.shape)
    # Whatever is beyond the result's range would saturate it anyway.
    most = min(most, math.ceil(ctx.out.high / step) + 1)
    limited = ir.Minimum()(result.node, ir.scalar(most, result.node))
    return Value(ir.Rescale(0, scaling(step, most, ctx.out))(limited), ctx.out).reshape(*ctx.shape)


@lowers(aten.linalg_vector_norm.default)
def euclidean_norm(ctx: Context, x: Value, order: float, dims: Any, keepdim: bool) -> Value:
    squares, most = sum_of_squares(x, axes_of(x, dims))
    return of_total(squares, 0, most, np.sqrt, ctx.out).reshape(*ctx.shape)
