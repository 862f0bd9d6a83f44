"""The values that lowering rules take and return, and the error that they raise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numpy.typing import ArrayLike

from ethosc import ir
from ethosc.graph.qparams import QParams
from ethosc.ir import DType, Node, Shape


class Unsupported(Exception):
    """Raised by a rule that cannot lower a call. The message tells the user why."""


@dataclass(frozen=True)
class Value:
    """A tensor on the NPU, with its quantization parameters."""

    node: Node
    quant: QParams

    @classmethod
    def constant(cls, real: ArrayLike, quant: QParams) -> Value:
        return cls(ir.Const(quant.quantize(real))(), quant)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def moved(self, move: Callable[..., Node], *args: object) -> Value:
        """Applies an IR op or helper that leaves the scale and the zero point unchanged."""
        return Value(move(self.node, *args), self.quant)

    def reshape(self, *shape: int) -> Value:
        return self.moved(ir.reshape, *shape)

    def move_axis(self, source: int, destination: int) -> Value:
        return self.moved(ir.move_axis, source, destination)
