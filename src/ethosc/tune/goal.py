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
# given, twice the SRAM must save 19% of the cycles.
SRAM_WEIGHT = 0.3


@dataclass(frozen=True)
class Goal:
    smallest: bool = False
    """The least SRAM comes first, rather than the fewest cycles."""
    sram_budget: int | None = None
    tunes: bool = True
    """If not, the first form and Vela's own schedule will do. That is for long runs of tests."""
    rival: Figures | None = None
    """Without a budget, a result that is no slower and no larger than this beats any other."""

    def rank(self, figures: Figures, sram_weight: float = TIE_WEIGHT) -> tuple[float, ...]:
        """The least is the best. If nothing fits, that is the nearest to fitting."""
        cycles, sram = max(figures.mean_cycles, 1), max(figures.sram, 1)
        excess = 0 if self.sram_budget is None else max(sram - self.sram_budget, 0)
        if self.smallest:
            return excess, sram * cycles**TIE_WEIGHT
        if self.sram_budget is not None:
            return excess, cycles * sram**TIE_WEIGHT
        pairs = zip(figures, self.rival or figures, strict=True)
        return max(
            1, *(ours / max(theirs, 1) for ours, theirs in pairs)
        ), cycles * sram**sram_weight

    def fits(self, sram: int) -> bool:
        return self.sram_budget is None or sram <= self.sram_budget

    def best(self, candidates: Sequence[T], cost: Callable[[T], tuple[float, int]]) -> T:
        """`cost` gives cycles and SRAM. If nothing fits, the best is the nearest to fitting."""
        fitting = [item for item in candidates if self.fits(cost(item)[1])]
        if not fitting:
            return min(candidates, key=lambda item: cost(item)[::-1])
        first = int(self.smallest)
        limit = TIE * min(cost(item)[first] for item in fitting)
        close = (item for item in fitting if cost(item)[first] <= limit)
        return min(close, key=lambda item: (cost(item)[1 - first], cost(item)[first]))
