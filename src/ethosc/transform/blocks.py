"""Computes a layer that is read a step at a time in blocks of steps, each when it is first needed.

A recurrent layer projects its input for all steps at once, which reads the weights once but holds
every gate of every step in SRAM. Each block reads the weights again.
"""

from __future__ import annotations

import functools

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import rewired
from ethosc.transform.variants import longest_first


def in_blocks(graph: ir.Graph, steps: int) -> ir.Graph:
    """The graph itself, if no layer has more steps than that."""
    axes = {x: axis for x in graph.nodes if (axis := _step_axis(x, graph, steps)) is not None}
    if not axes:
        return graph
    new: dict[Node, Node] = {}

    @functools.cache
    def block(view: Node, first: int) -> Node:
        layer, axis = ir.past_reshape(view), axes[view]
        x = ir.reshape(new[layer.inputs[0]], *view.shape[:-1], -1)
        x = ir.narrow(x, axis, first, min(steps, view.shape[axis] - first))
        y = layer.op(ir.reshape(x, 1, 1, -1, x.shape[-1]))
        return ir.reshape(y, *x.shape[:-1], -1).attribute(layer.origin)

    for node in graph.nodes:
        if isinstance(node.op, ir.Slice) and (view := node.inputs[0]) in axes:
            step = node.op.start[axes[view]]
            part = ir.narrow(block(view, step - step % steps), axes[view], step % steps, 1)
            new[node] = part.attribute(node.origin)
        else:
            new[node] = rewired(node, new)
    return longest_first(ir.Graph(graph.inputs, tuple(new[node] for node in graph.outputs)))


def _step_axis(view: Node, graph: ir.Graph, steps: int) -> int | None:
    """If `view` is a widening pointwise layer that is only read in slices of one step."""
    layer, readers = ir.past_reshape(view), graph.readers[view]
    if not (isinstance(layer.op, ir.Conv) and layer.op.is_pointwise) or len(readers) <= steps:
        return None
    (x,) = layer.inputs
    widens = layer.size * layer.dtype.bits > x.size * x.dtype.bits
    alone = graph.uses[view] == len(readers) and (view is layer or graph.uses[layer] == 1)
    if not (widens and alone and view.shape[-1] == layer.shape[-1]):
        return None
    for axis in range(view.rank - 1):
        step = ir.resized(view.shape, axis, 1)
        if all(reader.match(ir.Slice) and reader.shape == step for reader in readers):
            return axis
    return None
