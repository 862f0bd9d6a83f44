"""Convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ethosc.graph.expand.layers import CONVS, TRANSPOSED_CONVS
from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import (
    add,
    along,
    mul,
    narrow,
    pad,
    permute,
    require_small,
    reshape,
)
from ethosc.importers.onnx.registry import OnnxNode, converts, numbers
from ethosc.importers.onnx.values import UnsupportedNodeError
from ethosc.ir import Span


def spans_of(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> list[Span]:
    """The window along each axis, from the attributes that convolutions and pools share."""
    rank, spans = len(sizes), []
    ones, pads = [1] * rank, pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    columns = sizes, kernel_shape, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    for size, kernel, stride, dilation, before, after in zip(*columns, strict=True):
        if min(kernel, stride, dilation) < 1 or min(before, after) < 0:
            raise ValueError("a window's sizes must be positive")
        if auto_pad.startswith("SAME"):
            total = Span(kernel, stride, dilation).reach(-(-size // stride)) - size
            before, after = _halves(max(total, 0), auto_pad == "SAME_UPPER")
        spans.append(Span(kernel, stride, dilation, before, after))
    return spans


def _halves(total: int, more_after: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if more_after else (total - total // 2, total // 2)


@converts("Conv")
def conv(
    node: OnnxNode, x: Any, weight: Any, bias: Any = None, *, group: int = 1,
    kernel_shape: Any = None, **window: Any,
) -> Any:  # fmt: skip
    if x.shape[1] != weight.shape[1] * group:
        raise ValueError(f"its weights are for {weight.shape[1] * group} channels")
    spans = spans_of(x.shape[2:], weight.shape[2:], **window)
    shared = [min(s.before, s.after) for s in spans]
    before, after = ([n - m for n, m in zip(ends, shared, strict=True)] for ends in ends_of(spans))
    strides, dilations = [s.stride for s in spans], [s.dilation for s in spans]
    op = CONVS[len(spans)]
    return call(op, pad(x, before, after), weight, bias, strides, shared, dilations, group)


def ends_of(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    return [s.before for s in spans], [s.after for s in spans]


@converts("ConvTranspose")
def _conv_transpose(
    node: OnnxNode, x: Any, weight: Any, bias: Any = None, *, group: int = 1,
    kernel_shape: Any = None, output_padding: Any = None, output_shape: Any = None,
    auto_pad: str = "NOTSET", **window: Any,
) -> Any:  # fmt: skip
    sizes = x.shape[2:]
    spans, rank = spans_of(sizes, weight.shape[2:], **window), len(sizes)
    shared, extra, before, after = [], [], [], []
    for axis, (size, s) in enumerate(zip(sizes, spans, strict=True)):
        more = output_padding[axis] if output_padding else 0
        first, last = s.before, s.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * s.stride
            total = Span(s.kernel, s.stride, s.dilation).reach(size) + more - wanted
            first, last = _halves(total, auto_pad == "SAME_UPPER") if total > 0 else (0, total)
        # PyTorch crops both ends alike, and then gives back less than a stride at the far end.
        last -= more
        shared.append(max(min(first, last + s.stride - 1), 0))
        extra.append(min(max(shared[-1] - last, 0), s.stride - 1))
        before.append(shared[-1] - first)
        after.append(shared[-1] - last - extra[-1])
    grows = max(after) > 0 and bias is not None
    strides, dilations = [s.stride for s in spans], [s.dilation for s in spans]
    geometry = strides, shared, extra, group, dilations
    result = call(TRANSPOSED_CONVS[rank], x, weight, None if grows else bias, *geometry)
    result = pad(result, before, after)
    return add(result, along(bias, 1, x.ndim)) if grows else result


@converts("Col2Im")
def _col2im(node: OnnxNode, x: Any, image_shape: Any, block_shape: Any, **window: Any) -> Any:
    """Of one or two axes."""
    sizes = numbers(image_shape)
    spans = spans_of(sizes, numbers(block_shape), **window)
    if len(sizes) > 2:
        raise UnsupportedNodeError("only images of one or two axes are supported")
    axes = [(1, Span(1, 1, 1)), *zip(sizes, spans, strict=True)][-2:]
    padded = [size + s.before + s.after for size, s in axes]
    require_small([*x.shape[:2], *padded])
    kernel, dilations, strides = zip(
        *((s.kernel, s.dilation, s.stride) for _, s in axes), strict=True
    )
    image = call(
        aten.col2im.default, x, padded, list(kernel), list(dilations), [0, 0], list(strides)
    )
    for axis, (size, s) in enumerate(axes, 2):
        image = narrow(image, axis, s.before, size)
    return reshape(image, *image.shape[:2], *sizes)


@converts("MatMul")
def matmul(node: OnnxNode, a: Any, b: Any) -> Any:
    if a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError("the inner sizes differ")
    return call(aten.matmul.default, a, b)


@converts("Gemm")
def gemm(
    node: OnnxNode, a: Any, b: Any, c: Any = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Any:  # fmt: skip
    a, b = permute(a, 1, 0) if transA else a, b if transB else permute(b, 1, 0)
    if c is not None and c.shape == (1, b.shape[0]):
        c = c.reshape(-1)
    b, c = b if alpha == 1 else mul(b, alpha), c if beta == 1 or c is None else mul(c, beta)
    return call(aten.linear.default, a, b, c)


@converts("Einsum")
def _einsum(node: OnnxNode, *operands: Any, equation: str) -> Any:
    return call(aten.einsum.default, equation.replace(" ", ""), list(operands))
