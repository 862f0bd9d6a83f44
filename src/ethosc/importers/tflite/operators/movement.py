"""Operators that move elements, or return shapes."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.tflite.node import NotConverted, TfliteNode, converts, integers


@converts("RESHAPE", on_levels=True)
def reshape(node: TfliteNode, x: Any, shape: Any = None) -> Any:
    if shape is not None and shape.ndim == 1:
        sizes = integers(shape)
    else:
        given = node.options and node.options.newShape
        sizes = [] if given is None or list(given) == [0] else list(map(int, given))
    return call(aten.reshape.default, x, sizes)


@converts("SQUEEZE", on_levels=True)
def squeeze(node: TfliteNode, x: Any) -> Any:
    given = node.options and node.options.squeezeDims
    dims = range(x.ndim) if given is None or not len(given) else given
    return call(aten.squeeze.dims, x, list(map(int, dims)))


@converts("EXPAND_DIMS", on_levels=True)
def expand_dims(node: TfliteNode, x: Any, axis: Any) -> Any:
    return call(aten.unsqueeze.default, x, _one(axis))


@converts("TRANSPOSE", on_levels=True)
def transpose(node: TfliteNode, x: Any, order: Any) -> Any:
    return call(aten.permute.default, x, integers(order))


@converts("CONCATENATION")
def concatenate(node: TfliteNode, *parts: Any) -> Any:
    return node.activated(
        call(aten.cat.default, list(parts), node.options.axis if node.options else 0)
    )


@converts("PACK")
def pack(node: TfliteNode, *parts: Any) -> Any:
    return call(aten.stack.default, list(parts), node.options.axis)


@converts("UNPACK", on_levels=True)
def unpack(node: TfliteNode, x: Any) -> Any:
    return call(aten.unbind.int, x, node.options.axis % x.ndim)


@converts("SPLIT")
def split(node: TfliteNode, axis: Any, x: Any) -> Any:
    dim = _one(axis) % x.ndim
    return call(aten.split.Tensor, x, x.shape[dim] // node.options.numSplits, dim)


@converts("SPLIT_V", on_levels=True)
def split_by_sizes(node: TfliteNode, x: Any, sizes: Any, axis: Any) -> Any:
    dim, given = _one(axis) % x.ndim, integers(sizes)
    lengths = [x.shape[dim] - sum(given) - 1 if n == -1 else n for n in given]
    return call(aten.split_with_sizes.default, x, lengths, dim)


@converts("SLICE", on_levels=True)
def slice_(node: TfliteNode, x: Any, begin: Any, size: Any) -> Any:
    for dim, (start, count) in enumerate(zip(integers(begin), integers(size), strict=True)):
        x = call(aten.narrow.default, x, dim, start, x.shape[dim] - start if count < 0 else count)
    return x


@converts("STRIDED_SLICE", on_levels=True)
def strided_slice(node: TfliteNode, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    options, dim, shape = node.options, 0, list[int]()
    entries = list(zip(integers(begin), integers(end), integers(strides), strict=True))
    for place, (start, stop, step) in enumerate(entries):
        bit = 1 << place
        if options.ellipsisMask & bit:
            later = sum(not options.newAxisMask >> n & 1 for n in range(place + 1, len(entries)))
            shape, dim = [*shape, *x.shape[dim : x.ndim - later]], x.ndim - later
        elif options.newAxisMask & bit:
            shape.append(1)
        else:
            stop = None if options.endMask & bit else stop + start * options.offset
            chosen = range(x.shape[dim])[None if options.beginMask & bit else start : stop : step]
            if options.shrinkAxisMask & bit:
                first = 0 if options.beginMask & bit else start % x.shape[dim]
                chosen = range(first, first + 1)
            else:
                shape.append(len(chosen))
            if chosen.step > 0:
                x = call(aten.slice.Tensor, x, dim, chosen.start, chosen.stop, chosen.step)
            else:
                x = call(aten.index_select.default, x, dim, torch.tensor(chosen))
            dim += 1
    return (
        x.reshape(*shape, *x.shape[dim:])
        if shape or dim < x.ndim
        else call(aten.reshape.default, x, [])
    )


@converts("DYNAMIC_UPDATE_SLICE")
def update_slice(node: TfliteNode, x: Any, update: Any, begin: Any) -> Any:
    axes = zip(integers(begin), x.shape, update.shape, strict=True)
    starts, blocks = [min(max(start, 0), size - count) for start, size, count in axes], [x]
    for dim, start in enumerate(starts[:-1]):
        blocks.append(call(aten.narrow.default, blocks[-1], dim, start, update.shape[dim]))
    for dim, start in reversed(list(enumerate(starts))):
        end = start + update.shape[dim]
        update = call(aten.slice_scatter.default, blocks[dim], update, dim, start, end)
    return update


@converts("PAD", "PADV2", on_levels=True)
def pad(node: TfliteNode, x: Any, widths: Any, value: Any = None) -> Any:
    fill = 0 if value is None else _one(value)
    return call(aten.pad.default, x, _innermost_first(integers(widths)), "constant", fill)


@converts("MIRROR_PAD", on_levels=True)
def mirror_pad(node: TfliteNode, x: Any, widths: Any) -> Any:
    # The edge itself is repeated in symmetric mode, and not in reflect mode.
    skip = int(not (node.options and node.options.mode))
    for dim, (before, after) in enumerate(integers(widths)):
        if before or after:
            line, mirrored = torch.arange(x.shape[dim]), torch.arange(x.shape[dim]).flip(0)
            places = [line[skip : skip + before].flip(0), line, mirrored[skip : skip + after]]
            x = call(aten.index_select.default, x, dim, torch.cat(places))
    return x


@converts("REVERSE_V2", on_levels=True)
def reverse(node: TfliteNode, x: Any, axes: Any) -> Any:
    return call(aten.flip.default, x, integers(axes))


@converts("TILE", on_levels=True)
def tile(node: TfliteNode, x: Any, counts: Any) -> Any:
    return call(aten.repeat.default, x, integers(counts))


@converts("BROADCAST_TO", on_levels=True)
def broadcast_to(node: TfliteNode, x: Any, shape: Any) -> Any:
    return call(aten.expand.default, x, integers(shape))


@converts("GATHER", on_levels=True)
def gather(node: TfliteNode, x: Any, indices: Any) -> Any:
    dim = (node.options.axis if node.options else 0) % x.ndim
    if node.options and node.options.batchDims:
        return _gather_in_batches(x, indices, dim, node.options.batchDims % indices.ndim)
    rows = call(aten.index_select.default, x, dim, indices.reshape(-1))
    return call(aten.reshape.default, rows, [*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]])


def _gather_in_batches(x: Any, indices: Any, dim: int, batches: int) -> Any:
    """Joins the batches into one table, and offsets each batch's indices by where it starts."""
    count, length = math.prod(x.shape[:batches]), x.shape[dim]
    outer, inner = math.prod(x.shape[batches:dim]), math.prod(x.shape[dim + 1 :])
    rows = x.reshape(count, outer, length, inner).permute(0, 2, 1, 3).reshape(-1, outer * inner)
    starts = torch.arange(count, dtype=indices.dtype)[:, None] * length
    places = (indices.reshape(count, -1) + starts).reshape(-1)
    chosen = call(aten.index_select.default, rows, 0, places).reshape(count, -1, outer, inner)
    shape = *x.shape[:dim], *indices.shape[batches:], *x.shape[dim + 1 :]
    return chosen.permute(0, 2, 1, 3).reshape(*shape)


@converts("EMBEDDING_LOOKUP")
def embedding(node: TfliteNode, indices: Any, table: Any) -> Any:
    return call(aten.index_select.default, table, 0, indices)


@converts("GATHER_ND", on_levels=True)
def gather_nd(node: TfliteNode, x: Any, indices: Any) -> Any:
    rest = x.shape[indices.shape[-1] :]
    rows = call(aten.index_select.default, x.reshape(-1, *rest), 0, _flat(indices, x.shape))
    return call(aten.reshape.default, rows, [*indices.shape[:-1], *rest])


@converts("SCATTER_ND")
def scatter_nd(node: TfliteNode, indices: Any, updates: Any, shape: Any) -> Any:
    sizes = integers(shape)
    places, rest = _flat(indices, sizes), sizes[indices.shape[-1] :]
    if len(places.unique()) < len(places):
        raise NotConverted("it adds several updates into one place")
    sources = torch.full([math.prod(sizes) // math.prod(rest)], len(places))
    sources[places] = torch.arange(len(places))
    rows = call(aten.pad.default, updates.reshape(len(places), -1), [0, 0, 0, 1], "constant", 0)
    return call(aten.index_select.default, rows, 0, sources).reshape(*sizes)


@converts("DEPTH_TO_SPACE", on_levels=True)
def depth_to_space(node: TfliteNode, x: Any) -> Any:
    (batch, height, width, _), n = x.shape, node.options.blockSize
    blocks = x.reshape(batch, height, width, n, n, -1).permute(0, 1, 3, 2, 4, 5)
    return blocks.reshape(batch, height * n, width * n, -1)


@converts("SPACE_TO_DEPTH", on_levels=True)
def space_to_depth(node: TfliteNode, x: Any) -> Any:
    (batch, height, width, _), n = x.shape, node.options.blockSize
    blocks = x.reshape(batch, height // n, n, width // n, n, -1).permute(0, 1, 3, 2, 4, 5)
    return blocks.reshape(batch, height // n, width // n, -1)


@converts("SPACE_TO_BATCH_ND", on_levels=True)
def space_to_batch(node: TfliteNode, x: Any, block: Any, widths: Any) -> Any:
    sizes, rank = integers(block), len(block)
    x = call(aten.pad.default, x, _innermost_first([*integers(widths), [0, 0]]), "constant", 0)
    counts = [size // n for size, n in zip(x.shape[1:-1], sizes, strict=True)]
    blocks = x.reshape(x.shape[0], *itertools.chain(*zip(counts, sizes, strict=True)), -1)
    order = *range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), 2 * rank + 1
    return blocks.permute(*order).reshape(-1, *counts, x.shape[-1])


@converts("BATCH_TO_SPACE_ND", on_levels=True)
def batch_to_space(node: TfliteNode, x: Any, block: Any, crops: Any) -> Any:
    sizes, rank = integers(block), len(block)
    pairs = ((rank + 1 + axis, axis) for axis in range(rank))
    blocks = x.reshape(*sizes, -1, *x.shape[1:]).permute(rank, *itertools.chain(*pairs), -1)
    x = blocks.reshape(-1, *(a * b for a, b in zip(x.shape[1:-1], sizes, strict=True)), x.shape[-1])
    for dim, (before, after) in enumerate(integers(crops), 1):
        x = x.narrow(dim, before, x.shape[dim] - before - after)
    return x


@converts("SHAPE")
def shape_of(node: TfliteNode, x: Any) -> Any:
    return torch.tensor(x.shape, dtype=torch.int64)


@converts("RANK")
def rank_of(node: TfliteNode, x: Any) -> Any:
    return torch.tensor(x.ndim)


@converts("ZEROS_LIKE")
def zeros_like(node: TfliteNode, x: Any) -> Any:
    return torch.zeros(x.shape, dtype=x.dtype)


@converts("FILL")
def fill(node: TfliteNode, shape: Any, value: Any) -> Any:
    return call(aten.expand.default, value, integers(shape))


@converts("RANGE")
def range_(node: TfliteNode, start: Any, limit: Any, step: Any) -> Any:
    return torch.arange(_one(start), _one(limit), _one(step))


def _one(x: Any) -> Any:
    (number,) = integers(x.reshape(-1))
    return number


def _innermost_first(widths: list[list[int]]) -> list[int]:
    return [width for pair in reversed(widths) for width in pair]


def _flat(indices: Any, shape: Any) -> Tensor:
    """Converts N-D indices into flat indices over the leading axes."""
    if not isinstance(indices, Tensor):
        raise NotConverted("its indices are computed at run time")
    count = indices.shape[-1]
    strides = torch.tensor([math.prod(shape[axis + 1 : count]) for axis in range(count)])
    return (indices.reshape(-1, count) * strides).sum(1)
