"""Ops that move elements and change none."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ethosc.ir.graph import Const, Node, Op
from ethosc.ir.types import INT32, DType, Shape, require


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """How many elements lie outside, along and inside an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(math.prod(self.shape) == x.size, f"cannot reshape {x.shape} to {self.shape}")
        return self.shape, x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    perm: tuple[int, ...]

    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(sorted(self.perm) == list(range(x.rank)), f"{self.perm} is not an order of axes")
        return tuple(x.shape[axis] for axis in self.perm), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.perm)


@dataclass(frozen=True)
class Slice(Op):
    start: Shape
    size: Shape

    def infer(self, x: Node) -> tuple[Shape, DType]:
        for start, size, limit in zip(self.start, self.size, x.shape, strict=True):
            require(0 <= start <= limit - size, "a slice is out of bounds")
        return self.size, x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[tuple(slice(a, a + n) for a, n in zip(self.start, self.size, strict=True))]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *parts: Node) -> tuple[Shape, DType]:
        kinds = {(resized(x.shape, self.axis), x.dtype) for x in parts}
        require(len(kinds) == 1, f"cannot concatenate {kinds}")
        total = sum(x.shape[self.axis] for x in parts)
        return resized(parts[0].shape, self.axis, total), parts[0].dtype

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    widths: tuple[tuple[int, int], ...]
    value: int

    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(min(map(min, self.widths)) >= 0, "padding is negative")
        return tuple(n + sum(w) for n, w in zip(x.shape, self.widths, strict=True)), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, self.widths, constant_values=self.value)


@dataclass(frozen=True, eq=False)
class Take(Op):
    """Any fixed choice of positions along one axis: flips, rolls, strides, repeats."""

    axis: int
    indices: np.ndarray

    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(0 <= self.indices.min() <= self.indices.max() < x.shape[self.axis], "bad index")
        return resized(x.shape, self.axis, len(self.indices)), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.take(self.indices, self.axis)


@dataclass(frozen=True)
class Reverse(Op):
    axis: int

    def infer(self, x: Node) -> tuple[Shape, DType]:
        return x.shape, x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.flip(x, self.axis)


@dataclass(frozen=True)
class Gather(Op):
    """Rows of a (rows, width) tensor at indices that are computed at run time."""

    def infer(self, rows: Node, indices: Node) -> tuple[Shape, DType]:
        require((rows.rank, indices.rank, indices.dtype) == (2, 1, INT32), "bad gather")
        return (indices.size, rows.shape[1]), rows.dtype

    def evaluate(self, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return rows[indices]


@dataclass(frozen=True)
class Scatter(Op):
    """A (rows, width) tensor with other rows at such indices. Of equal ones, the last wins."""

    def infer(self, rows: Node, indices: Node, new: Node) -> tuple[Shape, DType]:
        require(Gather().infer(rows, indices) == (new.shape, new.dtype), "bad scatter")
        return rows.shape, rows.dtype

    def evaluate(self, rows: np.ndarray, indices: np.ndarray, new: np.ndarray) -> np.ndarray:
        result = rows.copy()
        result[indices] = new
        return result


@dataclass(frozen=True)
class Materialize(Op):
    """No operation, but a demand that its input be stored whole, not a few rows at a time."""

    def infer(self, x: Node) -> tuple[Shape, DType]:
        return x.shape, x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x


def past_reshape(x: Node) -> Node:
    """What `x` reshapes, or `x` itself if it is no reshape."""
    return x.inputs[0] if x.match(Reshape) else x


# These make a node only where one is needed.


def reshape(x: Node, *shape: int) -> Node:
    """One size may be -1."""
    shape = tuple(x.size // -math.prod(shape) if n == -1 else int(n) for n in shape)
    if shape == x.shape:
        return x
    if const := x.match(Const):
        return Const(const.op.value.reshape(shape))()
    source = past_reshape(x)
    return source if source.shape == shape else Reshape(shape)(source)


def transpose(x: Node, *perm: int) -> Node:
    moved = [axis for axis in perm if x.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(x, *(x.shape[axis] for axis in perm))
    return Transpose(tuple(map(int, perm)))(x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return transpose(x, *perm)


def narrow(x: Node, axis: int, start: int, size: int) -> Node:
    if size == x.shape[axis]:
        return x
    base, starts = x, (0,) * x.rank
    if inner := x.match(Slice):
        base, starts = inner.inputs[0], inner.op.start
    starts = resized(starts, axis, starts[axis] + int(start))
    return Slice(starts, resized(x.shape, axis, int(size)))(base)


def concat(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else Concat(axis)(*parts)


def pad(x: Node, axis: int, before: int, after: int, value: int) -> Node:
    """Negative widths crop."""
    start = max(-before, 0)
    x = narrow(x, axis, start, x.shape[axis] - start + min(after, 0))
    if before <= 0 and after <= 0:
        return x
    here = int(max(before, 0)), int(max(after, 0))
    return Pad(tuple(here if a == axis else (0, 0) for a in range(x.rank)), int(value))(x)


def take(x: Node, axis: int, indices: Sequence[int] | np.ndarray) -> Node:
    positions = np.asarray(indices, np.int64)
    if np.all(np.diff(positions) == 1):
        return narrow(x, axis, int(positions[0]), len(positions))
    return Take(axis, positions)(x)
