"""Decides the memory order of every tensor, once, for the whole graph.

Transposes and reshapes in the model become changes of view. Most ops work on their input in
whatever order it is stored, so data moves only where an op cannot do without: a convolution needs
its channels innermost, and an output must be as the caller expects it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.ir import Node, Shape
from ethosc.transform.shapes import merge_transpose
from ethosc.transform.strides import Factor, Layout


@dataclass(frozen=True)
class View:
    """A tensor of the model, as a way of reading a node of the new graph."""

    base: Node
    layout: Layout

    @classmethod
    def of(cls, node: Node) -> View:
        return cls(node, Layout.contiguous(node.shape))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(factor.size for factor in axis) for axis in self.layout.axes)


class Relayouts:
    """Stores views in other orders, and remembers the copies it has made."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Node, Shape, tuple[int, ...]], Node] = {}

    def has(self, view: View, layout: Layout) -> bool:
        """Whether `stored` would move nothing."""
        if (move := view.layout.transpose_to(layout)) is None:
            return False
        shape, perm = merge_transpose(*move)
        free = len(perm) < 2 or view.base.match(ir.Const) is not None
        return free or (view.base, shape, perm) in self._copies

    def stored(self, view: View, layout: Layout, shape: Shape) -> Node:
        """A node of `shape` whose memory holds the view in `layout`."""
        if (move := view.layout.transpose_to(layout)) is None:
            return self.stored(View.of(self.contiguous(view)), layout, shape)
        sizes, perm = merge_transpose(*move)
        node = view.base
        if len(perm) > 1:
            key = node, sizes, perm
            if key not in self._copies:
                moved = ir.transpose(ir.reshape(node, *sizes), *perm)
                if const := moved.inputs[0].match(ir.Const):
                    moved = ir.Const(const.op.value.transpose(perm))()
                self._copies[key] = moved
            node = self._copies[key]
        return ir.reshape(node, *shape)

    def contiguous(self, view: View) -> Node:
        return self.stored(view, Layout.contiguous(view.shape), view.shape)


def lay_out(graph: ir.Graph) -> ir.Graph:
    memory, views = Relayouts(), {node: View.of(node) for node in graph.inputs}
    for node in graph.nodes:
        if node not in views:
            views[node] = _place(node.op, node, memory, *(views[x] for x in node.inputs))
            views[node].base.attribute(node.origin)
    outputs = (memory.contiguous(views[node]).attribute(node.origin) for node in graph.outputs)
    return ir.Graph(graph.inputs, tuple(outputs))


@functools.singledispatch
def _place(op: ir.Op, node: Node, memory: Relayouts, *inputs: View) -> View:
    return View.of(op(*map(memory.contiguous, inputs)))


@_place.register
def _transpose(op: ir.Transpose, node: Node, memory: Relayouts, x: View) -> View:
    return View(x.base, x.layout.permuted(op.perm))


@_place.register
def _reshape(op: ir.Reshape, node: Node, memory: Relayouts, x: View) -> View:
    if layout := x.layout.reshaped(op.shape):
        return View(x.base, layout)
    return View(memory.contiguous(x), Layout.contiguous(op.shape))


@_place.register
def _unary(op: ir.Unary, node: Node, memory: Relayouts, x: View) -> View:
    return View(op(x.base), x.layout)


def _sizes(layout: Layout, shape: Shape) -> Shape:
    """`layout`'s factors in memory order, as 1 for each axis along which `shape` is 1."""
    return tuple(factor.size if shape[axis] > 1 else 1 for axis, factor in layout.memory) or (1,)


def _cheapest(
    memory: Relayouts, choices: list[View], wanted: Callable[..., Any], *views: View
) -> View:
    """The choice whose layout moves the fewest elements. On a tie, inputs and constants yield."""

    def cost(choice: View) -> tuple[int, bool]:
        moved = [view for view in views if not memory.has(view, wanted(choice, view))]
        return sum(view.base.size for view in moved), not choice.base.inputs

    return min(choices, key=cost)


@_place.register
def _binary(op: ir.Binary, node: Node, memory: Relayouts, *operands: View) -> View:
    def wanted(lead: View, x: View) -> Layout:
        return lead.layout.without(axis for axis, size in enumerate(x.shape) if size == 1)

    whole = [x for x in operands if x.shape == node.shape]
    lead = _cheapest(memory, whole, wanted, *operands) if whole else View.of(node)
    if len(whole) == len(operands):
        shapes = [lead.base.shape] * len(operands)
    else:
        shapes = [_sizes(lead.layout, x.shape) for x in operands]
    stored = (memory.stored(x, wanted(lead, x), s) for x, s in zip(operands, shapes, strict=True))
    return View(op(*stored), lead.layout)


@_place.register
def _reduce(op: ir.Reduce, node: Node, memory: Relayouts, x: View) -> View:
    axes = tuple(i for i, (axis, _) in enumerate(x.layout.memory) if axis in op.axes)
    source = ir.reshape(x.base, *_sizes(x.layout, x.shape))
    return View(replace(op, axes=axes)(source), x.layout.without(op.axes))


def _along(memory: Relayouts, x: View, lead: Layout, axis: int, position: int) -> tuple[Node, int]:
    """`x` stored like `lead`, but with `axis` in one piece; and which axis of the node that is."""
    sizes = [factor.size for owner, factor in lead.memory if owner != axis]
    shape = (*sizes[:position], x.shape[axis], *sizes[position:])
    outer = math.prod(sizes[:position])
    # The shape that it already has is best, if that shows the axis: see transform.reshapes.
    layout, own = lead.with_axis(axis, x.shape[axis], position), x.base.shape
    if layout == x.layout:
        for index, size in enumerate(own):
            if (math.prod(own[:index]), size) == (outer, x.shape[axis]):
                return x.base, index
    return memory.stored(x, layout, shape), position


def _change_axis(memory: Relayouts, x: View, axis: int, make: Callable[[Node, int], Node]) -> View:
    position = x.layout.position(axis)
    source, index = _along(memory, x, x.layout, axis, position)
    result = make(source, index)
    return View(result, x.layout.with_axis(axis, result.shape[index], position))


def _select(memory: Relayouts, x: View, axis: int, indices: np.ndarray) -> View:
    """An axis whose factors are stored together, but out of order, is read where it lies."""
    factors = x.layout.axes[axis]
    unit = min((factor.stride for factor in factors), default=1)
    offsets = x.layout.offsets(axis) // unit
    if len(factors) > 1 and offsets.max() == len(offsets) - 1:
        x = View(x.base, x.layout.with_axis(axis, len(offsets), x.layout.position(axis)))
        indices = offsets[indices]
    return _change_axis(memory, x, axis, lambda source, index: ir.take(source, index, indices))


@_place.register
def _take(op: ir.Take, node: Node, memory: Relayouts, x: View) -> View:
    return _select(memory, x, op.axis, op.indices)


@_place.register
def _slice(op: ir.Slice, node: Node, memory: Relayouts, x: View) -> View:
    for axis, (start, size) in enumerate(zip(op.start, op.size, strict=True)):
        if size != x.shape[axis]:
            x = _select(memory, x, axis, np.arange(start, start + size))
    return x


@_place.register
def _pad(op: ir.Pad, node: Node, memory: Relayouts, x: View) -> View:
    for axis, (before, after) in enumerate(op.widths):
        if before or after:
            pad = functools.partial(ir.pad, before=before, after=after, value=op.value)
            x = _change_axis(memory, x, axis, pad)
    return x


@_place.register
def _resample(op: ir.Resample, node: Node, memory: Relayouts, x: View) -> View:
    return _change_axis(memory, x, op.axis, lambda source, axis: replace(op, axis=axis)(source))


@_place.register
def _concat(op: ir.Concat, node: Node, memory: Relayouts, *parts: View) -> View:
    def wanted(lead: View, x: View) -> Layout:
        return lead.layout.with_axis(op.axis, x.shape[op.axis], lead.layout.position(op.axis))

    distinct = {(x.layout, not x.base.inputs): x for x in parts}.values()
    lead = _cheapest(memory, sorted(distinct, key=lambda x: -x.base.size)[:4], wanted, *parts)
    position = lead.layout.position(op.axis)
    source, index = _along(memory, lead, lead.layout, op.axis, position)
    stored = [
        memory.stored(x, wanted(lead, x), ir.resized(source.shape, index, x.shape[op.axis]))
        for x in parts
    ]
    layout = lead.layout.with_axis(op.axis, node.shape[op.axis], position)
    return View(ir.concat(stored, index), layout)


@_place.register
def _window(op: ir.Window, node: Node, memory: Relayouts, x: View) -> View:
    """A pointwise op takes its pixels in any order, and a dense one its channels."""
    channels = [pair for pair in x.layout.memory if pair[0] == 3]
    any_channels = isinstance(op, ir.Conv) and op.groups == 1
    order, shape = x.layout, x.shape
    pixels = [pair for pair in order.memory if pair[0] != 3]
    if op.rows == op.columns == ir.Span():
        sizes = [factor.size for _, factor in pixels]
        shape = (1, math.prod(sizes[:-1]), math.prod(sizes[-1:]), x.shape[3])
        if x.base.rank == 4 and x.base.shape[3] == x.shape[3]:
            shape = x.base.shape
    elif gaps := _interleaving(op, pixels):
        for axis, gap in gaps.items():
            op = op.with_span(axis, _dilated(op.span(axis), gap))
        shape = (shape[0] // (gaps[1] * gaps[2]), shape[1] * gaps[1], shape[2] * gaps[2], shape[3])
    else:
        order = Layout((*Layout.contiguous(x.shape).axes[:3], x.layout.axes[3]))
        pixels = [pair for pair in order.memory if pair[0] != 3]
    layout = order.packed(pixels + (channels if any_channels else [(3, f) for f in order.axes[3]]))
    if isinstance(op, ir.Conv) and len(layout.axes[3]) > 1:
        op = replace(op, weights=op.weights[..., np.argsort(layout.offsets(3))])
    result = layout.with_axis(3, node.shape[3], len(layout.without([3]).memory))
    for axis in 1, 2:
        if node.shape[axis] != x.shape[axis]:
            result = result.with_axis(axis, node.shape[axis], result.position(axis))
    return View(op(memory.stored(x, layout, shape)), result)


def _interleaving(op: ir.Window, pixels: list[tuple[int, Factor]]) -> dict[int, int] | None:
    """How many items of the batch take turns in memory along the rows, and along the columns.

    A window over such items is one dilated window over the tensor as it is stored. This undoes
    SPACE_TO_BATCH and BATCH_TO_SPACE, which converters put around a dilated convolution.
    """
    gaps, axes = {0: 1, 1: 1, 2: 1}, [0]
    for axis, factor in pixels:
        if axis:
            axes.append(axis)
        else:
            gaps[axes[-1]] *= factor.size
    del gaps[0]
    in_order = axes == sorted(set(axes))
    # An axis of one element has no place in memory, so padding must not make it longer.
    stays_flat = all(axis in axes or op.span(axis).steps(1) == 1 for axis in gaps)
    unstrided = all(op.span(axis).stride == 1 for axis, gap in gaps.items() if gap > 1)
    return gaps if max(gaps.values()) > 1 and in_order and stays_flat and unstrided else None


def _dilated(span: ir.Span, gap: int) -> ir.Span:
    return replace(
        span, dilation=span.dilation * gap, before=span.before * gap, after=span.after * gap
    )
