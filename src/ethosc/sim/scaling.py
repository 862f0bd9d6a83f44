"""The NPU's fixed-point scaling: multiply, shift right, round."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.memory import Memory
from ethosc.sim.registers import Registers

Integers = int | np.ndarray

_ROOM = 1 << 62
"""Below this, a product and its rounding term fit in an int64."""


class Rounding(Enum):
    DOUBLE = auto()
    """Rounds first at bit 31, and then at the full shift with halves away from zero."""
    FLOOR = auto()
    NATURAL = auto()
    """Halves go up."""
    SYMMETRIC = auto()
    """Halves go away from zero."""


@dataclass(frozen=True, slots=True)
class GlobalScale:
    """One multiplier and shift for every channel."""

    multiplier: int = 1
    shift: int = 0

    @classmethod
    def decode(cls, registers: Registers) -> GlobalScale | None:
        """None if the operation asks for a scale for each channel."""
        return cls(*registers.scale("OFM_SCALE")) if registers["OFM_PRECISION"] & 0x100 else None

    def apply(self, memory: Memory, values: np.ndarray, rounding: Rounding) -> np.ndarray:
        if self.multiplier == 1 << self.shift:
            return values
        return scale(values, self.multiplier, self.shift, rounding)

    def __str__(self) -> str:
        return f"{self.multiplier / 2**self.shift:.6g}"


def scale(
    values: np.ndarray, multiplier: Integers, shift: Integers, rounding: Rounding
) -> np.ndarray:
    """Round values * multiplier / 2**shift. A result beyond +-2**62 saturates there."""
    if _peak(values) * _peak(multiplier) < _ROOM - (1 << 30):
        return shift_right(values * multiplier, shift, rounding)
    exact = shift_right(values.astype(object) * multiplier, shift, rounding)
    return np.clip(exact, -_ROOM, _ROOM).astype(np.int64)


def shift_right(values: np.ndarray, shift: Integers, rounding: Rounding) -> np.ndarray:
    if rounding is Rounding.FLOOR:
        return values >> shift
    half = np.left_shift(np.uint64(1), np.asarray(shift, np.uint64)) >> np.uint64(1)
    rounded = values + half.astype(np.int64)
    if rounding is Rounding.DOUBLE and _peak(shift) > 31:
        nudge = (shift > 31) * (1 << 30)
        rounded += nudge
        rounded -= (values < 0) * (2 * nudge)
    if rounding is Rounding.SYMMETRIC:
        rounded -= (values < 0) & (half > 0)
    rounded >>= shift
    return rounded


def shift_amounts(amounts: np.ndarray, most: int) -> np.ndarray:
    if amounts.min() < 0 or amounts.max() > most:
        raise SimulationError(f"a shift by an amount outside 0 to {most} is not modelled")
    return amounts


def leading_zeros(words: np.ndarray) -> np.ndarray:
    bit_length = np.frexp(words & 0xFFFFFFFF)[1]
    return 32 - bit_length.astype(np.int64)


def _peak(values: Integers) -> int:
    return abs(values) if isinstance(values, int) else max(int(values.max()), -int(values.min()))
