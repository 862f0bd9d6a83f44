"""What makes one compiled graph better than another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ethosc.stream import Figures

T = TypeVar("T")
# Between the forms of one layer, figures this close count as equal and the other figure decides.
TIE = 1.01
# A whole graph is judged by one figure times the other to this power. So a result that takes
# twice as much of the second must save 1.4% of the first.
TIE_WEIGHT = 0.02
# Where weights can be prefetched, more SRAM nearly always buys a little time. With no budget
# given, twice the SRAM must save a fifth of the cycles.
SRAM_WEIGHT = 1 / 3
# In Vela's own schedules, more SRAM buys little. There, twice as much must save a tenth.
PLAIN_SRAM_WEIGHT = 0.15


@dataclass(frozen=True)
class Goal:
    smallest: bool = False
    """The least SRAM comes first, rather than the fewest cycles."""
    sram_budget: int | None = None
    tunes: bool = True
    """If not, the first form and Vela's own schedule will do. That is for long runs of tests."""
    sram_limit: int | None = None
    """It must be kept to as a budget must, but what is left of it is not spent for small gains."""
    cycle_limits: tuple[int, int] | None = None
    """Without a budget, a result within these two estimates beats any smaller one that is not."""

    @property
    def most_sram(self) -> int | None:
        return min(filter(None, (self.sram_budget, self.sram_limit)), default=None)

    def fits(self, sram: int) -> bool:
        return self.most_sram is None or sram <= self.most_sram

    def rank(self, figures: Figures, sram_weight: float = TIE_WEIGHT) -> tuple[float, ...]:
        """The least is the best. If nothing fits, that is the nearest to fitting."""
        cycles, sram = max(figures.mean_cycles, 1), max(figures.sram, 1)
        excess = max(sram - (self.most_sram or sram), 0)
        if self.smallest:
            return excess, sram * cycles**TIE_WEIGHT
        if self.sram_budget is not None:
            return excess, cycles * sram**TIE_WEIGHT
        pairs = zip(figures[:2], self.cycle_limits or figures[:2], strict=True)
        slowness = max(1, *(ours / max(limit, 1) for ours, limit in pairs))
        return excess, slowness, cycles * sram**sram_weight

    def best(self, candidates: Sequence[T], cost: Callable[[T], tuple[float, int]]) -> T:
        """`cost` gives cycles and SRAM. If nothing fits, the best is the nearest to fitting."""
        fitting = [item for item in candidates if self.fits(cost(item)[1])]
        if not fitting:
            return min(candidates, key=lambda item: cost(item)[::-1])
        first = int(self.smallest)
        limit = TIE * min(cost(item)[first] for item in fitting)
        close = (item for item in fitting if cost(item)[first] <= limit)
        return min(close, key=lambda item: (cost(item)[1 - first], cost(item)[first]))
