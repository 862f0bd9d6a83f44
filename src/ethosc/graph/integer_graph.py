"""A call that stands for a piece of the IR, for an operator whose integer arithmetic is given."""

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
    """The op of such a call. Like any other, it takes and returns real values."""
    pairs = zip(piece.inputs, operands, strict=True)
    (levels,) = piece.graph.evaluate([quant.quantize(x.numpy(force=True)) for quant, x in pairs])
    return torch.as_tensor(piece.out.dequantize(levels)).to(piece.dtype)
