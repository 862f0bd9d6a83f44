"""Max, average and Lp pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.layers import CONVS
from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import is_float, mul, pad, require_small, reshape, take
from ethosc.importers.onnx.ops.layers import ends_of, spans_of
from ethosc.importers.onnx.registry import OnnxNode, converts, numbers
from ethosc.importers.onnx.values import EmptyResultError
from ethosc.ir import Span


class _Windows:
    """A pool's windows. PyTorch has only those that are padded alike at both ends, by a little."""

    def __init__(self, x: Any, ceil_mode: int = 0, **window: Any) -> None:
        self.sizes = x.shape[2:]
        self.declared = spans_of(self.sizes, **window)
        pairs = list(zip(self.sizes, self.declared, strict=True))
        require_small(size + s.before + s.after + s.stride for size, s in pairs)
        self.steps = [_steps(size, s, bool(ceil_mode)) for size, s in pairs]
        if min(self.steps) < 1:
            raise EmptyResultError("its window is larger than its input")
        self.spans = [
            replace(s, after=max(_extent(s) + (steps - 1) * s.stride - s.before - size, 0))
            for (size, s), steps in zip(pairs, self.steps, strict=True)
        ]
        self.kernel, self.strides = [s.kernel for s in self.spans], [s.stride for s in self.spans]
        self.dilations = [s.dilation for s in self.spans]

    def op(self, kind: str) -> Any:
        return getattr(aten, f"{kind}_pool{len(self.sizes)}d").default

    def torch_ceil_mode(self) -> bool | None:
        """The mode in which PyTorch has these windows, given the padding before, if it has them."""
        if any(2 * s.before > s.kernel for s in self.spans):
            return None
        even = [replace(s, after=s.before) for s in self.spans]
        for mode in False, True:
            if [_steps(n, s, mode) for n, s in zip(self.sizes, even, strict=True)] == self.steps:
                return mode
        return None

    def counts(self, limits: Sequence[tuple[int, int]]) -> Tensor:
        """How many elements of each window lie from one limit up to the other."""
        counts = torch.ones(())
        for s, steps, (low, high) in zip(self.spans, self.steps, limits, strict=True):
            require_small((steps, s.kernel))
            places = torch.arange(steps)[:, None] * s.stride + torch.arange(s.kernel) * s.dilation
            inside = (places >= low + s.before) & (places < high + s.before)
            counts = counts[..., None] * inside.sum(1)
        return counts

    def means(self, x: Any) -> Any:
        """With zeros as padding, all of which count."""
        x, channels = pad(x, *ends_of(self.spans)), x.shape[1]
        if max(self.dilations) == 1:
            return call(self.op("avg"), x, self.kernel, self.strides)
        weight = torch.full((channels, 1, *self.kernel), 1 / math.prod(self.kernel))
        return call(CONVS[x.ndim - 2], x, weight, None, self.strides, [0], self.dilations, channels)


def _extent(span: Span) -> int:
    return (span.kernel - 1) * span.dilation + 1


def _steps(size: int, span: Span, ceil_mode: bool) -> int:
    """In ceil mode, a window may overhang the padding but must not start in it."""
    room = size + span.before + span.after - _extent(span)
    steps = (-(-room // span.stride) if ceil_mode else room // span.stride) + 1
    return steps - (ceil_mode and (steps - 1) * span.stride >= size + span.before)


@converts("MaxPool", moves_levels=True)
def _max_pool(node: OnnxNode, x: Any, *, storage_order: int = 0, **window: Any) -> Any:
    """With indices only if its padding is the same at both ends."""
    w = _Windows(x, **window)
    if (mode := w.torch_ceil_mode()) is not None and node.outputs > 1 and not storage_order:
        op = getattr(aten, f"max_pool{len(w.sizes)}d_with_indices").default
        y, indices = call(op, x, w.kernel, w.strides, ends_of(w.spans)[0], w.dilations, mode)
        return y, call(aten.add.Tensor, indices, _plane_starts(x.shape))
    if mode is not None:
        return call(w.op("max"), x, w.kernel, w.strides, ends_of(w.spans)[0], w.dilations, mode)
    if max(w.dilations) > 1:
        x = pad(x, *ends_of(w.spans), -math.inf if is_float(x) else torch.iinfo(x.dtype).min)
    else:
        # A window that has padding also has the edge, so repeating that changes no maximum.
        for axis, (size, s) in enumerate(zip(w.sizes, w.spans, strict=True), 2):
            x = take(x, axis, torch.arange(-s.before, size + s.after).clamp(0, size - 1))
    return call(w.op("max"), x, w.kernel, w.strides, [0], w.dilations)


def _plane_starts(shape: Sequence[int]) -> Tensor:
    """ONNX counts an index through the whole tensor, and PyTorch through its own plane."""
    starts = torch.arange(shape[0] * shape[1]) * math.prod(shape[2:])
    return starts.reshape(*shape[:2], *[1] * len(shape[2:]))


@converts("MaxUnpool")
def _max_unpool(
    node: OnnxNode, x: Any, indices: Any, output_shape: Any = None, **window: Any
) -> Any:
    """As in ONNX Runtime, the indices count through `output_shape` if that is given."""
    spans = spans_of(x.shape[2:], **window)
    sizes = [s.reach(size) - s.before - s.after for size, s in zip(x.shape[2:], spans, strict=True)]
    shape = numbers(output_shape) or [*x.shape[:2], *sizes]
    require_small(shape)
    own, starts = indices.args if getattr(indices, "op", None) is aten.add.Tensor else (None, None)
    if isinstance(starts, Tensor) and torch.equal(starts, _plane_starts(shape)) and x.ndim == 4:
        return call(aten.max_unpool2d.default, x, own, shape[2:])
    zeros = torch.zeros(math.prod(shape), dtype=x.dtype)
    return reshape(call(aten.scatter.src, zeros, 0, reshape(indices, -1), reshape(x, -1)), *shape)


@converts("AveragePool")
def average_pool(node: OnnxNode, x: Any, *, count_include_pad: int = 0, **window: Any) -> Any:
    w = _Windows(x, **window)
    mode, includes = w.torch_ceil_mode(), bool(count_include_pad)
    even = all(s.before == s.after for s in w.declared)
    if mode is not None and max(w.dilations) == 1 and (even or not includes):
        return call(w.op("avg"), x, w.kernel, w.strides, ends_of(w.spans)[0], mode, includes)
    pairs = zip(w.sizes, w.declared, strict=True)
    counts = w.counts([(-s.before, n + s.after) if includes else (0, n) for n, s in pairs])
    gains = math.prod(w.kernel) / counts.clamp(min=1)
    return w.means(x) if bool((gains == 1).all()) else mul(w.means(x), gains)


@converts("LpPool")
def _lp_pool(node: OnnxNode, x: Any, *, p: int = 2, **window: Any) -> Any:
    w = _Windows(x, **window)
    means = w.means(call(aten.pow.Tensor_Scalar, call(aten.abs.default, x), p))
    return call(aten.pow.Tensor_Scalar, mul(means, math.prod(w.kernel)), 1 / p)


@converts("GlobalAveragePool")
def global_average_pool(node: OnnxNode, x: Any) -> Any:
    return call(aten.mean.dim, x, list(range(2, x.ndim)), True)


@converts("GlobalMaxPool", moves_levels=True)
def _global_max_pool(node: OnnxNode, x: Any) -> Any:
    return call(aten.amax.default, x, list(range(2, x.ndim)), True)


@converts("GlobalLpPool")
def _global_lp_pool(node: OnnxNode, x: Any, *, p: int = 2) -> Any:
    return call(aten.linalg_vector_norm.default, x, p, list(range(2, x.ndim)), True)
