"""int8 weights, with a step for each output channel."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

MAX_LEVEL = 127
_PROBES = 4


def grid_levels(rows: np.ndarray) -> np.ndarray:
    """For each row, the least n such that it is all whole multiples of its peak / n; else 0.

    Weights that were quantized before, by training or by another tool, are on such a grid, and so
    are averaging and interpolating kernels. They stay on it, and nothing is rounded twice.
    """
    peak = np.abs(rows).max(1, keepdims=True)
    unit = rows / np.where(peak > 0, peak, 1)
    counts = np.arange(1, MAX_LEVEL + 1)
    possible = np.ones((len(rows), MAX_LEVEL), bool)
    # A few columns rule out nearly every count, and most rows altogether.
    for column in unit.T[:: max(rows.shape[1] // _PROBES, 1)][:_PROBES]:
        row, count = np.nonzero(possible)
        scaled = column[row] * (count + 1)
        possible[row, count] = np.abs(scaled - np.rint(scaled)) < 2e-6 * (count + 1)
    found = np.zeros(len(rows), int)
    while len(open_rows := np.flatnonzero(possible.any(1))):
        tried = counts[possible[open_rows].argmax(1)]
        scaled = unit[open_rows] * tried[:, None]
        exact = np.abs(scaled - np.rint(scaled)).max(1) < 2e-6 * tried
        found[open_rows[exact]] = tried[exact]
        possible[open_rows[exact]] = False
        possible[open_rows, tried - 1] = False
    return found


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's constants as the NPU applies them: real = levels * steps."""

    levels: np.ndarray
    """int8, with the outputs first."""
    steps: np.ndarray
    """One for each output. It is 0 where all the levels are."""
    bias: np.ndarray | None = None
    remainder: Weights | None = None
    """What the levels leave over, if that is applied too, as a second layer."""

    @classmethod
    def nearest(cls, real: np.ndarray, bias: np.ndarray | None = None) -> Weights:
        rows = real.reshape(len(real), -1)
        counts = grid_levels(rows)
        steps = np.abs(rows).max(1).astype(np.float64) / np.where(counts > 0, counts, MAX_LEVEL)
        levels = np.rint(rows / np.where(steps > 0, steps, 1)[:, None].astype(rows.dtype))
        return cls(levels.astype(np.int8).reshape(real.shape), steps, bias)

    @property
    def real(self) -> np.ndarray:
        return self.levels * self._by_output(self.steps.astype(np.float32))

    def with_steps_between(self, finest: np.ndarray, coarsest: np.ndarray) -> Weights:
        """A step is subdivided, as far as int8 has room, to at most `coarsest`, which changes no
        weight. One below `finest` is raised to that."""
        peaks = np.abs(self.levels.reshape(len(self.levels), -1)).max(1).astype(int)
        parts = np.clip(np.ceil(self.steps / coarsest), 1, MAX_LEVEL // np.maximum(peaks, 1))
        steps = np.maximum(np.where(peaks > 0, self.steps / parts, np.minimum(coarsest, 1)), finest)
        if np.array_equal(steps, self.steps):
            return self
        levels = np.rint(self.levels * self._by_output(self.steps / steps)).astype(np.int8)
        return replace(self, levels=levels, steps=steps)

    def _by_output(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (self.levels.ndim - 1))
