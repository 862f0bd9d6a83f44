"""Operators that call subgraphs. They are inlined, unless control flow depends on the data."""

from typing import Any

from torch import Tensor

from ethosc.importers.tflite.node import NotConverted, TfliteNode, converts


def _decided(condition: Any) -> bool:
    if not isinstance(condition, Tensor):
        raise NotConverted("its condition depends on the data")
    return bool(condition)


@converts("WHILE")
def loop(node: TfliteNode, *values: Any) -> Any:
    while _decided(node.run(node.options.condSubgraphIndex, values)[0]):
        values = tuple(node.run(node.options.bodySubgraphIndex, values))
    return values


@converts("STABLEHLO_COMPOSITE")
def composite(node: TfliteNode, *values: Any) -> Any:
    return node.run(node.options.decompositionSubgraphIndex, values)
