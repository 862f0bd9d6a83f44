"""Which samples are fitted to, which judge, and which are outliers, whatever their order."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ethosc.data.spool import Spool
from ethosc.graph.layers import Layer
from ethosc.graph.model import Model
from ethosc.ir import INT16
from ethosc.metrics import GAP

Inputs = Sequence[Tensor]
Samples = Sequence[Inputs]

# A measurement takes at least the first number of samples. The second number are held in memory
# to fit to, and the rest only set ranges.
MIN_SAMPLES, MAX_FIT = 8, 32
# Samples are outliers if they are this rare, and reach this many times further than any other.
OUTLIER_SHARE, OUTLIER_FACTOR = 0.05, 10
# Loggers write these for a missing value: all nines, or the end of an integer type.
_MARKERS = (-999, -9999, -99999, 9999, 99999, -32768, -32767, 32767, 65535)
# What half a second of the evaluator pays for: this many calls, elements or weights.
CALLS, ELEMENTS, WEIGHTS = 4e3, 1.3e7, 4e8


@dataclass(frozen=True)
class Outliers:
    """By their positions in the data."""

    kept: tuple[int, ...] = ()
    """Rare events, which the ranges must hold."""
    dropped: tuple[int, ...] = ()
    """They hold a marker such as -999, or go so far that not even int16 could hold them."""


@dataclass(frozen=True)
class CalibrationSet:
    """Samples by their positions in `samples`."""

    samples: Callable[[int], Inputs]
    used: Sequence[int]
    """All that set ranges. For a stream, they are its calls in order."""
    fit: Sequence[int]
    probes: Sequence[int]
    """The search measures its candidates on these."""
    held_out: Sequence[int]
    """These confirm the result, and give the reported error. Nothing is fitted to them. For a
    stream that is longer than its probes, they are as much of it as there is time to play."""
    count: int
    """How many the user gave."""
    outliers: Outliers

    def read(self, positions: Iterable[int]) -> list[Inputs]:
        return list(map(self.samples, positions))

    def rest(self) -> Iterator[Inputs]:
        """The samples that set ranges and are not fitted to."""
        return map(self.samples, sorted(set(self.used).difference(self.fit)))

    def mapped(self, convert: Callable[[Inputs], Inputs]) -> CalibrationSet:
        return replace(self, samples=lambda position: convert(self.samples(position)))


def draw(
    samples: Iterable[Inputs], spool: Spool, ignored: Collection[int], probes: int
) -> CalibrationSet:
    """Splits samples that do not depend on each other, with about `probes` to measure on.

    Outliers are not looked for in the inputs at the `ignored` positions, such as masks.
    """
    keys, extents, seen = [], [], Counter[bytes]()
    for inputs in samples:
        spool.append(inputs)
        digest = hashlib.sha256()
        for x in inputs:
            digest.update(x.flatten().contiguous().view(torch.uint8).numpy().data)
        # A sample's place in the draw depends on its content, and equal ones fall apart.
        seen[digest.digest()] += 1
        digest.update(str(seen[digest.digest()]).encode())
        keys.append(digest.digest())
        watched = (x for i, x in enumerate(inputs) if x.is_floating_point() and i not in ignored)
        extents.append(list(map(_extent, watched)))
    outliers = _outliers(np.array(extents))
    used = sorted(set(range(len(keys))).difference(outliers.dropped))
    order = sorted(set(used).difference(outliers.kept), key=keys.__getitem__)
    rare, probes = sorted(outliers.kept, key=keys.__getitem__), max(probes, MIN_SAMPLES)
    held = min(len(order) // 3, probes, 2 * MAX_FIT) if len(used) >= 2 * MIN_SAMPLES else 0
    # One rare event is measured in the search, and another, if there is one, in the verdict.
    fit = [*order[held : held + 1], *rare[:1], *order[held + 1 :]][:MAX_FIT]
    held_out = [*order[:held], *rare[-1:]] if held else []
    return CalibrationSet(spool.__getitem__, used, fit, fit[:probes], held_out, len(keys), outliers)


def _extent(x: Tensor) -> tuple[float, float, float, bool, bool]:
    """The least, the median and the greatest value, whether one value stands far apart from all the
    others, and whether all are whole numbers."""
    x = x.float()
    distance = (x - (median := x.median())).abs()
    far = x[distance >= distance.max() / OUTLIER_FACTOR]
    is_lone, is_whole = bool((far == far[:1]).all()), torch.equal(x, x.round())
    return float(x.min()), float(median), float(x.max()), is_lone, is_whole


def _outliers(extents: np.ndarray) -> Outliers:
    """`extents` holds the `_extent` of each sample's each input."""
    if len(extents) < MIN_SAMPLES or not extents.size:
        return Outliers()
    rare, dropped = np.zeros((2, len(extents)), bool)
    for low, median, high, is_lone, is_whole in extents.transpose(1, 2, 0):
        centre = np.median(median)
        furthest = np.where(high - centre > centre - low, high, low)
        reach = np.abs(furthest - centre)
        is_known = (is_lone > 0) & np.isin(furthest, _MARKERS)
        # Samples with a well-known marker do not count toward `OUTLIER_SHARE`.
        most = max(int(OUTLIER_SHARE * len(reach)), 1) + np.count_nonzero(is_known)
        ranked = np.sort(reach)[::-1][: most + 1]
        gaps = np.flatnonzero((ranked[:-1] > OUTLIER_FACTOR * ranked[1:]) & (ranked[1:] > 0))
        if not len(gaps):
            continue
        usual = ranked[gaps[-1] + 1]
        # Any other marker is a whole number among fractions, or the very same number each time.
        _, which, counts = np.unique(furthest, return_inverse=True, return_counts=True)
        is_round = (furthest == furthest.round()) & (is_whole.mean() < 0.5)
        is_marker = is_known | ((is_lone > 0) & (is_round | (counts[which] > 1)))
        rare |= reach > usual
        dropped |= (reach > usual) & (is_marker | (reach > usual * INT16.max / GAP))
    if rare.mean() >= 0.5:
        return Outliers()
    return Outliers(*(tuple(np.flatnonzero(x).tolist()) for x in (rare & ~dropped, dropped)))


def affordable_runs(model: Model) -> int:
    """How many samples one measurement of the model may take."""
    layers = filter(None, map(Layer.of, model.calls))
    work = sum(1 / CALLS + call.numel() / ELEMENTS for call in model.calls)
    return int(1 / (work + sum(layer.weight.numel() for layer in layers) / WEIGHTS))
