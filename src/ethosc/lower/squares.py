"""Sums of squares in int32, scaled so that no input can overflow them: see `graph.squares`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ethosc import ir
from ethosc.graph.model import aten
from ethosc.graph.qparams import QParams
from ethosc.graph.traits import Trait, has_trait
from ethosc.ir import INT8, INT16, INT32, Node, Requant
from ethosc.lower.arithmetic import add, convert, multiply, same_rank, scaling, total
from ethosc.lower.registry import RULES, Context
from ethosc.lower.rules.reductions import axes_of, count_of
from ethosc.lower.value import Value

_MOST = 2**30


@dataclass(frozen=True)
class Power:
    """A sum of squares in int32, whose real value is `value + offset`.

    The offset is kept separately because an epsilon may be far smaller than one quantization step.
    """

    value: Value
    most: int
    """An upper bound on the stored integers. The lower bound is 0."""
    offset: float = 0.0
    narrow: Value | None = None
    """A faster int16 copy of `value`, if that is one square of int8 or the sum of two."""

    @property
    def step(self) -> float:
        return self.value.quant.scale

    def rounded(self, out: QParams) -> Value:
        """Requantizes to `out`, for a consumer that cannot read the int32 form."""
        most = min(self.most, math.ceil(out.high / self.step) + 1)
        node = ir.Minimum()(self.value.node, ir.scalar(most, self.value.node))
        quant = out.wide if self.offset else out
        result = Value(ir.Rescale(0, scaling(self.step, most, quant))(node), quant)
        return add(result, self.offset, out) if self.offset else convert(result, out)


def _int32(node: Node, step: float) -> Value:
    return Value(node, QParams(step, 0, INT32))


def _plus(a: Node, b: Node, sign: int = 1) -> Node:
    return ir.Add((1, sign), (0, 0), Requant.unit(INT32))(a, b)


def square(x: Value) -> Power:
    zero_point = x.quant.zero_point
    # Clamping -32768 to -32767 keeps each square below 2**30, so a sum of two fits in int32.
    other = x.node if x.dtype is INT8 else ir.Clamp(-INT16.max, INT16.max)(x.node)
    node = ir.Mul((zero_point, zero_point), Requant.unit(INT32))(other, other)
    value, most = _int32(node, x.quant.scale**2), min(x.quant.peak, INT16.max) ** 2
    if x.dtype is not INT8:
        return Power(value, most)
    quant = QParams(value.quant.scale * (1 + (most > INT16.max)), 0, INT16)
    return Power(value, most, narrow=multiply(x, x, quant))


def _in_steps(x: Power, step: float, gain: ArrayLike = 1.0) -> Power:
    """Requantizes x.value * gain to the scale `step`, with an int32 multiply and a shift."""
    ratios = np.asarray(gain, np.float64) * x.step / step
    if np.allclose(ratios, 1, rtol=1e-7, atol=0):
        return replace(x, value=_int32(x.value.node, step))
    shift = int(np.clip(30 - np.frexp(ratios.max())[1], 0, 31))
    factors = np.rint(np.ldexp(ratios, shift)).astype(np.int32)
    factors = factors.reshape((1,) * (x.value.rank - factors.ndim) + factors.shape)
    node = ir.Mul((0, 0), Requant.of(2.0**-shift, 0, INT32))(x.value.node, ir.Const(factors)())
    return Power(_int32(node, step), (x.most * int(factors.max()) >> shift) + 1, x.offset)


def _scaled(x: Power, gain: ArrayLike) -> Power:
    gain = np.asarray(gain, np.float64)
    largest = float(gain.max()) or 1.0
    # Squares of int8 leave high bits unused. A finer scale keeps the smaller gains precise.
    finer = 1 if gain.min() == largest else max(_MOST // x.most, 1)
    result = _in_steps(x, x.step * largest / finer, gain)
    return _shifted(replace(result, offset=0.0), x.offset * gain)


def _shifted(x: Power, shift: ArrayLike) -> Power:
    shift = np.asarray(shift, np.float64)
    x, rest = replace(x, offset=x.offset + float(shift.min())), shift - shift.min()
    if rest.max() < x.step / 2:
        return x
    step = max(x.step, rest.max() / _MOST)
    constant = Value.constant(rest, QParams(step, 0, INT32))
    return _sum(x, Power(constant, round(rest.max() / step)))


def _sum(a: Power, b: Power) -> Power:
    step = max(a.step, b.step)
    if not math.isclose(a.step, b.step, rel_tol=1e-7) or a.most + b.most > INT32.max:
        step = (a.most * a.step + b.most * b.step) / (INT32.max - 16)
    a, b = _in_steps(a, step), _in_steps(b, step)
    first, second = same_rank(a.value, b.value)
    node = _plus(first.node, second.node)
    return Power(_int32(node, step), a.most + b.most, a.offset + b.offset)


def _add(ctx: Context, a: Any, b: Any, alpha: float = 1) -> Power:
    b = _scaled(b, alpha) if isinstance(b, Power) else np.asarray(b) * alpha
    a, b = (a, b) if isinstance(a, Power) else (b, a)
    return _sum(a, b) if isinstance(b, Power) else _shifted(a, b)


def _mul(ctx: Context, a: Any, b: Any) -> Power:
    return _scaled(a, b) if isinstance(a, Power) else _scaled(b, a)


def _scale_and_shift(ctx: Context, shift: np.ndarray, x: Power, scale: np.ndarray) -> Power:
    return _shifted(_scaled(x, scale), shift)


def _total(ctx: Context, x: Power, dims: Any, keepdim: bool, **_: Any) -> Power:
    axes = axes_of(x.value, dims)
    count = count_of(x.value, axes)
    if (shift := math.ceil(math.log2(min(count, 256) * (x.most + 1) / 2**31))) > 0:
        x = _coarser(x, shift)
    gain = 1 / count if ctx.op is aten.mean.dim else 1.0
    result, most = total(x.value, axes, None, gain, x.most)
    return Power(result.reshape(*ctx.shape), most, x.offset * count * gain)


def _coarser(x: Power, shift: int) -> Power:
    """Drops `shift` low bits. For an unscaled square, the shift is folded into its multiply."""
    node, step = x.value.node, x.step * 2**shift
    if isinstance(node.op, ir.Mul) and node.op.out.is_unit:
        shifted = replace(node.op, out=Requant.of(2.0**-shift, 0, INT32))(*node.inputs)
        return Power(_int32(shifted, step), (x.most >> shift) + 1, x.offset)
    return _in_steps(x, step)


def _filter(ctx: Context, x: Power, weight: np.ndarray, bias: Any, *geometry: Any) -> Power:
    """Applies a layer that has no negative weights, such as a mel filter bank.

    Layers cannot read int32, so it runs on the high and the low int16 half, and the results are
    added.
    """
    sums = weight.reshape(len(weight), -1).sum(1, dtype=np.float64)
    # Rounding may raise a weight by half of a step, which is 1/127 of the row's largest.
    rows = weight.reshape(len(weight), -1)
    slack = np.minimum(rows, rows.max(1, keepdims=True) / 254).sum(1)
    unit = 2 ** max(x.most.bit_length() - 15, 0)
    reach = float((sums + slack).max() or 1.0) * (x.most + unit) * x.step
    step, node = reach / min(INT32.max - 2**22, unit * 2**15), x.value.node
    high = ir.Rescale(0, Requant.of(1 / unit, 0, INT16))(node)
    wide = ir.Mul((0, 0), Requant.unit(INT32))(high, ir.scalar(1, high))
    taken = ir.ShiftLeft()(wide, ir.scalar(unit.bit_length() - 1, wide))
    low = ir.Rescale(0, Requant.unit(INT16))(_plus(node, taken, -1))

    def layer(half: Node, worth: float, out: float, nudge: float = 0.0) -> Node:
        context = replace(ctx, quant=QParams(out, 0, INT32), weights=None)
        source = Value(half, QParams(worth, 0, INT16))
        offsets = np.full(len(weight), nudge * out)
        return RULES[ctx.op].lower(context, source, weight, offsets, *geometry).node

    # A layer's result must stay below 2**29, so this is computed at 1/8 size and shifted left.
    coarse = layer(high, x.step * unit, step * 8)
    # The low half is biased upward. After a logarithm, rounding a faint sound to zero is a far
    # larger error than rounding it up to one step.
    fine = layer(low, x.step, step, 0.45)
    both = _plus(ir.ShiftLeft()(coarse, ir.scalar(3, coarse)), fine)
    result = Power(_int32(ir.Maximum()(both, ir.scalar(0, both)), step), INT32.max)
    # The zero padding does not carry the offset, so the summed offset is smaller near a border.
    by_channel = (-1, *[1] * (weight.ndim - 2))
    if geometry and np.any(geometry[1]) and x.offset:
        constants = torch.full(x.value.shape, x.offset), torch.from_numpy(weight)
        shift = ctx.op(*constants, None, *geometry).numpy()
    else:
        shift = x.offset * sums.reshape(by_channel)
    return _shifted(result, shift if bias is None else shift + bias.reshape(by_channel))


def _move(ctx: Context, x: Power, *args: Any) -> Power:
    return replace(x, value=RULES[ctx.op].lower(ctx, x.value, *args))


_RULES: dict[Any, Callable[..., Power]] = {
    aten.add.Tensor: _add,
    aten.mul.Tensor: _mul,
    aten.addcmul.default: _scale_and_shift,
    aten.sum.dim_IntList: _total,
    aten.mean.dim: _total,
}


def lower_step(ctx: Context, *args: Any, **kwargs: Any) -> Power:
    """Lowers one call that follows the squares. Its computed arguments are `Power`s."""
    rule = _RULES.get(ctx.op) or (_move if has_trait(ctx.op, Trait.MOVES) else _filter)
    result = rule(ctx, *args, **kwargs)
    return replace(result, narrow=_narrow(result, *args, **kwargs) if rule is _add else None)


def _narrow(result: Power, a: Any, b: Any, alpha: float = 1) -> Value | None:
    terms = [x for x in (a, b) if isinstance(x, Power)]
    if len(terms) == 1:
        return terms[0].narrow if result.value is terms[0].value else None
    if alpha != 1 or not all(x.narrow and x.narrow.node.match(ir.Mul) for x in terms):
        return None
    return add(a.narrow, b.narrow, QParams.covering(0, result.most * result.step, INT16))
