"""Gathers and scatters. With constant indices, each is one fixed choice of elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.model import Call, aten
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


def _overwritten(x: Any, updates: Any, scatter: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """The scatter is run on the elements' positions, which shows where each result comes from."""
    old = torch.arange(x.numel()).reshape(x.shape)
    sources = scatter(old, x.numel() + torch.arange(updates.numel()).reshape(updates.shape))
    for axis in range(x.ndim):
        # A write to a slice needs only one axis.
        sizes = list(x.shape)
        sizes[axis] = updates.numel() * x.shape[axis] // x.numel()
        if math.prod(sizes) == updates.numel():
            both = torch.cat([old, x.numel() + torch.arange(updates.numel()).reshape(sizes)], axis)
            line = tuple(slice(None) if each == axis else 0 for each in range(x.ndim))
            at = torch.searchsorted(both[line], sources[line]).clamp(max=both.shape[axis] - 1)
            if torch.equal(both.index_select(axis, at), sources):
                return take(call(aten.cat.default, [x, reshape(updates, *sizes)], axis), axis, at)
    joined = call(aten.cat.default, [reshape(x, -1), reshape(updates, -1)], 0)
    return reshape(take(joined, 0, sources.flatten()), *x.shape)


def _scattered(x: Any, axis: int, indices: Any, updates: Any, reduction: str) -> Any:
    if reduction != "none":
        return call(aten.scatter_reduce.two, x, axis, indices, updates, _REDUCTIONS[reduction])
    if isinstance(indices, Call):
        return call(aten.scatter.src, x, axis, indices, updates)
    return _overwritten(x, updates, lambda old, new: old.scatter(axis, indices, new))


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
    rows = call(aten.expand.default, rows, [rows.shape[0], width])
    if isinstance(rows, Tensor) and reduction == "none":

        def scatter(old: Tensor, new: Tensor) -> Tensor:
            return old.view(-1, width).scatter(0, rows, new.view(-1, width)).view(old.shape)

        return _overwritten(x, updates, scatter)
    result = _scattered(reshape(x, -1, width), 0, rows, reshape(updates, -1, width), reduction)
    return reshape(result, *x.shape)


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
