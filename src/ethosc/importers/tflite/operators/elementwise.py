"""Elementwise operators: functions of one tensor, and of two tensors that broadcast."""

from typing import Any

import torch

from ethosc.graph.model import Call, aten
from ethosc.importers.builder import call
from ethosc.importers.tflite.node import NotConverted, TfliteNode, converts

_SAME = {
    "ABS": aten.abs.default, "CEIL": aten.ceil.default, "COS": aten.cos.default,
    "ELU": aten.elu.default, "EXP": aten.exp.default, "FLOOR": aten.floor.default,
    "HARD_SWISH": aten.hardswish.default, "LOG": aten.log.default,
    "LOGICAL_NOT": aten.logical_not.default, "LOGISTIC": aten.sigmoid.default,
    "NEG": aten.neg.default, "RELU": aten.relu.default, "RELU6": aten.relu6.default,
    "ROUND": aten.round.default, "RSQRT": aten.rsqrt.default, "SIGN": aten.sign.default,
    "SIN": aten.sin.default, "SQRT": aten.sqrt.default, "SQUARE": aten.square.default,
    "TANH": aten.tanh.default, "ATAN2": aten.atan2.default, "EQUAL": aten.eq.Tensor,
    "FLOOR_MOD": aten.remainder.Tensor, "GREATER": aten.gt.Tensor,
    "GREATER_EQUAL": aten.ge.Tensor, "LESS": aten.lt.Tensor, "LESS_EQUAL": aten.le.Tensor,
    "LOGICAL_AND": aten.logical_and.default, "LOGICAL_OR": aten.logical_or.default,
    "MAXIMUM": aten.maximum.default, "MINIMUM": aten.minimum.default,
    "NOT_EQUAL": aten.ne.Tensor, "SELECT_V2": aten.where.self,
}  # fmt: skip
_FUSING = {"ADD": aten.add.Tensor, "SUB": aten.sub.Tensor, "MUL": aten.mul.Tensor}


@converts(*_SAME)
def same_in_aten(node: TfliteNode, *operands: Any) -> Any:
    return call(_SAME[node.name], *operands)


@converts(*_FUSING)
def arithmetic(node: TfliteNode, a: Any, b: Any) -> Any:
    return node.activated(call(_FUSING[node.name], a, b))


@converts("DIV")
def divide(node: TfliteNode, a: Any, b: Any) -> Any:
    if not a.dtype.is_floating_point:
        return node.activated(call(aten.div.Tensor_mode, a, b, rounding_mode="trunc"))
    if not isinstance(b, Call) or not (divisor := node.quant(1)):
        return node.activated(call(aten.div.Tensor, a, b))
    # The reciprocal's range is capped where even the smallest dividend would saturate the result.
    most = 1 / divisor.scale
    if (dividend := node.quant(0)) and node.out.scale:
        most = min(most, 2**dividend.dtype.bits * node.out.scale / dividend.scale)
    inverse = call(aten.reciprocal.default, b)
    is_one_number = not isinstance(a, Call) and a.numel() == 1
    return node.activated(
        call(aten.mul.Tensor, inverse if is_one_number else node.inner(inverse, most), a)
    )


@converts("FLOOR_DIV")
def floor_divide(node: TfliteNode, a: Any, b: Any) -> Any:
    return call(aten.div.Tensor_mode, a, b, rounding_mode="floor")


@converts("POW")
def power(node: TfliteNode, a: Any, b: Any) -> Any:
    if isinstance(b, torch.Tensor) and not b.ndim:
        return call(aten.pow.Tensor_Scalar, a, b.item())
    return call(aten.pow.Tensor_Tensor, a, b)


@converts("SQUARED_DIFFERENCE")
def squared_difference(node: TfliteNode, a: Any, b: Any) -> Any:
    difference = call(aten.sub.Tensor, a, b)
    if not node.out.scale or not isinstance(difference, Call):
        return call(aten.square.default, difference)
    x = node.inner(difference, min(node.reach(0) + node.reach(1), (2**16 * node.out.scale) ** 0.5))
    # A product of two tensors is exact, and quicker than a table of int16.
    return x * Call(aten.clone.default, (x,), {}, x.shape, x.dtype, quant=x.quant)


@converts("ADD_N")
def add_all(node: TfliteNode, total: Any, *rest: Any) -> Any:
    reach = sum(map(node.reach, range(1 + len(rest))))
    for count, x in enumerate(rest):
        total = call(aten.add.Tensor, node.inner(total, reach) if count else total, x)
    return total


@converts("RELU_N1_TO_1", "RELU_0_TO_1")
def clamp(node: TfliteNode, x: Any) -> Any:
    return call(aten.clamp.default, x, 0.0 if node.name == "RELU_0_TO_1" else -1.0, 1.0)


@converts("LEAKY_RELU")
def leaky_relu(node: TfliteNode, x: Any) -> Any:
    return call(aten.leaky_relu.default, x, node.options.alpha)


@converts("GELU")
def gelu(node: TfliteNode, x: Any) -> Any:
    is_approximate = node.options and node.options.approximate
    return call(aten.gelu.default, x, approximate="tanh" if is_approximate else "none")


@converts("PRELU")
def prelu(node: TfliteNode, x: Any, slopes: Any) -> Any:
    if isinstance(slopes, torch.Tensor) and slopes.shape[-1:].numel() == slopes.numel():
        rows = x.reshape(-1, x.shape[-1]) if x.ndim < 2 else x
        order = [0, rows.ndim - 1, *range(1, rows.ndim - 1)]
        result = call(aten.prelu.default, rows.permute(*order), slopes.flatten())
        return result.permute(*map(order.index, range(rows.ndim))).reshape(*x.shape)
    below = call(aten.clamp.default, x, None, 0.0)
    product = node.inner(call(aten.mul.Tensor, below, slopes), node.reach(0) * node.reach(1))
    return call(aten.relu.default, x) + product


@converts("SELECT")
def select(node: TfliteNode, mask: Any, a: Any, b: Any) -> Any:
    """A 1-D mask selects whole rows."""
    return call(aten.where.self, mask.reshape(*mask.shape, *[1] * (a.ndim - mask.ndim)), a, b)


@converts("QUANTIZE", "DEQUANTIZE")
def requantize(node: TfliteNode, x: Any) -> Any:
    if not x.dtype.is_floating_point or not (node.out.scale or node.out.dtype == "float32"):
        raise NotConverted("its input or output is an integer tensor with no scale")
    return x


@converts("CAST")
def cast(node: TfliteNode, x: Any) -> Any:
    """TFLite's CAST converts the stored integers, and ignores the scale and the zero point."""
    if isinstance(x, Call) and (node.out.scale or node.out.dtype in ("int8", "uint8", "int16")):
        raise NotConverted("a cast to int8, uint8 or int16 wraps around, but the NPU saturates")
    if quant := node.quant(0):
        from_uint8 = 128 * (node.tensor(0).quantization.zeroPoint[0] != quant.zero_point)
        x = call(aten.round.default, x * (1 / quant.scale)) + (quant.zero_point + int(from_uint8))
    return call(aten._to_copy.default, x, dtype=getattr(torch, node.out.dtype))
