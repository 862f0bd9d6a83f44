"""Constants, shapes, and ops that only move elements."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch

from ethosc.graph.model import Call, aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import (
    axis_of,
    narrow,
    pad,
    permute,
    require_small,
    reshape,
    take,
)
from ethosc.importers.onnx.registry import NotConstantError, OnnxNode, converts, number, numbers
from ethosc.importers.onnx.values import UnsupportedNodeError, torch_type


@converts("Constant", takes_constants=True)
def _constant(node: OnnxNode, **attributes: Any) -> Any:
    ((kind, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in kind else np.int64 if "int" in kind else None)


@converts("ConstantOfShape", "MelWeightMatrix")
def _from_constants(node: OnnxNode, *inputs: Any, **attributes: Any) -> Any:
    """The inputs must be constant, and then the node is folded."""
    raise NotConstantError(next(x for x in inputs if isinstance(x, Call)))


@converts("Range", takes_constants=True)
def _range(node: OnnxNode, start: Any, limit: Any, delta: Any) -> Any:
    count = max(math.ceil((number(limit) - number(start)) / number(delta)), 0)
    require_small([count])
    return (number(start) + torch.arange(count) * number(delta)).to(start.dtype)


@converts("Shape")
def _shape(node: OnnxNode, x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@converts("Size")
def _size(node: OnnxNode, x: Any) -> Any:
    return torch.tensor(x.numel())


@converts("EyeLike")
def _eye_like(node: OnnxNode, x: Any, *, dtype: int | None = None, k: int = 0) -> Any:
    return torch.ones(x.shape).triu(k).tril(k).to(x.dtype if dtype is None else torch_type(dtype))


@converts("Identity")
def _identity(node: OnnxNode, x: Any) -> Any:
    return x


@converts("Dropout")
def _dropout(
    node: OnnxNode, x: Any, ratio: Any = None, training: Any = None, *, seed: int = 0
) -> Any:
    if number(training) and number(ratio, 0.5):
        raise UnsupportedNodeError("it is in training mode. Export the model in eval mode.")
    return x if node.outputs == 1 else (x, torch.ones(x.shape, dtype=torch.bool))


@converts("Reshape", moves_levels=True)
def _reshape(node: OnnxNode, x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    return reshape(x, *(n if n or allowzero else x.shape[i] for i, n in enumerate(numbers(shape))))


@converts("Flatten", moves_levels=True)
def _flatten(node: OnnxNode, x: Any, *, axis: int = 1) -> Any:
    return reshape(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze", moves_levels=True)
def _squeeze(node: OnnxNode, x: Any, axes: Any = None) -> Any:
    gone = [axis_of(axis, x.ndim) for axis in numbers(axes)]
    return reshape(x, *(n for i, n in enumerate(x.shape) if (i not in gone if gone else n != 1)))


@converts("Unsqueeze", moves_levels=True)
def _unsqueeze(node: OnnxNode, x: Any, axes: Any) -> Any:
    shape, added = list(x.shape), numbers(axes)
    for axis in sorted(axis_of(axis, x.ndim + len(added)) for axis in added):
        shape.insert(axis, 1)
    return reshape(x, *shape)


@converts("Transpose", moves_levels=True)
def _transpose(node: OnnxNode, x: Any, *, perm: Any = None) -> Any:
    return permute(x, *perm or reversed(range(x.ndim)))


@converts("Concat", moves_levels=True)
def concat(node: OnnxNode, *parts: Any, axis: int) -> Any:
    return call(aten.cat.default, list(parts), axis_of(axis, parts[0].ndim))


@converts("Split", moves_levels=True)
def _split(
    node: OnnxNode, x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 0
) -> Any:
    length = x.shape[axis]
    size = -(-length // (num_outputs or len(node.readers)))
    return tuple(pieces(x, axis, numbers(split) or sizes_of(length, size)))


def sizes_of(length: int, size: int) -> list[int]:
    return [min(size, length - start) for start in range(0, length, size)]


def pieces(x: Any, axis: int, sizes: list[int]) -> list[Any]:
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@converts("Slice", moves_levels=True)
def _slice(
    node: OnnxNode, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Any:
    starts, ends = numbers(starts), numbers(ends)
    axes, steps = numbers(axes) or range(len(starts)), numbers(steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis, size = axis_of(axis, x.ndim), x.shape[axis]
        if step > 0:
            x = call(aten.slice.Tensor, x, axis, start, end, step)
        else:
            x = take(x, axis, torch.tensor(range(size)[max(start, -size) : end : step]))
    return x


@converts("Expand", moves_levels=True)
def _expand(node: OnnxNode, x: Any, shape: Any) -> Any:
    return call(aten.expand.default, x, list(torch.broadcast_shapes(x.shape, numbers(shape))))


@converts("Tile", moves_levels=True)
def _tile(node: OnnxNode, x: Any, repeats: Any) -> Any:
    repeats = numbers(repeats)
    return x if set(repeats) <= {1} else call(aten.repeat.default, x, repeats)


@converts("Pad", moves_levels=True)
def _pad(
    node: OnnxNode,
    x: Any,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: str = "constant",
) -> Any:
    widths, before, after = numbers(pads), [0] * x.ndim, [0] * x.ndim
    chosen = numbers(axes) or range(x.ndim)
    for axis, first, last in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        before[axis], after[axis] = first, last
    if mode == "constant":
        return pad(x, before, after, number(value, node.zero))
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        require_small([x.shape[axis] + abs(first) + abs(last)])
        kept = np.arange(max(-first, 0), x.shape[axis] + min(last, 0))
        kind: Any = {"edge": "edge", "reflect": "reflect", "wrap": "wrap"}[mode]
        x = take(x, axis, torch.from_numpy(np.pad(kept, (max(first, 0), max(last, 0)), kind)))
    return x


@converts("DepthToSpace", moves_levels=True)
def _depth_to_space(node: OnnxNode, x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    if mode == "CRD":
        return call(aten.pixel_shuffle.default, x, blocksize)
    batch, _, height, width = x.shape
    blocks = permute(reshape(x, batch, blocksize, blocksize, -1, height, width), 0, 3, 4, 1, 5, 2)
    return reshape(blocks, batch, -1, height * blocksize, width * blocksize)


@converts("SpaceToDepth", moves_levels=True)
def _space_to_depth(node: OnnxNode, x: Any, *, blocksize: int) -> Any:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    blocks = reshape(x, batch, channels, height, blocksize, width, blocksize)
    return reshape(permute(blocks, 0, 3, 5, 1, 2, 4), batch, -1, height, width)


@converts("Trilu")
def _triangle(node: OnnxNode, x: Any, k: Any = None, *, upper: int = 1) -> Any:
    return call(aten.triu.default if upper else aten.tril.default, x, number(k, 0))
