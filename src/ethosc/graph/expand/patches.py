"""Ops that take an image apart, put it together, or read it at fixed places."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import torch

from ethosc.graph.expand.layers import each_axis
from ethosc.graph.expand.registry import expanded, expands, widened
from ethosc.graph.expand.shapes import cat
from ethosc.graph.model import Call, apply, aten, describe

_POOLS_WITH_INDICES = (
    aten.max_pool1d_with_indices.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
)
_BICUBIC = 2


@expands(aten.im2col.default)
def _unfold(op: Any, x: Call, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    shape = describe(op, (x, kernel, dilation, padding, stride), {}).shape
    rows, columns = each_axis(padding, 2)
    x = expanded(aten.pad.default, x.reshape(-1, *x.shape[-3:]), [columns, columns, rows, rows])
    axes = []
    for dim, *geometry in zip(
        (2, 3), *(each_axis(v, 2) for v in (kernel, dilation, stride)), strict=True
    ):
        taps, gap, step = geometry
        count = (x.shape[dim] - (taps - 1) * gap - 1) // step + 1
        axes.append(
            [(dim, tap * gap, tap * gap + (count - 1) * step + 1, step) for tap in range(taps)]
        )
    bands = [expanded(aten.slice.Tensor, x, *span) for span in axes[0]]
    taps = [expanded(aten.slice.Tensor, band, *span) for band in bands for span in axes[1]]
    by_tap = cat(taps, 1).reshape(x.shape[0], len(taps), x.shape[1], -1)
    return by_tap.transpose(1, 2).reshape(*shape)


@expands(aten.col2im.default)
def _fold(
    op: Any, x: Call, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Any:
    shape = describe(op, (x, size, kernel, dilation, padding, stride), {}).shape
    if not x.is_float:
        return NotImplemented
    size, kernel, dilation, padding, stride = (
        each_axis(value, 2) for value in (size, kernel, dilation, padding, stride)
    )
    geometry = zip(size, kernel, dilation, padding, stride, strict=True)
    steps, spare = zip(
        *(divmod(n + 2 * p - (k - 1) * d - 1, s) for n, k, d, p, s in geometry), strict=True
    )
    taps = math.prod(kernel)
    weight = torch.eye(taps, dtype=x.dtype).reshape(taps, 1, *kernel)
    patches = x.reshape(-1, taps, *(n + 1 for n in steps))
    options = stride, padding, list(spare), 1, dilation
    return apply(aten.conv_transpose2d.input, patches, weight, None, *options).reshape(*shape)


@expands(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(op: Any, x: Any, indices: Any, size: list[int], *_: Any) -> Any:
    """With indices that are constant, an input, or from a pool whose windows tile its input."""
    planes, shape = math.prod(x.shape[: -len(size)]), (*x.shape[: -len(size)], *size)
    if (placed := _at_maxima(x, indices, shape)) is not None:
        return placed
    zeros = torch.zeros(planes, math.prod(size), dtype=x.dtype)
    places, values = indices.reshape(planes, -1), x.reshape(planes, -1)
    return expanded(aten.scatter.src, zeros, 1, places, values).reshape(*shape)


def _at_maxima(x: Any, indices: Any, shape: tuple[int, ...]) -> Any:
    """Each value goes where its window's maximum was, so the pool's indices are never made."""
    while isinstance(indices, Call) and indices.op is aten.reshape.default:
        indices = indices.args[0]
    pool = indices.args[0] if isinstance(indices, Call) and indices.op is operator.getitem else None
    if pool is None or pool.op not in _POOLS_WITH_INDICES:
        return None
    rank = _POOLS_WITH_INDICES.index(pool.op) + 1
    source, kernel, stride, padding, dilation, _ = pool.args
    kernel, counts = each_axis(kernel, rank), indices.shape[-rank:]
    tiled = [k * n for k, n in zip(kernel, counts, strict=True)]
    spare = [n - used for n, used in zip(source.shape[-rank:], tiled, strict=True)]
    plain = each_axis(stride or kernel, rank) == kernel and not any(each_axis(padding, rank))
    same = [n for n in shape if n > 1] == [n for n in source.shape if n > 1]
    if not plain or not same or max(each_axis(dilation, rank)) > 1 or min(spare) < 0:
        return None
    for dim, used in enumerate(tiled, -rank):
        source = source.narrow(dim, 0, used)
    split = source.reshape(-1, *itertools.chain(*zip(counts, kernel, strict=True)))
    order = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2)]
    windows = split.permute(*order).reshape(math.prod(kernel), -1, *counts)
    best = apply(
        aten._to_copy.default, apply(aten.argmax.default, windows, 0, True), dtype=torch.int32
    )
    taps = torch.arange(windows.shape[0], dtype=torch.int32).reshape(-1, *[1] * (rank + 1))
    chosen = apply(aten.eq.Tensor, best, taps)
    placed = expanded(aten.where.ScalarOther, chosen, x.reshape(1, *windows.shape[1:]), 0.0)
    placed = placed.reshape(*kernel, -1, *counts).permute(*map(order.index, range(2 * rank + 1)))
    widths = [width for n in reversed(spare) for width in (0, n)]
    return expanded(aten.pad.default, placed.reshape(-1, *tiled), widths).reshape(*shape)


@expands(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _grid_sample(op: Any, x: Any, grid: Any, mode: int, *options: Any) -> Any:
    """With a constant grid, in any mode.

    Pixels are sorted into classes, of which a result reads at most one each. Sampling a class's
    mask gives the weights, and sampling its positions says where they apply.
    """
    if isinstance(grid, Call):
        return NotImplemented
    batch, channels, *space = x.shape
    period = {0: 2, _BICUBIC: 4}.get(mode, 1)
    places = torch.arange(batch * math.prod(space), dtype=torch.float64).reshape(batch, 1, *space)
    terms = []
    for phases in itertools.product(range(period), repeat=len(space)):
        mask = torch.zeros_like(places, dtype=grid.dtype)
        mask[(slice(None), slice(None), *(slice(phase, None, period) for phase in phases))] = 1
        # Nearest and border cases tip with the grid's own precision, so that is kept.
        digits = [mask, *(mask * (places // 256**n % 256).to(grid.dtype) for n in range(4))]
        weight, *sampled = op(torch.cat(digits, 1), grid, mode, *options).transpose(0, 1).flatten(1)
        if (used := weight.abs() > 1e-4).any():
            found = (torch.where(used, each / weight, 0).round().long() for each in sampled)
            terms.append((sum(each << 8 * n for n, each in enumerate(found)), weight * used))
    if not terms:
        return torch.zeros(batch, channels, *grid.shape[1:-1], dtype=x.dtype)
    positions, weights = (torch.stack(each) for each in zip(*terms, strict=True))
    pixels = x.transpose(0, 1).reshape(channels, -1)
    result = apply(aten.index_select.default, pixels, 1, positions.flatten())
    result = result.reshape(channels, *weights.shape)
    if not bool((weights == 1).all()):
        result = result * weights
    if len(terms) > 1:
        result = apply(aten.sum.dim_IntList, widened(result), [1])
    return result.reshape(channels, batch, *grid.shape[1:-1]).transpose(0, 1)
