"""One score for a candidate, and one statement of what is good enough."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ethosc.metrics import LOST_DB, MAX_COLUMNS, MAX_DB, POOR_DB, OutputError, details, sqnrs

# The search aims this far above a bar, since other data than the probes will measure less.
MARGIN_DB = 3.0
# Unless the user says otherwise, coarser weights may cost this much. They may cost up to the second
# figure while every output stays above the third.
WEIGHT_LOSS_DB, SPARE_LOSS_DB, AMPLE_DB = 0.5, 5.0, 40.0


@dataclass(frozen=True)
class Score:
    """What a candidate measured on some samples."""

    errors: tuple[OutputError, ...]
    logits: Mapping[int, Mapping[int, float]] = field(default_factory=dict)
    """By an output's position in `errors`, the SQNR of each tensor of logits behind it."""
    probabilities: Mapping[int, frozenset[str]] = field(default_factory=dict)
    """By the same position, the names of the slices that those logits stand for."""
    metric: float | None = None

    @cached_property
    def steady(self) -> dict[tuple[int, str | int], float]:
        """The SQNR of every slice, with logits in place of probabilities. These are the figures
        that a few samples measure well."""
        found: dict[tuple[int, str | int], float] = {}
        for index, error in enumerate(self.errors):
            logits = self.logits.get(index, {})
            replaced = self.probabilities[index] if logits else frozenset()
            own = {} if "" in replaced else sqnrs(error)
            found |= {(index, name): x for name, x in own.items() if name not in replaced}
            found |= {(index, number): x for number, x in logits.items()}
        return found

    @cached_property
    def slices(self) -> list[float]:
        """The SQNR of every output and every slice of one, as the summary gives them."""
        return [x for error in self.errors for x in sqnrs(error).values()]

    @cached_property
    def details(self) -> list[float]:
        return [x for error in self.errors for x in details(error).values()]

    @property
    def lowest(self) -> float:
        """What `min_sqnr` is judged by. Logits stand for a probability that stayed near zero."""
        dormant = (index for index, error in enumerate(self.errors) if error.is_dormant)
        logits = [x for index in dormant for x in self.logits.get(index, {}).values()]
        return min([*self.slices, *logits], default=MAX_DB)

    @property
    def db(self) -> float:
        """The one figure that candidates are compared by. It adds up the noise of all slices, so
        the worst counts most, and yet a gain in another is not lost."""
        # A probability's own figure is mostly chance, so it only breaks ties.
        unsteady = (x + LOST_DB for x in self.slices)
        poor = (x for x in self.details if x < POOR_DB + MARGIN_DB)
        return -10 * math.log10(_noise([*self.steady.values(), *unsteady, *poor]))

    @cached_property
    def _leads(self) -> list[float]:
        """How far each slice and each tensor of logits is above its bar."""
        figures = {(i, name): x for i, e in enumerate(self.errors) for name, x in sqnrs(e).items()}
        return [x - self.errors[i].bar_db for (i, _), x in (figures | self.steady).items()]

    def shortfall(self, margin: float = 0.0) -> float:
        """The dB by which all figures together miss their bars. Above 0, the model is poor."""
        leads = [*self._leads, *(x - POOR_DB for x in self.details)]
        return sum(max(margin - lead, 0) for lead in leads)

    @property
    def is_plainly_poor(self) -> bool:
        """Among a large model's outputs and columns, one or another always varies little. So a
        detail counts here only once it is lost, unless it is the median sample."""
        medians = [x.median_sqnr_db for x in self.errors if x.median_sqnr_db is not None]
        leads = [
            *self._leads,
            *(x - POOR_DB for x in medians),
            *(x - LOST_DB for x in self.details),
        ]
        return min(leads, default=0) < 0

    @property
    def spare_db(self) -> float:
        """How much the outputs could lose, and still be ample and in no way poor."""
        # A probability may look exact only because no sample is near a decision.
        logits = min(self.steady.values(), default=MAX_DB) - (AMPLE_DB + POOR_DB) / 2
        wholes = [x for e in self.errors for x in (e.variation_db, e.median_sqnr_db, e.positive_db)]
        varying = min((x for x in wholes if x is not None), default=MAX_DB) - POOR_DB
        return min(self.lowest - AMPLE_DB, logits, varying) - MARGIN_DB


def most_logit_power(size: int) -> float:
    """The most that a tensor of so many logits counts for as a signal.

    At a decision, an error of e in a logit is one of e / 2 in the probability, relative to itself.
    A classifier's logits therefore count as no larger than 2, however sure it usually is.
    """
    return 4.0 * size if size <= MAX_COLUMNS else math.inf


def _noise(decibels: Iterable[float]) -> float:
    """As a share of the signal."""
    return sum(10 ** (-x / 10) for x in decibels) or 10 ** (-MAX_DB / 10)


def weight_loss(whole: Score, fine: Score, coarse: Score) -> float:
    """In dB, the most that any slice of `whole` loses if its weights go from `fine` to `coarse`.

    Those two are measured with only the weights rounded. In integers, any change draws every other
    rounding error anew, and on a few samples that hides so small a loss.
    """
    shares = (
        (_noise([coarse.steady[key]]) - _noise([fine.steady[key]])) / _noise([figure])
        for key, figure in whole.steady.items()
        if key in fine.steady
    )
    return 10 * math.log10(1 + max(0, *shares, 0))
