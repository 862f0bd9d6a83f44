"""Converts IF. The NPU cannot branch, so a data-dependent IF computes both branches."""

from typing import Any

from torch import Tensor

from ethosc.formats import tflite_model
from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.tflite.node import NotConverted, TfliteNode, converts


@converts("IF")
def branch(node: TfliteNode, condition: Any, *values: Any) -> Any:
    branches = node.options.thenSubgraphIndex, node.options.elseSubgraphIndex
    if isinstance(condition, Tensor):
        return node.run(branches[not condition], values)
    if any(_changes_state(node.model, index, set()) for index in branches):
        raise NotConverted("its condition depends on the data, and a branch may change a variable")
    pairs = list(zip(*(node.run(index, values) for index in branches), strict=True))
    if any(tuple(a.shape) != tuple(b.shape) for a, b in pairs):
        raise NotConverted("its condition depends on the data, and its branches' shapes differ")
    return [call(aten.where.self, condition.reshape(*[1] * a.ndim), a, b) for a, b in pairs]


def _changes_state(model: Any, subgraph: int, seen: set[int]) -> bool:
    seen.add(subgraph)
    for operator in model.subgraphs[subgraph].operators:
        called = {getattr(*field) for field in tflite_model.subgraph_fields(operator)}
        if tflite_model.operator_name(model, operator) == "ASSIGN_VARIABLE":
            return True
        if any(_changes_state(model, index, seen) for index in called - seen):
            return True
    return False
