"""Ops on each element alone. Two operands have one rank and one type, and broadcast."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ethosc.ir.graph import Const, Node, Op
from ethosc.ir.types import INT8, INT16, INT32, DType, Requant, Shape, require

_FULL_GAIN = {INT8: 1 << 19, INT16: 1 << 14}


def scalar(value: int, like: Node) -> Node:
    """A constant that can be the other operand of `like`."""
    return Const(np.full((1,) * like.rank, value, like.dtype.numpy))()


class Unary(Op):
    def result_type(self, source: DType) -> DType:
        return source

    def infer(self, x: Node) -> tuple[Shape, DType]:
        return x.shape, self.result_type(x.dtype)


class Binary(Op):
    def result_type(self, source: DType) -> DType:
        return source

    def infer(self, a: Node, b: Node) -> tuple[Shape, DType]:
        require((a.rank, a.dtype) == (b.rank, b.dtype), "operands differ in rank or type")
        return np.broadcast_shapes(a.shape, b.shape), self.result_type(a.dtype)


@dataclass(frozen=True)
class Rescale(Unary):
    zero_point: int
    out: Requant

    def result_type(self, source: DType) -> DType:
        require(source is INT8 or not self.zero_point, "only int8 has a zero point")
        return self.out.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return self.out(x.astype(np.int64) - self.zero_point)


@dataclass(frozen=True, eq=False)
class Copy(Unary):
    """An elementwise operation that changes nothing. No two are merged, and Vela keeps each."""

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class Clamp(Unary):
    low: int
    high: int

    def result_type(self, source: DType) -> DType:
        require(source is not INT32, "int32 is clamped with Minimum and Maximum")
        require(source.min <= self.low <= self.high <= source.max, "not a range of the type")
        return source

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Table(Unary):
    """An entry for each int8 level, or 513 knots that int16 input interpolates between."""

    entries: np.ndarray

    def result_type(self, source: DType) -> DType:
        result = DType[self.entries.dtype.name]
        if source is INT8:
            require(len(self.entries) == 256 and result is not INT32, "not an int8 table")
        else:
            require(
                (source, result, len(self.entries)) == (INT16, INT16, 513), "not an int16 table"
            )
            require(np.abs(np.diff(self.entries.astype(int))).max() < 2**15, "a step is too steep")
        return result

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if x.dtype == np.int8:
            return self.entries[x.astype(np.intp) + 128]
        knots, level = self.entries.astype(np.int32), x.astype(np.int32)
        index = (level >> 7) + 256
        rise = (knots[index + 1] - knots[index]) * (level & 127)
        return (knots[index] + ((rise + 64) >> 7)).astype(np.int16)


@dataclass(frozen=True, eq=False)
class Sigmoid(Unary):
    """TFLite's int16 sigmoid or tanh, which the NPU has built in. The result is in steps of 2**-15.

    Both interpolate one table of the sigmoid's upper half.
    """

    scaling: Requant
    """To int32, in steps of 1 / (3 * 4096)."""
    as_tanh: bool
    knots: np.ndarray
    """For each step of 1 / 24, how far the sigmoid is over a half, in steps of 2**-16."""

    def result_type(self, source: DType) -> DType:
        require((source, self.scaling.dtype) == (INT16, INT32), "not a sigmoid of int16")
        return source

    @property
    def segment_bits(self) -> int:
        """tanh(x) = 2 * sigmoid(2 * x) - 1, so its segments are half as long."""
        return 9 - self.as_tanh

    @property
    def largest(self) -> int:
        """The last knot is just over the largest sigmoid, so the sigmoid stops short of it."""
        return (255 << self.segment_bits) - (not self.as_tanh)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        scaled, bits = self.scaling(x).astype(np.int64), self.segment_bits
        segment, rest = np.divmod(np.minimum(np.abs(scaled), self.largest), 1 << bits)
        start, end = (self.knots.take(segment + step, mode="clip") for step in (0, 1))
        height, places = (start << bits) + (end - start) * rest, 8 if self.as_tanh else 10
        size = (height + (1 << places - 1)) >> places
        return INT16.saturate(np.sign(scaled) * size + (0 if self.as_tanh else 1 << 14))


@dataclass(frozen=True)
class LeadingZeros(Unary):
    """Of an int32 that is not negative."""

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return (32 - np.frexp(x.astype(np.float64))[1]).astype(np.int32)


@dataclass(frozen=True)
class Add(Binary):
    """out(round((a - zero_points[0]) * gains[0]) + round((b - zero_points[1]) * gains[1])).

    The second gain is negative for a subtraction. Use `add_gains`: the NPU has few pairs of them.
    """

    gains: tuple[float, float]
    zero_points: tuple[int, int]
    out: Requant

    def result_type(self, source: DType) -> DType:
        sizes = self.gains[0], abs(self.gains[1])
        require(sizes == (1, 1) or min(sizes) < max(sizes) == _FULL_GAIN.get(source), "bad gains")
        require(source is INT8 or not any(self.zero_points), "only int8 has a zero point")
        return self.out.dtype

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        a, b = (
            Requant.of(abs(gain), 0, INT32)(x.astype(np.int64) - zero_point).astype(np.int64)
            for x, gain, zero_point in zip(operands, self.gains, self.zero_points, strict=True)
        )
        return self.out(a + b if self.gains[1] > 0 else a - b)


def add_gains(first: float, second: float, dtype: DType) -> tuple[tuple[float, float], float]:
    """Gains in proportion to two weights, and the weight of one step of the sum they give.

    The NPU shifts one operand left by a fixed amount and scales the other. Vela also accepts two
    different integers, but then compiles them as if the larger were that shift.
    """
    if math.isclose(first, abs(second), rel_tol=1e-7):
        return (1, math.copysign(1, second)), first
    largest, full = max(first, abs(second)), _FULL_GAIN[dtype]
    return (first / largest * full, second / largest * full), largest / full


@dataclass(frozen=True)
class Mul(Binary):
    """out((a - zero_points[0]) * (b - zero_points[1])).

    The product of int32 operands is 64 bits wide, and `out` may only shift it.
    """

    zero_points: tuple[int, int]
    out: Requant

    def result_type(self, source: DType) -> DType:
        require(source is INT8 or not any(self.zero_points), "only int8 has a zero point")
        if source is INT32:
            require((self.out.multiplier, self.out.dtype) == ((2**30,), INT32), "not a shift")
        return self.out.dtype

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        zero_a, zero_b = self.zero_points
        product = (a.astype(np.int64) - zero_a) * (b.astype(np.int64) - zero_b)
        if a.dtype != np.int32:
            return self.out(product)
        shift = self.out.shift[0] - 30
        return INT32.saturate((product + (1 << shift >> 1)) >> shift)


@dataclass(frozen=True)
class Maximum(Binary):
    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.maximum(a, b)


@dataclass(frozen=True)
class Minimum(Binary):
    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.minimum(a, b)


@dataclass(frozen=True)
class ShiftLeft(Binary):
    """Of int32, by 0 to 31 places, never into the sign."""

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a << b


@dataclass(frozen=True)
class ShiftRight(Binary):
    """Of int32, by 0 to 31 places, with halves rounded up."""

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return ((a + (np.int64(1) << b >> 1)) >> b).astype(np.int32)
