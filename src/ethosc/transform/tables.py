"""Finds a cheaper op for a table. The NPU writes through a table at half of its usual rate."""

from __future__ import annotations

import functools

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, Requant
from ethosc.transform.simplify import LEVELS


@functools.lru_cache(1024)
def as_rescale(table: ir.Table) -> ir.Rescale | None:
    """A rescale that gives every entry, once it is clamped between the first and the last."""
    entries = table.entries.astype(float)
    if table.entries.dtype != np.int8 or np.diff(entries).min() < 0 or entries[0] == entries[-1]:
        return None
    # For each level as the zero point, every other level bounds the slope from both sides.
    runs = np.subtract.outer(LEVELS.astype(float), LEVELS)
    rises = np.subtract.outer(entries, entries)
    least = np.where((entries > entries[0])[:, None], rises - 0.5, -np.inf)
    most = np.where((entries < entries[-1])[:, None], rises + 0.5, np.inf)
    with np.errstate(divide="ignore"):
        ends = np.sort([least / runs, most / runs], 0)
    low, high = ends[0].max(0).clip(0), ends[1].min(0).clip(max=256)
    zero = int(np.argmax(high - low))
    if high[zero] < low[zero]:
        return None
    out = Requant.of((low[zero] + high[zero]) / 2, int(entries[zero]), INT8)
    rescale = ir.Rescale(int(LEVELS[zero]), out)
    gives_all = np.array_equal(rescale.evaluate(LEVELS).clip(entries[0], entries[-1]), entries)
    return rescale if gives_all else None
