"""Elementwise ops of two different tensors. Functions of one are tables: see `lower.driver`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ethosc import ir
from ethosc.graph.model import aten
from ethosc.graph.qparams import INDEX, MASK, QParams
from ethosc.ir import INT8, INT16, INT32
from ethosc.lower import arithmetic
from ethosc.lower.arithmetic import Operand, convert, same_rank
from ethosc.lower.registry import Context, lowers
from ethosc.lower.tables import levels, tabulate
from ethosc.lower.value import Unsupported, Value


@lowers(aten.add.Tensor, aten.sub.Tensor)
def add(ctx: Context, a: Operand, b: Operand, alpha: float = 1) -> Value:
    if ctx.dtype == torch.bool:
        return logic(ctx, a, b)
    alpha = alpha if ctx.op is aten.add.Tensor else -alpha
    if not isinstance(b, Value):
        return arithmetic.affine(a, 1.0, alpha * np.asarray(b, float), ctx.out)  # type: ignore[arg-type]
    if not isinstance(a, Value) and alpha == 1:
        return arithmetic.affine(b, 1.0, a, ctx.out)
    return arithmetic.add(a, b, ctx.out, alpha)


@lowers(aten.mul.Tensor)
def mul(ctx: Context, a: Operand, b: Operand) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        return arithmetic.multiply(a, b, ctx.out)
    x, scale = (a, b) if isinstance(a, Value) else (b, a)
    return arithmetic.affine(x, np.asarray(scale, float), 0.0, ctx.out)  # type: ignore[arg-type]


@lowers(aten.addcmul.default)
def scale_and_shift(ctx: Context, shift: np.ndarray, x: Value, scale: np.ndarray) -> Value:
    return arithmetic.affine(x, scale, shift, ctx.out)


def _joined(op: ir.Binary, a: Operand, b: Operand, out: QParams) -> Value:
    if isinstance(a, Value) and isinstance(b, Value) and a.quant == b.quant:
        out = a.quant
    values = (convert(x, out) if isinstance(x, Value) else Value.constant(x, out) for x in (a, b))
    return Value(op(*(x.node for x in same_rank(*values))), out)


@lowers(aten.maximum.default, aten.minimum.default)
def extreme(ctx: Context, a: Operand, b: Operand) -> Value:
    return _joined(ir.Maximum() if ctx.op is aten.maximum.default else ir.Minimum(), a, b, ctx.out)


@lowers(aten.prelu.default)
def prelu(ctx: Context, x: Value, slopes: np.ndarray) -> Value:
    if not isinstance(slopes, np.ndarray):
        raise Unsupported("its slopes are computed at run time")
    slopes = slopes.reshape((-1, *[1] * (x.rank - 2)) if x.rank else ())
    if slopes.max() <= 1:
        return _joined(ir.Maximum(), x, arithmetic.affine(x, slopes, 0.0, ctx.out), ctx.out)
    zero = x.quant.zero_point
    above, below = (
        Value(ir.Clamp(*ends)(x.node), x.quant)
        for ends in ((zero, x.dtype.max), (x.dtype.min, zero))
    )
    return arithmetic.add(above, arithmetic.affine(below, slopes, 0.0, ctx.out), ctx.out)


@lowers(
    aten.eq.Tensor, aten.ne.Tensor, aten.gt.Tensor, aten.ge.Tensor, aten.lt.Tensor, aten.le.Tensor
)
def compare(ctx: Context, a: Operand, b: Operand) -> Value:
    """Values that are within rounding of each other may compare either way."""
    x = a if isinstance(a, Value) else b
    assert isinstance(x, Value)
    if not isinstance(a, Value) or not isinstance(b, Value):
        # A constant is compared in int16, with twice x's range and, for int8, a far finer scale.
        x = convert(x, QParams(2 * x.quant.wide.scale, 0, INT16))
        a, b = (x if isinstance(y, Value) else Value.constant(y, x.quant) for y in (a, b))
    step = min(a.quant.scale, b.quant.scale) / (1 if a.quant.scale == b.quant.scale else 64)
    reach = sum(y.quant.peak * y.quant.scale for y in (a, b))
    difference = arithmetic.add(a, b, QParams(max(step, reach / 2**27), 0, INT8), -1)
    answers = ctx.op(torch.from_numpy(levels(INT8)), torch.tensor(0))
    return tabulate(difference, answers.double().numpy(), MASK, exactly=True)


def as_mask(x: Operand) -> Value:
    if not isinstance(x, Value):
        return Value.constant(np.asarray(x) != 0, MASK)
    if x.quant == MASK:
        return x
    return tabulate(x, (levels(x.dtype) != x.quant.zero_point).astype(float), MASK, exactly=True)


@lowers(
    aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default,
    aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor,
    aten.__and__.Tensor, aten.__or__.Tensor, aten.__xor__.Tensor,
)  # fmt: skip
def logic(ctx: Context, a: Operand, b: Operand, **_: Any) -> Value:
    """Between two tensors, the bitwise ops work on bool only, and not on integers."""
    name, masks = ctx.op.__name__, (as_mask(a), as_mask(b))
    if "xor" not in name:
        return _joined(ir.Minimum() if "and" in name else ir.Maximum(), *masks, MASK)
    difference = arithmetic.add(*masks, MASK, -1)
    return arithmetic.multiply(difference, difference, MASK)


@lowers(aten.where.self)
def where(ctx: Context, mask: Operand, a: Operand, b: Operand) -> Value:
    # mask * a - (mask - 1) * b, where subtracting 1 is only a change of zero point.
    out, chosen = ctx.out, as_mask(mask)
    halves = []
    for x, zero_point in (a, 0), (b, 1):
        if not isinstance(x, Value):
            if not np.any(x):
                continue
            x = Value.constant(x, out)
        # The second half is negated, so its range is too.
        quant = QParams(out.scale, -1 - out.zero_point, INT8) if out.dtype is INT8 else out
        weight = Value(chosen.node, QParams(1.0, zero_point, INT8))
        halves.append((arithmetic.multiply(weight, x, quant if zero_point else out), zero_point))
    if len(halves) == 2:
        return arithmetic.add(halves[0][0], halves[1][0], out, -1)
    result = Value.constant(np.zeros(ctx.shape), out)
    for half, negated in halves:
        result = arithmetic.negate(half) if negated else half
    result = result.reshape(*[1] * (len(ctx.shape) - result.rank), *result.shape)
    for axis, size in enumerate(ctx.shape):
        if result.shape[axis] != size:
            result = result.moved(ir.take, axis, [0] * size)
    return result


@lowers(aten._to_copy.default)
def cast(ctx: Context, x: Value, **_: Any) -> Value:
    """Casts indices and masks. Other casts are lowered as functions of one tensor."""
    if x.quant is MASK and ctx.quant == INDEX:
        return convert(x, INDEX)
    if x.dtype is not INT32 or ctx.dtype == torch.bool:
        raise Unsupported("only masks and indices are cast to integers on the NPU")
    if ctx.dtype in (torch.int32, torch.int64):
        return x
    if ctx.dtype is None or not ctx.dtype.is_floating_point:
        raise Unsupported(f"the NPU does not cast indices to {ctx.dtype}")
    return Value(ir.Rescale(0, arithmetic.scaling(1.0, 1, ctx.out))(x.node), ctx.out)
