"""Slices inside a cascade, where Vela holds only a few rows of each tensor at a time.

Vela sizes those rolling buffers as if every op read from its input's first row. Where one skips
rows, those that it needs can be overwritten before it reads them.
"""

from __future__ import annotations

from dataclasses import replace

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import Rules, Uses, mapped
from ethosc.transform.rows import rows_read, strip
from ethosc.transform.simplify import simplify
from ethosc.transform.vela.common import FUSED, may_share_shape

# A slice moves past this many ops in one round of the rules, which bounds the recursion.
MAX_STEPS = 32

_STORED_WHOLE = (ir.Input, ir.Const, ir.Concat, ir.Pad, ir.Transpose, ir.Reverse, ir.Materialize)

push_slices = Rules(simplify)


@push_slices.rule(ir.Slice)
def slice_before_producer(node: Node[ir.Slice], uses: Uses, steps: int = MAX_STEPS) -> Node | None:
    """slice(f(x)) -> f(slice(x)), if it skips rows. Then f also has fewer rows to compute."""
    (x,), start = node.inputs, node.op.start
    if node.rank != 4 or not start[1] or not steps or not _can_compute_rows(x, uses):
        return None
    rows, parts = (start[1], start[1] + node.shape[1]), {}
    for operand in x.inputs:
        first, stop = rows_read(x, operand, rows, 1)
        part = ir.narrow(operand, 1, first, stop - first)
        moves = part.op != operand.op and uses(operand) == x.inputs.count(operand) == 1
        if moves and part.inputs == (operand,):
            part = slice_before_producer(part, uses, steps - 1) or part
        parts[operand] = part
    result = strip(x, rows, 1, [parts[operand] for operand in x.inputs])
    if isinstance(result.op, ir.Window) and result.shape[1] == 1:
        result = result.op.with_span(1, replace(result.op.rows, stride=1))(*result.inputs)
    result.attribute(x.origin)
    if result.shape == node.shape:
        return result
    return ir.Slice(ir.resized(start, 1, 0), node.shape)(result)


def keep_sliced_whole(graph: ir.Graph) -> ir.Graph:
    """Marks the tensors of the slices that could not be moved. That turns cascading off."""
    slices = {node for node in graph.nodes if _skips_cascaded_rows(node, graph.uses.__getitem__)}
    return mapped(graph, lambda node: node.op(ir.Materialize()(*node.inputs)), slices)


def _can_compute_rows(x: Node, uses: Uses) -> bool:
    if uses(x) > 1 or not isinstance(x.op, ir.Window | ir.Unary | ir.Binary):
        return False
    # A slice between a transpose and its activation would make an operation of that.
    source = _fused_run(x, uses)[-1]
    return uses(source) > 1 or not source.match(ir.Transpose)


def _skips_cascaded_rows(node: Node, uses: Uses) -> bool:
    """Vela cascades a tensor that one op writes and one op reads, both in the same shape."""
    if not isinstance(node.op, ir.Slice) or node.rank < 3 or not node.op.start[-3]:
        return False
    run, shape = _fused_run(node.inputs[0], uses), node.inputs[0].shape
    return any(
        uses(x) == 1 and may_share_shape(x.shape, shape)
        for x in run
        if not isinstance(x.op, (ir.Reshape, *_STORED_WHOLE))
    )


def _fused_run(x: Node, uses: Uses) -> list[Node]:
    """`x` and the nodes before it, of which any may be the operation that writes it."""
    run = [x]
    while isinstance(run[-1].op, FUSED) and uses(run[-1]) == 1:
        run.append(run[-1].inputs[0])
    return run
