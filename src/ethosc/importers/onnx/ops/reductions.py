"""Reductions, running sums and top-k."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import (
    axis_of,
    cast,
    is_float,
    mul,
    narrow,
    pad,
    reshape,
    sub,
)
from ethosc.importers.onnx.registry import OnnxNode, converts, number, numbers


def _sum(x: Any, axes: list[int], keep: bool) -> Any:
    return call(aten.sum.dim_IntList, x, axes, keep)


def _real(x: Any) -> Any:
    return x if is_float(x) else cast(x, torch.float32)


def _product(x: Any, axes: list[int], keep: bool) -> Any:
    for axis in reversed(axes):
        x = call(aten.prod.dim_int, x, axis, keep)
    return x


_REDUCTIONS: dict[str, Callable[[Any, list[int], bool], Any]] = {
    "ReduceSum": _sum,
    "ReduceProd": _product,
    "ReduceMean": lambda x, *over: call(aten.mean.dim, _real(x), *over),
    "ReduceMax": lambda x, *over: call(aten.amax.default, x, *over),
    "ReduceMin": lambda x, *over: call(aten.amin.default, x, *over),
    "ReduceL1": lambda x, *over: _sum(call(aten.abs.default, x), *over),
    "ReduceL2": lambda x, *over: call(aten.linalg_vector_norm.default, _real(x), 2, *over),
    "ReduceSumSquare": lambda x, *over: _sum(mul(x, x), *over),
    "ReduceLogSum": lambda x, *over: call(aten.log.default, _sum(x, *over)),
    "ReduceLogSumExp": lambda x, *over: call(aten.logsumexp.default, x, *over),
}
_EXTREMES = {"ReduceMax", "ReduceMin"}


@converts(*_REDUCTIONS.keys() - _EXTREMES)
@converts(*_EXTREMES, moves_levels=True)
def _reduce(
    node: OnnxNode, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    chosen = sorted({axis_of(axis, x.ndim) for axis in numbers(axes)})
    if not chosen and (noop_with_empty_axes or not x.ndim):
        x, chosen, keepdims = reshape(x, *x.shape, 1), [x.ndim], 0
    return cast(_REDUCTIONS[node.op](x, chosen or list(range(x.ndim)), bool(keepdims)), x.dtype)


@converts("ArgMax", "ArgMin", moves_levels=True)
def _arg_extreme(
    node: OnnxNode, x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    op = aten.argmax.default if node.op == "ArgMax" else aten.argmin.default
    if not select_last_index:
        return call(op, x, axis, bool(keepdims))
    from_end = call(op, call(aten.flip.default, x, [axis]), axis, bool(keepdims))
    return sub(torch.tensor(x.shape[axis] - 1), from_end)


@converts("CumSum")
def _cumsum(node: OnnxNode, x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
    axis = axis_of(number(axis), x.ndim)
    x = call(aten.flip.default, x, [axis]) if reverse else x
    if exclusive:
        later = [0] * (x.ndim - 1 - axis)
        x = pad(narrow(x, axis, 0, x.shape[axis] - 1), [1, *later], [0, *later])
    x = cast(call(aten.cumsum.default, x, axis), x.dtype)
    return call(aten.flip.default, x, [axis]) if reverse else x


@converts("TopK", moves_levels=True)
def _top_k(
    node: OnnxNode, x: Any, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    """Equal values may come in another order than ONNX's, which has the lower index first."""
    return tuple(call(aten.topk.default, x, number(k), axis, bool(largest), True))
