"""Measures an output against its reference, a sample at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import SupportsFloat

import numpy as np

MAX_DB = 100.0
# Below this, the error is more than a tenth of the signal; below this, a third.
POOR_DB, LOST_DB = 20.0, 10.0
POOR_AGREEMENT = 0.9
# An output of at most so many columns and elements has its columns judged one by one.
MAX_COLUMNS, MAX_SMALL = 16, 256
# With fewer samples than this, neither their spread nor their median means anything.
MIN_SAMPLES = 4


@dataclass(frozen=True)
class PartError:
    """One part of an output that is a concatenation, or one column."""

    name: str
    sqnr_db: float


@dataclass(frozen=True)
class OutputError:
    """An output against the reference. A figure that does not apply to the output is None."""

    name: str
    sqnr_db: float | None
    cosine: float | None
    max_error: float
    clipped: float | None
    """The share of reference values that lie outside the output's range."""
    agreement: float | None
    """The share of equal elements for integers and masks; of equal top-1 for class scores."""
    parts: tuple[PartError, ...] = ()
    accuracy: float | None = None
    """Top-1 against labels."""
    reference_accuracy: float | None = None
    variation_db: float | None = None
    """Like the SQNR, with each element's variance over the samples as the signal."""
    columns: tuple[PartError, ...] = ()
    """The same for each column of a small output."""
    median_sqnr_db: float | None = None
    lowest_sqnr_db: float | None = None
    """Of one sample, whose signal is taken as no less than the mean."""
    largest_share: float | None = None
    """Of the signal, that one sample supplies."""


def decibels(signal: float, noise: float) -> float:
    """Limited to +-`MAX_DB`, so that it is always a number."""
    if noise <= 0 or signal <= 0:
        return MAX_DB if noise <= 0 else -MAX_DB
    return max(min(10 * math.log10(signal / noise), MAX_DB), -MAX_DB)


def columns_of(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """A mask for each column of a small output."""
    axis = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    if axis is None or shape[axis] > MAX_COLUMNS or math.prod(shape) > MAX_SMALL:
        return {}
    return {f"column {i}": np.indices(shape)[axis] == i for i in range(shape[axis])}


class Meter:
    def __init__(
        self,
        name: str,
        parts: Mapping[str, np.ndarray] | None = None,
        limits: tuple[float, float] | None = None,
        *,
        in_detail: bool = True,
    ) -> None:
        """`parts` holds a mask for each part of the output, and `limits` the ends of its range.

        `in_detail` judges it by how it varies too, and column by column, and sample by sample.
        """
        self._detail = _Detail() if in_detail else None
        self.name, self.parts, self.limits = name, parts or {}, limits
        self._sums: dict[str, float] = {}
        self._max_error = 0.0
        self._is_real = True
        self.label_problem: str | None = None
        """Why the labels cannot be this output's classes, if they cannot."""

    def _add(self, **amounts: SupportsFloat) -> None:
        for key, amount in amounts.items():
            self._sums[key] = self._sums.get(key, 0.0) + float(amount)

    def _ratio(self, part: str, whole: str) -> float | None:
        return (
            self._sums[part] / self._sums[whole]
            if part in self._sums and self._sums[whole]
            else None
        )

    def add(
        self, reference: np.ndarray, actual: np.ndarray, label: np.ndarray | None = None
    ) -> None:
        if reference.dtype.kind == "c":
            reference, actual = (np.stack([x.real, x.imag], -1) for x in (reference, actual))
        self._is_real = reference.dtype.kind == "f"
        want, have = (
            reference.astype(np.float64),
            actual.astype(np.float64).reshape(reference.shape),
        )
        finite = np.isfinite(want)
        want, have = np.where(finite, want, 0), np.where(finite, np.nan_to_num(have), 0)
        error = have - want
        self._max_error = max(self._max_error, float(np.abs(error).max(initial=0)))
        self._add(signal=np.vdot(want, want), noise=np.vdot(error, error), elements=want.size)
        self._add(power=np.vdot(have, have), product=np.vdot(want, have))
        if self._detail and self._is_real:
            self._detail.add(want, error)
        for name, mask in self.parts.items():
            self._add(**{f"signal {name}": (want[mask] ** 2).sum()})
            self._add(**{f"noise {name}": (error[mask] ** 2).sum()})
        if self.limits:
            self._add(clipped=np.count_nonzero((want < self.limits[0]) | (want > self.limits[1])))
        classes = math.inf
        if self._is_real:
            if not _are_class_scores(want.shape):
                return
            classes = max(want.shape[1:] or want.shape)
            want, have = (
                x.reshape(-1, max(x.shape[1:] or x.shape)).argmax(1) for x in (want, have)
            )
        self._add(equal=np.count_nonzero(want == have), answers=want.size)
        if label is not None and label.size == want.size:
            if len(bad := label[(label < 0) | (label >= classes) | (label != np.floor(label))]):
                span = f"from 0 to {classes - 1}" if self._is_real else "from 0 up"
                self.label_problem = (
                    f"The label {bad.flat[0]:g} cannot be a class of {self.name}, so the "
                    f"accuracies mean little. Labels are whole numbers {span}."
                )
            right, also = (np.count_nonzero(x.ravel() == label.ravel()) for x in (have, want))
            self._add(right=right, reference_right=also, labels=label.size)

    def result(self) -> OutputError:
        sums, real = self._sums, self._is_real
        lengths = math.sqrt(sums["signal"] * sums["power"])
        error = OutputError(
            self.name,
            decibels(sums["signal"], sums["noise"]) if real else None,
            sums["product"] / lengths if real and lengths else None,
            self._max_error,
            self._ratio("clipped", "elements"),
            self._ratio("equal", "answers"),
            tuple(
                PartError(n, decibels(sums[f"signal {n}"], sums[f"noise {n}"])) for n in self.parts
            ),
            self._ratio("right", "labels"),
            self._ratio("reference_right", "labels"),
        )
        return self._detail.added_to(error) if self._detail else error


class _Detail:
    """Each element's spread (by Welford's method) and noise, and each sample's signal and noise."""

    def __init__(self) -> None:
        self.mean = self.spread = self.noise = np.zeros(())
        self.samples: list[tuple[float, float]] = []

    def add(self, want: np.ndarray, error: np.ndarray) -> None:
        self.samples.append((float(np.vdot(want, want)), float(np.vdot(error, error))))
        change = want - self.mean
        self.mean = self.mean + change / len(self.samples)
        self.spread = self.spread + change * (want - self.mean)
        self.noise = self.noise + error**2

    def added_to(self, error: OutputError) -> OutputError:
        count = len(self.samples)
        if count < MIN_SAMPLES:
            return error
        signal, noise = np.array(self.samples).T
        typical = float(np.median(signal))
        return replace(
            error,
            variation_db=self._beside_spread(np.ones(self.noise.shape, bool)),
            columns=tuple(
                PartError(name, figure)
                for name, mask in columns_of(self.noise.shape).items()
                if (figure := self._beside_spread(mask)) is not None
            ),
            median_sqnr_db=decibels(typical, float(np.median(noise))) if typical else None,
            # A quiet sample is not held to its own small signal.
            lowest_sqnr_db=min(map(decibels, np.maximum(signal, signal.mean()), noise)),
            largest_share=float(signal.max() / signal.sum()) if signal.any() else None,
        )

    def _beside_spread(self, mask: np.ndarray) -> float | None:
        """None for what is constant, to within the rounding of floats."""
        count, spread = len(self.samples), float(self.spread[mask].sum())
        if spread <= 1e-12 * count * (self.mean[mask] ** 2).sum():
            return None
        return decibels(spread * count / (count - 1), float(self.noise[mask].sum()))


def _are_class_scores(shape: tuple[int, ...]) -> bool:
    """One axis of scores, perhaps after a batch axis."""
    return 0 not in shape and sum(size > 1 for size in shape[1:] or shape) == 1


def figures(errors: Sequence[OutputError]) -> np.ndarray:
    """In dB, for every output and every part of one. Agreement counts as its odds."""
    found = []
    for error in errors:
        if error.sqnr_db is not None:
            found += [error.sqnr_db, *(part.sqnr_db for part in error.parts)]
        elif error.agreement is not None:
            found.append(decibels(1, 1 - error.agreement))
    return np.array(found or [MAX_DB])


def aspects(error: OutputError) -> dict[str, float]:
    """Every figure by which an output may be poor, by what it is of. `POOR_DB` is the bar."""
    if error.sqnr_db is None:
        odds = decibels(1 - POOR_AGREEMENT, 1 - (error.agreement or 0))
        return {} if error.agreement is None else {"": POOR_DB + odds}
    found = {
        "": error.sqnr_db,
        **{part.name: part.sqnr_db for part in error.parts},
        "beside how it varies": error.variation_db,
        **{f"{column.name} beside how it varies": column.sqnr_db for column in error.columns},
        "on the median sample": error.median_sqnr_db,
    }
    return {name: figure for name, figure in found.items() if figure is not None}


def quality(errors: Sequence[OutputError]) -> np.ndarray:
    return np.array([figure for error in errors for figure in aspects(error).values()] or [MAX_DB])


def is_poor(errors: Sequence[OutputError]) -> bool:
    return bool(quality(errors).min() < POOR_DB)


def total_noise(decibels: np.ndarray) -> float:
    """As a share of the signal, so that the worst figures count most."""
    return float(np.sum(10 ** (-decibels / 10)))
