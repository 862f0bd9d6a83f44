"""Computes a run of layers a strip of rows at a time, so that its inner tensors are never whole.

Vela does the like only along a straight chain. This also holds across branches, at the price of
computing again the rows that neighbouring strips share.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import rewired
from ethosc.transform.rows import Rows, rows_read, strip

# Strips may compute at most this many times the elements that the whole tensors have.
MAX_RECOMPUTATION = 2.0


def _bytes(node: Node) -> int:
    return node.size * node.dtype.bits // 8


def _is_local(node: Node) -> bool:
    """Whether some rows of the result need only some rows of the inputs."""
    op = node.op
    if any(x.rank != 4 for x in (node, *node.inputs)) or node.shape[1] == 1:
        return False
    if isinstance(op, ir.Concat):
        return op.axis != 1
    return isinstance(op, ir.Window | ir.Unary | ir.Binary | ir.Slice | ir.Take | ir.Resample)


def _run_ending_at(graph: ir.Graph, end: Node) -> list[Node]:
    """The local nodes that only lead to `end`, last first."""
    run, waiting = [], {end: 0}
    for node in reversed(graph.nodes):
        overhangs = (
            isinstance(op := node.op, ir.Window)
            and max(op.rows.before, op.rows.after) >= op.rows.extent
        )
        if waiting.get(node) == 0 and _is_local(node) and not overhangs:
            run.append(node)
            for x in node.inputs:
                waiting[x] = waiting.get(x, graph.uses[x]) - 1
    return run


def _needs(run: list[Node], rows: Rows) -> dict[Node, Rows]:
    needs = {run[0]: rows}
    for node in run:
        for x in node.inputs:
            start, stop = rows_read(node, x, needs[node])
            known = needs.get(x, (start, stop))
            needs[x] = min(start, known[0]), max(stop, known[1])
    return needs


def _in_strips(graph: ir.Graph, run: list[Node], strips: list[dict[Node, Rows]]) -> ir.Graph:
    parts = []
    for needs in strips:
        made: dict[Node, Node] = {}
        for node in reversed(run):
            inputs = []
            for x in node.inputs:
                start, stop = rows_read(node, x, needs[node])
                offset = needs[x][0] if x in made else 0
                inputs.append(ir.narrow(made.get(x, x), 1, start - offset, stop - start))
            made[node] = strip(node, needs[node], inputs).attribute(node.origin)
        parts.append(made[run[0]])
    new = {run[0]: ir.concat(parts, 1).attribute(run[0].origin)}
    for node in graph.nodes:
        new.setdefault(node, rewired(node, new))
    return ir.Graph(graph.inputs, tuple(new[node] for node in graph.outputs))


def tilings(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Ways to do without the largest inner tensor, each ending at a smaller one than the last."""
    inner = [node for node in graph.nodes if _is_local(node) and node not in graph.outputs]
    if not inner:
        return
    largest = max(inner, key=_bytes)
    smallest = _bytes(largest)
    for end in graph.nodes[graph.nodes.index(largest) :]:
        if _bytes(end) >= smallest or largest not in (run := _run_ending_at(graph, end)):
            continue
        smallest = _bytes(end)
        for count in 8, 4, 2:
            edges = np.linspace(0, end.shape[1], min(count, end.shape[1]) + 1).astype(int).tolist()
            strips = [_needs(run, rows) for rows in itertools.pairwise(edges)]
            work = sum(x.size * (n[x][1] - n[x][0]) / x.shape[1] for n in strips for x in run)
            if work <= MAX_RECOMPUTATION * sum(x.size for x in run):
                yield _in_strips(graph, run, strips)
                break
