"""Computes only some rows of a node. Its rows lie along its first axis that is longer than 1."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.shapes import ceil_div

Rows = tuple[int, int]
"""The first row, and the one after the last."""


def row_axis(node: Node) -> int:
    return next((axis for axis, size in enumerate(node.shape) if size > 1), 0)


def is_local(node: Node) -> bool:
    """Whether some rows of the result need only some rows of the inputs."""
    op, axis = node.op, row_axis(node)
    if node.size == 1 or not node.inputs:
        return False
    if isinstance(op, ir.Reshape):
        return True
    if isinstance(op, ir.Transpose):
        return op.perm[axis] == row_axis(node.inputs[0])
    if isinstance(op, ir.Binary):
        return True
    if any(row_axis(x) < axis for x in node.inputs):
        return False
    if isinstance(op, ir.Window):
        span = op.span(axis) if axis in (1, 2) else ir.Span()
        return axis < 3 and max(span.before, span.after) < span.extent
    if isinstance(op, ir.Concat):
        return len(set(node.inputs)) == len(node.inputs) or op.axis != axis
    if isinstance(op, ir.Pad):
        return not any(op.widths[axis])
    if isinstance(op, ir.Rescale):
        return not op.out.per_channel or axis < node.rank - 1
    if isinstance(op, ir.MatMul) and axis and node.inputs[0] is node.inputs[1]:
        # The one tensor would be read both in part and whole.
        return False
    if isinstance(op, ir.MatMul | ir.Sum):
        return axis < node.rank - isinstance(op, ir.MatMul) and not op.out.per_channel
    return isinstance(op, ir.Unary | ir.Slice | ir.Take | ir.Resample | ir.Reduce)


def axis_read(node: Node, x: Node, axis: int) -> int:
    """The axis of its input `x` that goes with that axis of the node."""
    if isinstance(node.op, ir.Reshape | ir.Transpose):
        return row_axis(x)
    return axis


def rows_read(node: Node, x: Node, rows: Rows, axis: int) -> Rows:
    """The rows of its input `x` that those rows of the node need. There may be none."""
    op, (start, stop), length = node.op, rows, x.shape[axis_read(node, x, axis)]
    if isinstance(op, ir.Concat) and op.axis == axis:
        offset = sum(part.shape[axis] for part in node.inputs[: node.inputs.index(x)])
        return min(max(start - offset, 0), length), min(max(stop - offset, 0), length)
    if length == 1 or (isinstance(op, ir.MatMul) and axis and x is node.inputs[1]):
        return 0, length
    if isinstance(op, ir.Reshape):
        return start * length // node.shape[axis], ceil_div(stop * length, node.shape[axis])
    if isinstance(op, ir.Window) and axis:
        first = start * op.span(axis).stride - op.span(axis).before
        last = min(first + op.span(axis).reach(stop - start), length)
        return min(max(first, 0), length - 1), max(last, 1)
    if isinstance(op, ir.Slice):
        return start + op.start[axis], stop + op.start[axis]
    if isinstance(op, ir.Take) and op.axis == axis:
        return int(op.indices[start:stop].min()), int(op.indices[start:stop].max()) + 1
    if isinstance(op, ir.Resample) and op.axis == axis:
        used = np.flatnonzero(op.matrix[start:stop].any(0))
        return (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 1)
    return rows


def strip(node: Node, rows: Rows, axis: int, inputs: list[Node]) -> Node:
    """Those rows of the node, from just the rows that they read."""
    op, (start, stop), x = node.op, rows, node.inputs[0]
    first, last = rows_read(node, x, rows, axis)
    shape = ir.resized(node.shape, axis, stop - start)
    if isinstance(op, ir.Reshape):
        width = node.size // node.shape[axis]
        skipped = start * width - first * (x.size // x.shape[row_axis(x)])
        flat = ir.narrow(ir.reshape(inputs[0], -1), 0, skipped, (stop - start) * width)
        return ir.reshape(flat, *shape)
    if isinstance(op, ir.Transpose):
        return ir.transpose(inputs[0], *op.perm)
    if isinstance(op, ir.Concat):
        return ir.concat(inputs, op.axis)
    if isinstance(op, ir.Window) and axis:
        span = op.span(axis)
        before = first - (start * span.stride - span.before)
        after = span.reach(stop - start) - before - (last - first)
        op = op.with_span(axis, replace(span, before=before, after=after))
    elif isinstance(op, ir.Slice):
        if shape == inputs[0].shape:
            return inputs[0]
        op = ir.Slice(ir.resized(op.start, axis, 0), shape)
    elif isinstance(op, ir.Take) and op.axis == axis:
        return ir.take(inputs[0], axis, op.indices[start:stop] - first)
    elif isinstance(op, ir.Resample) and op.axis == axis:
        out = op.out.select(range(start, stop))
        op = replace(op, matrix=op.matrix[start:stop, first:last], out=out)
    return op(*inputs)
