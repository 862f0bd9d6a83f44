"""Every norm is one whole standardizing op over its last axes, then a per-channel affine map."""

from __future__ import annotations

from typing import Any

import torch

from ethosc.graph.expand.arithmetic import affine
from ethosc.graph.expand.layers import CONVS, TRANSPOSED_CONVS
from ethosc.graph.expand.registry import expands, widened
from ethosc.graph.expand.roots import unit_length
from ethosc.graph.expand.shapes import broadcast
from ethosc.graph.model import Call, apply, aten


def _standardize(x: Any, sizes: Any, eps: float) -> Call:
    return apply(aten.layer_norm.default, x, list(sizes), None, None, eps)


def _by_channel(x: Call, scale: Any, shift: Any) -> Call:
    shape = (-1, *[1] * (x.ndim - 2))
    return affine(x, *(None if c is None else c.reshape(*shape) for c in (scale, shift)))


@expands(aten.layer_norm.default)
def _layer_norm(op: Any, x: Any, sizes: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    return affine(_standardize(x, sizes, eps), weight, bias)


@expands(aten.rms_norm.default)
def _rms_norm(op: Any, x: Any, sizes: Any, weight: Any, eps: float | None) -> Any:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return affine(apply(op, x, sizes, None, eps), weight, None)


@expands(aten.group_norm.default)
def _group_norm(op: Any, x: Any, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    grouped = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
    return _by_channel(
        _standardize(grouped, grouped.shape[2:], eps).reshape(*x.shape), weight, bias
    )


@expands(aten.instance_norm.default)
def _instance_norm(
    op: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, from_input: bool,
    momentum: float, eps: float, *_: Any,
) -> Any:  # fmt: skip
    if not from_input:
        return _with_statistics(x, weight, bias, mean, variance, eps)
    return _by_channel(_standardize(x, x.shape[2:], eps), weight, bias)


@expands(aten.batch_norm.default)
def _batch_norm(
    op: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool,
    momentum: float, eps: float, cudnn: bool,
) -> Any:  # fmt: skip
    """Folded into the layer before it, if there is one."""
    if mean is None:
        first = x.transpose(0, 1)
        return _by_channel(_standardize(first, first.shape[1:], eps).transpose(0, 1), weight, bias)
    # While its statistics can change, torchao folds it itself and must find it whole.
    follows_conv = x.op in (*CONVS.values(), *TRANSPOSED_CONVS.values())
    if training or (isinstance(mean, Call) and follows_conv):
        return apply(op, x, weight, bias, mean, variance, training, momentum, eps, cudnn)
    return _with_statistics(x, weight, bias, mean, variance, eps)


def _with_statistics(x: Call, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Call:
    scale = apply(aten.rsqrt.default, variance + eps)
    scale = scale if weight is None else scale * weight
    shift = mean * scale * -1
    return _by_channel(x, scale, shift if bias is None else shift + bias)


@expands(aten._native_batch_norm_legit_no_training.default)
def _native_batch_norm(op: Any, *args: Any) -> Any:
    *tensors, _, eps = args
    return _with_statistics(*tensors, eps), *apply(op, *args)[1:]  # type: ignore[call-arg]


@expands(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm_in_either_mode(op: Any, *args: Any) -> Any:
    """In eval mode, or with no running statistics."""
    x, weight, bias, mean, variance, training, momentum, eps = args
    if not training:
        return _with_statistics(x, weight, bias, mean, variance, eps), *apply(op, *args)[1:]
    if mean is not None:
        return NotImplemented
    statistics = _statistics(x, [0, *range(2, x.ndim)], eps)
    result = _batch_norm(op, x, weight, bias, None, None, training, momentum, eps, False)
    return result, *(s.reshape(-1) for s in statistics)


def _statistics(x: Any, dims: list[int], eps: float) -> tuple[Any, Any]:
    """The mean and the inverse of the deviation, which a norm may return as well."""
    variance = widened(apply(aten.var.correction, x, dims, correction=0, keepdim=True))
    return apply(aten.mean.dim, x, dims, True), apply(aten.rsqrt.default, variance + eps)


@expands(aten.native_layer_norm.default)
def _native_layer_norm(op: Any, x: Any, sizes: Any, weight: Any, bias: Any, eps: float) -> Any:
    statistics = _statistics(x, list(range(-len(sizes), 0)), eps)
    return _layer_norm(op, x, sizes, weight, bias, eps), *statistics


@expands(aten.native_group_norm.default)
def _native_group_norm(op: Any, *args: Any) -> Any:
    x, weight, bias, *_, groups, eps = args
    statistics = _statistics(x.reshape(x.shape[0], groups, -1), [2], eps)
    result = _group_norm(op, x, groups, weight, bias, eps)
    return result, *(each.reshape(-1, groups) for each in statistics)


@expands(aten._softmax.default, aten._safe_softmax.default, aten.special_softmax.default)
def _softmax(op: Any, x: Any, dim: int, *_: Any) -> Any:
    return apply(aten.softmax.int, x, dim)


@expands(aten._log_softmax.default)
def _log_softmax(op: Any, x: Any, dim: int, *_: Any) -> Any:
    return apply(aten.log_softmax.int, x, dim)


@expands(aten.cosine_similarity.default)
def _cosine_similarity(op: Any, a: Any, b: Any, dim: int, eps: float) -> Any:
    shape = tuple(torch.broadcast_shapes(a.shape, b.shape))
    dim %= len(shape)
    units = []
    for x in a, b:
        x = x.reshape(*[1] * (len(shape) - x.ndim), *x.shape)
        x = broadcast(x, (*x.shape[:dim], shape[dim], *x.shape[dim + 1 :]))
        units.append(unit_length(x, [dim], eps))
    return apply(aten.sum.dim_IntList, units[0] * units[1], [dim])
