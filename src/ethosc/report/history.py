"""A stream's error over time, as lines on the report's page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ethosc.metrics import POOR_DB, OutputError


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    """Both run from 0 to 1, from the top left corner."""
    calls: int
    sqnr_db: float


@dataclass(frozen=True)
class Chart:
    name: str
    points: tuple[Point, ...]
    top_db: float
    bottom_db: float
    poor_y: float
    """The height below which an output is poor."""


def charts(errors: Sequence[OutputError]) -> list[Chart]:
    """One for each output that was measured in a closed loop."""
    return [_chart(error) for error in errors if error.over_time and not error.is_dormant]


def _chart(error: OutputError) -> Chart:
    figures = [figure for _, figure in error.over_time]
    top, bottom = 10 * (max(POOR_DB, *figures) // 10 + 1), 10 * (min(0.0, *figures) // 10)

    def height(figure: float) -> float:
        return round((top - figure) / (top - bottom), 4)

    total = error.over_time[-1][0]
    points = (Point(round(n / total, 4), height(db), n, db) for n, db in error.over_time)
    return Chart(error.name, tuple(points), top, bottom, height(POOR_DB))
