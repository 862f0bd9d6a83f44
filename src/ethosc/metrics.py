"""Measures an output against its reference, a sample at a time, and says what counts as poor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, SupportsFloat

import numpy as np

from ethosc.errors import InputError

MAX_DB = 100.0
# Below the first, the error is more than a tenth of the signal. Below the second, it is a third.
POOR_DB, LOST_DB = 20.0, 10.0
POOR_AGREEMENT = 0.9
# An output of at most this many columns and elements has its columns judged one by one.
MAX_COLUMNS, MAX_SMALL = 16, 256
# With fewer samples than this, neither their spread nor their median means anything.
MIN_SAMPLES = 4
# Values that are this many times smaller than the rest of an output are judged on their own.
GAP = 16
# A probability that never passes this has not been seen to detect anything.
DORMANT = 0.1
# A stream's error is given for up to this many stretches, each of at least this many calls.
STRETCHES, MIN_STRETCH = 24, 8
VARIATION = "against its variation"

Metric = Callable[[list[np.ndarray], list[np.ndarray]], Any]
"""A user's score for one sample, from the original's outputs and the file's. Higher is better."""


@dataclass(frozen=True)
class PartError:
    """A slice of an output, or the start or the end of a stream."""

    name: str
    sqnr_db: float
    is_dormant: bool = False
    """It is a probability that stayed near zero, so its SQNR says nothing."""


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
    """The share of the signal that one sample supplies."""
    positive_db: float | None = None
    """The SQNR of the values above zero, if the others go much further, as logits do."""
    over_time: tuple[tuple[int, float], ...] = ()
    """For each stretch of a stream, the number of calls at its end, and its SQNR."""
    is_dormant: bool = False
    """It is a probability that stayed near zero, so its SQNR says nothing."""
    is_measured: bool = True
    """False if it depends on an operator that cannot be run on the host."""
    is_state: bool = False
    """It is fed back, and matters only through the model's other outputs."""

    @property
    def bar_db(self) -> float:
        """A figure below this is poor."""
        return LOST_DB if self.is_state else POOR_DB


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


def faint_slice(
    power: np.ndarray, parts: Iterable[np.ndarray], *, has_zeros: bool
) -> dict[str, np.ndarray]:
    """The positions along one axis whose values are `GAP` times smaller than the largest, and which
    a clear step sets apart from the others. `power` is each element's, summed over the samples.

    It is no slice if the `parts` of a concatenation already set it apart. A few positions may be
    weak channels. They count only if they are under an int8 step of the others, and never if the
    output `has_zeros`, as after a ReLU.
    """
    best, found = 0.0, {}
    for axis, size in enumerate(() if columns_of(power.shape) else power.shape):
        each = power.sum(tuple(other for other in range(power.ndim) if other != axis))
        ranked = np.sort(each[each > 0])
        gaps, depths = ranked[1:] / ranked[:-1], ranked[-1:] / ranked[:-1]
        is_lone = (
            (gaps > np.iinfo(np.int8).max ** 2) & (depths < 10 ** (MAX_DB / 10)) & (not has_zeros)
        )
        is_group = (gaps > GAP) & (depths > GAP**2)
        gaps *= np.where(np.arange(len(gaps)) < (size - 1) // MAX_COLUMNS, is_lone, is_group)
        if gaps.max(initial=0) > best:
            best, faint = gaps.max(), (each > 0) & (each <= ranked[gaps.argmax()])
            mask = np.broadcast_to(faint.reshape(-1, *[1] * (power.ndim - 1 - axis)), power.shape)
            plural = "s" if faint.sum() > 1 else ""
            found = {f"the {faint.sum()} faint position{plural} along axis {axis}": mask}
    masks = list(parts)
    return {
        name: faint
        for name, faint in found.items()
        if not masks or any(faint[x].any() != faint[x].all() for x in masks)
    }


class Meter:
    def __init__(
        self,
        name: str,
        parts: Mapping[str, np.ndarray] | None = None,
        limits: tuple[float, float] | None = None,
        probabilities: Collection[str] = (),
        *,
        is_state: bool = False,
    ) -> None:
        """`parts` holds a mask for each part of the output, and `limits` the ends of its range.

        `probabilities` names the parts that are such, with "" for the whole output. They are meant
        to be near zero most of the time, so they are not judged by their spread or their median.
        Nor is an output that `is_state`.
        """
        self.name, self.parts, self.limits = name, parts or {}, limits
        self.probabilities, self.is_state = probabilities, is_state
        self.label_problem: str | None = None
        """Why the labels cannot be this output's classes, if they cannot."""
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._max_error = self._least = 0.0
        self._is_real = True
        self._samples: list[tuple[float, float]] = []
        """Each sample's signal and noise."""
        # For each element. The spread is summed by Welford's method.
        self._mean = self._spread = self._noise = self._greatest = np.zeros(())

    def add(
        self, reference: np.ndarray, actual: np.ndarray, label: np.ndarray | None = None
    ) -> None:
        if reference.dtype.kind == "c":
            reference, actual = (np.stack([x.real, x.imag], -1) for x in (reference, actual))
        self._is_real = reference.dtype.kind == "f"
        want, have = reference.astype(float), actual.astype(float).reshape(reference.shape)
        if not np.isfinite(want + have).all():
            finite = np.isfinite(want)
            want, have = np.where(finite, want, 0), np.where(finite, np.nan_to_num(have), 0)
        error = have - want
        self._max_error = max(self._max_error, float(np.abs(error).max(initial=0)))
        self._least = min(self._least, float(want.min(initial=0)))
        self._samples.append((float(np.vdot(want, want)), float(np.vdot(error, error))))
        change = want - self._mean
        self._mean = self._mean + change / len(self._samples)
        self._spread = self._spread + change * (want - self._mean)
        self._noise, self._greatest = self._noise + error**2, np.maximum(self._greatest, want)
        above, missed = want[want > 0], error[want > 0]
        self._add(positive=np.vdot(above, above), positive_noise=np.vdot(missed, missed))
        self._add(power=np.vdot(have, have), product=np.vdot(want, have), elements=want.size)
        self._add(zeros=want.size - np.count_nonzero(want))
        if self.limits:
            self._add(clipped=np.count_nonzero((want < self.limits[0]) | (want > self.limits[1])))
        if not self._is_real:
            self._add_answers(want, have, label, math.inf)
        elif _are_class_scores(want.shape):
            classes = max(want.shape[1:] or want.shape)
            wanted, given = (x.reshape(-1, classes).argmax(1) for x in (want, have))
            if label is not None and label.size == want.size:
                rows = label.reshape(-1, classes)
                label = rows.argmax(1) if is_one_hot(rows) else None
            self._add_answers(wanted, given, label, classes)

    def _add_answers(
        self, want: np.ndarray, have: np.ndarray, label: np.ndarray | None, classes: float
    ) -> None:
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

    def _add(self, **amounts: SupportsFloat) -> None:
        for key, amount in amounts.items():
            self._sums[key] += float(amount)

    def _ratio(self, part: str, whole: str) -> float | None:
        sums = self._sums
        return sums[part] / sums[whole] if part in sums and sums[whole] else None

    def result(self, steps: Sequence[int] = ()) -> OutputError:
        """If the samples were calls of one stream, `steps` has the number of each, from 0."""
        error = OutputError(
            self.name,
            None,
            None,
            self._max_error,
            self._ratio("clipped", "elements"),
            self._ratio("equal", "answers"),
            accuracy=self._ratio("right", "labels"),
            reference_accuracy=self._ratio("reference_right", "labels"),
        )
        if not self._is_real:
            return error
        signal, noise = np.array(self._samples).T
        is_plain = not self.is_state and "" not in self.probabilities
        in_detail = is_plain and len(signal) >= MIN_SAMPLES
        power = np.asarray(self._spread + len(signal) * self._mean**2)
        masks = dict(self.parts)
        if in_detail:
            masks |= faint_slice(power, self.parts.values(), has_zeros=bool(self._sums["zeros"]))
        lengths = math.sqrt(signal.sum() * self._sums["power"])
        error = replace(
            error,
            sqnr_db=decibels(signal.sum(), noise.sum()),
            cosine=self._sums["product"] / lengths if lengths else None,
            parts=tuple(
                PartError(x, decibels(power[at].sum(), self._noise[at].sum()), self._is_dormant(x))
                for x, at in masks.items()
            ),
            is_dormant=self._is_dormant(""),
            is_state=self.is_state,
        )
        error = self._with_detail(error, signal, noise) if in_detail else error
        is_stream = len(steps) >= 2 * MIN_STRETCH
        return self._over_time(error, signal, noise, np.array(steps)) if is_stream else error

    def _is_dormant(self, part: str) -> bool:
        greatest = self._greatest[self.parts[part]] if part in self.parts else self._greatest
        return part in self.probabilities and bool(greatest.max(initial=0) < DORMANT)

    def _with_detail(
        self, error: OutputError, signal: np.ndarray, noise: np.ndarray
    ) -> OutputError:
        typical, sums = float(np.median(signal)), self._sums
        is_lopsided = 0 < GAP * self._greatest.max(initial=0) < -self._least
        return replace(
            error,
            variation_db=self._beside_spread(np.ones(self._noise.shape, bool)),
            columns=tuple(
                PartError(name, figure)
                for name, mask in columns_of(self._noise.shape).items()
                if (figure := self._beside_spread(mask)) is not None
            ),
            median_sqnr_db=decibels(typical, float(np.median(noise))) if typical else None,
            # A quiet sample is not held to its own small signal.
            lowest_sqnr_db=min(map(decibels, np.maximum(signal, signal.mean()), noise)),
            largest_share=float(signal.max() / signal.sum()) if signal.any() else None,
            positive_db=decibels(sums["positive"], sums["positive_noise"]) if is_lopsided else None,
        )

    def _beside_spread(self, mask: np.ndarray) -> float | None:
        """None for what is constant, to within the rounding of floats."""
        count, spread = len(self._samples), float(self._spread[mask].sum())
        if spread <= 1e-12 * count * (self._mean[mask] ** 2).sum():
            return None
        return decibels(spread * count / (count - 1), float(self._noise[mask].sum()))

    def _over_time(
        self, error: OutputError, signal: np.ndarray, noise: np.ndarray, steps: np.ndarray
    ) -> OutputError:
        """The first and the last stretch become parts. A stretch of silence is judged against the
        usual signal, and not against its own."""
        stretches = np.array_split(np.arange(len(steps)), min(STRETCHES, len(steps) // MIN_STRETCH))
        powers = [signal[at].mean() for at in stretches]
        usual = np.mean(powers) if "" in self.probabilities else np.median(powers) or signal.mean()
        history = tuple(
            (int(steps[at[-1]]) + 1, decibels(max(power, usual), noise[at].mean()))
            for at, power in zip(stretches, powers, strict=True)
        )
        ends = (
            PartError(f"the {name} {len(stretches[at])} calls", history[at][1], error.is_dormant)
            for name, at in (("first", 0), ("last", -1))
        )
        return replace(error, over_time=history, parts=(*error.parts, *ends))


def is_one_hot(rows: Any) -> bool:
    """Whether an array or a tensor is a matrix with a single 1 in each row, and zeros elsewhere."""
    is_binary = rows.ndim == 2 and ((rows == 0) | (rows == 1)).all()
    return bool(is_binary and (rows.sum(1) == 1).all())


def _are_class_scores(shape: tuple[int, ...]) -> bool:
    """One axis of scores, perhaps after a batch axis."""
    return 0 not in shape and sum(size > 1 for size in shape[1:] or shape) == 1


def metric_of(metric: Metric, wanted: list[np.ndarray], got: list[np.ndarray]) -> float:
    """The user's score for one sample. The function gets copies, which it may change."""
    value = metric([x.copy() for x in wanted], [x.copy() for x in got])
    if getattr(value, "shape", None) == ():
        value = value.item()
    if not isinstance(value, Real):
        raise InputError(f"metric must return one number, not a {type(value).__name__}")
    return float(value)


def mean_metric(values: Iterable[float]) -> float:
    """A sample that the metric scores as NaN, such as a picture of nothing, does not count."""
    if not (scored := [value for value in values if not math.isnan(value)]):
        raise InputError("metric returned NaN for every sample that it was given")
    return sum(scored) / len(scored)


def sqnrs(error: OutputError) -> dict[str, float]:
    """In dB, of the whole output under "", and of each part. Agreement is put on the same scale,
    so that `POOR_AGREEMENT` comes to `POOR_DB`."""
    if error.agreement is not None and error.sqnr_db is None:
        return {"": POOR_DB + decibels(1 - POOR_AGREEMENT, 1 - error.agreement)}
    whole = {} if error.sqnr_db is None or error.is_dormant else {"": error.sqnr_db}
    return whole | {part.name: part.sqnr_db for part in error.parts if not part.is_dormant}


def details(error: OutputError) -> dict[str, float]:
    """The other figures by which an output may be poor, each under what it is measured on."""
    found = {
        "on the median sample": error.median_sqnr_db,
        VARIATION: error.variation_db,
        **{f"{column.name} {VARIATION}": column.sqnr_db for column in error.columns},
        "in its values above zero": error.positive_db,
    }
    return {name: figure for name, figure in found.items() if figure is not None}


def is_poor(errors: Sequence[OutputError]) -> bool:
    return any(x < e.bar_db for e in errors for x in (sqnrs(e) | details(e)).values())
