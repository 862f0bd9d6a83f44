"""Softmax and standardizing. Each stays whole, and works in int16 and int32 within."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ethosc import ir
from ethosc.graph.model import aten
from ethosc.graph.qparams import QParams
from ethosc.ir import INT8, INT16, Requant
from ethosc.lower.arithmetic import add, multiply, scaling, total, widen
from ethosc.lower.registry import Context, lowers
from ethosc.lower.rules.reductions import axes_of, centre, count_of, sum_of_squares, variance
from ethosc.lower.tables import exponential, levels, of_total
from ethosc.lower.value import Unsupported, Value

# exp() of less than minus this is 0 in int16.
EXP_RANGE = 11.2
# An int16 table is 2 KiB to load from flash, where two int8 ones are a quarter of that but take a
# second pass over the tensor. Up to about this many elements, the second pass costs less.
FEW_ELEMENTS = 1024
# How far above its calibrated peak a probability may go before the rest of its row is distorted.
HEADROOM = 8
# A softmax of at most so many rows and classes finds its reciprocals without a table.
FEW_ROWS, MAX_SUMMED = 8, 128
# Tangents this far apart, as a logarithm, move a probability by a sixth of a level at most.
TANGENT_SPACING = 0.07


def _exponentials(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value, Value, int]:
    """The row's maximum m, exp(x - m), its sum, and the most that the sum can be."""
    greatest = x.moved(ir.Max(axes))
    if x.dtype is INT8 and x.node.size <= FEW_ELEMENTS:
        below = ir.Add((1, -1), (0, 0), Requant.unit(INT8, INT8.max))(x.node, greatest.node)
        quant = QParams(1 / INT16.max, 0, INT16)
        entries = quant.quantize(np.exp((levels(INT8) - INT8.max) * x.quant.scale))
        powers = Value(ir.Table(entries)(below), quant)
    else:
        step = max(EXP_RANGE / -INT16.min, x.quant.scale / 4096)
        below = add(x, greatest, QParams(step, 0, INT16), -1).node
        powers = exponential(below, step)
    return greatest, powers, *total(powers, axes)


def _steps_in_one(x: Value) -> int:
    return max(int(1 / x.quant.scale) - 1, 1)


@lowers(aten.softmax.int)
def softmax(ctx: Context, x: Value, dim: int, dtype: Any) -> Value:
    _, powers, sums, most = _exponentials(x, axes := axes_of(x, dim))
    # Scores of a narrow range cannot sum to as little as 1.
    least = max(0.99 * count_of(x, axes) * math.exp(x.quant.low - x.quant.high), 1)
    cap = min(1 / least, HEADROOM * ctx.out.high if ctx.out.high > 0 else 1.0)
    quant, rows = QParams.covering(0, cap, INT16), sums.node.size
    is_small = axes == (x.rank - 1,) and rows <= FEW_ROWS and x.shape[-1] <= MAX_SUMMED
    # A chip that chains elementwise operations is quick enough with the table.
    if is_small and ctx.out.dtype is INT8 and not ctx.limits.chains:
        share = _reciprocal_by_tangents(powers, 1 / cap, ctx.out.high, quant)
    else:
        share = of_total(sums, int(least * _steps_in_one(sums)), most, np.reciprocal, quant)
    return multiply(powers, share, ctx.out)


def _reciprocal_by_tangents(powers: Value, least: float, highest: float, out: QParams) -> Value:
    """1 / the sum over the last axis. The sum is at least `least`, and no probability that is made
    with it is stored as more than `highest`.

    The reciprocal is convex, so it is the greatest of its tangents, and a convolution computes all
    of those at once. That takes two operations, where a table takes seven and 2 KiB of flash.
    """
    count, step, places = powers.shape[-1], powers.quant.scale, [least]

    def spacing(total: ArrayLike) -> np.ndarray:
        # A larger sum leaves smaller probabilities, which fewer tangents hold to the same step.
        return TANGENT_SPACING * np.sqrt(np.maximum(np.multiply(total, highest), 1))

    while places[-1] * np.exp(spacing(places[-1]) / 2) < count:
        places.append(places[-1] * float(np.exp(spacing(places[-1]))))
    touching = np.array(places)
    # Every tangent lies under the curve, so each is raised by half of the gap beside it.
    raised, tangents = 1 + spacing(touching) ** 2 / 8, len(places)
    bias = np.rint(2 * touching / step).astype(np.int64)
    bits = ir.conv_multiplier_bits(INT16)
    slopes = scaling(raised * step / touching**2, count * INT16.max, out, bits)
    lines = replace(ir.Conv.pointwise(-np.ones((tangents, count)), 0, slopes), bias=bias)
    greatest = ir.Max((3,))(lines(ir.reshape(powers.node, 1, 1, -1, count)))
    return Value(ir.reshape(greatest, *powers.shape[:-1], 1), out)


def _log_sum_exp(x: Value, axes: tuple[int, ...], out: QParams | None) -> Value:
    greatest, _, sums, most = _exponentials(x, axes)
    span = math.log(count_of(x, axes) + 1)
    logs = of_total(sums, _steps_in_one(sums), most, np.log, QParams.covering(0, span, INT16))
    return add(greatest, logs, out or QParams.covering(x.quant.low, x.quant.high + span, INT16))


@lowers(aten.logsumexp.default)
def logsumexp(ctx: Context, x: Value, dims: list[int], keepdim: bool) -> Value:
    return _log_sum_exp(x, axes_of(x, dims), ctx.out).reshape(*ctx.shape)


@lowers(aten.log_softmax.int)
def log_softmax(ctx: Context, x: Value, dim: int, dtype: Any) -> Value:
    return add(x, _log_sum_exp(x, axes_of(x, dim), None), ctx.out, -1)


@lowers(aten.layer_norm.default)
def layer_norm(
    ctx: Context, x: Value, sizes: list[int], _: None, __: None, eps: float, *rest: Any
) -> Value:
    axes = tuple(range(x.rank - len(sizes), x.rank))
    centred = centre(x, axes)
    mean_square = variance(x, axes, centred)
    return _over_root(centred, *mean_square, count_of(x, axes), eps, x.quant, ctx.out)


@lowers(aten.rms_norm.default)
def rms_norm(ctx: Context, x: Value, sizes: list[int], weight: None, eps: float) -> Value:
    axes = tuple(range(x.rank - len(sizes), x.rank))
    count = count_of(x, axes)
    return _over_root(x, *sum_of_squares(x, axes, gain=1 / count), count, eps, x.quant, ctx.out)


def _over_root(
    x: Value, mean_square: Value, most: int, count: int, eps: float, source: QParams, out: QParams
) -> Value:
    """x / sqrt(mean_square + eps), for rows down to a quarter of one of `source`'s steps."""
    if eps < 0:
        raise Unsupported("its eps is negative, so its result may not be a number")
    smallest = (source.scale / 4) ** 2 + eps
    if source.dtype is INT8:
        quant = QParams.covering(0, smallest**-0.5, INT16)
        inverse = of_total(mean_square, 0, most, lambda v: (v + eps) ** -0.5, quant)
        return multiply(widen(x), inverse, out)
    # Rows of int16 span more magnitudes than one int16 factor can, so they get its root twice.
    quant = QParams.covering(0, max(smallest, mean_square.quant.scale) ** -0.25, INT16)
    root = of_total(mean_square, 0, most, lambda v: (v + eps) ** -0.25, quant)
    largest = min(math.sqrt(count), out.peak * out.scale)
    reach = math.sqrt(largest * x.quant.peak * x.quant.scale)
    return multiply(multiply(x, root, QParams.covering(-reach, reach, INT16)), root, out)
