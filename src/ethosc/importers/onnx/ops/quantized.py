"""Quantized models, in QDQ or QOperator form. Both become float calls with stated rounding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ethosc.graph.expand.quantized import DEQUANTIZE, QUANTIZE
from ethosc.graph.model import Call, apply, aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops import elementwise, layers, norms, pooling, recurrent, shapes
from ethosc.importers.onnx.ops.common import add, along, cast, div, is_float, move, mul, sub
from ethosc.importers.onnx.registry import MICROSOFT, OnnxNode, converts, known
from ethosc.importers.onnx.values import UnsupportedNodeError, element_type, torch_type

_INTEGER_LAYERS = {"ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"}
_FOUR_BITS = {TensorProto.INT4: (-8, 7, torch.int8), TensorProto.UINT4: (0, 15, torch.int8)}


def _levels(dtype: torch.dtype) -> tuple[int, int, torch.dtype]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype


def _is_quantized(x: Any) -> bool:
    return isinstance(x, Call) and x.op is QUANTIZE


def on_levels(move: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """`move`, which on levels works on the real numbers that they stand for.

    Any other operand of the levels' type is levels too, such as a value to pad with.
    """

    def convert(x: Any, *rest: Any) -> tuple[Any, ...]:
        if not _is_quantized(x):
            return move(x, *rest)
        stated = x.args[1:]
        others = [y for y in rest if isinstance(y, Call) and y.dtype == x.dtype]
        if not all(_is_quantized(y) and y.args[1:] == stated for y in others):
            return move(x, *rest)
        real = (
            call(DEQUANTIZE, y, *stated) if y is not None and y.dtype == x.dtype else y
            for y in (x, *rest)
        )
        return tuple(call(QUANTIZE, y, *stated) if is_float(y) else y for y in move(*real))

    return convert


def _per_tensor(x: Any, scale: Any, zero: Any) -> tuple[float, int] | None:
    """For an activation with one scale."""
    if not isinstance(x, Call) or scale.numel() != 1:
        return None
    if not 0 < (step := known(scale).item()) < np.inf:
        raise ValueError(f"its scale is {step}")
    return step, 0 if zero is None else known(zero).item()


def _spread(values: Any, x: Any, axis: int, block_size: int) -> Any:
    """Scales or zero points, laid out to broadcast over x."""
    values = cast(values, torch.float32)
    if block_size:
        blocks = torch.arange(x.shape[axis]) // block_size
        return call(aten.index_select.default, values, axis, blocks)
    return along(values, axis, x.ndim) if values.numel() > 1 and values.ndim == 1 else values


def quantize(
    x: Any, scale: Any, zero: Any, levels: Any = None, axis: int = 1, block_size: int = 0
) -> Any:
    low, high, dtype = levels or _levels(torch.uint8 if zero is None else zero.dtype)
    x = cast(x, torch.float32)
    if stated := _per_tensor(x, scale, zero):
        return call(QUANTIZE, x, *stated, low, high, dtype)
    steps = call(aten.round.default, div(x, _spread(scale, x, axis, block_size)))
    steps = steps if zero is None else add(steps, _spread(zero, x, axis, block_size))
    return cast(call(aten.clamp.default, steps, low, high), dtype)


def dequantize(x: Any, scale: Any, zero: Any = None, axis: int = 1, block_size: int = 0) -> Any:
    if not is_float(x) and (stated := _per_tensor(x, scale, zero)):
        levels = x.args[3:] if _is_quantized(x) else _levels(x.dtype)
        if _is_quantized(x) and x.args[1:3] != stated:
            # The levels are read with another scale than they were written with.
            real, (step, offset) = call(DEQUANTIZE, x, *x.args[1:]), stated
            scaled = add(mul(real, step / x.args[1]), (x.args[2] - offset) * step)
            x = call(QUANTIZE, scaled, *stated, *levels)
        return call(DEQUANTIZE, x, *stated, *levels)
    return mul(_centred(x, zero, axis, block_size), _spread(scale, x, axis, block_size))


def _centred(x: Any, zero: Any, axis: int, block_size: int = 0) -> Any:
    """Levels less their zero point, as floats."""
    if _is_quantized(x) and (zero is None or zero.numel() == 1):
        return dequantize(x, torch.ones(()), zero)
    x = cast(x, torch.float32)
    if zero is None or (isinstance(zero, Tensor) and not zero.any()):
        return x
    return sub(x, _spread(zero, x, axis, block_size))


@converts("QuantizeLinear", takes_constants=True)
@converts("QuantizeLinear", domain=MICROSOFT)
def _quantize(
    node: OnnxNode, x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Any:  # fmt: skip
    """To integers of 4, 8 or 16 bits."""
    if isinstance(zero, Tensor):
        output_dtype = element_type(node.given[2])
    levels = _FOUR_BITS.get(output_dtype) or (output_dtype and _levels(torch_type(output_dtype)))
    return quantize(x, scale, zero, levels, axis, block_size)


@converts("DequantizeLinear", takes_constants=True)
@converts("DequantizeLinear", domain=MICROSOFT)
def _dequantize(
    node: OnnxNode, x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Any:  # fmt: skip
    return dequantize(x, scale, zero, axis, block_size)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode, x: Any) -> Any:
    """Before a layer it is left out: the NPU's scales are fixed, so its input is calibrated."""
    if node.readers[0] and node.readers[0] <= _INTEGER_LAYERS:
        return x, torch.ones(()), torch.zeros((), dtype=torch.uint8)
    low = call(aten.clamp_max.default, call(aten.min.default, x), 0)
    high = call(aten.clamp_min.default, call(aten.max.default, x), 0)
    scale = call(aten.clamp_min.default, sub(high, low), 1e-30) * (1 / 255)
    zero = call(aten.round.default, div(mul(low, -1), scale))
    steps = add(call(aten.round.default, apply(aten.div.Tensor, x, scale)), zero)
    return (
        cast(call(aten.clamp.default, steps, 0, 255), torch.uint8),
        scale,
        cast(zero, torch.uint8),
    )


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_matmul(
    node: OnnxNode, a: Any, b: Any, scale: Any, zero: Any = None, bias: Any = None
) -> Any:
    product = layers.matmul(node, a, dequantize(b, scale, zero, -1))
    return product if bias is None else add(product, bias)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul_to_float(
    node: OnnxNode, a: Any, b: Any, a_scale: Any, b_scale: Any, a_zero: Any = None, *rest: Any
) -> Any:
    return _dynamic_matmul(node, dequantize(a, a_scale, a_zero, -2), b, b_scale, *rest)


@converts("DynamicQuantizeLSTM", domain=MICROSOFT)
def _dynamic_lstm(node: OnnxNode, x: Any, *inputs: Any, **attributes: Any) -> Any:
    def real(levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        scale, zero = (each.reshape(len(levels), -1, 1).float() for each in (scale, zero))
        return (levels.transpose(1, 2) - zero) * scale

    w, r = real(inputs[0], *inputs[7:9]), real(inputs[1], *inputs[9:])
    return recurrent.recurrent(replace(node, op="LSTM"), x, w, r, *inputs[2:7], **attributes)


def _sums(result: Any, x: Any) -> Any:
    """Sums of levels are int32, unless they stand for the floats that the model has."""
    is_real = is_float(x) or _is_quantized(x)
    return result if is_real else cast(call(aten.round.default, result), torch.int32)


@converts("MatMulInteger")
def _matmul_integer(node: OnnxNode, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return _sums(layers.matmul(node, _centred(a, a_zero, -2), _centred(b, b_zero, -1)), a)


@converts("ConvInteger")
def _conv_integer(
    node: OnnxNode, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None, **window: Any
) -> Any:
    return _sums(layers.conv(node, _centred(x, x_zero, 1), _centred(w, w_zero, 0), **window), x)


@converts("QLinearConv")
def _qlinear_conv(node: OnnxNode, *inputs: Any, **window: Any) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    x, w = dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, 0)
    bias = [dequantize(levels, mul(x_scale, w_scale), None, 0) for levels in bias]
    result = layers.conv(node, x, w, *bias, **window)
    return quantize(result, scale, zero)


@converts("QLinearMatMul")
def _qlinear_matmul(node: OnnxNode, *inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    a, b = dequantize(a, a_scale, a_zero, -2), dequantize(b, b_scale, b_zero, -1)
    return quantize(layers.matmul(node, a, b), scale, zero)


@converts("QGemm", domain=MICROSOFT)
def _qgemm(node: OnnxNode, *inputs: Any, alpha: float = 1.0, **order: int) -> Any:
    a, b, (bias, scale, zero, *_) = inputs[:3], inputs[3:6], (*inputs[6:], None, None, None)
    bias = None if bias is None else dequantize(bias, mul(a[1], b[1]), None, -1)
    weight = dequantize(b[0], b[1], b[2], 0 if order.get("transB") else 1)
    result = layers.gemm(node, dequantize(*a), weight, bias, alpha=alpha, beta=alpha, **order)
    return result if scale is None else _like(result, a[0], scale, zero)


def _like(result: Any, levels: Any, scale: Any, zero: Any = None) -> Any:
    return quantize(result, scale, zero, _levels(levels.dtype))


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _qlinear_arithmetic(node: OnnxNode, *inputs: Any) -> Any:
    op = add if node.op == "QLinearAdd" else mul
    return _like(op(dequantize(*inputs[:3]), dequantize(*inputs[3:6])), inputs[0], *inputs[6:])


@converts("QLinearWhere", domain=MICROSOFT)
def _qlinear_where(node: OnnxNode, mask: Any, *inputs: Any) -> Any:
    a, b = dequantize(*inputs[:3]), dequantize(*inputs[3:6])
    return _like(elementwise.where(node, mask, a, b), inputs[0], *inputs[6:])


@converts("QLinearConcat", domain=MICROSOFT)
def _qlinear_concat(node: OnnxNode, scale: Any, zero: Any, *inputs: Any, axis: int) -> Any:
    parts = [dequantize(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return quantize(shapes.concat(node, *parts, axis=axis), scale, zero)


_UNARY: dict[str, Callable[..., Any]] = {
    "QLinearSigmoid": lambda node, x: call(aten.sigmoid.default, x),
    "QLinearLeakyRelu": elementwise.leaky_relu,
    "QLinearSoftmax": lambda node, x, opset, axis=-1: norms.softmax(
        replace(node, opset=opset), x, axis=axis
    ),
    "QLinearAveragePool": pooling.average_pool,
    "QLinearGlobalAveragePool": pooling.global_average_pool,
}


@converts(*_UNARY, domain=MICROSOFT)
def _qlinear_unary(node: OnnxNode, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Any:
    x = dequantize(*inputs[:3])
    result = _UNARY[node.op](node, move(x, -1, 1) if channels_last else x, **attributes)
    return _like(move(result, 1, -1) if channels_last else result, inputs[0], *inputs[3:])


@converts("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(
    node: OnnxNode, x: Any, packed: Any, scales: Any, zeros: Any = None, groups: Any = None,
    bias: Any = None, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> Any:  # fmt: skip
    """Its weights are unpacked, and rounded again to one scale for each output."""
    if groups is not None:
        raise UnsupportedNodeError("weights that are grouped by index are not supported")

    def unpacked(data: Tensor) -> Tensor:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        return (known(data).reshape(N, -1, 1) >> shifts & (2**bits - 1)).flatten(1)

    if zeros is None:
        zeros = torch.full((N, scales.numel() // N), 2.0 ** (bits - 1))
    zeros = zeros.reshape(N, -1) if is_float(zeros) else unpacked(zeros)
    weight = dequantize(unpacked(packed)[:, :K], scales.reshape(N, -1), zeros, 1, block_size)
    return call(aten.linear.default, x, weight, bias)
