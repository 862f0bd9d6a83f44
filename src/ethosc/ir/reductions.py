"""Ops that combine the elements along whole axes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.ir.graph import Node, Op
from ethosc.ir.movement import resized
from ethosc.ir.types import INT8, INT32, DType, Requant, Shape, require


@dataclass(frozen=True)
class Reduce(Op):
    """Each reduced axis stays, with size 1."""

    axes: tuple[int, ...]

    def reduced(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))


@dataclass(frozen=True)
class Sum(Reduce):
    """out(offset + sum of x). Whoever makes one must know that the sum fits in int32."""

    offset: int
    out: Requant

    def infer(self, x: Node) -> tuple[Shape, DType]:
        return self.reduced(x.shape), self.out.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        total = x.sum(self.axes, np.int64, keepdims=True) + self.offset
        require(np.abs(total).max() <= INT32.max, "a sum overflows")
        return self.out(total)


@dataclass(frozen=True)
class SumChannels(Op):
    """out(sum over the last axis of NHWC): the one sum that is a single NPU operation."""

    out: Requant

    def infer(self, x: Node) -> tuple[Shape, DType]:
        return resized(x.shape, 3, 1), self.out.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return Sum((3,), 0, self.out).evaluate(x)


@dataclass(frozen=True)
class Max(Reduce):
    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(x.dtype is not INT32, "no maximum over int32")
        return self.reduced(x.shape), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.max(self.axes, keepdims=True)


@dataclass(frozen=True)
class Min(Reduce):
    """Only for a chip that has `MinAlong`."""

    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(x.dtype is not INT32, "no minimum over int32")
        return self.reduced(x.shape), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.min(self.axes, keepdims=True)


@dataclass(frozen=True)
class MinAlong(Op):
    """The minimum over the rows or the columns of NHWC, which is one operation of a U85."""

    axis: int

    def infer(self, x: Node) -> tuple[Shape, DType]:
        return Min((self.axis,)).infer(x)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.min(self.axis, keepdims=True)


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """Any fixed linear map along one axis: out(matrix @ (x - zero_point)).

    `out` has a scale for each row of the int8 matrix.
    """

    axis: int
    matrix: np.ndarray
    zero_point: int
    out: Requant

    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(self.matrix.shape[1] == x.shape[self.axis], "the matrix does not fit the axis")
        return resized(x.shape, self.axis, len(self.matrix)), self.out.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        centred = np.moveaxis(x, self.axis, -1).astype(np.float64) - self.zero_point
        return np.moveaxis(self.out(centred @ self.matrix.T.astype(np.float64)), -1, self.axis)


@dataclass(frozen=True)
class MatMul(Op):
    """(batch, m, k) with (batch, n, k): out(sum over k of the products), as (batch, m, n).

    Products of int16 are first rounded by `shift` places, so that their sum fits in int32.
    """

    zero_points: tuple[int, int]
    shift: int
    out: Requant

    def infer(self, a: Node, b: Node) -> tuple[Shape, DType]:
        require(a.rank == b.rank == 3 and a.shape[::2] == b.shape[::2], "shapes do not match")
        require(a.dtype is b.dtype is not INT32, "bad operand types")
        require(not (self.shift if a.dtype is INT8 else any(self.zero_points)), "bad scaling")
        return (*a.shape[:2], b.shape[1]), self.out.dtype

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not self.shift:
            left, right = (
                x.astype(float) - z for x, z in zip((a, b), self.zero_points, strict=True)
            )
            return self.out(left @ right.transpose(0, 2, 1))
        wide, half = a.astype(np.int32), 1 << (self.shift - 1)
        columns = [((wide * b[:, [n]] + half) >> self.shift).sum(-1) for n in range(b.shape[1])]
        return self.out(np.stack(columns, -1))
