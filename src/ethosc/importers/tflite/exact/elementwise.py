"""Operators on two tensors that broadcast."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.graph.qparams import QParams
from ethosc.importers.tflite.exact.fixed_point import half_reciprocal, requant, to
from ethosc.importers.tflite.exact.registry import (
    Inexact,
    activated,
    converts_exactly,
    in_integers,
    kernel,
    out_of,
    quant_of,
)
from ethosc.importers.tflite.exact.tables import of_int8
from ethosc.importers.tflite.node import TfliteNode
from ethosc.ir import INT8, INT16, INT32, Node, Requant
from ethosc.lower.arithmetic import same_rank
from ethosc.lower.tables import levels
from ethosc.lower.value import Value
from ethosc.transform.words import Word

_COMPARISONS = {
    "EQUAL": operator.eq, "NOT_EQUAL": operator.ne, "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge, "LESS": operator.lt, "LESS_EQUAL": operator.le,
}  # fmt: skip
_EVERY_PAIR = levels(INT8)[:, None], levels(INT8)[None, :]


def _scaled(x: Value, places: int, ratio: float) -> Word:
    """An operand, shifted left and then brought to a scale that it shares with the other."""
    shifted = ir.Rescale(x.quant.zero_point, Requant.of(2.0**places, 0, INT32))(x.node)
    return Word(ir.Rescale(0, requant(ratio, 0, INT32))(shifted))


def _scaled_levels(quant: QParams, places: int, ratio: float) -> np.ndarray:
    """`_scaled`, for each level of the operand's type."""
    shifted = levels(quant.dtype) - quant.zero_point << places
    return requant(ratio, 0, INT32)(shifted).astype(np.int64)


@kernel("ADD", "SUB", reads=(0, 1))
def add(node: TfliteNode, out: QParams, a: Value, b: Value) -> Node:
    a, b = same_rank(a, b)
    places, sign = 20 if a.dtype is INT8 else 15, 1 if node.name == "ADD" else -1
    common = 2 * max(a.quant.scale, b.quant.scale)
    ratios, scaling = [x.quant.scale / common for x in (a, b)], to(out, common / 2**places)
    if op := _as_one_operation(a.quant, b.quant, places, ratios, sign, scaling):
        return activated(node, op(a.node, b.node), out)
    first, second = map(_scaled, (a, b), (places, places), ratios)
    total = first + second if sign > 0 else first - second
    return activated(node, ir.Rescale(0, scaling)(total.node), out)


def _as_one_operation(
    a: QParams, b: QParams, places: int, ratios: list[float], sign: int, scaling: Requant
) -> ir.Add | None:
    """The NPU's add rounds an operand once, where the kernel rounds it twice. That seldom changes
    a result. Where it does, a gain that is a little larger or smaller usually mends it."""
    first, second = map(_scaled_levels, (a, b), (places, places), ratios)
    wanted = scaling(first[:, None] + sign * second) if a.dtype is INT8 else None
    lesser, gains = int(ratios[1] <= ratios[0]), [ratio * 2**places for ratio in ratios]
    # Equal gains count as a different kind of add, so one must be slightly less.
    nearest = min(gains[lesser], gains[1 - lesser] * (1 - 2.0**-31))
    for nudge in (
        (0, *itertools.chain(*((n, -n) for n in range(1, 16)))) if wanted is not None else [0]
    ):
        gains[lesser] = nearest + nudge / 1024
        if not 0 < gains[lesser] < gains[1 - lesser]:
            continue
        op = ir.Add((gains[0], sign * gains[1]), (a.zero_point, b.zero_point), scaling)
        if wanted is None:
            rounded = Requant.of(gains[lesser], 0, INT32)(levels(INT16))
            return op if np.array_equal(rounded, (first, second)[lesser]) else None
        if np.array_equal(op.evaluate(*_EVERY_PAIR), wanted):
            return op
    return None


@kernel("MUL", reads=(0, 1))
def multiply(node: TfliteNode, out: QParams, a: Value, b: Value) -> Node:
    a, b = same_rank(a, b)
    op = ir.Mul((a.quant.zero_point, b.quant.zero_point), to(out, a.quant.scale * b.quant.scale))
    return activated(node, op(a.node, b.node), out)


@kernel("SQUARED_DIFFERENCE", reads=(0, 1))
def squared_difference(node: TfliteNode, out: QParams, a: Value, b: Value) -> Node:
    if a.dtype is not INT8:
        raise Inexact
    common = 2 * max(a.quant.scale, b.quant.scale)
    wide = QParams(common / 128, 0, INT16)
    first, second = (
        of_int8(x, _scaled_levels(x.quant, 7, x.quant.scale / common), wide)
        for x in same_rank(a, b)
    )
    difference = ir.Add((1, -1), (0, 0), Requant.unit(INT16))(first, second)
    return ir.Mul((0, 0), to(out, wide.scale**2))(difference, difference)


@kernel("PRELU", reads=(0, 1))
def prelu(node: TfliteNode, out: QParams, x: Value, slopes: Value) -> Node:
    x, slopes = same_rank(x, slopes)
    zero = x.quant.zero_point
    above = ir.Rescale(zero, to(out, x.quant.scale))
    below = ir.Mul((zero, slopes.quant.zero_point), to(out, x.quant.scale * slopes.quant.scale))
    if known := slopes.node.match(ir.Const):
        every = levels(x.dtype)[:, None]
        kept, scaled = above.evaluate(every), below.evaluate(every, np.unique(known.op.value))
        if np.array_equal(np.maximum(kept, scaled), np.where(every >= zero, kept, scaled)):
            return ir.Maximum()(above(x.node), below(x.node, slopes.node))
    positive = above(ir.Clamp(zero, x.dtype.max)(x.node))
    negative = below(ir.Clamp(x.dtype.min, zero)(x.node), slopes.node)
    both = ir.Add((1, 1), (out.zero_point,) * 2, Requant.unit(out.dtype, out.zero_point))
    return both(positive, negative)


@kernel("DIV", reads=(0, 1))
def divide(node: TfliteNode, out: QParams, a: Value, b: Value) -> Node:
    """The kernel fills a word with the dividend, and multiplies it by the divisor's reciprocal."""
    if a.dtype is not INT8:
        raise Inexact
    ratio = np.float32(a.quant.scale) / (np.float32(b.quant.scale) * np.float32(out.scale))
    scaling = requant(ratio, 0, INT32)
    dividend, divisor = (Word.widened(x.node, x.quant.zero_point) for x in same_rank(a, b))
    # The kernel has no result for a divisor of zero. Here it counts as the least positive one.
    sign = divisor.clipped(-1, 0).times(2) + 1
    dividend, size = dividend.times(sign), divisor.times(sign).maximum(1)
    spare = size.leading_zeros() - 1
    headroom = dividend.maximum(-1 - dividend).leading_zeros() - 1
    quotient = (dividend << headroom) @ half_reciprocal(size << spare) @ scaling.multiplier[0]
    places = (headroom - spare + (scaling.shift[0] - 1)).clipped(1, 31)
    return activated(node, quotient.divided(places).stored(out.dtype, out.zero_point), out)


@kernel(*_COMPARISONS, reads=(0, 1))
def compare(node: TfliteNode, out: QParams, a: Value, b: Value) -> Node:
    """The kernel compares real values in steps of 1 / 256, so that closer ones are equal."""
    a, b = same_rank(a, b)
    steps = _scaled_levels(a.quant, 8, a.quant.scale)
    if a.quant == b.quant and (a.dtype is INT16 or np.all(np.diff(steps))):
        difference = ir.Add((1, -1), (0, 0), Requant.unit(INT8))(a.node, b.node)
    else:
        first, second = (_scaled(x, 8, x.quant.scale) for x in (a, b))
        difference = (first - second).stored(INT8)
    return ir.Table(_COMPARISONS[node.name](levels(INT8), 0).astype(np.int8))(difference)


@converts_exactly("CONCATENATION")
def concatenate(node: TfliteNode, *parts: Any) -> Any:
    """Only uint8 parts may have scales of their own. The kernel converts those in float32."""
    out = out_of(node)

    def rescaled(x: Value) -> Node:
        if x.quant == out:
            return x.node
        if node.out.dtype != "uint8":
            raise Inexact
        gain = np.float32(x.quant.scale) * (np.float32(1) / np.float32(out.scale))
        stored = np.arange(256, dtype=np.float32)
        real = (stored * gain - np.float32(x.quant.zero_point + 128) * gain).astype(np.float64)
        results = np.trunc(real + np.copysign(0.5, real)) + out.zero_point
        return ir.Table(INT8.saturate(results))(x.node)

    def joined(*values: Value) -> Node:
        axis = (node.options.axis if node.options else 0) % values[0].rank
        return ir.concat(list(map(rescaled, values)), axis)

    given = ((x, quant_of(node, i)) for i, x in enumerate(parts) if x is not None)
    return in_integers(joined, out, *given)
