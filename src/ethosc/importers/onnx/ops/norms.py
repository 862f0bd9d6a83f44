"""Norms and softmax."""

from __future__ import annotations

import math
from typing import Any

import torch

from ethosc.graph.expand.roots import unit_length
from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import add, along, axis_of, cast, div, mul, pad, reshape
from ethosc.importers.onnx.registry import OnnxNode, converts
from ethosc.importers.onnx.values import UnsupportedNodeError


@converts("BatchNormalization")
def _batch_norm(
    node: OnnxNode, x: Any, scale: Any, shift: Any, mean: Any, variance: Any, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0,
) -> Any:  # fmt: skip
    if training_mode or node.outputs > 1:
        raise UnsupportedNodeError("it is in training mode. Export the model in eval mode.")
    return call(
        aten.batch_norm.default, x, scale, shift, mean, variance, False, 0.0, epsilon, False
    )


@converts("InstanceNormalization")
def _instance_norm(node: OnnxNode, x: Any, scale: Any, shift: Any, *, epsilon: float = 1e-5) -> Any:
    return call(aten.instance_norm.default, x, scale, shift, None, None, True, 0.0, epsilon, False)


@converts("GroupNormalization")
def _group_norm(
    node: OnnxNode, x: Any, scale: Any, shift: Any, *, num_groups: int, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:  # fmt: skip
    if node.opset < 21:
        groups = torch.arange(x.shape[1]) // (x.shape[1] // num_groups)
        scale, shift = (call(aten.index_select.default, c, 0, groups) for c in (scale, shift))
    return call(aten.group_norm.default, x, num_groups, scale, shift, epsilon)


@converts("LayerNormalization")
def layer_norm(
    node: OnnxNode, x: Any, scale: Any, shift: Any = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:  # fmt: skip
    sizes = list(x.shape[axis_of(axis, x.ndim) :])
    if node.outputs == 1:
        return call(aten.layer_norm.default, x, sizes, scale, shift, epsilon)
    return tuple(call(aten.native_layer_norm.default, x, sizes, scale, shift, epsilon))


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    node: OnnxNode,
    x: Any,
    scale: Any,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    return call(aten.rms_norm.default, x, list(x.shape[axis_of(axis, x.ndim) :]), scale, epsilon)


@converts("LpNormalization")
def _lp_norm(node: OnnxNode, x: Any, *, axis: int = -1, p: int = 2) -> Any:
    if p == 2:
        return unit_length(x, [axis_of(axis, x.ndim)], 1e-15)
    length = call(aten.linalg_vector_norm.default, x, p, [axis], True)
    return div(x, call(aten.clamp_min.default, length, 1e-15))


@converts("LRN")
def _local_response_norm(
    node: OnnxNode, x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    squares = reshape(mul(x, x), x.shape[0], 1, x.shape[1], -1)
    padded = pad(squares, [(size - 1) // 2, 0], [size // 2, 0])
    means = reshape(call(aten.avg_pool2d.default, padded, [size, 1], [1, 1]), *x.shape)
    return mul(x, call(aten.pow.Tensor_Scalar, add(mul(means, alpha), bias), -beta))


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OnnxNode, x: Any, *, axis: int | None = None) -> Any:
    """Before opset 13, it is over the given axis and all later ones together."""
    shape, is_old = x.shape, node.opset < 13
    axis = axis_of((1 if is_old else -1) if axis is None else axis, x.ndim)
    if is_old:
        x = reshape(x, *shape[:axis], math.prod(shape[axis:]))
    if node.op == "Hardmax":
        positions = along(torch.arange(x.shape[axis]), axis, x.ndim)
        best = call(aten.argmax.default, x, axis, True)
        return reshape(cast(call(aten.eq.Tensor, best, positions), x.dtype), *shape)
    op = aten.log_softmax.int if node.op == "LogSoftmax" else aten.softmax.int
    return reshape(call(op, x, axis), *shape)
