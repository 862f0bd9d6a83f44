"""Real arithmetic on quantized tensors: the building blocks of the lowering rules."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ethosc import ir
from ethosc.graph.qparams import QParams
from ethosc.graph.weights import Weights
from ethosc.ir import INT8, INT16, INT32, DType, Requant, Span
from ethosc.lower.value import Unsupported, Value

Operand = Value | np.ndarray | float
# A depthwise convolution adds a per-channel constant exactly, and faster than an elementwise ADD.
# But it reads ten bytes per channel from flash instead of one, so it needs this many pixels to pay.
DEPTHWISE_PIXELS = 16


def scaling(step: ArrayLike, peak: ArrayLike, out: QParams, bits: int = 31) -> Requant:
    """The requantization to `out` of integers with scale `step` and magnitude at most `peak`."""
    ratio = np.asarray(step) / out.scale
    if np.max(ratio * np.maximum(peak, 1)) >= 2**29 or ratio.max() >= 2 ** (bits - 2):
        raise Unsupported("its output range is too small relative to its input range")
    return Requant.of(ratio, out.zero_point, out.dtype, bits)


def convert(x: Value, out: QParams) -> Value:
    if x.quant == out:
        return x
    return Value(
        ir.Rescale(x.quant.zero_point, scaling(x.quant.scale, x.quant.peak, out))(x.node), out
    )


def widen(x: Value) -> Value:
    return convert(x, x.quant.wide)


def negate(x: Value) -> Value:
    """Negates x exactly. In int8, the stored value n becomes -1 - n, so -128 cannot overflow."""
    zero_point = -1 if x.dtype is INT8 else 0
    node = ir.Mul((zero_point, 0), Requant.unit(x.dtype))(x.node, ir.scalar(-1, x.node))
    return Value(node, QParams(x.quant.scale, zero_point - x.quant.zero_point, x.dtype))


def constant(real: ArrayLike, dtype: DType) -> Value:
    values = np.asarray(real, np.float64)
    if not np.isfinite(values).all():
        raise Unsupported("its constant is not finite")
    return Value.constant(values, QParams.covering(values.min(), values.max(), dtype))


def same_rank(*operands: Value) -> list[Value]:
    rank = max(x.rank for x in operands)
    return [x.reshape(*[1] * (rank - x.rank), *x.shape) for x in operands]


def operands(a: Operand, b: Operand, out: DType = INT8) -> list[Value]:
    """Converts both operands to `Value`s of the same rank and type.

    If `out` is int16 and one operand is a constant, both become int16.
    """
    dtypes = [x.dtype if isinstance(x, Value) else out for x in (a, b)]
    dtype = INT8 if dtypes == [INT8, INT8] else INT16
    values = (x if isinstance(x, Value) else constant(x, dtype) for x in (a, b))
    return same_rank(*(x if dtype is INT8 else widen(x) for x in values))


def add(a: Operand, b: Operand, out: QParams, alpha: float = 1.0) -> Value:
    """a + alpha * b"""
    if not isinstance(b, Value):
        b, alpha = np.asarray(alpha * b), 1.0
    elif not alpha:
        b, alpha = np.zeros(b.shape), 1.0
    # A constant beyond this bound saturates the result whatever the other operand is, so it is
    # clipped to the bound. Attention masks hold such constants.
    reach = sum(x.quant.peak * x.quant.scale for x in (a, b) if isinstance(x, Value))
    reach = reach * max(abs(alpha), 1) + out.peak * out.scale
    a, b = (x if isinstance(x, Value) else np.clip(x, -reach, reach) for x in (a, b))
    first, second = operands(a, b, out.dtype)
    p, q = first.quant, second.quant
    gains, step = ir.add_gains(p.scale, alpha * q.scale, p.dtype)
    peak = p.peak * gains[0] + q.peak * abs(gains[1])
    op = ir.Add(gains, (p.zero_point, q.zero_point), scaling(step, peak, out))
    return Value(op(first.node, second.node), out)


def multiply(a: Operand, b: Operand, out: QParams) -> Value:
    first, second = operands(a, b, out.dtype)
    p, q = first.quant, second.quant
    op = ir.Mul((p.zero_point, q.zero_point), scaling(p.scale * q.scale, p.peak * q.peak, out))
    return Value(op(first.node, second.node), out)


def nearest_weights(real: np.ndarray, bias: np.ndarray | None = None) -> Weights:
    if not np.isfinite(real).all() or (bias is not None and not np.isfinite(bias).all()):
        raise Unsupported("its weights are not all finite")
    return Weights.nearest(real, bias)


def weigh(x: QParams, weights: Weights, out: QParams) -> tuple[np.ndarray, np.ndarray, Requant]:
    """Integer weights, biases and requantization for a layer. Axis 0 is the output channel."""
    bias = np.zeros(len(weights.steps)) if weights.bias is None else weights.bias.astype(np.float64)
    # The bias is stored at the accumulator's scale. That scale must be fine enough to keep the bias
    # precise, and coarse enough that the bias does not overflow.
    coarsest = np.where(bias != 0, out.scale / x.scale / 16, np.inf)
    finest = np.abs(bias) / x.scale / 2 ** (30 if x.dtype is INT8 else 38)
    weights = weights.with_steps_between(finest, coarsest)
    levels, steps = weights.levels, weights.steps
    offsets = np.rint(bias / (steps * x.scale)).astype(np.int64)
    peak = np.abs(levels.reshape(len(levels), -1), dtype=np.int64).sum(1) * x.peak + np.abs(offsets)
    steps = np.where(peak > 0, steps * x.scale, out.scale)
    return levels, offsets, scaling(steps, peak, out, ir.conv_multiplier_bits(x.dtype))


def affine(x: Value, scale: ArrayLike, shift: ArrayLike, out: QParams) -> Value:
    """x * scale + shift, for constants that broadcast."""
    gain, offset = np.broadcast_arrays(scale, shift)
    sizes = (1,) * (x.rank - gain.ndim) + gain.shape
    per_channel = len(sizes) == x.rank > 0 and gain.size in sizes and np.isfinite(offset).all()
    axis = max((i for i, size in enumerate(sizes) if size == gain.size), default=0)
    is_scaled, is_shifted = np.any(gain != 1), np.any(offset != 0)
    pays = is_scaled or x.node.size >= DEPTHWISE_PIXELS * gain.size
    if per_channel and x.shape[axis] == gain.size > 1 and pays:
        rows = x.move_axis(axis, -1)
        rounded = nearest_weights(gain.reshape(-1, 1, 1, 1), offset.ravel())
        weights, bias, requant = weigh(x.quant, rounded, out)
        op = ir.Conv(Span(), Span(), weights, bias, gain.size, x.quant.zero_point, requant)
        result = Value(op(ir.reshape(rows.node, 1, 1, -1, gain.size)), out)
        return result.reshape(*rows.shape).move_axis(-1, axis)
    if is_scaled and not is_shifted:
        return multiply(x, np.asarray(scale), out)
    if is_scaled:
        reach = x.quant.peak * x.quant.scale * np.abs(gain).max()
        x = multiply(x, np.asarray(scale), QParams.covering(-reach, reach, INT16))
    # A scale of ones may still broadcast x.
    grows = np.broadcast_shapes(x.shape, gain.shape) != x.shape
    return add(x, offset if grows else np.asarray(shift), out)


def total(
    x: Value, axes: Sequence[int], out: QParams | None = None, gain: float = 1.0, peak: int = 0
) -> tuple[Value, int]:
    """Returns gain * sum(x) with the axes kept, and a bound on the int32 accumulator.

    Without `out`, the result is that int32 accumulator. `peak` bounds the magnitude of a stored
    element, if that is less than its type allows. Partial sums are rounded only if the whole sum
    could overflow.
    """
    node, zero_point, step = x.node, x.quant.zero_point, x.quant.scale * gain
    shape = ir.Reduce(tuple(axes)).reduced(x.shape)
    count, peak = node.size // math.prod(shape), peak or x.quant.peak
    while count * peak > INT32.max:
        rows = ir.transpose(node, *(a for a in range(node.rank) if a not in axes), *axes)
        rows, most = ir.reshape(rows, -1, count), INT32.max // peak
        length = next((n for n in range(most, most // 16, -1) if count % n == 0), most)
        rows = ir.pad(rows, 1, 0, -count % length, zero_point)
        count = rows.shape[1] // length
        shift = max(math.ceil(math.log2(min(count, 256) * length * peak / 2**30)), 2)
        part = ir.Sum((2,), -length * zero_point, Requant.of(2.0**-shift, 0, INT32))
        node, axes = ir.reshape(part(ir.reshape(rows, -1, count, length)), -1, count), (1,)
        zero_point, step, peak = 0, step * 2**shift, (length * peak >> shift) + 1
    requant = scaling(step, count * peak, out) if out else Requant.unit(INT32)
    node = ir.Sum(tuple(axes), -count * zero_point, requant)(node)
    return Value(ir.reshape(node, *shape), out or QParams(step, 0, INT32)), count * peak
