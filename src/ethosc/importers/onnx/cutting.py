"""Which nodes of an ONNX graph some tensors need, and ending the graph at those tensors."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Sequence

import onnx
from onnx import helper

from ethosc.errors import InputError
from ethosc.importers.ends import require_known
from ethosc.importers.onnx.files import subgraphs
from ethosc.ir import Origin


def ending_at(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """A copy whose outputs are these tensors, without the nodes and inputs that they do not need.

    A node's name stands for its first output, since reports call layers by their nodes' names.
    """
    graph = model.graph
    tensors = {node.name: node.output[0] for node in graph.node if node.name and node.output}
    tensors |= {name: name for node in graph.node for name in node.output if name}
    require_known(names, tensors)
    outputs = [tensors[name] for name in names]
    nodes = in_order(graph.node, outputs)
    read = {name for node in nodes for name in reads(node)}
    cut = onnx.ModelProto()
    cut.CopyFrom(model)
    for field, kept in (
        (cut.graph.node, nodes),
        (cut.graph.input, [x for x in graph.input if x.name in read]),
        (cut.graph.initializer, [x for x in graph.initializer if x.name in read]),
        (cut.graph.output, list(map(helper.make_empty_tensor_value_info, outputs))),
    ):
        del field[:]
        field.extend(kept)
    return cut


def tensors_before(
    graph: onnx.GraphProto, is_refused: Callable[[onnx.NodeProto], bool]
) -> list[str]:
    """The tensors to end at, to leave out just the refused nodes and what follows them."""
    outputs = [x.name for x in graph.output]
    weights = {x.name for x in graph.initializer}
    given = {x.name for x in graph.input} - weights
    computed, lost, wanted = set(given), set[str](), []
    for node in in_order(graph.node, outputs):
        operands = reads(node)
        if lost.intersection(operands) or (is_refused(node) and computed.intersection(operands)):
            lost.update(filter(None, node.output))
            wanted += operands
        elif computed.intersection(operands) and node.op_type not in ("Shape", "Size"):
            computed.update(filter(None, node.output))
    found = [name for name in (*wanted, *outputs) if name in computed and name not in given]
    return list(dict.fromkeys(found)) if lost else []


def reads(node: onnx.NodeProto) -> list[str]:
    """A branch or a loop may also read any name from around it."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = *(x.name for x in graph.output), *(x for inner in graph.node for x in reads(inner))
        names += [name for name in read if name not in own]
    return names


def in_order(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, each after those that it reads."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (index := pending.pop()) not in sources:
            sources[index] = [makers[name] for name in reads(nodes[index]) if name in makers]
            pending += sources[index]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        origin = Origin(node.name or node.output[0], node.op_type)
        raise InputError(f"the graph is damaged: {origin} depends on its own result") from None
