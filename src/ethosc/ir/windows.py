"""Ops that slide a window over the rows and columns of an NHWC tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ethosc.ir.graph import Node, Op
from ethosc.ir.types import INT8, INT16, INT32, DType, Requant, Shape, require


@dataclass(frozen=True)
class Span:
    """How a window covers one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def steps(self, size: int) -> int:
        return (size + self.before + self.after - self.extent) // self.stride + 1

    def reach(self, steps: int) -> int:
        """How many positions, padding included, so many steps read."""
        return (steps - 1) * self.stride + self.extent

    def __repr__(self) -> str:
        return f"k{self.kernel}s{self.stride}d{self.dilation}p{self.before},{self.after}"


@dataclass(frozen=True, eq=False)
class Window(Op):
    rows: Span
    columns: Span

    def span(self, axis: int) -> Span:
        return self.rows if axis == 1 else self.columns

    def with_span(self, axis: int, span: Span) -> Self:
        return replace(self, rows=span) if axis == 1 else replace(self, columns=span)

    def padding_value(self, dtype: DType) -> int:
        """The level that padding stands for."""
        raise NotImplementedError

    def transposed(self) -> Self:
        """The same op, for an input whose rows and columns are swapped."""
        return replace(self, rows=self.columns, columns=self.rows)

    def output_pixels(self, shape: Shape) -> Shape:
        return shape[0], self.rows.steps(shape[1]), self.columns.steps(shape[2])

    def taps(self, x: np.ndarray, fill: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each place in the kernel, what it reads at every output pixel."""
        rows, columns = self.rows, self.columns
        _, height, width = self.output_pixels(x.shape)
        widths = (0, 0), (rows.before, rows.after), (columns.before, columns.after), (0, 0)
        x = np.pad(x, widths, constant_values=fill) if np.any(widths) else x
        for i in range(rows.kernel):
            band = x[:, i * rows.dilation :: rows.stride][:, :height]
            for j in range(columns.kernel):
                yield i, j, band[:, :, j * columns.dilation :: columns.stride][:, :, :width]


@dataclass(frozen=True, eq=False)
class Conv(Window):
    """out(bias + sum of weights * (x - zero_point)), with any stride, dilation and groups."""

    weights: np.ndarray
    """As (outputs, rows, columns, inputs of a group). They are int8, or else int16 that a zero
    point can bring into int8's range."""
    bias: np.ndarray
    groups: int
    zero_point: int
    out: Requant
    weight_zero_point: int = 0
    """Added to the weights as they are stored. It does not change the result."""

    @classmethod
    def pointwise(cls, matrix: np.ndarray, zero_point: int, out: Requant) -> Conv:
        """Multiplies each pixel by an (outputs, inputs) matrix."""
        weights = matrix.astype(np.int8)[:, None, None, :]
        return cls(Span(), Span(), weights, np.zeros(len(matrix), np.int64), 1, zero_point, out)

    @property
    def is_pointwise(self) -> bool:
        return self.rows == self.columns == Span()

    @property
    def is_depthwise(self) -> bool:
        return self.groups == len(self.weights) > 1 and self.weights.shape[3] == 1

    @property
    def tosa_weights(self) -> np.ndarray:
        """TOSA has a depthwise convolution's channels after its rows and columns."""
        return self.weights.transpose(1, 2, 0, 3) if self.is_depthwise else self.weights

    def padding_value(self, dtype: DType) -> int:
        return self.zero_point

    def transposed(self) -> Self:
        return replace(super().transposed(), weights=self.weights.transpose(0, 2, 1, 3))

    def select(self, outputs: np.ndarray, groups: int = 1) -> Conv:
        """The convolution that makes these output channels."""
        weights, bias, out = self.weights[outputs], self.bias[outputs], self.out.select(outputs)
        return replace(self, weights=weights, bias=bias, out=out, groups=groups)

    def infer(self, x: Node) -> tuple[Shape, DType]:
        outputs, *kernel, inputs = self.weights.shape
        require(kernel == [self.rows.kernel, self.columns.kernel], "weights do not fit the window")
        require(x.rank == 4 and x.shape[3] == inputs * self.groups, "weights do not fit the input")
        require(self.weights.dtype in (np.int8, np.int16), "bad weights")
        require(self.bias.shape == (outputs,), "bad bias")
        require(x.dtype is not INT32 and (x.dtype is INT8 or not self.zero_point), "bad input")
        require(x.dtype is INT8 or max(self.out.multiplier) <= INT16.max, "multiplier too wide")
        return (*self.output_pixels(x.shape), outputs), self.out.dtype

    @cached_property
    def _by_tap(self) -> np.ndarray:
        """Gathering a tap's weights takes longer than multiplying by them, so it is done once."""
        return np.ascontiguousarray(self.weights.transpose(1, 2, 0, 3))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return self.out(self.sums(x))

    def sums(self, x: np.ndarray) -> np.ndarray:
        """The accumulators, with the bias."""
        outputs, *_, inputs = self.weights.shape
        # Floats multiply matrices quickly, and exactly while every sum fits their mantissa.
        exact, wider = (
            np.dtype(
                "float32"
                if terms * 128 * self.weights.itemsize << (8 * x.itemsize) <= 2**24
                else "float64"
            )
            for terms in (inputs, self.weights[0].size)
        )
        total = np.zeros((math.prod(self.output_pixels(x.shape)), outputs), wider)
        for i, j, tap in self.taps(x.astype(exact) - self.zero_point, 0):
            weights = self._by_tap[i, j].astype(exact)
            if self.is_depthwise:
                total += tap.reshape(-1, outputs) * weights[:, 0]
            else:
                pixels = tap.reshape(-1, self.groups, inputs).transpose(1, 0, 2)
                kernel = weights.reshape(self.groups, -1, inputs).transpose(0, 2, 1)
                total += (pixels @ kernel).transpose(1, 0, 2).reshape(-1, outputs)
        return (total.astype(np.int64) + self.bias).reshape(*self.output_pixels(x.shape), outputs)


def conv_multiplier_bits(source: DType) -> int:
    """A convolution of int16 has a wider sum, which leaves less room for its multiplier."""
    return 31 if source is INT8 else 15


@dataclass(frozen=True)
class MaxPool(Window):
    def padding_value(self, dtype: DType) -> int:
        return dtype.min

    def infer(self, x: Node) -> tuple[Shape, DType]:
        require(x.rank == 4 and x.dtype is not INT32, "bad input")
        return (*self.output_pixels(x.shape), x.shape[3]), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        result = lowest = np.array(np.iinfo(x.dtype).min, x.dtype)
        for _, _, tap in self.taps(x, int(lowest)):
            result = np.maximum(result, tap)
        return result
