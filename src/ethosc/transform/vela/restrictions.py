"""Nodes that the NPU could run but Vela cannot compile. The forms treat them as not native."""

from __future__ import annotations

from ethosc import ir
from ethosc.ir import Node


def broadcasts_both_operands(node: Node) -> bool:
    """Vela does that with a constant as large as the result, and gets it wrong after a reshape."""
    return all(x.shape != node.shape for x in node.inputs)


def slices_five_axes(node: Node) -> bool:
    """Vela folds such a slice into an op of four axes, such as a product with a batch axis, and
    then splits that op up for ever."""
    return isinstance(node.op, ir.Slice) and node.rank > 4


def rounds_product_twice(node: Node) -> bool:
    """Vela asks for double rounding, which differs from TOSA's once a shift is over 31."""
    op = node.op
    return isinstance(op, ir.Mul) and node.inputs[0].dtype is ir.INT32 and op.out.shift[0] - 30 > 31
