"""Nodes that the NPU could run but Vela cannot compile. The forms treat them as not native."""

from __future__ import annotations

from ethosc import ir
from ethosc.ir import Node
from ethosc.target import Limits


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


def has_wide_dilation(node: Node[ir.Conv]) -> bool:
    """The NPU cannot dilate this far, so Vela splits the convolution into one for each phase."""
    return max(node.op.rows.dilation, node.op.columns.dilation) > Limits.dilation


def has_empty_phase(node: Node[ir.Conv]) -> bool:
    """Where the input is shorter than the dilation, Vela writes an operation with no input."""
    return any(node.inputs[0].shape[axis] < node.op.span(axis).dilation for axis in (1, 2))
