"""Rounds real weights to int8, with a step for each output channel."""

from __future__ import annotations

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


def round_weights(
    weights: np.ndarray, coarsest: np.ndarray | float = np.inf, finest: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The levels, shaped like `weights`, and the step of each row of its first axis.

    A grid is subdivided, if it can be, to a step of at most `coarsest`. No step is below `finest`.
    """
    rows = weights.reshape(len(weights), -1)
    peak, levels = np.abs(rows).max(1).astype(np.float64), grid_levels(rows)
    levels = np.where(levels > 0, levels, MAX_LEVEL)
    levels = levels * np.clip(np.ceil(peak / levels / coarsest), 1, MAX_LEVEL // levels)
    steps = np.maximum(np.where(peak > 0, peak / levels, np.minimum(coarsest, 1.0)), finest)
    rounded = np.rint(rows / steps[:, None].astype(rows.dtype))
    return rounded.astype(np.int8).reshape(weights.shape), steps
