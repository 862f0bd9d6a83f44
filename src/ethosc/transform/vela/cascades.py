"""Slices inside a cascade, where Vela holds only a few rows of each tensor at a time.

Vela sizes those rolling buffers as if every op read from its input's first row. Where one skips
rows, those that it needs can be overwritten before it reads them.
"""

from __future__ import annotations

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import mapped


def keep_sliced_whole(graph: ir.Graph) -> ir.Graph:
    """Marks each tensor that is sliced from a later row, and that Vela may hold only in part."""
    slices = {node for node in graph.nodes if _skips_rows(node, graph)}
    return mapped(graph, lambda node: node.op(ir.Materialize()(*node.inputs)), slices)


def _skips_rows(node: Node, graph: ir.Graph) -> bool:
    if not isinstance(node.op, ir.Slice) or node.rank < 3 or not node.op.start[-3]:
        return False
    source = node.inputs[0]
    while source.match(ir.Reshape) and graph.uses[source] == 1:
        source = source.inputs[0]
    return bool(source.inputs) and graph.uses[source] == 1 and not source.match(ir.Materialize)
