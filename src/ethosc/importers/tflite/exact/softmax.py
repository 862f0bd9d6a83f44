"""Operators that normalize the last axis."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ethosc import ir
from ethosc.graph.qparams import QParams
from ethosc.importers.tflite.exact.fixed_point import (
    ONE,
    exp_of_negative,
    half_reciprocal,
    requant,
)
from ethosc.importers.tflite.exact.registry import Inexact, kernel
from ethosc.importers.tflite.node import TfliteNode
from ethosc.ir import INT8, INT16, INT32, Node, Requant
from ethosc.lower.value import Value
from ethosc.transform.words import Word

# The sum of the exponentials has so many bits before its point.
_SUM_BITS = 12
_AS_INDEX = Requant.unit(INT8, INT8.max)


def _below_greatest(x: Value, out: Requant) -> Node:
    return ir.Add((1, -1), (0, 0), out)(x.node, ir.Max((x.rank - 1,))(x.node))


def _differences(scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The differences from -255 to 0 with 26 bits of fraction, and which of them count at all."""
    fraction, exponent = np.frexp(min(scale * 2**26, ONE - 1))
    if exponent < 1:
        raise Inexact
    steps = np.arange(-255, 1)
    counts = steps >= -((31 << 26) >> exponent)
    shifted = np.where(counts, steps, 0) << exponent
    return (shifted * round(fraction * ONE) + (1 << 30)) >> 31, counts


def _exponentials(index: Node, scale: float) -> Word:
    differences, counts = _differences(scale)
    return Word.looked_up(index, exp_of_negative(differences) * counts)


@kernel("SOFTMAX")
def softmax(node: TfliteNode, out: QParams, x: Value) -> Node:
    scale = x.quant.scale * node.options.beta
    if x.dtype is INT16:
        return _softmax_int16(x, scale)
    if x.shape[-1] >= 1 << _SUM_BITS:
        raise Inexact
    if x.shape[-1] == 2:
        return _of_two(x, lambda pairs: _softmax_int8(pairs, scale, out))
    return _softmax_int8(x, scale, out)


def _softmax_int8(x: Value, scale: float, out: QParams) -> Node:
    exponentials = _exponentials(_below_greatest(x, _AS_INDEX), scale)
    total = (exponentials >> _SUM_BITS).total()
    zeros = total.leading_zeros()
    shares = exponentials @ half_reciprocal(total << zeros - 1)
    places = _SUM_BITS + 31 - out.dtype.bits - zeros
    # A shift of 32 places or more would leave nothing, and one of 31 may not.
    if x.shape[-1] >= 1 << out.dtype.bits + 1:
        shares, places = shares.times((32 - places).clipped(0, 1)), places.minimum(31)
    return (shares >> places).stored(out.dtype, out.dtype.min)


def _of_two(x: Value, function: Callable[[Value], Node]) -> Node:
    """With two classes, each result is a function of one score less the other: a table."""
    differences = np.arange(-256, 257).clip(-255, 255)
    pairs = np.stack([differences.clip(0), (-differences).clip(0)], 1) + INT8.min
    graph = ir.Graph((), (function(Value(ir.Const(pairs.astype(np.int8))(), x.quant)),))
    results = graph.evaluate([])[0][:, 0]
    near = results[128:384]
    is_narrow = results.itemsize == 1 and set(results[:129]) | set(results[383:]) <= {*near[::255]}
    scaling = Requant.unit(INT8) if is_narrow else Requant.of(128, 0, INT16)
    op = ir.Conv.pointwise(np.array([[1, -1], [-1, 1]]), 0, scaling)
    index = ir.reshape(op(ir.reshape(x.node, 1, 1, -1, 2)), *x.shape)
    if is_narrow:
        return ir.Table(near)(index)
    if np.abs(np.diff(results.astype(int))).max() > INT16.max:
        return function(x)
    wide = ir.Table(results.astype(np.int16))(index)
    return wide if results.itemsize == 2 else ir.Rescale(0, Requant.unit(INT8))(wide)


def _int16_table(function: Callable[[np.ndarray], np.ndarray], low: float, high: float) -> ir.Table:
    """As LiteRT makes one: each knot moves by half of the error in the middle of its segment."""

    def rounded(x: np.ndarray) -> np.ndarray:
        return np.trunc(x + np.copysign(x.dtype.type(0.5), x))

    values = function(np.linspace(low, high, 1025)) * 32768
    knots, middles = rounded(values[::2]), rounded(values[1::2])
    knots[:-1] -= rounded((rounded((values[2::2] + knots[:-1]) / 2) - middles) / 2)
    return ir.Table(INT16.saturate(knots))


def _softmax_int16(x: Value, scale: float) -> Node:
    if x.shape[-1] > INT32.max // INT16.max:
        raise Inexact
    differences = _below_greatest(x, Requant.unit(INT32))
    scaled = Word(ir.Rescale(0, requant(scale / (10 / 65535), 0, INT32))(differences))
    exponentials = Word.widened(_int16_table(np.exp, -10, 0)(scaled.stored(INT16, INT16.max)))
    total = exponentials.total()
    zeros = total.leading_zeros()
    fraction = ((total << zeros - 1) >> 14).stored(INT16, -(3 << 15))
    inverse = Word.widened(_int16_table(lambda t: 1 / (1 + t), 0, 1)(fraction))
    return (exponentials.times(inverse) >> 31 - zeros).stored(INT16)


@kernel("LOG_SOFTMAX")
def log_softmax(node: TfliteNode, out: QParams, x: Value) -> Node:
    if x.dtype is not INT8 or x.shape[-1] >= 1 << _SUM_BITS - 1:
        raise Inexact
    index, (differences, counts) = _below_greatest(x, _AS_INDEX), _differences(x.quant.scale)
    total = (_exponentials(index, x.quant.scale) >> _SUM_BITS).total()
    # How far each result is below zero. Its levels have four bits of fraction.
    depth = Word.looked_up(
        index, np.where(counts, -differences, ONE).clip(0, ONE >> 1)
    ) + _logarithm(total)
    return (0 - (depth >> 22)).stored(INT8, INT8.max)


def _logarithm(total: Word) -> Word:
    """Of a sum of exponentials, with 26 bits of fraction.

    The sum is a power of the root of two, times a rest whose logarithm is a ratio of polynomials.
    """

    def fraction(x: float) -> int:
        return round(x * ONE)

    root, fourth_root = fraction(0.5**0.5), 2**0.25
    spare, lower_spare = (x.leading_zeros() - 1 for x in (total, total @ root))
    rest = ((total << spare) @ root).minimum(total << lower_spare - 1).times(2)
    quarters = (4 * _SUM_BITS - 3 - spare.times(4)).maximum(
        4 * _SUM_BITS - 1 - lower_spare.times(4)
    )
    centre = fraction(0.5**0.25)
    p, q = ((rest - centre) >> 1) + centre, (rest - centre).times(2)
    square = q @ q
    numerator = q @ rest + q @ square @ fraction(11 / 240 * fourth_root)
    denominator = p @ (
        q + square @ fraction(fourth_root / 20) + fraction(2 / fourth_root - fourth_root)
    )
    denominator += q @ fraction(fourth_root / 4)
    inverse = half_reciprocal((denominator - 1 >> 1) + (1 << 30))
    return (quarters.times(1 << 23) @ fraction(math.log(2)) + numerator.divided(6) @ inverse).times(
        2
    )


@kernel("L2_NORMALIZATION")
def l2_normalize(node: TfliteNode, out: QParams, x: Value) -> Node:
    if x.dtype is not INT8 or x.shape[-1] * x.quant.peak**2 >= 1 << 29:
        raise Inexact
    centred = Word.widened(x.node, x.quant.zero_point)
    total = centred.times(centred).total().maximum(1)
    # An even shift brings the sum to between 2**27 and 2**29.
    pairs = (total.leading_zeros() - 4) >> 1
    inverse = _inverse_root((total << pairs + pairs) >> 2)
    # The result has seven bits of fraction. Any shift to the left comes before the product.
    first = 7 if node.out.dtype == "uint8" else 0
    places = 4 + first - pairs
    shifted = centred.times(Word(ir.scalar(1 << first, total.node)) << (0 - places).maximum(0))
    product = (shifted @ inverse).times(2)
    return product.divided(places.maximum(0) + 1).stored(INT8)


def _inverse_root(half: Word) -> Word:
    """By five of Newton's steps, in words with three bits before the point."""
    estimate = Word(ir.scalar(1 << 28, half.node))
    for _ in range(5):
        cube = (estimate @ estimate @ estimate).times(64)
        estimate = ((estimate @ (3 << 27)) - (half @ cube)).times(8)
    return estimate @ round(0.5**0.5 * ONE)
