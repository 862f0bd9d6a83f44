"""Integer types, fixed-point scaling, and where in the user's model something came from."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

Shape = tuple[int, ...]


class InvalidGraph(Exception):
    """The IR was used against its own rules: a bug in ethosc."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidGraph(message)


class DType(enum.Enum):
    int8 = 8
    int16 = 16
    int32 = 32

    @property
    def bits(self) -> int:
        return self.value

    @functools.cached_property
    def min(self) -> int:
        return -(1 << (self.value - 1))

    @functools.cached_property
    def max(self) -> int:
        return (1 << (self.value - 1)) - 1

    @functools.cached_property
    def numpy(self) -> np.dtype:
        return np.dtype(self.name)

    def saturate(self, values: ArrayLike) -> np.ndarray:
        # On the small tensors of a stream, np.clip spends longer on its arguments than on them.
        values = np.asarray(values)
        low, high = np.int64(self.min), np.int64(self.max)
        return np.asarray(np.minimum(np.maximum(values, low), high)).astype(self.numpy)

    def __repr__(self) -> str:
        return self.name


INT8, INT16, INT32 = DType.int8, DType.int16, DType.int32


@dataclass(frozen=True)
class Origin:
    """A place in the user's model."""

    module: str = ""
    op: str = ""
    file: str = ""
    line: int = 0
    key: int | None = field(default=None, compare=False)
    """Tells apart the calls that come from one place. Lowering numbers them in each region."""

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    def __str__(self) -> str:
        place = f" in {self.module}" if self.module else ""
        return f"{self.op}{place}" + (f" ({self.source})" if self.file else "")


@dataclass(frozen=True)
class Requant:
    """saturate(round(x * multiplier / 2**shift) + zero_point), with halves rounded up.

    There is one multiplier and shift, or one of each for every channel.
    """

    multiplier: tuple[int, ...]
    shift: tuple[int, ...]
    zero_point: int
    dtype: DType
    double_round: bool = False
    """Rounds at bit 31 first, as TFLite's kernels do. Not for a convolution of int16."""

    @classmethod
    def of(cls, scale: ArrayLike, zero_point: int, dtype: DType, bits: int = 31) -> Requant:
        """The nearest to a real scale, with `bits` bits in each multiplier."""
        if isinstance(scale, float | int):
            return _of_one(scale, zero_point, dtype, bits)
        scales = np.atleast_1d(np.asarray(scale, np.float64))
        require(np.all(np.isfinite(scales) & (scales >= 0)), "a scale is negative or not finite")
        if np.all(scales == scales[0]):
            scales = scales[:1]
        shift = np.clip(bits - np.frexp(scales)[1], 2, 62)
        multiplier = np.minimum(np.rint(np.ldexp(scales, shift)), 2**bits - 1).astype(np.int64)
        return cls(tuple(multiplier.tolist()), tuple(shift.tolist()), zero_point, dtype)

    @classmethod
    def unit(cls, dtype: DType, zero_point: int = 0, bits: int = 31) -> Requant:
        return cls.of(1.0, zero_point, dtype, bits)

    @property
    def is_unit(self) -> bool:
        return not self.per_channel and self.multiplier[0] == 1 << self.shift[0]

    @property
    def scales(self) -> np.ndarray:
        return np.ldexp(np.array(self.multiplier, np.float64), np.negative(self.shift))

    @property
    def per_channel(self) -> bool:
        return len(self.multiplier) > 1

    def select(self, channels: Sequence[int] | np.ndarray) -> Requant:
        """The same scaling, for these channels in this order."""
        if not self.per_channel:
            return self
        return replace(
            self,
            multiplier=tuple(self.multiplier[c] for c in channels),
            shift=tuple(self.shift[c] for c in channels),
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Channels, if there are several, are along the last axis."""
        multiplier, shift = np.array(self.multiplier), np.array(self.shift)
        half = 1 << (shift - 1)
        if self.double_round:
            half = half + np.where(x < 0, -(1 << 30), 1 << 30) * (shift > 31)
        scaled = (x.astype(np.int64) * multiplier + half) >> shift
        return self.dtype.saturate(scaled + self.zero_point).reshape(x.shape)

    def __repr__(self) -> str:
        scale = (
            "per channel" if self.per_channel else f"{self.multiplier[0] / 2 ** self.shift[0]:.6g}"
        )
        return f"(x {scale} {self.zero_point:+})"


@functools.lru_cache(4096)
def _of_one(scale: float, zero_point: int, dtype: DType, bits: int) -> Requant:
    """Every add asks for the same few, each time that it is evaluated or emitted."""
    return Requant.of([scale], zero_point, dtype, bits)
