"""The fused ops that ONNX Runtime's optimizer leaves in the files that it saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops import elementwise, layers, norms
from ethosc.importers.onnx.ops.common import add, move, mul
from ethosc.importers.onnx.registry import MICROSOFT, OnnxNode, converts
from ethosc.importers.onnx.values import UnsupportedNodeError

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "": lambda x, *_: x,
    "Relu": lambda x, *_: call(aten.relu.default, x),
    "Tanh": lambda x, *_: call(aten.tanh.default, x),
    "Sigmoid": lambda x, *_: call(aten.sigmoid.default, x),
    "LeakyRelu": lambda x, *slope: call(aten.leaky_relu.default, x, slope[0]),
    "Clip": lambda x, *limits: call(aten.clamp.default, x, *limits),
    "HardSigmoid": lambda x, *line: call(aten.clamp.default, add(mul(x, line[0]), line[1]), 0, 1),
}


def _activated(x: Any, activation: str, *parameters: float) -> Any:
    if activation not in _ACTIVATIONS:
        raise UnsupportedNodeError(f"the fused activation {activation} is not supported")
    return _ACTIVATIONS[activation](x, *parameters)


@converts("FusedConv", domain=MICROSOFT)
def _conv(
    node: OnnxNode, x: Any, weight: Any, bias: Any = None, residual: Any = None, *,
    activation: str = "", activation_params: Any = (), **window: Any,
) -> Any:  # fmt: skip
    result = layers.conv(node, x, weight, bias, **window)
    result = result if residual is None else add(result, residual)
    return _activated(result, activation, *activation_params)


@converts("FusedGemm", domain=MICROSOFT)
def _gemm(
    node: OnnxNode, *inputs: Any, activation: str = "", activation_alpha: float = 0.0,
    activation_beta: float = 0.0, **attributes: Any,
) -> Any:  # fmt: skip
    result = layers.gemm(node, *inputs, **attributes)
    return _activated(result, activation, activation_alpha, activation_beta)


@converts("FusedMatMul", domain=MICROSOFT)
def _matmul(
    node: OnnxNode, a: Any, b: Any, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
    transBatchA: int = 0, transBatchB: int = 0,
) -> Any:  # fmt: skip
    a, b = move(a, 0, -2) if transBatchA else a, move(b, 0, -2) if transBatchB else b
    a, b = move(a, -1, -2) if transA else a, move(b, -1, -2) if transB else b
    return mul(layers.matmul(node, a, b), alpha)


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(node: OnnxNode, x: Any, bias: Any = None) -> Any:
    x = x if bias is None else add(x, bias)
    return elementwise.gelu(node, x, approximate="tanh" if node.op == "FastGelu" else "none")


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: OnnxNode, x: Any, *, alpha: float = 1.702) -> Any:
    return mul(x, call(aten.sigmoid.default, mul(x, alpha)))


@converts("SkipLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(
    node: OnnxNode, x: Any, skip: Any, scale: Any, shift: Any = None, bias: Any = None, *,
    epsilon: float = 1e-12,
) -> Any:  # fmt: skip
    total = add(x if bias is None else add(x, bias), skip)
    result = norms.layer_norm(node, total, scale, shift, epsilon=epsilon)
    return result if node.outputs == 1 else (*result, total)
