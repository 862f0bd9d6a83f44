"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.model import Call, aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import add, cast, div, is_float, mul, operand, reshape, sub
from ethosc.importers.onnx.registry import OnnxNode, converts, number
from ethosc.importers.onnx.values import element_type, torch_type

_UNARY = {
    "Abs": aten.abs, "Acos": aten.acos, "Acosh": aten.acosh, "Asin": aten.asin, "Asinh": aten.asinh,
    "Atan": aten.atan, "Atanh": aten.atanh, "BitwiseNot": aten.bitwise_not, "Ceil": aten.ceil,
    "Cos": aten.cos, "Cosh": aten.cosh, "Erf": aten.erf, "Exp": aten.exp, "Floor": aten.floor,
    "HardSwish": aten.hardswish, "IsNaN": aten.isnan, "Log": aten.log, "Mish": aten.mish,
    "Neg": aten.neg, "Not": aten.logical_not, "Reciprocal": aten.reciprocal,
    "Round": aten.round, "Sigmoid": aten.sigmoid, "Sign": aten.sign, "Sin": aten.sin,
    "Sinh": aten.sinh, "Softplus": aten.softplus, "Sqrt": aten.sqrt, "Tan": aten.tan,
    "Tanh": aten.tanh,
}  # fmt: skip
_BINARY = {
    "And": aten.logical_and.default, "Or": aten.logical_or.default, "Xor": aten.logical_xor.default,
    "BitwiseAnd": aten.bitwise_and.Tensor, "BitwiseOr": aten.bitwise_or.Tensor,
    "BitwiseXor": aten.bitwise_xor.Tensor,
}  # fmt: skip
_COMPARISONS = {
    "Equal": aten.eq, "Greater": aten.gt, "GreaterOrEqual": aten.ge, "Less": aten.lt,
    "LessOrEqual": aten.le,
}  # fmt: skip
_ARITHMETIC = {"Add": add, "Sum": add, "Sub": sub, "Mul": mul}


@converts(*_UNARY)
def _unary(node: OnnxNode, x: Any) -> Any:
    return call(_UNARY[node.op].default, x)


@converts("Relu", moves_levels=True)
def _relu(node: OnnxNode, x: Any) -> Any:
    return call(aten.clamp_min.default, x, node.zero) if node.zero else call(aten.relu.default, x)


@converts(*_BINARY)
def _binary(node: OnnxNode, a: Any, b: Any) -> Any:
    return call(_BINARY[node.op], a, b)


@converts(*_COMPARISONS)
def _compare(node: OnnxNode, a: Any, b: Any) -> Any:
    op, b = _COMPARISONS[node.op], operand(b, a)
    return call(op.Tensor if isinstance(b, Call | Tensor) else op.Scalar, a, b)


@converts(*_ARITHMETIC)
def _arithmetic(node: OnnxNode, *terms: Any) -> Any:
    return functools.reduce(_ARITHMETIC[node.op], terms)


@converts("Div")
def _div(node: OnnxNode, a: Any, b: Any) -> Any:
    return div(a, b)


@converts("Mean")
def _mean(node: OnnxNode, *terms: Any) -> Any:
    return div(functools.reduce(add, terms), len(terms))


@converts("Max", "Min", moves_levels=True)
def _extreme(node: OnnxNode, *terms: Any) -> Any:
    def pair(a: Any, b: Any) -> Any:
        a, b = (b, a) if isinstance(a, Tensor) else (a, b)
        if isinstance(limit := operand(b, a), Call | Tensor):
            return call(aten.maximum.default if node.op == "Max" else aten.minimum.default, a, b)
        return call(
            aten.clamp_min.default if node.op == "Max" else aten.clamp_max.default, a, limit
        )

    return functools.reduce(pair, terms)


@converts("Pow")
def _pow(node: OnnxNode, x: Any, exponent: Any) -> Any:
    exponent = operand(exponent, x)
    op = aten.pow.Tensor_Tensor if isinstance(exponent, Call | Tensor) else aten.pow.Tensor_Scalar
    return cast(call(op, x, exponent), x.dtype)


@converts("Mod")
def _mod(node: OnnxNode, a: Any, b: Any, *, fmod: int = 0) -> Any:
    return call(aten.fmod.Tensor if fmod else aten.remainder.Tensor, a, b)


@converts("BitShift")
def _bit_shift(node: OnnxNode, a: Any, b: Any, *, direction: str) -> Any:
    op = aten.bitwise_left_shift if direction == "LEFT" else aten.bitwise_right_shift
    return call(op.Tensor, a, b)


@converts("Where")
def where(node: OnnxNode, mask: Any, a: Any, b: Any) -> Any:
    if isinstance(mask, Tensor) and (mask.all() or not mask.any()):
        shape = torch.broadcast_shapes(mask.shape, a.shape, b.shape)
        return call(aten.expand.default, a if mask.all() else b, list(shape))
    return call(aten.where.self, mask, a, b)


@converts("Clip", moves_levels=True)
def clip(node: OnnxNode, x: Any, low: Any = None, high: Any = None) -> Any:
    if low is None and high is None:
        return x
    if isinstance(low, Call) or isinstance(high, Call):
        return call(aten.clamp.Tensor, x, low, high)
    return call(aten.clamp.default, x, number(low), number(high))


@converts("Cast")
def _cast(node: OnnxNode, x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return cast(x, torch_type(to))


@converts("CastLike", takes_constants=True)
def _cast_like(
    node: OnnxNode, x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up"
) -> Any:
    is_constant = isinstance(like, Tensor)
    return cast(x, torch_type(element_type(node.given[1])) if is_constant else like.dtype)


@converts("IsInf")
def _is_inf(node: OnnxNode, x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    if detect_negative == detect_positive:
        return call(aten.isinf.default, x) if detect_positive else torch.zeros(x.shape).bool()
    return call(aten.eq.Scalar, x, torch.inf if detect_positive else -torch.inf)


@converts("LeakyRelu")
def leaky_relu(node: OnnxNode, x: Any, *, alpha: float = 0.01) -> Any:
    return call(aten.leaky_relu.default, x, alpha)


@converts("PRelu")
def _prelu(node: OnnxNode, x: Any, slope: Any) -> Any:
    sizes = (1,) * (x.ndim - slope.ndim) + tuple(slope.shape)
    if is_float(x) and (slope.numel() == 1 or sizes[1:2] == (slope.numel(),)):
        return call(aten.prelu.default, x, reshape(slope, -1))
    return add(call(aten.relu.default, x), mul(call(aten.clamp_max.default, x, 0), slope))


@converts("Elu")
def _elu(node: OnnxNode, x: Any, *, alpha: float = 1.0) -> Any:
    return call(aten.elu.default, x, alpha)


@converts("Selu")
def _selu(node: OnnxNode, x: Any, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Any:
    return call(aten.elu.default, x, alpha, gamma)


@converts("Celu")
def _celu(node: OnnxNode, x: Any, *, alpha: float = 1.0) -> Any:
    return call(aten.celu.default, x, alpha)


@converts("Gelu")
def gelu(node: OnnxNode, x: Any, *, approximate: str = "none") -> Any:
    return call(aten.gelu.default, x, approximate=approximate)


@converts("HardSigmoid")
def hard_sigmoid(node: OnnxNode, x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return call(aten.clamp.default, add(mul(x, alpha), beta), 0, 1)


@converts("ThresholdedRelu")
def _thresholded_relu(node: OnnxNode, x: Any, *, alpha: float = 1.0) -> Any:
    return call(aten.threshold.default, x, alpha, 0)


@converts("Softsign")
def _softsign(node: OnnxNode, x: Any) -> Any:
    return div(x, add(call(aten.abs.default, x), 1))
