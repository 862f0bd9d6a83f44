"""Vela folds slices, concatenations and transposes into their neighbours, and loses track."""

from __future__ import annotations

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import Uses
from ethosc.transform.vela.common import with_copies
from ethosc.transform.vela.rescales import rescales_operands_apart, rescales_result_apart
from ethosc.transform.vela.restrictions import has_wide_dilation


def keep_outputs(graph: ir.Graph) -> ir.Graph:
    """Vela transposes MATMUL's second operand back, and drops that tensor if it is an output."""
    operands = {ir.past_reshape(node.inputs[1]) for node in graph.nodes if node.match(ir.MatMul)}
    outputs = (ir.Copy()(x).attribute(x.origin) if x in operands else x for x in graph.outputs)
    return ir.Graph(graph.inputs, tuple(outputs))


def copy_repeated_outputs(graph: ir.Graph) -> ir.Graph:
    """Vela's own copy of an int32 output may be wrong if that is also read in another shape."""
    outputs = (
        ir.Copy()(x).attribute(x.origin) if x.dtype is ir.INT32 and x in graph.outputs[:i] else x
        for i, x in enumerate(graph.outputs)
    )
    return ir.Graph(graph.inputs, tuple(outputs))


def copy_slices(node: Node, uses: Uses) -> Node | None:
    """Vela folds a slice into the op that reads it. If it then rewrites that op, as it does these,
    it forgets the slice and reads the whole tensor."""
    # MATMUL's second operand is transposed first, which copies it anyway.
    read = ir.past_reshape(node.inputs[0]) if node.match(ir.MatMul) else None
    return with_copies(node, lambda x: x.match(ir.Slice) and read in (None, x))


def copy_dilated_slice(node: Node[ir.Conv], uses: Uses) -> Node | None:
    """Vela also forgets the slice when it splits a wide dilation into phases."""
    return copy_slices(node, uses) if has_wide_dilation(node) else None


def copy_shared_slice(node: Node[ir.MatMul], uses: Uses) -> Node | None:
    """A slice with other readers is forgotten even as MATMUL's second operand."""
    return with_copies(node, lambda x: x.match(ir.Slice) and uses(x) > 1)


def copy_before_rescale(node: Node, uses: Uses) -> Node | None:
    """Vela rescales each part of a concatenation on its own, so that is a slice as well."""
    if not rescales_operands_apart(node):
        return None
    return with_copies(node, lambda x: isinstance(x.op, ir.Slice | ir.Concat | ir.Pad))


def copy_joined(node: Node, uses: Uses) -> Node | None:
    """Vela has an op write straight into the larger tensor. If it then rewrites that op, or fuses
    it into a transpose, it takes the larger tensor's shape for the op's."""

    def misplaced(x: Node) -> object:
        fused = isinstance(x.op, ir.Clamp | ir.Table) and ir.past_reshape(x.inputs[0])
        after_transpose = fused and isinstance(fused.op, ir.Transpose | ir.MatMul)
        return after_transpose or x.match(ir.MatMul) or rescales_result_apart(x)

    return with_copies(node, misplaced)


def rescale_each_part(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """rescale(concat(a, b)) -> concat(rescale(a), rescale(b)), and likewise for a pad.

    Vela does this itself, but then forgets where the result goes if that is in another concat.
    """
    x, op = node.inputs[0], node.op
    joined = ir.past_reshape(x)
    if op.out.per_channel or uses(x) > 1 or uses(joined) > 1:
        return None
    if padded := joined.match(ir.Pad):
        value = int(op.evaluate(np.array(padded.op.value)))
        return ir.reshape(ir.Pad(padded.op.widths, value)(op(*padded.inputs)), *node.shape)
    return (
        ir.reshape(joined.op(*map(op, joined.inputs)), *node.shape)
        if joined.match(ir.Concat)
        else None
    )


def copy_rescaled_parts(node: Node, uses: Uses) -> Node | None:
    """For a rescale that `rescale_each_part` could not move, or that came about after it ran."""

    def is_split(x: Node) -> bool:
        source = x.match(ir.Rescale) and ir.past_reshape(x.inputs[0])
        return bool(source and isinstance(source.op, ir.Concat | ir.Pad) and uses(source) == 1)

    return with_copies(node, is_split)


def unfuse_table(node: Node[ir.Table], uses: Uses) -> Node | None:
    """Vela fuses a table into a transpose, and then loads it past the end of the NPU's RAM."""
    (x,) = node.inputs
    return node.op(ir.Copy()(x)) if ir.past_reshape(x).match(ir.Transpose) else None
