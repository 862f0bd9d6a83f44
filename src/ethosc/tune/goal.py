"""What makes one compiled graph better than another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
# Figures this close count as equal, and the other figure decides.
TIE = 1.01


@dataclass(frozen=True)
class Goal:
    smallest: bool = False
    """The least SRAM comes first, rather than the fewest cycles."""
    sram_budget: int | None = None
    tunes: bool = True
    """If not, the first form and Vela's own schedule will do. That is for long runs of tests."""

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
