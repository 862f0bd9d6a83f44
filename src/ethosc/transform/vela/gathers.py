"""A gather is a DMA transfer, and Vela waits only for part of what that reads.

It takes the indices for a quarter of their size, and with a single index it takes the rows for
just the first. Operations that write the rest then race with the transfer.
"""

from __future__ import annotations

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import mapped
from ethosc.transform.shapes import four_axes


def wait_before_gather(graph: ir.Graph) -> ir.Graph:
    """Indices that the NPU computes are written by one operation, which Vela does wait for.
    A single index into computed rows is given twice."""

    def awaiting(node: Node) -> Node:
        rows, indices = node.inputs
        flat = ir.reshape(indices, *four_axes(indices.shape))
        if indices.size == 1 and ir.past_reshape(rows).inputs:
            twice = ir.Maximum()(flat, ir.Const(np.zeros((1, 1, 1, 2), np.int32))())
            return ir.narrow(node.op(rows, ir.reshape(twice, 2)), 0, 0, 1)
        if ir.past_reshape(indices).inputs:
            return node.op(rows, ir.reshape(ir.Copy()(flat), *indices.shape))
        return node

    return mapped(graph, awaiting, {node for node in graph.nodes if node.match(ir.Gather)})


def wait_after_gather(graph: ir.Graph) -> ir.Graph:
    """The next operation is made to read the whole result, so that Vela waits for the transfer
    before anything can overwrite what it reads. A copy chains with elementwise ops after it."""
    readers = {x: node for node in graph.nodes for x in node.inputs}

    def is_awaited(node: Node) -> bool:
        while graph.uses[node] == 1 and node in readers and readers[node].match(ir.Reshape):
            node = readers[node]
        if node not in readers:
            return graph.outputs == (node,)
        return graph.uses[node] == 1 and isinstance(readers[node].op, ir.Copy)

    def copied(node: Node) -> Node:
        return ir.reshape(ir.Copy()(ir.reshape(node, *four_axes(node.shape))), *node.shape)

    return mapped(
        graph, copied, {x for x in graph.nodes if x.match(ir.Gather) and not is_awaited(x)}
    )
