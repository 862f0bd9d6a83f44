"""Real numbers as integer levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ethosc.ir import INT8, INT16, INT32, DType


@dataclass(frozen=True)
class QParams:
    """real = (level - zero_point) * scale. Only int8 has a zero point."""

    scale: float
    zero_point: int
    dtype: DType
    unsigned: bool = False
    """At a region's edge, each int8 level is handed over as the uint8 that is 128 higher."""

    @classmethod
    def covering(cls, low: float, high: float, dtype: DType) -> QParams:
        """The finest that holds [low, high], and zero exactly."""
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        if high - low < 1e-30:
            high = 1.0
        # Scales are float32 wherever they are stored or applied.
        if dtype is not INT8:
            return cls(float(np.float32(max(-low, high) / dtype.max)), 0, dtype)
        scale = float(np.float32((high - low) / 255))
        return cls(scale, round(-low / scale) - 128, dtype)

    @classmethod
    def covering_all(cls, others: Sequence[QParams]) -> QParams:
        if len(set(others)) == 1:
            return others[0]
        dtype = max((quant.dtype for quant in others), key=lambda dtype: dtype.bits)
        return cls.covering(min(q.low for q in others), max(q.high for q in others), dtype)

    @property
    def low(self) -> float:
        return (self.dtype.min - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (self.dtype.max - self.zero_point) * self.scale

    @property
    def limits(self) -> tuple[float, float]:
        """Beyond these, a value is clipped rather than rounded."""
        return self.low - self.scale / 2, self.high + self.scale / 2

    @property
    def peak(self) -> int:
        """The most steps that a level can be from zero."""
        return max(self.zero_point - self.dtype.min, self.dtype.max - self.zero_point)

    @property
    def wide(self) -> QParams:
        """An int16 that holds every level exactly."""
        return QParams(self.scale / 128, 0, INT16) if self.dtype is INT8 else self

    def as_unsigned(self) -> QParams:
        return replace(self, unsigned=self.dtype is INT8)

    def quantize(self, real: ArrayLike) -> np.ndarray:
        levels = np.rint(np.asarray(real, np.float64) / self.scale) + self.zero_point
        return self.dtype.saturate(np.nan_to_num(levels, nan=self.zero_point))

    def dequantize(self, levels: ArrayLike) -> np.ndarray:
        return (np.asarray(levels, np.float64) - self.zero_point) * self.scale


MASK = QParams(1.0, 0, INT8)
"""A bool is a byte that holds 0 or 1, in PyTorch and on the NPU alike."""
INDEX = QParams(1.0, 0, INT32)
