"""Quantized operators in the integer arithmetic of TFLite's reference kernels.

The converters in `operators` say what an operator means in real numbers, and lowering then rounds
as suits the NPU. Those here give the very bytes that the kernel would.
"""

from __future__ import annotations

from typing import Any

from ethosc.graph.model import Call
from ethosc.graph.traits import Trait
from ethosc.importers.tflite.exact import (  # noqa: F401  (registers the converters)
    elementwise,
    layers,
    pooling,
    recurrent,
    softmax,
)
from ethosc.importers.tflite.exact.registry import EXACT_CONVERTERS, Inexact
from ethosc.importers.tflite.exact.tables import Tables
from ethosc.importers.tflite.node import ON_LEVELS, NotConverted, TfliteNode, qparams

__all__ = ["EXACT_CONVERTERS", "Inexact", "Tables", "convert"]

# These only choose among their operands' levels, or never read them, so nothing is rounded.
_CHOOSING = {
    "ARG_MAX", "ARG_MIN", "CAST", "DEQUANTIZE", "DYNAMIC_UPDATE_SLICE", "EMBEDDING_LOOKUP", "FILL",
    "IF", "MAXIMUM", "MINIMUM", "PACK", "RANK", "REDUCE_MAX", "REDUCE_MIN", "SCATTER_ND", "SELECT",
    "SELECT_V2", "SHAPE", "SPLIT", "STABLEHLO_COMPOSITE", "WHILE", "ZEROS_LIKE",
}  # fmt: skip
_PASSING_ON = {"CAST", "DEQUANTIZE", "IF", "STABLEHLO_COMPOSITE", "WHILE"}


def convert(node: TfliteNode, operands: list[Any], tables: Tables) -> Any:
    """The operator's result, or None if its converter in `operators` is exact as it is.

    Raises `Inexact` if the NPU has no way to give the kernel's bytes.
    """
    reals = [i for i, x in enumerate(operands) if isinstance(x, Call) and x.is_float]
    if not reals:
        return None
    if (result := tables.apply(node)) is not None:
        return result
    quants = {node.quant(i) for i in reals}
    if node.name in EXACT_CONVERTERS and None not in quants:
        return EXACT_CONVERTERS[node.name](node, *operands)
    out = qparams(node.out)
    if node.name == "QUANTIZE" and _unmoved(operands[0]).quant in (None, out):
        return None
    keeps_levels = node.name in _CHOOSING and (len(quants) == 1 if out is None else quants == {out})
    only_moves = node.name in ON_LEVELS and node.name not in EXACT_CONVERTERS
    only_moves |= node.name == "CONCATENATION"
    if keeps_levels or only_moves or node.name in _PASSING_ON:
        return None
    raise NotConverted("it computes in float32") if None in quants else Inexact()


def _unmoved(x: Call) -> Call:
    while x.quant is None and x.has(Trait.SELECTS):
        x = x.inputs[0]
    return x
