"""The many spellings of reshape, permute, slice and concatenate."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from ethosc.graph.expand.parts import cat as cat
from ethosc.graph.expand.parts import narrow
from ethosc.graph.expand.registry import expands
from ethosc.graph.model import Call, apply, aten, describe, map_leaves


def stack(parts: list[Any], dim: int) -> Any:
    dim %= parts[0].ndim + 1
    return cat([part.reshape(*part.shape[:dim], 1, *part.shape[dim:]) for part in parts], dim)


def broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    return x if tuple(x.shape) == tuple(shape) else apply(aten.expand.default, x, list(shape))


@expands(
    aten.alias, aten.alias_copy, aten.clone, aten.contiguous, aten.detach, aten.detach_copy,
    aten.lift_fresh_copy, aten.positive,
)  # fmt: skip
def _same(op: Any, x: Any, *_: Any, **__: Any) -> Any:
    return x


@expands(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def _dropout(op: Any, x: Any, p: float, train: bool) -> Any:
    """In eval mode."""
    return apply(op, x, p, train) if train and p else x


@expands(
    aten.sym_size.int, aten.sym_numel.default, aten.empty_like, aten.full_like, aten.ones_like,
    aten.zeros_like, aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros, aten.zero,
    aten.fill.Scalar,
)  # fmt: skip
def _from_shape(op: Any, *args: Any, **kwargs: Any) -> Any:
    def zeros(x: Any) -> Any:
        return torch.zeros(x.shape, dtype=x.dtype) if isinstance(x, Call) else x

    result = op(*map_leaves(zeros, args), **kwargs)
    return result.zero_() if "empty" in op.__name__ else result


@expands(
    aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.reshape, aten.view_as,
    aten.reshape_as, aten.flatten.using_ints, aten.unflatten.int, aten.squeeze, aten.squeeze_copy,
    aten.unsqueeze, aten.unsqueeze_copy, aten.ravel,
)  # fmt: skip
def _reshape(op: Any, x: Any, *args: Any) -> Any:
    return x.reshape(*describe(op, (x, *args), {}).shape)


@expands(aten.permute, aten.permute_copy)
def _permute(op: Any, x: Call, dims: list[int]) -> Any:
    return x.permute(*dims)


@expands(aten.movedim.int)
def _move_axis(op: Any, x: Call, source: int, destination: int) -> Any:
    order = list(range(x.ndim))
    if order:
        order.insert(destination % x.ndim, order.pop(source))
    return x.permute(*order)


@expands(aten.transpose.int, aten.transpose_copy.int, aten.t, aten.t_copy)
def _transpose(op: Any, x: Call, first: int = 0, second: int = -1) -> Any:
    return x.transpose(first, second) if x.ndim > 1 else x


@expands(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def _expand(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return broadcast(x, describe(op, (x, *args), kwargs).shape)


@expands(aten.slice.Tensor, aten.slice_copy.Tensor)
def _slice(op: Any, x: Call, dim: int, start: int | None, end: int | None, step: int) -> Any:
    chosen = range(x.shape[dim])[start:end:step]
    if step == 1 or len(chosen) == 1:
        return narrow(x, dim, chosen.start, len(chosen))
    span = narrow(x, dim, chosen.start, chosen[-1] + 1 - chosen.start) if chosen else x
    if span is not x and (not isinstance(span, Call) or span.inputs != [x]):
        return apply(aten.slice.Tensor, span, dim, 0, span.shape[dim], step)
    return apply(aten.slice.Tensor, x, dim, chosen.start, chosen.stop, step)


@expands(aten.narrow.default, aten.narrow_copy.default)
def _narrow(op: Any, x: Call, dim: int, start: int, length: int) -> Any:
    return narrow(x, dim, start + x.shape[dim] * (start < 0), length)


@expands(aten.select.int, aten.select_copy.int)
def _select(op: Any, x: Call, dim: int, index: int) -> Any:
    dim %= x.ndim
    return narrow(x, dim, index % x.shape[dim], 1).reshape(*x.shape[:dim], *x.shape[dim + 1 :])


@expands(aten.unbind.int, aten.unbind_copy.int)
def _unbind(op: Any, x: Call, dim: int) -> Any:
    return [_select(op, x, dim, index) for index in range(x.shape[dim])]


@expands(
    aten.split.Tensor, aten.split.sizes, aten.split_copy.Tensor, aten.split_with_sizes.default,
    aten.split_with_sizes_copy.default, aten.chunk, aten.unsafe_chunk, aten.unsafe_split.Tensor,
)  # fmt: skip
def _split(op: Any, x: Call, how: Any, dim: int) -> Any:
    sizes = [part.shape[dim] for part in describe(op, (x, how, dim), {})]
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@expands(aten.cat.default, aten.concat.default, aten.concatenate.default)
def _cat(op: Any, parts: list[Any], dim: int) -> Any:
    return cat(parts, dim)


@expands(aten.stack.default)
def _stack(op: Any, parts: list[Any], dim: int) -> Any:
    return stack(parts, dim)


@expands(aten.copy.default)
def _copy(op: Any, old: Any, new: Any, non_blocking: bool) -> Any:
    converted = (
        new if new.dtype == old.dtype else apply(aten._to_copy.default, new, dtype=old.dtype)
    )
    return broadcast(converted, old.shape)


@expands(aten.fill.Tensor)
def _fill(op: Any, old: Any, new: Any) -> Any:
    return _copy(op, old, new, False)


@expands(aten.slice_scatter.default)
def _slice_scatter(op: Any, old: Any, new: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    size = old.shape[dim]
    chosen = range(size)[start:end:step]
    if step == 1:
        rest = narrow(old, dim, chosen.start + len(chosen), size - chosen.start - len(chosen))
        return cat([narrow(old, dim, 0, chosen.start), new, rest], dim)
    indices = torch.arange(size)
    indices[start:end:step] = size + torch.arange(len(chosen))
    return apply(aten.index_select.default, cat([old, new], dim), dim, indices)


@expands(aten.select_scatter.default)
def _select_scatter(op: Any, old: Any, new: Any, dim: int, index: int) -> Any:
    index %= old.shape[dim]
    return _slice_scatter(op, old, stack([new], dim), dim, index, index + 1, 1)


@expands(aten.pad.default)
def _pad(op: Any, x: Call, widths: list[int], mode: str, value: float | None) -> Any:
    if not any(widths):
        return x
    if mode != "constant":
        return apply(op, x, widths, mode, value)
    return apply(aten.constant_pad_nd.default, x, widths, value or 0)


@expands(aten.pixel_shuffle.default)
def _pixel_shuffle(op: Any, x: Call, factor: int) -> Any:
    *batch, channels, height, width = x.shape
    channels //= factor * factor
    blocks = x.reshape(-1, channels, factor, factor, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(*batch, channels, height * factor, width * factor)


@expands(aten.pixel_unshuffle.default)
def _pixel_unshuffle(op: Any, x: Call, factor: int) -> Any:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = x.reshape(-1, channels, height, factor, width, factor).permute(0, 1, 3, 5, 2, 4)
    return blocks.reshape(*batch, -1, height, width)


@expands(aten.channel_shuffle.default)
def _channel_shuffle(op: Any, x: Call, groups: int) -> Any:
    return x.reshape(x.shape[0], groups, -1, *x.shape[2:]).transpose(1, 2).reshape(*x.shape)


@expands(aten.tril.default, aten.triu.default)
def _triangle(op: Any, x: Call, diagonal: int) -> Any:
    keep = op(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)
    return apply(aten.where.self, keep, x, torch.zeros((), dtype=x.dtype))
