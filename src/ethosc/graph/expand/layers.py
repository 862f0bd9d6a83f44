"""The many spellings of convolution and pooling."""

from __future__ import annotations

from typing import Any

import torch

from ethosc.graph.expand.registry import expands
from ethosc.graph.model import Call, apply, aten

CONVS = {1: aten.conv1d.default, 2: aten.conv2d.default, 3: aten.conv3d.default}
TRANSPOSED_CONVS = {
    1: aten.conv_transpose1d.default,
    2: aten.conv_transpose2d.input,
    3: aten.conv_transpose3d.input,
}
_MAX_POOLS = {
    aten.max_pool1d_with_indices.default: aten.max_pool1d.default,
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}
_ADAPTIVE_MAX_POOLS = (aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)


def each_axis(value: Any, count: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * count if len(values) == 1 else values


@expands(aten.convolution.default)
def _convolution(
    op: Any, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int,
) -> Any:  # fmt: skip
    rank = weight.ndim - 2
    if transposed:
        geometry = stride, padding, output_padding, groups, dilation
        return apply(TRANSPOSED_CONVS[rank], x, weight, bias, *geometry)
    return apply(CONVS[rank], x, weight, bias, stride, padding, dilation, groups)


@expands(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def _named_padding(
    op: Any, x: Any, weight: Any, bias: Any, stride: Any, padding: str, dilation: Any, groups: int
) -> Any:
    rank = weight.ndim - 2
    gaps = zip(weight.shape[2:], each_axis(dilation, rank), strict=True)
    totals = [(kernel - 1) * gap if padding == "same" else 0 for kernel, gap in gaps]
    if any(total % 2 for total in totals):
        extra = [width for total in reversed(totals) for width in (0, total % 2)]
        x = apply(aten.constant_pad_nd.default, x, extra, 0)
    return apply(CONVS[rank], x, weight, bias, stride, [t // 2 for t in totals], dilation, groups)


@expands(*_MAX_POOLS)
def _max_pool_with_indices(op: Any, *args: Any) -> Any:
    """The indices, if they are used, are computed on the CPU."""
    return apply(_MAX_POOLS[op], *args), apply(op, *args)[1]


@expands(*_ADAPTIVE_MAX_POOLS)
def _adaptive_max_pool(op: Any, x: Call, sizes: list[int]) -> Any:
    """The indices, if they are used, are computed on the CPU."""
    whole = apply(op, x, sizes)
    for dim in range(x.ndim - len(sizes), x.ndim):
        length, count = x.shape[dim], whole[0].shape[dim]
        starts = torch.arange(count) * length // count
        ends = -(-torch.arange(1, count + 1) * length // count)
        # Each window is made as long as the longest by repeating its last element.
        windows = starts[:, None] + torch.arange(int((ends - starts).max()))
        if windows.numel() != length:
            indices = torch.minimum(windows, ends[:, None] - 1).flatten()
            x = apply(aten.index_select.default, x, dim, indices)
        tiles = x.reshape(*x.shape[:dim], *windows.shape, *x.shape[dim + 1 :])
        x = apply(aten.amax.default, tiles, [dim + 1])
    return x, whole[1]


@expands(
    aten.adaptive_avg_pool1d.default, aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default, aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
)  # fmt: skip
def _adaptive_avg_pool(op: Any, x: Call, sizes: list[int]) -> Any:
    lengths = x.shape[-len(sizes) :]
    if any(length % size for length, size in zip(lengths, sizes, strict=True)):
        return NotImplemented
    if all(size == 1 for size in sizes):
        return apply(aten.mean.dim, x, list(range(-len(sizes), 0)), True)
    kernel = [length // size for length, size in zip(lengths, sizes, strict=True)]
    pool = getattr(aten, f"avg_pool{len(sizes)}d").default
    return x if max(kernel) == 1 else apply(pool, x, kernel, kernel)
