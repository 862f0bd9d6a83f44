"""Operators that read whole axes."""

from typing import Any

import torch

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.tflite.node import TfliteNode, converts, integers

_REDUCTIONS = {
    "MEAN": aten.mean.dim, "SUM": aten.sum.dim_IntList, "REDUCE_MAX": aten.amax.default,
    "REDUCE_MIN": aten.amin.default, "REDUCE_ANY": aten.any.dims, "REDUCE_ALL": aten.all.dims,
}  # fmt: skip


def _axes(x: Any, axes: Any) -> list[int]:
    return sorted({axis % x.ndim for axis in integers(axes.reshape(-1))})


def _keeps_axes(node: TfliteNode) -> bool:
    return bool(node.options and node.options.keepDims)


@converts(*_REDUCTIONS)
def reduce(node: TfliteNode, x: Any, axes: Any) -> Any:
    if not axes.numel():
        return x
    # PyTorch would widen a sum of integers.
    types = {"dtype": x.dtype} if node.name == "SUM" and x.dtype is torch.int32 else {}
    return call(_REDUCTIONS[node.name], x, _axes(x, axes), _keeps_axes(node), **types)


@converts("REDUCE_PROD")
def product(node: TfliteNode, x: Any, axes: Any) -> Any:
    for dim in reversed(_axes(x, axes)):
        x = call(aten.prod.dim_int, x, dim, _keeps_axes(node))
    return x


@converts("ARG_MAX", "ARG_MIN")
def position_of_extreme(node: TfliteNode, x: Any, axis: Any) -> Any:
    op = aten.argmax.default if node.name == "ARG_MAX" else aten.argmin.default
    return call(op, x, *_axes(x, axis))


@converts("CUMSUM")
def running_sum(node: TfliteNode, x: Any, axis: Any) -> Any:
    (dim,), options = _axes(x, axis), node.options
    backwards = options and options.reverse
    x = call(aten.flip.default, x, [dim]) if backwards else x
    if options and options.exclusive:
        widths = [*[0, 0] * (x.ndim - 1 - dim), 1, 0]
        x = call(aten.pad.default, x.narrow(dim, 0, x.shape[dim] - 1), widths, "constant", 0)
    total = call(aten.cumsum.default, x, dim)
    return call(aten.flip.default, total, [dim]) if backwards else total


@converts("SOFTMAX")
def softmax(node: TfliteNode, x: Any) -> Any:
    return call(aten.softmax.int, x if node.options.beta == 1 else x * node.options.beta, -1)


@converts("LOG_SOFTMAX")
def log_softmax(node: TfliteNode, x: Any) -> Any:
    return call(aten.log_softmax.int, x, -1)


@converts("L2_NORMALIZATION")
def l2_normalize(node: TfliteNode, x: Any) -> Any:
    count = x.shape[-1]
    if not isinstance(x, torch.Tensor) and count > 1:
        result = call(aten.rms_norm.default, x, [count], None, 1e-12 / count)
        return node.activated(node.inner(result, count**0.5) * count**-0.5)
    length = call(aten.linalg_vector_norm.default, x, 2, [-1], True)
    return node.activated(call(aten.div.Tensor, x, call(aten.clamp_min.default, length, 1e-6)))
