"""Operators with weights or windows. TFLite has channels last, and ATen has them first."""

from collections.abc import Sequence
from typing import Any

import torch

from ethosc.graph.expand.layers import CONVS
from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.tflite.node import NotConverted, TfliteNode, converts, integers

_SAME = 0


def _channels_first(x: Any) -> Any:
    return x.permute(0, x.ndim - 1, *range(1, x.ndim - 1))


def _channels_last(x: Any) -> Any:
    return x.permute(0, *range(2, x.ndim), 1)


def each_axis(options: Any, field: str, rank: int = 2) -> list[int]:
    return [getattr(options, field.format(axis)) for axis in "DHW"[-rank:]]


def padding(
    node: TfliteNode, sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> list[int]:
    """The total padding of each axis. If it is odd, the extra element goes at the end."""
    is_same, axes = node.options.padding == _SAME, zip(sizes, extents, strides, strict=True)
    return [
        max((size - 1) // step * step + extent - size, 0) * is_same for size, extent, step in axes
    ]


def _cropped(x: Any, starts: Sequence[int], sizes: Sequence[int]) -> Any:
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True), 2):
        x = x.narrow(dim, start, size)
    return x


def _convolve(node: TfliteNode, x: Any, weight: Any, bias: Any) -> Any:
    """`weight` is in ATen's order."""
    rank, x = x.ndim - 2, _channels_first(x)
    strides, gaps = (each_axis(node.options, f, rank) for f in ("stride{}", "dilation{}Factor"))
    extents = [(kernel - 1) * gap + 1 for kernel, gap in zip(weight.shape[2:], gaps, strict=True)]
    totals = padding(node, x.shape[2:], extents, strides)
    if any(total % 2 for total in totals):
        extra = [width for total in reversed(totals) for width in (0, total % 2)]
        x = call(aten.constant_pad_nd.default, x, extra, 0)
    geometry = strides, [total // 2 for total in totals], gaps, x.shape[1] // weight.shape[1]
    return _channels_last(
        node.activated(call(CONVS[rank], x, weight, node.bias(bias, 2), *geometry))
    )


@converts("CONV_2D")
def conv(node: TfliteNode, x: Any, weight: Any, bias: Any = None) -> Any:
    return _convolve(node, x, weight.permute(0, 3, 1, 2), bias)


@converts("DEPTHWISE_CONV_2D")
def depthwise_conv(node: TfliteNode, x: Any, weight: Any, bias: Any = None) -> Any:
    return _convolve(node, x, weight.permute(3, 0, 1, 2), bias)


@converts("CONV_3D")
def conv_3d(node: TfliteNode, x: Any, weight: Any, bias: Any = None) -> Any:
    return _convolve(node, x, weight.permute(4, 3, 0, 1, 2), bias)


@converts("TRANSPOSE_CONV")
def transposed_conv(node: TfliteNode, shape: Any, weight: Any, x: Any, bias: Any = None) -> Any:
    sizes, kernel = integers(shape)[1:3], weight.shape[1:3]
    strides = each_axis(node.options, "stride{}")
    before = [total // 2 for total in padding(node, sizes, kernel, strides)]
    axes = zip(sizes, x.shape[1:3], strides, kernel, before, strict=True)
    extra = [max(size - (n - 1) * stride - k + 2 * pad, 0) for size, n, stride, k, pad in axes]
    result = call(
        aten.conv_transpose2d.input, _channels_first(x), weight.permute(3, 0, 1, 2),
        node.bias(bias, 3, x=2), strides, before, extra,
    )  # fmt: skip
    return _channels_last(_cropped(node.activated(result), (0, 0), sizes))


@converts("FULLY_CONNECTED")
def fully_connected(node: TfliteNode, x: Any, weight: Any, bias: Any = None) -> Any:
    options = node.options
    if options and options.weightsFormat:
        raise NotConverted("its weights are shuffled")
    rows = x if options and options.keepNumDims else x.reshape(-1, weight.shape[1])
    return node.activated(call(aten.linear.default, rows, weight, node.bias(bias, 2)))


@converts("BATCH_MATMUL")
def matmul(node: TfliteNode, a: Any, b: Any) -> Any:
    a = a.transpose(-1, -2) if node.options and node.options.adjX else a
    b = b.transpose(-1, -2) if node.options and node.options.adjY else b
    return call(aten.matmul.default, a, b)


def _pooled(node: TfliteNode, x: Any, *, greatest: bool) -> Any:
    options, sizes = node.options, x.shape[1:3]
    kernel, strides = [options.filterHeight, options.filterWidth], each_axis(options, "stride{}")
    totals = padding(node, sizes, kernel, strides)
    axes = list(zip(sizes, totals, kernel, strides, strict=True))
    steps = [(size + total - k) // stride + 1 for size, total, k, stride in axes]
    if steps == [1, 1] and all(k - total // 2 >= size for size, total, k, _ in axes):
        return call(aten.amax.default if greatest else aten.mean.dim, x, [1, 2], True)
    # ATen pads both sides equally. For one more element at the end, use ceil mode, or at stride 1
    # pad both sides by one more and drop the first output.
    skipped = [total % 2 * (stride == 1) for _, total, _, stride in axes]
    before = [total // 2 + skip for total, skip in zip(totals, skipped, strict=True)]
    ceil_mode = any(total % 2 and stride > 1 for _, total, _, stride in axes)
    op, rest = (
        (aten.max_pool2d, (1, ceil_mode)) if greatest else (aten.avg_pool2d, (ceil_mode, False))
    )
    result = call(op.default, _channels_first(x), kernel, strides, before, *rest)
    return _channels_last(_cropped(result, skipped, steps))


@converts("MAX_POOL_2D", "AVERAGE_POOL_2D", on_levels=True)
def pool(node: TfliteNode, x: Any) -> Any:
    return node.activated(_pooled(node, x, greatest=node.name == "MAX_POOL_2D"))


@converts("L2_POOL_2D")
def l2_pool(node: TfliteNode, x: Any) -> Any:
    mean = _pooled(node, call(aten.square.default, x), greatest=False)
    return node.activated(call(aten.sqrt.default, mean))


@converts("RESIZE_BILINEAR", on_levels=True)
def resize_bilinear(node: TfliteNode, x: Any, size: Any) -> Any:
    options, sizes, x = node.options, integers(size), _channels_first(x)
    if options and (options.alignCorners or options.halfPixelCenters):
        return _channels_last(
            call(aten.upsample_bilinear2d.default, x, sizes, options.alignCorners)
        )
    # TensorFlow 1's rule equals align_corners on an input and output that are one pixel larger.
    x = call(aten.replication_pad2d.default, x, [0, 1, 0, 1])
    result = call(aten.upsample_bilinear2d.default, x, [n + 1 for n in sizes], True)
    return _channels_last(_cropped(result, (0, 0), sizes))


@converts("RESIZE_NEAREST_NEIGHBOR", on_levels=True)
def resize_nearest(node: TfliteNode, x: Any, size: Any) -> Any:
    aligns = bool(node.options and node.options.alignCorners)
    offset = 0.5 * bool(node.options and node.options.halfPixelCenters)
    for dim, count in enumerate(integers(size), 1):
        fewer = aligns and count > 1
        ratio = torch.tensor(x.shape[dim] - fewer, dtype=torch.float32) / (count - fewer)
        places = ((torch.arange(count) + offset) * ratio + 0.5 * aligns).floor().long()
        x = call(aten.index_select.default, x, dim, places.clamp(max=x.shape[dim] - 1))
    return x
