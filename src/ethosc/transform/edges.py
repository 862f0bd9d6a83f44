"""The NPU's inputs and outputs are flat bytes, so their shapes are the compiler's to choose."""

from __future__ import annotations

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import rewired

MAX_RANK = 6


def trim_edges(graph: ir.Graph) -> ir.Graph:
    """Takes the reshapes off the graph's edges, where Vela might make copies of them."""
    outputs = [ir.past_reshape(x) for x in graph.outputs]
    used = ir.Graph((), tuple(outputs))
    readers: dict[Node, list[Node]] = {}
    for node in used.nodes:
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    new: dict[Node, Node] = {}
    for node in used.nodes:
        if node.match(ir.Input):
            shapes = {x.shape if x.match(ir.Reshape) else node.shape for x in readers.get(node, [])}
            shape = shapes.pop() if len(shapes) == 1 else node.shape
            shape = shape if 0 < len(shape) <= MAX_RANK else (node.size,)
            new[node] = ir.Input(shape, node.dtype)().attribute(node.origin)
        elif node.match(ir.Reshape):
            new[node] = ir.reshape(new[node.inputs[0]], *node.shape).attribute(node.origin)
        else:
            shaped = {x: ir.reshape(new[x], *x.shape) for x in node.inputs}
            new[node] = rewired(node, shaped)
    inputs = tuple(new.get(node, node) for node in graph.inputs)
    results = tuple(new[x] if new[x].rank else ir.reshape(new[x], 1) for x in outputs)
    return ir.Graph(inputs, results)
