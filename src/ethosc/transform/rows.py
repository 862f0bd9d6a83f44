"""Computes only some rows of a node of four axes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.ir import Node

Rows = tuple[int, int]
"""The first row, and the one after the last."""


def rows_read(node: Node, x: Node, rows: Rows) -> Rows:
    """The rows of its input `x` that those rows of the node need."""
    op, (start, stop) = node.op, rows
    if x.shape[1] == 1:
        return 0, 1
    if isinstance(op, ir.Window):
        first = start * op.rows.stride - op.rows.before
        last = min(first + op.rows.reach(stop - start), x.shape[1])
        return min(max(first, 0), x.shape[1] - 1), max(last, 1)
    if isinstance(op, ir.Slice):
        return start + op.start[1], stop + op.start[1]
    if isinstance(op, ir.Take) and op.axis == 1:
        return int(op.indices[start:stop].min()), int(op.indices[start:stop].max()) + 1
    if isinstance(op, ir.Resample) and op.axis == 1:
        used = np.flatnonzero(op.matrix[start:stop].any(0))
        return int(used[0]), int(used[-1]) + 1
    return rows


def strip(node: Node, rows: Rows, inputs: list[Node]) -> Node:
    """Those rows of the node, from just the rows that they read."""
    op, (start, stop) = node.op, rows
    first, last = rows_read(node, node.inputs[0], rows)
    if isinstance(op, ir.Window):
        before = first - (start * op.rows.stride - op.rows.before)
        after = op.rows.reach(stop - start) - before - (last - first)
        op = op.with_span(1, replace(op.rows, before=before, after=after))
    elif isinstance(op, ir.Slice):
        op = ir.Slice(ir.resized(op.start, 1, 0), ir.resized(op.size, 1, stop - start))
    elif isinstance(op, ir.Take) and op.axis == 1:
        return ir.take(inputs[0], 1, op.indices[start:stop] - first)
    elif isinstance(op, ir.Resample) and op.axis == 1:
        out = op.out.select(range(start, stop))
        op = replace(op, matrix=op.matrix[start:stop, first:last], out=out)
    return op(*inputs)
