"""Ops that give an NHWC tensor another number of rows and columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.ir.graph import Node, Op
from ethosc.ir.types import INT8, DType, Requant, Shape, require


@dataclass(frozen=True)
class Sampling:
    """Along one axis, result i lies at (i * step + offset) / unit in the source."""

    count: int
    step: int
    offset: int
    unit: int

    @classmethod
    def between_centres(cls, length: int, factor: int) -> Sampling:
        return cls(length * factor, 2, 1 - factor, 2 * factor)

    @property
    def places(self) -> np.ndarray:
        return np.arange(self.count) * self.step + self.offset

    def nearest(self, length: int) -> np.ndarray:
        return np.clip((2 * self.places + self.unit) // (2 * self.unit), 0, length - 1)

    def border(self, length: int) -> int:
        """How far the last result lies beyond the last of the source, in parts of `unit`."""
        return (self.count - 1) * self.step + self.offset - (length - 1) * self.unit

    def weigh(self, x: np.ndarray, axis: int) -> np.ndarray:
        """The two weights of each result add up to `unit`."""
        x = np.moveaxis(x, axis, -1)
        left, weight = np.divmod(self.places, self.unit)
        first, second = (x.take(left + step, -1, mode="clip") for step in (0, 1))
        return np.moveaxis(first * (self.unit - weight) + second * weight, -1, axis)


class Resize(Op):
    """The nearest pixel, or bilinear and rounded once. Level beyond the outermost pixels."""

    @property
    def interpolates(self) -> bool:
        return False

    def samplings(self, shape: Shape) -> tuple[Sampling, Sampling]:
        """Of the rows and the columns of a source of this shape."""
        raise NotImplementedError

    def mean(self, shape: Shape) -> Requant:
        """Divides by the sum of the weights."""
        rows, columns = self.samplings(shape)
        return Requant.of(1 / (rows.unit * columns.unit), 0, INT8)

    def infer(self, x: Node) -> tuple[Shape, DType]:
        rows, columns = self.samplings(x.shape)
        if self.interpolates:
            require(x.dtype is INT8, "bad input")
            require((rows.unit * columns.unit).bit_count() == 1, "not a power of two")
        return (x.shape[0], rows.count, columns.count, x.shape[3]), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        rows, columns = self.samplings(x.shape)
        if self.interpolates:
            return self.mean(x.shape)(columns.weigh(rows.weigh(x, 1), 2))
        return x.take(rows.nearest(x.shape[1]), 1).take(columns.nearest(x.shape[2]), 2)


@dataclass(frozen=True)
class Upscale(Resize):
    """By whole factors."""

    rows: int
    columns: int

    def samplings(self, shape: Shape) -> tuple[Sampling, Sampling]:
        return (
            Sampling.between_centres(shape[1], self.rows),
            Sampling.between_centres(shape[2], self.columns),
        )


@dataclass(frozen=True)
class Repeat(Upscale):
    """Each pixel, so many times."""


@dataclass(frozen=True)
class Interpolate(Upscale):
    """Bilinear between the centres of pixels."""

    @property
    def interpolates(self) -> bool:
        return True


@dataclass(frozen=True)
class ResizeAny(Resize):
    """Any size. Interpolation needs units that are powers of two."""

    rows: Sampling
    columns: Sampling
    bilinear: bool

    @property
    def interpolates(self) -> bool:
        return self.bilinear

    def samplings(self, shape: Shape) -> tuple[Sampling, Sampling]:
        return self.rows, self.columns
