"""Calls that already hold their IR."""

from __future__ import annotations

from dataclasses import replace

from ethosc.graph.integer_graph import IntegerGraph, run_integer_graph
from ethosc.lower.arithmetic import convert
from ethosc.lower.registry import Context, lowers
from ethosc.lower.value import Value


@lowers(run_integer_graph)
def integer_graph(ctx: Context, piece: IntegerGraph, *operands: Value) -> Value:
    graph, given = piece.graph, (x.node for x in map(convert, operands, piece.inputs))
    new = dict(zip(graph.inputs, given, strict=True))
    for node in graph.nodes:
        if node not in new:
            new[node] = replace(node, inputs=tuple(new[x] for x in node.inputs))
    return Value(new[graph.outputs[0]], piece.out)
