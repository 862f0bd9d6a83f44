"""Gathers and scatters. With constant indices, each is one fixed choice of elements."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import (
    add,
    along,
    axis_of,
    cast,
    move,
    mul,
    narrow,
    require_small,
    reshape,
    take,
)
from ethosc.importers.onnx.registry import OnnxNode, converts, known, number
from ethosc.importers.onnx.values import UnsupportedNodeError

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Any, size: int) -> Any:
    """Negative indices count from the end."""
    if isinstance(indices, Tensor) and not bool(((indices >= -size) & (indices < size)).all()):
        raise IndexError(f"an index is beyond {size} elements")
    return call(aten.remainder.Scalar, cast(indices, torch.int64), size)


@converts("Gather", moves_levels=True)
def _gather(node: OnnxNode, x: Any, indices: Any, *, axis: int = 0) -> Any:
    """Indices into a constant table, if they are computed, must not be negative."""
    axis = axis_of(axis, x.ndim)
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    if isinstance(indices, Tensor):
        return reshape(take(x, axis, indices.flatten()), *shape)
    if isinstance(x, Tensor) and axis == 0 and x.ndim == 2:
        return call(aten.embedding.default, x, indices)
    positions = reshape(_from_start(indices, x.shape[axis]), -1)
    return reshape(call(aten.index_select.default, x, axis, positions), *shape)


@converts("GatherElements", moves_levels=True)
def _gather_elements(node: OnnxNode, x: Any, indices: Any, *, axis: int = 0) -> Any:
    return call(aten.gather.default, x, axis, _from_start(indices, x.shape[axis]))


def _rows(indices: Any, sizes: tuple[int, ...]) -> Any:
    """Tuples of indices, along the last axis, as positions in those axes flattened."""
    rows = None
    for axis, size in enumerate(sizes):
        column = _from_start(narrow(indices, -1, axis, 1), size)
        rows = column if rows is None else add(mul(rows, size), column)
    return rows


@converts("GatherND", moves_levels=True)
def _gather_nd(node: OnnxNode, x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    depth, batches = batch_dims + indices.shape[-1], math.prod(x.shape[:batch_dims])
    sizes, rest = tuple(x.shape[batch_dims:depth]), x.shape[depth:]
    rows = reshape(_rows(indices, sizes), batches, -1)
    if batches > 1:
        rows = add(rows, torch.arange(batches)[:, None] * math.prod(sizes))
    chosen = call(aten.index_select.default, reshape(x, -1, *rest), 0, reshape(rows, -1))
    return reshape(chosen, *indices.shape[:-1], *rest)


def _scattered(x: Any, axis: int, indices: Any, updates: Any, reduction: str) -> Any:
    if reduction != "none":
        return call(aten.scatter_reduce.two, x, axis, indices, updates, _REDUCTIONS[reduction])
    return call(aten.scatter.src, x, axis, indices, updates)


@converts("ScatterElements")
def _scatter_elements(
    node: OnnxNode, x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none"
) -> Any:
    return _scattered(x, axis, _from_start(indices, x.shape[axis]), updates, reduction)


@converts("ScatterND")
def _scatter_nd(
    node: OnnxNode, x: Any, indices: Any, updates: Any, *, reduction: str = "none"
) -> Any:
    depth = indices.shape[-1]
    width = math.prod(x.shape[depth:])
    rows = reshape(_rows(indices, tuple(x.shape[:depth])), -1, 1)
    if isinstance(rows, Tensor) and reduction == "none":
        places = torch.unravel_index(rows.reshape(indices.shape[:-1]), tuple(x.shape[:depth]))
        return call(aten.index_put.default, x, list(places), updates)
    rows = call(aten.expand.default, rows, [rows.shape[0], width])
    result = _scattered(reshape(x, -1, width), 0, rows, reshape(updates, -1, width), reduction)
    return reshape(result, *x.shape)


@converts("TensorScatter")
def _tensor_scatter(
    node: OnnxNode, cache: Any, update: Any, starts: Any = None, *, axis: int = -2,
    mode: str = "linear",
) -> Any:  # fmt: skip
    """Writes a run of steps into a cache, from a position of its own in each batch entry."""
    axis, written = axis_of(axis, cache.ndim), []
    starts = torch.zeros(cache.shape[0], dtype=torch.int64) if starts is None else starts
    for entry in range(cache.shape[0]):
        old, new, start = (narrow(x, 0, entry, 1) for x in (cache, update, starts))
        places = call(aten.add.Tensor, start, torch.arange(update.shape[axis]))
        if mode == "circular":
            places = call(aten.remainder.Scalar, places, cache.shape[axis])
        written.append(call(aten.index_copy.default, old, axis, places, new))
    return call(aten.cat.default, written, 0)


@converts("OneHot")
def _one_hot(node: OnnxNode, indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    require_small([depth := int(number(depth))])
    column, classes = reshape(cast(indices, torch.int64), *indices.shape, 1), torch.arange(depth)
    hits = (call(aten.eq.Tensor, column, each) for each in (classes, classes - depth))
    off, on = (narrow(values, 0, index, 1) for index in (0, 1))
    return move(call(aten.where.self, call(aten.logical_or.default, *hits), on, off), -1, axis)


@converts("ReverseSequence", moves_levels=True)
def _reverse_sequence(
    node: OnnxNode, x: Any, lengths: Any, *, batch_axis: int = 1, time_axis: int = 0
) -> Any:
    times = along(torch.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along(known(lengths), batch_axis, x.ndim)
    sources = torch.where(times < ends, ends - 1 - times, times)
    return call(aten.gather.default, x, time_axis, sources.expand(x.shape))


@converts("GridSample")
def _grid_sample(
    node: OnnxNode, x: Any, grid: Any, *, mode: str = "linear", padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Any:  # fmt: skip
    """Of images."""
    if x.ndim != 4:
        raise UnsupportedNodeError("only images of two axes can be sampled")
    kind = ["linear", "nearest", "cubic"].index(mode.removeprefix("bi"))
    padding = ["zeros", "border", "reflection"].index(padding_mode)
    return call(aten.grid_sampler_2d.default, x, grid, kind, padding, bool(align_corners))
