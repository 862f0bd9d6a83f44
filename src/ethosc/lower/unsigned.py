"""uint8 inputs and outputs. The NPU computes in int8, so a table flips their top bit."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.graph.model import Call
from ethosc.lower.tables import levels
from ethosc.program import BoundaryTensor

Boundaries = tuple[BoundaryTensor, ...]


def as_unsigned(boundaries: Boundaries, edges: Set[Call]) -> Boundaries:
    return tuple(
        replace(x, quant=x.quant.as_unsigned()) if x.call in edges and x.call.is_float else x
        for x in boundaries
    )


def flip_edges(graph: ir.Graph, inputs: Boundaries, outputs: Boundaries) -> ir.Graph:
    """Adds a conversion between uint8 and int8 at each input or output that is unsigned."""
    new = {
        node: _flipped(node)
        for node, boundary in zip(graph.inputs, inputs, strict=True)
        if boundary.quant.unsigned
    }
    for node in graph.nodes:
        if any(x in new for x in node.inputs):
            new[node] = replace(node, inputs=tuple(new.get(x, x) for x in node.inputs))
    results = (
        _flipped(new.get(node, node)) if boundary.quant.unsigned else new.get(node, node)
        for node, boundary in zip(graph.outputs, outputs, strict=True)
    )
    return ir.Graph(graph.inputs, tuple(results))


def _flipped(node: ir.Node) -> ir.Node:
    return ir.Table((levels(ir.INT8) ^ -128).astype(np.int8))(node).attribute(node.origin)
