"""The fixed-point arithmetic that TFLite's integer kernels are made of, as IR."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ethosc.graph.qparams import QParams
from ethosc.importers.tflite.exact.registry import Inexact
from ethosc.ir import INT16, DType, Requant
from ethosc.transform.words import Word

ONE = 1 << 31
"""1.0 in a word that is all fraction. The largest word is one less."""


def requant(scale: ArrayLike, zero_point: int, dtype: DType) -> Requant:
    """A real scale as the kernels apply it: a multiplier of 31 bits, and two roundings."""
    scales = np.atleast_1d(np.asarray(scale, np.float64))
    fractions, exponents = np.frexp(scales[:1] if np.all(scales == scales[0]) else scales)
    multipliers = np.floor(fractions * ONE + 0.5).astype(np.int64)
    carries = multipliers == ONE
    multipliers, shifts = multipliers >> carries, 31 - exponents - carries
    if shifts.min() < 2:
        raise Inexact
    multipliers, shifts = np.where(shifts > 62, 0, multipliers), np.minimum(shifts, 62)
    return Requant(tuple(multipliers.tolist()), tuple(shifts.tolist()), zero_point, dtype, True)


def to(out: QParams, step: ArrayLike) -> Requant:
    """From integers that are worth `step` each."""
    return requant(np.asarray(step, np.float64) / out.scale, out.zero_point, out.dtype)


def for_64_bits(scaling: Requant) -> Requant:
    """What a kernel with 64-bit sums makes of a scale: 15 bits of it, and one rounding."""
    multipliers = tuple(min((m + (1 << 15)) >> 16, INT16.max) for m in scaling.multiplier)
    if min(shifts := tuple(shift - 16 for shift in scaling.shift)) < 2:
        raise Inexact
    return replace(scaling, multiplier=multipliers, shift=shifts, double_round=False)


def float32_product(a: float, b: float) -> float:
    """Some kernels multiply two scales before they widen them to double."""
    return float(np.float32(a) * np.float32(b))


def divided_by(count: int, zero_point: int, dtype: DType) -> Requant:
    """Rounds halves away from zero, since the multiplier is just over the reciprocal."""
    shift = 30 + (count - 1).bit_length()
    return Requant(((1 << shift) // count + 1,), (shift,), zero_point, dtype)


def half_reciprocal(x: Word) -> Word:
    """1 / (2 * x) for a fraction from 0.5 to 1, by three of Newton's steps."""
    one = 1 << 29
    estimate = (x @ round(-32 / 17 * one)) + round(48 / 17 * one)
    for _ in range(3):
        estimate += (estimate @ (one - estimate @ x)).times(4)
    # It reaches 0.5 at most, and twice that is one more than the largest word.
    return estimate + estimate.minimum((ONE >> 1) - 1)


def exp_of_negative(x: np.ndarray) -> np.ndarray:
    """gemmlowp's exponential, from words with 26 bits of fraction to words with 31."""

    def high(a: ArrayLike, b: ArrayLike) -> np.ndarray:
        return (np.multiply(a, b, dtype=np.int64) + (1 << 30)) >> 31

    def halved(a: np.ndarray, places: int) -> np.ndarray:
        return (a + (1 << places - 1) - (a < 0)) >> places

    # A Taylor series about -1/8 covers the last quarter, and each bit above that is a factor.
    quarter, centre = 1 << 24, round(math.exp(-1 / 8) * ONE)
    last = (x & quarter - 1) - quarter
    t = last * 32 + (1 << 28)
    square = high(t, t)
    higher = high(halved(high(square, square), 2) + high(square, t), round(ONE / 3))
    result = centre + high(centre, t + halved(higher + square, 1))
    for bit in range(7):
        factor = round(math.exp(-(2.0 ** (bit - 2))) * ONE)
        result = np.where((last - x) & quarter << bit, high(result, factor), result)
    return np.where(x == 0, ONE - 1, result)
