"""Ops that move elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ethosc import ir
from ethosc.graph.model import aten, map_leaves
from ethosc.ir import Node
from ethosc.lower.arithmetic import convert
from ethosc.lower.registry import Context, lowers
from ethosc.lower.value import Value


@lowers(aten.clone.default)
def requantize(ctx: Context, x: Value, **_: Any) -> Value:
    return convert(x, ctx.out)


@lowers(aten.reshape.default)
def reshape(ctx: Context, x: Value, *_: Any) -> Value:
    return x.reshape(*ctx.shape)


@lowers(aten.permute.default)
def permute(ctx: Context, x: Value, dims: list[int]) -> Value:
    return x.moved(ir.transpose, *dims)


@lowers(aten.slice.Tensor)
def slice_(ctx: Context, x: Value, dim: int, start: int, end: int, step: int) -> Value:
    return x.moved(ir.take, dim % x.rank, np.arange(start, end, step))


@lowers(aten.cat.default)
def cat(ctx: Context, parts: list[Value | np.ndarray], dim: int) -> Value:
    quants = {x.quant if isinstance(x, Value) else None for x in parts}
    out = (quants.pop() if len(quants) == 1 else None) or ctx.out
    values = [convert(x, out) if isinstance(x, Value) else Value.constant(x, out) for x in parts]
    return Value(ir.concat([x.node for x in values], dim % len(ctx.shape)), out)


@lowers(aten.constant_pad_nd.default)
def pad(ctx: Context, x: Value, widths: list[int], value: float) -> Value:
    if value:
        x = convert(x, ctx.out)
    for index in range(len(widths) // 2):
        before, after = widths[2 * index : 2 * index + 2]
        x = x.moved(ir.pad, x.rank - 1 - index, before, after, int(x.quant.quantize(value)))
    return x


@lowers(
    aten.expand.default, aten.flip.default, aten.roll.default, aten.repeat.default,
    aten.tile.default, aten.repeat_interleave.self_int, aten.unfold.default,
    aten.unfold_copy.default, aten.diagonal.default, aten.diagonal_copy.default, aten.rot90.default,
    aten.pad.default,
    aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default,
    aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default,
)  # fmt: skip
def rearrange(ctx: Context, x: Value, *args: Any, **kwargs: Any) -> Value:
    # The op is run in PyTorch on the positions of x's elements, which shows where each one goes.
    args = map_leaves(lambda a: torch.from_numpy(a) if isinstance(a, np.ndarray) else a, args)
    # Resizing works out positions in the type of its input, so float32 is kept while it is exact.
    dtype = torch.float32 if x.node.size <= 2**24 else torch.float64
    positions = ctx.op(torch.arange(x.node.size, dtype=dtype).reshape(x.shape), *args, **kwargs)
    return x.moved(index_map, positions.long().numpy())


def index_map(x: Node, positions: np.ndarray) -> Node:
    """The tensor of x's elements at these flat positions, with one `Take` for each set of axes
    that move together."""
    shape = positions.shape
    x, positions = ir.reshape(x, *x.shape or (1,)), positions.reshape(shape or (1,))
    coordinates = np.unravel_index(positions, x.shape)
    groups: list[tuple[set[int], set[int]]] = []
    for source, coordinate in enumerate(coordinates):
        read = {source}
        moving = {a for a in range(positions.ndim) if np.any(coordinate != coordinate.take([0], a))}
        for group in [group for group in groups if group[1] & moving]:
            groups.remove(group)
            read, moving = read | group[0], moving | group[1]
        groups.append((read, moving))
    repeated = set(range(positions.ndim)).difference(*(targets for _, targets in groups))
    groups += [(set(), {axis}) for axis in sorted(repeated)]
    parts = [(sorted(sources), sorted(targets)) for sources, targets in groups]
    sizes = [[x.shape[axis] for axis in sources] for sources, _ in parts]
    y = ir.transpose(x, *(axis for sources, _ in parts for axis in sources))
    y = ir.reshape(y, *map(math.prod, sizes))
    chosen = []
    for (sources, targets), size in zip(parts, sizes, strict=True):
        line = tuple(slice(None) if axis in targets else 0 for axis in range(positions.ndim))
        flat = np.ravel_multi_index([coordinates[a][line] for a in sources], size) if sources else 0
        chosen.append(np.broadcast_to(flat, positions[line].shape).ravel())
    order = [axis for _, targets in parts for axis in targets]
    # What shrinks the tensor goes first. Repeats go last, when their place in memory is known.
    for axis in sorted(range(len(parts)), key=lambda a: (len(chosen[a]) / y.shape[a], -a)):
        y = ir.take(y, axis, chosen[axis]) if parts[axis][0] else y
    y = ir.reshape(y, *(1 if axis in repeated else positions.shape[axis] for axis in order))
    y = ir.transpose(y, *np.argsort(order))
    for axis in sorted(repeated, reverse=True):
        y = ir.take(y, axis, [0] * positions.shape[axis])
    return ir.reshape(y, *shape)
