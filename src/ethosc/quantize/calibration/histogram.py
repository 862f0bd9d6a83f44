"""A tensor's values over all samples, in constant memory, and the best range for them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.qparams import QParams
from ethosc.ir import INT8, INT16, DType
from ethosc.quantize.plan import MASK_MARGIN, MASKED

BINS = 2048
# int16 has levels to spare, so its range leaves room for data that calibration did not see.
WIDE_HEADROOM = 1.5
# The tail of a tensor's values is estimated from the peaks of so many batches. That is rough, so
# it may widen a range only so far.
TAIL_BATCHES = 8
MAX_HEADROOM = {INT8: 2.0, INT16: 3.0}
# So few peaks may show too short a tail, and one clipped sample outweighs the rounding of hundreds.
CAUTION = 1.35
_FRACTIONS = np.concatenate([1 - np.arange(24) / 40, 0.4 * 0.85 ** np.arange(12)])

Curve = Callable[[np.ndarray], np.ndarray]
"""What the model makes of a tensor's values: one row for each of its results."""


def affordable_headroom(sqnr_db: float) -> float:
    """The share that suits a model with this error. Where rounding already makes much noise, a
    rare clipped value adds little to it, and wider ranges add a lot."""
    return float(np.interp(sqnr_db, (20, 32), (0, 1)))


def mask_floor(margin: float) -> float:
    """Values at or below this are masks, which no range need hold."""
    return MASKED if margin else -math.inf


def mask_depth(margin: float) -> float:
    """How far below the least real value a mask is stored."""
    return margin or MASK_MARGIN


class Histogram:
    """Counts values in `BINS` bins over [-reach, reach], and doubles the reach as needed."""

    def __init__(self, margin: float = 0.0) -> None:
        """`margin` is that of a `RangeSpec`. Without one, only minus infinity is a mask."""
        self.margin = margin
        self.low, self.high = math.inf, -math.inf
        self.masked = False
        self.counts = np.zeros(BINS)
        self.reach = 0.0
        self.batches = self.elements = 0
        self._peaks: tuple[list[float], list[float]] = [], []
        """The furthest that batches have reached below zero, and above it, in descending order."""

    def observe(self, values: Tensor) -> None:
        values = values.detach().float()
        if not values.numel():
            return
        low, high = map(float, torch.aminmax(values))
        floor = mask_floor(self.margin)
        if not floor < low <= high < math.inf:
            self.masked |= bool((values <= floor).any())
            self.observe(values[(values > floor) & (values < math.inf)])
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.batches, self.elements = self.batches + 1, self.elements + values.numel()
        for peaks, peak in zip(self._peaks, (-low, high), strict=True):
            peaks[:] = sorted([*peaks, peak], reverse=True)[: TAIL_BATCHES + 1]
        if (needed := max(-low, high)) < 1e-30:
            return
        self.reach = self.reach or needed
        while self.reach < needed:
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), BINS // 4)
            self.reach *= 2
        counts = torch.histc(values, BINS, -self.reach, self.reach).numpy()
        self.counts += counts
        # Zero is stored exactly, so it says nothing about the range.
        self.counts[BINS // 2] -= min(
            values.numel() - int(values.count_nonzero()), counts[BINS // 2]
        )

    @property
    def is_constant(self) -> bool:
        return self.low >= self.high and not self.masked

    def has_rare_peaks(self, factor: float) -> bool:
        """Whether a few batches go `factor` times as far as all the others."""
        peaks = sorted((*self._peaks[0], *self._peaks[1]), reverse=True)
        return self.batches > 2 * TAIL_BATCHES and peaks[0] > factor * peaks[TAIL_BATCHES]

    def choose(
        self, dtype: DType, *, clip: bool, headroom: float = 0.0, curve: Curve | None = None
    ) -> QParams:
        """The range policy. One batch is too few to say what may be clipped.

        `headroom` is the share, from 0 to 1, of the allowance for values beyond any that were seen.
        """
        clips = clip and dtype is INT8 and self.batches > 1
        quant = self._least_error(curve) if clips else self._whole(dtype)
        return self._with_headroom(quant, headroom) if self.batches >= TAIL_BATCHES else quant

    def _with_headroom(self, quant: QParams, share: float) -> QParams:
        """The batches' highest peaks are taken to have an exponential tail. Each end goes out until
        what a new batch would lose to clipping is outweighed by the coarser rounding of everything
        else. An end that clips many batches has been chosen on enough evidence, and stays."""
        ends, span = [-quant.low, quant.high], quant.high - quant.low
        rounding = self.elements / self.batches * quant.scale**2 / 12
        for side, peaks in enumerate(self._peaks):
            peaks = peaks[: self.batches // 2 + 1]
            tail = float(np.mean(peaks[:-1])) - peaks[-1]
            if tail > 0 and peaks[0] > 0 and peaks[-1] <= ends[side]:
                odds = (len(peaks) - 1) / self.batches * tail * span / rounding
                wanted = peaks[-1] + tail * math.log(max(odds, 1)) * CAUTION * share
                ends[side] = max(ends[side], min(wanted, MAX_HEADROOM[quant.dtype] * peaks[0]))
        if ends == [-quant.low, quant.high]:
            return quant
        return QParams.covering(-ends[0], ends[1], quant.dtype)

    def _whole(self, dtype: DType) -> QParams:
        low, high = (self.low, self.high) if self.low <= self.high else (0.0, 0.0)
        if self.masked:
            low -= mask_depth(self.margin)
        room = 1.0 if dtype is INT8 else WIDE_HEADROOM
        return QParams.covering(low * room, high * room, dtype)

    def _least_error(self, curve: Curve | None) -> QParams:
        """The int8 range with the least squared error, of rounding and clipping together."""
        whole = self._whole(INT8)
        if self.masked or self.is_constant or not self.counts.any():
            return whole
        edges = np.linspace(-self.reach, self.reach, BINS + 1)
        edges = np.clip(edges, self.low, self.high)
        at_edges = np.atleast_2d(curve(edges) if curve else edges)
        if not np.isfinite(at_edges).all():
            return whole
        at_centres = (at_edges[:, 1:] + at_edges[:, :-1]) / 2
        slopes = np.diff(at_edges) / np.maximum(np.diff(edges), self.reach / BINS)
        sensitivity = float(((slopes**2).sum(0) * self.counts).sum())

        def clipping(ends: np.ndarray, side: int) -> np.ndarray:
            at_ends = np.array([np.interp(ends, edges, row) for row in at_edges])
            beyond = side * ((edges[1:] + edges[:-1]) / 2 - ends[:, None]) > 0
            errors = ((at_centres[:, None] - at_ends[:, :, None]) ** 2).sum(0)
            return (errors * beyond) @ self.counts

        lows, highs = min(self.low, 0) * _FRACTIONS, max(self.high, 0) * _FRACTIONS
        # What clipping costs is known only between the least value and the greatest.
        lows, highs = np.minimum(lows, self.high), np.maximum(highs, self.low)
        steps = (highs - lows[:, None]) / 255
        errors = clipping(lows, -1)[:, None] + clipping(highs, 1) + sensitivity * steps**2 / 12
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return QParams.covering(lows[low], highs[high], INT8)
