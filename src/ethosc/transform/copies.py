"""Writes out the copies that Vela would otherwise add itself.

Vela copies with a 1x1 average pool, and an elementwise operation does the same in half the cycles
or fewer. It also rereads a broadcast constant from flash for every element.
"""

from __future__ import annotations

from dataclasses import replace

from ethosc import ir
from ethosc.ir import INT8, INT32, Node
from ethosc.transform.rewrite import Rules, Uses
from ethosc.transform.tables import as_rescale

activate_late = Rules()
copy_elementwise = Rules()
rescale_for_tables = Rules()
stage_constants = Rules()
# Less than this is not worth an operation more.
MIN_ELEMENTS = 256

_MOVES = (ir.Input, ir.Const, ir.Reshape, ir.Slice, ir.Concat, ir.Pad)
_COMPUTES = (ir.Window, ir.Binary, ir.Rescale, ir.SumChannels, ir.Copy, ir.Resize)


def takes_activation(x: Node, uses: Uses) -> bool:
    """Whether the operation that makes x can apply a clamp or a table on its way out."""
    computes = isinstance(x.op, _COMPUTES)
    return uses(x) == 1 and (computes or (isinstance(x.op, ir.Transpose) and x.dtype is INT8))


def _is_worth_it(x: Node) -> bool:
    return x.size >= MIN_ELEMENTS and x.dtype is not INT32 and x.shape[-1] > 1 and x.rank == 4


@copy_elementwise.rule(ir.Concat, ir.Pad)
def copy_into_place(node: Node, uses: Uses) -> Node | None:
    """A part is written straight into its place only by an operation that nothing else reads."""

    def placed(x: Node) -> Node:
        copies = isinstance(x.op, _MOVES) or uses(x) > 1
        return (
            ir.Copy()(x)
            if copies and _is_worth_it(x) and not isinstance(x.op, ir.Const | ir.Copy)
            else x
        )

    parts = tuple(map(placed, node.inputs))
    return None if parts == node.inputs else replace(node, inputs=parts)


@copy_elementwise.rule(ir.Reshape)
def copy_before_reshape(node: Node[ir.Reshape], uses: Uses) -> Node | None:
    x = node.inputs[0]
    copies = x.match(ir.Slice) or (uses(x) > 1 and not x.match(ir.Copy))
    return node.op(ir.Copy()(x)) if copies and _is_worth_it(x) else None


@activate_late.rule(ir.Conv)
def activate_after_picking(node: Node[ir.Conv], uses: Uses) -> Node | None:
    """A convolution that only moves elements can apply the activation that came before it."""
    (x,), op = node.inputs, node.op
    activation = ir.past_reshape(x)
    if not isinstance(activation.op, ir.Clamp | ir.Table) or max(uses(x), uses(activation)) > 1:
        return None
    (source,) = activation.inputs
    if takes_activation(ir.past_reshape(source), uses) or source.dtype is not node.dtype:
        return None
    rows, padding = op.weights.reshape(len(op.weights), -1), op.rows.before + op.rows.after
    picks = rows.min() >= 0 and (rows.sum(1) == 1).all() and not op.bias.any() and op.out.is_unit
    if not picks or op.zero_point != op.out.zero_point or activation.dtype is not node.dtype:
        return None
    if padding or op.columns.before or op.columns.after or node.size > source.size:
        return None
    return activation.op(op(ir.reshape(source, *x.shape)))


def _stands_alone(activation: Node, uses: Uses) -> bool:
    """Whether a clamp or a table of some size would be an operation of its own."""
    (x,) = activation.inputs
    source = ir.past_reshape(x) if uses(x) == 1 else x
    return not takes_activation(source, uses) and not x.match(ir.Copy) and _is_worth_it(x)


@rescale_for_tables.rule(ir.Table)
def rescale_instead(node: Node[ir.Table], uses: Uses) -> Node | None:
    """A table that stands alone, and only rescales and clamps, is quicker as a rescale."""
    if not _stands_alone(node, uses) or not (rescale := as_rescale(node.op)):
        return None
    low, high = int(node.op.entries[0]), int(node.op.entries[-1])
    result = rescale(*node.inputs)
    return result if (low, high) == (INT8.min, INT8.max) else ir.Clamp(low, high)(result)


@copy_elementwise.rule(ir.Clamp, ir.Table)
def activate_while_copying(node: Node, uses: Uses) -> Node | None:
    x = node.inputs[0]
    if not _stands_alone(node, uses):
        return None
    if isinstance(node.op, ir.Clamp) and isinstance(x.op, ir.Concat) and uses(x) == 1:
        return x.op(*map(node.op, x.inputs))
    return node.op(ir.Copy()(x))


@stage_constants.rule(ir.Binary)
def stage_broadcast_constant(node: Node, uses: Uses) -> Node | None:
    def staged(x: Node) -> Node:
        rereads = x.match(ir.Const) and 1 < x.size <= node.size // 3 and node.size >= MIN_ELEMENTS
        return ir.Copy()(x) if rereads else x

    operands = tuple(map(staged, node.inputs))
    return None if operands == node.inputs else replace(node, inputs=operands)
