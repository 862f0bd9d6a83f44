"""PT2E's quantize and dequantize pairs become a `quant` on the call that they follow."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ethosc.graph.expand.registry import expands
from ethosc.graph.model import Call, Model, apply, aten, record
from ethosc.graph.qparams import QParams
from ethosc.ir import INT8, INT16

QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default


def quant_arguments(quant: QParams) -> tuple[Any, ...]:
    """What follows the tensor in a call of `QUANTIZE` or `DEQUANTIZE`."""
    if quant.unsigned:
        return quant.scale, quant.zero_point + 128, 0, 255, torch.uint8
    dtype = quant.dtype
    return quant.scale, quant.zero_point, dtype.min, dtype.max, getattr(torch, dtype.name)


def as_stored(scale: float, zero_point: int, low: int, high: int) -> QParams | None:
    """The NPU's nearest way to hold these levels."""
    if low >= INT8.min and high <= INT8.max:
        return QParams(scale, zero_point, INT8)
    if low >= 0 and high <= 255:
        return QParams(scale, zero_point - 128, INT8)
    if high - low > 65535:
        return None
    if zero_point == 0 and high <= INT16.max:
        return QParams(scale, 0, INT16)
    return QParams.covering((low - zero_point) * scale, (high - zero_point) * scale, INT16)


@expands(QUANTIZE)
def _quantize(op: Any, x: Call, *args: Any) -> Any:
    return record(op, (x, *args), {}, torch.empty(x.shape, dtype=args[-1], device="meta"))


@expands(DEQUANTIZE)
def _dequantize(op: Any, levels: Call, *args: Any, **kwargs: Any) -> Any:
    scale, zero_point, low, high, _ = args
    quant = as_stored(scale, zero_point, low, high)
    if levels.op is not QUANTIZE or levels.args[1:] != args:
        return replace(apply(op, levels, *args, **kwargs), quant=quant)
    x = levels.args[0]
    if quant and high - low < 2**quant.dtype.bits - 2:
        x = apply(aten.clamp.default, x, (low - zero_point) * scale, (high - zero_point) * scale)
    return Call(aten.clone.default, (x,), {}, x.shape, x.dtype, quant=quant) if quant else x


def settle(model: Model) -> Model:
    """Each pair is captured as a copy. This moves its rounding onto what it copies, where it can.

    A tensor that is rounded in several ways gets an int16 range that covers them all.
    """

    def rule(old: Call, call: Call) -> Call | None:
        copies = {x.quant for x in model.users[old] if x.op is aten.clone.default and x.quant}
        if call.op is aten.clone.default and call.args[0].quant == call.quant:
            return call.args[0]
        if not copies or call.quant:
            return None
        ends = min(quant.low for quant in copies), max(quant.high for quant in copies)
        return replace(
            call, quant=copies.pop() if len(copies) == 1 else QParams.covering(*ends, INT16)
        )

    return model.rewrite(rule)
