"""Lookup tables, which an operation applies last, from the NPU's internal RAM."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.sim.feature_map import LIMITS
from ethosc.sim.memory import SHRAM, ByteRange, Memory


def table_bytes(index_type: np.dtype, result_type: np.dtype) -> int:
    return 256 * result_type.itemsize if index_type.itemsize == 1 else 2048


@dataclass(slots=True)
class LookupTable:
    address: int
    index_type: np.dtype
    result_type: np.dtype

    @property
    def span(self) -> ByteRange:
        return ByteRange(SHRAM, self.address, table_bytes(self.index_type, self.result_type))

    def look_up(self, memory: Memory, values: np.ndarray) -> np.ndarray:
        """`values` must be within the range of the index type."""
        data = memory.read_bytes(self.span)
        index = values - LIMITS[self.index_type][0]
        if self.index_type.itemsize == 1:
            return np.frombuffer(data, self.result_type)[index]
        # 512 straight segments, each a base and a slope over 128 levels.
        bases, slopes = np.frombuffer(data, "<i2").astype(np.int64).reshape(-1, 2).T
        segment = index >> 7
        fine = (bases[segment] << 7) + slopes[segment] * (index & 127)
        if self.result_type.itemsize == 4:
            return fine
        return np.clip((fine + 64) >> 7, *LIMITS[self.result_type])
