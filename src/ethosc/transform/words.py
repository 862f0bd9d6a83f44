"""Arithmetic on int32 tensors, written with Python's operators."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, INT16, INT32, DType, Node, Requant


@dataclass(frozen=True)
class Word:
    """An int32 tensor. Nothing may overflow, since what the U85 then does is not known."""

    node: Node

    @classmethod
    def widened(cls, x: Node, zero_point: int = 0) -> Word:
        """The levels, less their zero point."""
        return cls(ir.Rescale(zero_point, Requant.unit(INT32))(x))

    @classmethod
    def looked_up(cls, index: Node, words: np.ndarray) -> Word:
        """One of 256 words that are not negative. Tables hold 16 bits, so this takes two."""
        high = ir.Table((INT16.max - (words >> 15)).astype(np.int16))(index)
        low = ir.Table((words & INT16.max).astype(np.int16))(index)
        upper = cls(ir.Mul((0, 0), Requant.unit(INT32))(high, ir.scalar(INT16.min, high)))
        return upper + (INT16.max << 15) + cls.widened(low)

    def _with(self, op: ir.Op, other: Word | int, *, swap: bool = False) -> Word:
        second = other.node if isinstance(other, Word) else ir.scalar(other, self.node)
        return Word(op(second, self.node) if swap else op(self.node, second))

    def __add__(self, other: Word | int) -> Word:
        return self._with(ir.Add((1, 1), (0, 0), Requant.unit(INT32)), other)

    def __sub__(self, other: Word | int) -> Word:
        return self._with(ir.Add((1, -1), (0, 0), Requant.unit(INT32)), other)

    def __rsub__(self, other: int) -> Word:
        return self._with(ir.Add((1, -1), (0, 0), Requant.unit(INT32)), other, swap=True)

    def times(self, other: Word | int, shift: int = 0) -> Word:
        """The product over 2**shift, with halves rounded up."""
        return self._with(ir.Mul((0, 0), Requant.of(2.0**-shift, 0, INT32)), other)

    def __matmul__(self, other: Word | int) -> Word:
        """The product of two fractions: gemmlowp's saturating, rounding, doubling high multiply."""
        return self.times(other, 31)

    def __lshift__(self, places: Word) -> Word:
        return self._with(ir.ShiftLeft(), places)

    def __rshift__(self, places: Word | int) -> Word:
        """With halves rounded up."""
        return self._with(ir.ShiftRight(), places)

    def divided(self, places: Word | int) -> Word:
        """By 2**places, with halves away from zero. There must be at least one place."""
        return (self + self.clipped(-1, 0)) >> places

    def minimum(self, other: Word | int) -> Word:
        return self._with(ir.Minimum(), other)

    def maximum(self, other: Word | int) -> Word:
        return self._with(ir.Maximum(), other)

    def clipped(self, low: int, high: int) -> Word:
        return self.maximum(low).minimum(high)

    def leading_zeros(self) -> Word:
        return Word(ir.LeadingZeros()(self.node))

    def total(self) -> Word:
        """Over the last axis, which stays."""
        return Word(ir.Sum((self.node.rank - 1,), 0, Requant.unit(INT32))(self.node))

    def stored(self, dtype: DType, zero_point: int = 0) -> Node:
        if zero_point and dtype is not INT8:
            return (self + zero_point).stored(dtype)
        return ir.Rescale(0, Requant.unit(dtype, zero_point))(self.node)
