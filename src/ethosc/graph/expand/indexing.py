"""Writes at given positions. If those are constant, a write only joins and rearranges."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.parts import narrow
from ethosc.graph.expand.registry import expanded, expands, widened
from ethosc.graph.expand.shapes import broadcast, cat
from ethosc.graph.model import Call, apply, aten, describe

# The largest matrix of ones that adds values up at constant positions.
MAX_MATRIX = 1 << 20


def _places(x: Any) -> Tensor:
    return torch.arange(x.numel()).reshape(x.shape)


def _written(old: Any, new: Any, write: Any) -> Any:
    """`write(old, new)` is run on the positions of the elements, to see where each one goes."""
    if old.dtype != new.dtype or not old.numel():
        return NotImplemented
    places = write(_places(old), _places(new) + old.numel())
    for dim in range(old.ndim):
        if (index := _slices_written(places, new.numel(), dim)) is not None:
            slices = new.reshape(*old.shape[:dim], -1, *old.shape[dim + 1 :])
            return _index_copy(aten.index_copy.default, old, dim, index, slices)
    both = cat([old.reshape(-1), new.reshape(-1)], 0)
    return apply(aten.index_select.default, both, 0, places.flatten()).reshape(*old.shape)


def _slices_written(places: Tensor, count: int, dim: int) -> Tensor | None:
    """If the `count` new elements replace whole slices along `dim`, the index of each slice."""
    line = places[tuple(slice(None) if axis == dim else 0 for axis in range(places.ndim))]
    written = (line >= places.numel()).nonzero().flatten()
    shape = (*places.shape[:dim], len(written), *places.shape[dim + 1 :])
    if not count or math.prod(shape) != count:
        return None
    index, new = written[line[written].argsort()], torch.arange(count).reshape(shape)
    is_same = torch.equal(_places(places).index_copy(dim, index, new + places.numel()), places)
    return index if is_same else None


def _added(old: Any, new: Any, targets: Tensor) -> Any:
    """Each element of `new` is added to the one of `old` at its flat position in `targets`."""
    if not old.dtype.is_floating_point or not 0 < old.numel() * new.numel() <= MAX_MATRIX:
        return NotImplemented
    matrix = (targets.flatten() == torch.arange(old.numel())[:, None]).to(old.dtype)
    sums = apply(aten.linear.default, new.reshape(1, -1), matrix)
    return old + widened(sums).reshape(*old.shape)


@expands(aten.index_copy.default)
def _index_copy(op: Any, old: Any, dim: int, index: Any, new: Any) -> Any:
    if isinstance(index, Call):
        return NotImplemented
    if not old.ndim or new.ndim != old.ndim:
        return _written(old, new, lambda a, b: op(a, dim, index, b))
    size = old.shape[dim]
    places = op(torch.arange(size), 0, index, size + torch.arange(index.numel()))
    runs = places.tensor_split((places.diff() != 1).nonzero().flatten() + 1)
    if len(runs) > 4 or any(run[0] < size <= run[-1] for run in runs):
        return apply(aten.index_select.default, cat([old, new], dim), dim, places)
    starts = ((old, int(r[0])) if r[0] < size else (new, int(r[0]) - size) for r in runs)
    return cat([narrow(x, dim, at, len(r)) for (x, at), r in zip(starts, runs, strict=True)], dim)


@expands(aten.index_put.default)
def _index_put(op: Any, old: Any, indices: list[Any], new: Any, accumulate: bool) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    (dim, index), *others = given
    if not others and index.dtype == torch.bool and new.numel() == 1 and not accumulate:
        mask = index.reshape(*index.shape, *[1] * (old.ndim - dim - index.ndim))
        return expanded(aten.where.self, mask, new.reshape(*[1] * mask.ndim), old)
    if any(isinstance(index, Call) for _, index in given):
        return NotImplemented
    targets = aten.index.Tensor(_places(old), indices)
    new = _fitted(new, tuple(targets.shape))
    if accumulate:
        return _added(old, new, targets)
    if not others and index.ndim == 1 and index.dtype != torch.bool:
        return _index_copy(aten.index_copy.default, old, dim, index.long() % old.shape[dim], new)
    return _written(old, new, lambda a, b: op(a, indices, b))


def _fitted(new: Any, shape: tuple[int, ...]) -> Any:
    """PyTorch drops leading axes of size 1 from what is written."""
    return broadcast(
        new.reshape(*new.shape[max(new.ndim - len(shape), 0) :] or (1,)), shape or (1,)
    )


@expands(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(op: Any, old: Any, dim: int, index: Any, value: Any) -> Any:
    if isinstance(index, Call):
        fill = value if isinstance(value, Call) else torch.as_tensor(value).to(old.dtype)
        indices = [*[None] * (dim % max(old.ndim, 1)), index]
        return apply(aten.index_put.default, old, indices, fill) if old.ndim else NotImplemented
    mask = aten.index_fill.int_Scalar(torch.zeros(old.shape, dtype=torch.bool), dim, index, True)
    return expanded(aten.masked_fill.Tensor, old, mask, value)


@expands(aten.scatter.src, aten.scatter.value)
def _scatter(op: Any, old: Any, dim: int, index: Any, new: Any) -> Any:
    if op is aten.scatter.value:
        new = torch.full(index.shape, new, dtype=old.dtype)
    if isinstance(index, Call):
        return apply(aten.scatter.src, old, dim, index, new)
    return _written(old, new, lambda a, b: aten.scatter.src(a, dim, index, b))


@expands(aten.scatter_add.default)
def _scatter_add(op: Any, old: Any, dim: int, index: Any, new: Any) -> Any:
    """At constant positions."""
    if isinstance(index, Call) or not index.numel():
        return NotImplemented
    for axis, size in enumerate(index.shape[: new.ndim]):
        new = new.narrow(axis, 0, size)
    return _added(old, new, _places(old).gather(dim, index))


@expands(aten.index_add.default)
def _index_add(op: Any, old: Any, dim: int, index: Any, new: Any, *, alpha: float = 1) -> Any:
    """At constant positions."""
    if isinstance(index, Call):
        return NotImplemented
    targets = _places(old).index_select(dim, index)
    return _added(old, new if alpha == 1 else new * alpha, targets)


@expands(aten.diagonal_scatter.default)
def _diagonal_scatter(op: Any, old: Any, new: Any, *args: Any) -> Any:
    return _written(old, new, lambda a, b: op(a, b, *args))


@expands(aten.masked_scatter.default)
def _masked_scatter(op: Any, old: Any, mask: Any, new: Any) -> Any:
    """With a constant mask."""
    if isinstance(mask, Call):
        return NotImplemented
    old = broadcast(old, tuple(torch.broadcast_shapes(old.shape, mask.shape)))
    return _written(old, new, lambda a, b: op(a, mask, b))


@expands(aten.diag_embed.default)
def _diag_embed(op: Any, x: Call, *args: Any) -> Any:
    zeros = torch.zeros(describe(op, (x, *args), {}).shape, dtype=x.dtype)
    return _diagonal_scatter(aten.diagonal_scatter.default, zeros, x, *args)


@expands(aten.trace.default)
def _trace(op: Any, x: Call) -> Any:
    if not x.is_float:
        return NotImplemented
    return apply(aten.sum.dim_IntList, apply(aten.diagonal.default, x), [0])


@expands(aten.take_along_dim.default)
def _take_along_dim(op: Any, x: Any, index: Any, dim: int | None) -> Any:
    if dim is None:
        return apply(aten.index.Tensor, x.reshape(-1), [index.reshape(-1)])
    shape, dim = tuple(describe(op, (x, index, dim), {}).shape), dim % x.ndim
    x = broadcast(x, (*shape[:dim], x.shape[dim], *shape[dim + 1 :]))
    index = index if isinstance(index, Call) else index % x.shape[dim]
    return apply(aten.gather.default, x, dim, broadcast(index, shape))
