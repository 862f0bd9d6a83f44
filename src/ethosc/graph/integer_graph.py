"""A call that wraps a ready-made IR graph, for an operator that must be bit-exact."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ethosc import ir
from ethosc.graph.qparams import QParams


@dataclass(frozen=True, eq=False)
class IntegerGraph:
    graph: ir.Graph
    """It has one output, and an input for each of the call's operands."""
    inputs: tuple[QParams, ...]
    out: QParams
    dtype: torch.dtype


def run_integer_graph(piece: IntegerGraph, *operands: Tensor) -> Tensor:
    """The op of a call that wraps an `IntegerGraph`. It takes and returns dequantized values."""
    pairs = zip(piece.inputs, operands, strict=True)
    (levels,) = piece.graph.evaluate([quant.quantize(x.numpy(force=True)) for quant, x in pairs])
    return torch.as_tensor(piece.out.dequantize(levels)).to(piece.dtype)
