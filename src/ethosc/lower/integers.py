"""Exact arithmetic on int32 tensors, for calls whose operands are all integers or masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ethosc import ir
from ethosc.graph.expand.registry import Function
from ethosc.graph.model import aten
from ethosc.graph.qparams import INDEX, MASK
from ethosc.graph.traits import overloads
from ethosc.ir import INT8, INT32, DType, Node, Requant
from ethosc.lower.registry import Context
from ethosc.lower.tables import levels
from ethosc.lower.value import Unsupported, Value

INTEGER_RULES: dict[Any, Callable[..., Value]] = {}


def on_integers(*ops: Any) -> Callable[[Function], Function]:
    """Like `lowers`, but the rule applies when every computed argument is int32 or a mask."""

    def register(function: Function) -> Function:
        INTEGER_RULES.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def as_int32(x: Any) -> Node:
    if isinstance(x, Value | Node):
        node = x.node if isinstance(x, Value) else x
        return node if node.dtype is INT32 else ir.Rescale(0, Requant.unit(INT32))(node)
    values = np.asarray(x)
    if values.dtype.kind not in "iub" or not np.array_equal(INT32.saturate(values), values):
        raise Unsupported("its constant is not an integer that fits in int32")
    return ir.Const(values.astype(np.int32))()


def _binary(op: ir.Binary, *operands: Any) -> Node:
    nodes = list(map(as_int32, operands))
    rank = max(x.rank for x in nodes)
    return op(*(ir.reshape(x, *[1] * (rank - x.rank), *x.shape) for x in nodes))


def plus(a: Any, b: Any, sign: int = 1, dtype: DType = INT32) -> Node:
    return _binary(ir.Add((1, sign), (0, 0), Requant.unit(dtype)), a, b)


def times(a: Any, b: Any, shift: int = 0) -> Node:
    """a * b / 2**shift, rounded."""
    if isinstance(b, int) and b == 1 and not shift:
        return as_int32(a)
    return _binary(ir.Mul((0, 0), Requant.of(2.0**-shift, 0, INT32)), a, b)


def between(x: Any, low: Any, high: Any) -> Node:
    x = as_int32(x) if low is None else _binary(ir.Maximum(), x, low)
    return x if high is None else _binary(ir.Minimum(), x, high)


def sign_of_difference(a: Any, b: Any) -> Node:
    """sign(a - b) as int8. It is clamped first, since TOSA can narrow only small int32 values."""
    return ir.Rescale(0, Requant.unit(INT8))(between(plus(a, b, -1), -1, 1))


def _divided(x: Any, divisor: Any) -> tuple[Node, Node]:
    """The quotient, rounded down, and the remainder."""
    if isinstance(divisor, Value) or np.min(divisor) < 1:
        raise Unsupported("the NPU divides integers only by positive constants")
    as_int32(divisor)
    # Multiplying by the reciprocal gives the quotient to within 1. The remainder corrects it.
    inverse = np.minimum(np.rint(2**31 / np.asarray(divisor)), INT32.max).astype(np.int64)
    near = times(x, inverse, 31)
    rest = plus(x, times(near, divisor), -1)
    over = between(rest, -1, 0 if np.min(divisor) > 1 else (np.asarray(divisor) == 1).astype(int))
    return plus(near, over), plus(rest, times(over, divisor), -1)


def _narrow(ctx: Context) -> None:
    if ctx.dtype == torch.int64:
        raise Unsupported("its result could overflow int32, and the NPU has no int64")


@on_integers(aten.add.Tensor, aten.sub.Tensor)
def add(ctx: Context, a: Any, b: Any, alpha: int = 1) -> Value:
    if abs(alpha) != 1:
        _narrow(ctx)
    sign = 1 if (ctx.op is aten.add.Tensor) == (alpha > 0) else -1
    return Value(plus(a, times(b, abs(alpha)), sign), INDEX)


@on_integers(aten.rsub.Scalar)
def subtract_from(ctx: Context, a: Any, b: Any, alpha: int = 1) -> Value:
    if abs(alpha) != 1:
        _narrow(ctx)
    return Value(plus(b, times(a, alpha), -1), INDEX)


@on_integers(aten.mul.Tensor)
def mul(ctx: Context, a: Any, b: Any) -> Value:
    _narrow(ctx)
    return Value(times(a, b), INDEX)


@on_integers(aten.square.default, aten.pow.Tensor_Scalar)
def power(ctx: Context, x: Value, exponent: int = 2) -> Value:
    _narrow(ctx)
    if not 1 <= exponent <= 31:
        raise Unsupported("its exponent is not between 1 and 31")
    result = x.node
    for _ in range(exponent - 1):
        result = times(result, x)
    return Value(result, INDEX)


@on_integers(aten.neg.default, aten.abs.default, aten.sign.default, aten.bitwise_not.default)
def signs(ctx: Context, x: Value) -> Value:
    if ctx.op is aten.sign.default:
        return Value(between(x, -1, 1), INDEX)
    negated = plus(-1 if ctx.op is aten.bitwise_not.default else 0, x, -1)
    return Value(between(x, negated, None) if ctx.op is aten.abs.default else negated, INDEX)


@on_integers(aten.maximum.default, aten.clamp_min.default, aten.clamp.default, aten.relu.default)
def at_least(ctx: Context, x: Any, low: Any = 0, high: Any = None) -> Value:
    return Value(between(x, low, high), INDEX)


@on_integers(aten.minimum.default, aten.clamp_max.default)
def at_most(ctx: Context, x: Any, high: Any) -> Value:
    return Value(between(x, None, high), INDEX)


@on_integers(
    aten.floor_divide.default, aten.floor_divide.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode,
    aten.remainder.Scalar, aten.remainder.Tensor, aten.fmod.Scalar, aten.fmod.Tensor,
)  # fmt: skip
def divide(ctx: Context, x: Any, divisor: Any, *, rounding_mode: str = "floor") -> Value:
    """An integer can be divided only by a positive constant."""
    quotient, rest = _divided(x, divisor)
    if rounding_mode == "trunc" or ctx.op.overloadpacket is aten.fmod:
        up = between(plus(0, x, -1), 0, between(rest, None, 1))
        quotient, rest = plus(quotient, up), plus(rest, times(up, divisor), -1)
    return Value(rest if ctx.op.overloadpacket in (aten.remainder, aten.fmod) else quotient, INDEX)


@on_integers(
    aten.__lshift__.Scalar, aten.__rshift__.Scalar, aten.bitwise_left_shift.Tensor_Scalar,
    aten.bitwise_right_shift.Tensor_Scalar,
)  # fmt: skip
def shift(ctx: Context, x: Value, places: int) -> Value:
    """The input must be int32, and the shift must be a constant."""
    if not 0 <= places <= 30:
        raise Unsupported("its shift is not from 0 to 30 places")
    if "lshift" in ctx.op.__name__ or "left" in ctx.op.__name__:
        return mul(ctx, x, 1 << places)
    return Value(_divided(x, 1 << places)[0], INDEX)


@on_integers(aten.__and__.Scalar, aten.bitwise_and.Scalar)
def low_bits(ctx: Context, x: Value, bits: int) -> Value:
    if bits < 0 or bits & (bits + 1):
        raise Unsupported("the NPU can AND an integer only with a mask of the form 2**n - 1")
    return Value(_divided(x, bits + 1)[1], INDEX)


@on_integers(
    aten.eq.Tensor, aten.ne.Tensor, aten.gt.Tensor, aten.ge.Tensor, aten.lt.Tensor, aten.le.Tensor,
    aten.eq.Scalar, aten.ne.Scalar, aten.gt.Scalar, aten.ge.Scalar, aten.lt.Scalar, aten.le.Scalar,
)  # fmt: skip
def compare(ctx: Context, a: Any, b: Any) -> Value:
    answers = ctx.op.overloadpacket.Scalar(torch.from_numpy(levels(INT8)), 0)
    return Value(ir.Table(answers.numpy().astype(np.int8))(sign_of_difference(a, b)), MASK)


@on_integers(aten.where.self)
def where(ctx: Context, mask: Any, a: Any, b: Any) -> Value:
    return Value(plus(times(a, mask), times(b, plus(1, mask, -1))), INDEX)


@on_integers(aten.sum.dim_IntList)
def total(ctx: Context, x: Value, dims: Any, keepdim: bool, **_: Any) -> Value:
    _narrow(ctx)
    axes = sorted(dim % x.rank for dim in dims or range(x.rank)) if x.rank else []
    summed = ir.Sum(tuple(axes), 0, Requant.unit(INT32))(as_int32(x))
    return Value(summed, INDEX).reshape(*ctx.shape)
