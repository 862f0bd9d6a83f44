"""Forms of a transpose. The NPU reorders three axes at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import INT32, Node
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms, legal, native
from ethosc.transform.forms.take import MAX_PARTS
from ethosc.transform.shapes import divisors, grid, merge_transpose

MAX_SLICES = 16
MAX_BLOCK = 256
# Weaving takes more MACs for each element the more planes there are, and soon gains little.
MAX_PLANES, LANES = 16, 8


def _longest_axis(x: Node, limits: Limits) -> int:
    # An int32 element is moved as several narrower ones.
    return limits.axis // (4 if x.dtype is INT32 else 1)


@legal(ir.Transpose)
def transpose_is_legal(node: Node[ir.Transpose], limits: Limits) -> bool:
    (x,) = node.inputs
    return sum(size > 1 for size in x.shape) <= 3 and max(x.shape) <= _longest_axis(x, limits)


@native(ir.Transpose)
def transpose_is_native(node: Node[ir.Transpose], limits: Limits) -> bool:
    x, perm = node.inputs[0], node.op.perm
    moves = len(merge_transpose(x.shape, perm)[1]) > 1 and min(x.shape) > 1
    return moves and x.rank <= 3 and max(x.shape) <= _longest_axis(x, limits)


@forms(ir.Transpose)
def transpose_forms(node: Node[ir.Transpose], limits: Limits) -> Iterator[Form]:
    x = node.inputs[0]
    shape, perm = merge_transpose(x.shape, node.op.perm)
    if (shape, perm) != (x.shape, node.op.perm):
        yield "merged", lambda: ir.reshape(ir.transpose(ir.reshape(x, *shape), *perm), *node.shape)
        return
    longest = max(range(x.rank), key=shape.__getitem__)
    if x.rank > 3:
        if x.dtype is not INT32:
            yield from _pixels_apart(node)
        for side in 0, -1:
            yield f"two steps {side}", partial(_two_steps, node, side)
    elif shape[longest] > (size := _longest_axis(x, limits)):
        yield "pieces", partial(_in_pieces, node, longest, size)
    if x.rank == 2 and min(rows := grid(shape[longest])) > 3 and limits.transpose:
        split = ir.reshape(x, *ir.resized(shape, longest, *rows))
        order = (1, 2, 0) if longest else (2, 0, 1)
        yield "grid", lambda: ir.reshape(ir.transpose(split, *order), *node.shape)
    can_weave = x.dtype is not INT32 and x.size > MAX_BLOCK and not limits.transpose
    if can_weave and perm in ((1, 0), (0, 2, 1)):
        yield from _matrix_forms(node, limits)
    movable = [axis for axis in range(x.rank) if _sorted_without(perm, axis)]
    for axis in sorted(movable, key=shape.__getitem__)[:2]:
        if shape[axis] <= MAX_SLICES and axis < x.rank - 1 and perm[-1] == x.rank - 1:
            yield f"slices of axis {axis}", partial(_by_slices, node, axis)
            for lanes in _useful_lanes(node, axis, limits):
                yield f"{lanes} lanes of axis {axis}", partial(_by_lanes, node, axis, lanes)
    if perm[0] == 0 and x.size // shape[0] <= MAX_BLOCK and x.dtype is not INT32:
        places = np.arange(x.size // shape[0]).reshape(1, *shape[1:]).transpose(perm).ravel()
        lines = ir.reshape(x, shape[0], -1)
        yield "within rows", lambda: ir.reshape(ir.take(lines, 1, places), *node.shape)


def _picking(x: Node, weights: np.ndarray) -> Node:
    """A convolution whose weights, of 0 and 1, only choose."""
    unit = ir.Requant.unit(x.dtype, bits=ir.conv_multiplier_bits(x.dtype))
    window, bias = (ir.Span(weights.shape[1]), ir.Span()), np.zeros(len(weights), np.int64)
    return ir.Conv(*window, weights.astype(np.int8), bias, 1, 0, unit)(x)


def _woven(x: Node, lanes: int) -> Node:
    """A few planes become channels, with no scattered write: a kernel spans all the planes."""
    planes = x.shape[0]
    weights = np.eye(lanes * planes).reshape(-1, lanes, 1, planes).swapaxes(1, 3)
    return ir.reshape(_picking(ir.reshape(x, 1, planes, -1, lanes), weights), -1, planes)


def _unwoven(x: Node, lanes: int) -> Node:
    """A few channels become planes, each picked from several pixels at once."""
    planes = x.shape[1]
    weights = np.eye(lanes * planes)[:, None, None]
    pixels = ir.reshape(x, 1, 1, -1, lanes * planes)
    parts = [_picking(pixels, weights[plane::planes]) for plane in range(planes)]
    return ir.reshape(ir.concat(parts, 1), planes, -1)


def _matrix_forms(node: Node[ir.Transpose], limits: Limits) -> Iterator[Form]:
    """Ways to exchange the last two axes that write runs of elements, and never single ones."""
    (x,) = node.inputs
    *_, height, width = x.shape
    if x.rank == 2:
        lanes = _lanes_of(max(x.shape))
        if min(x.shape) <= MAX_PLANES and lanes > 2 and max(x.shape) <= lanes * limits.axis:
            yield "woven", partial(_woven if width > height else _unwoven, x, lanes)
        for band in LANES, MAX_PLANES:
            if band < height <= band * MAX_PARTS and LANES < width <= limits.axis:
                yield f"bands of {band}", partial(_by_bands, x, band)
    bands = [n for n in divisors(height) if 2 < n <= MAX_PLANES]
    if bands and (x.rank > 2 or height > MAX_PLANES):
        band = min(bands, key=lambda n: (n < LANES, abs(n - LANES)))
        lanes = _lanes_of(x.size // band)
        if lanes > 2 and x.size // band <= lanes * limits.axis:
            yield "woven bands", partial(_by_woven_bands, node, band, lanes)


def _lanes_of(length: int) -> int:
    return max(d for d in divisors(length) if d <= LANES)


def _by_bands(x: Node, band: int) -> Node:
    """A kernel that spans a band of rows writes those rows as a run of channels."""
    height, width = x.shape
    grey, parts = ir.reshape(x, 1, height, width, 1), []
    for start in range(0, height, band):
        count = min(band, height - start)
        parts.append(_picking(ir.narrow(grey, 1, start, count), np.eye(count)[..., None, None]))
    return ir.reshape(ir.concat(parts, 3), width, height)


def _by_woven_bands(node: Node[ir.Transpose], band: int, lanes: int) -> Node:
    """The rows of all bands are woven into runs at once, and then the runs are moved whole."""
    (x,) = node.inputs
    *_, height, width = x.shape
    planes = ir.transpose(ir.reshape(x, -1, band, width), 1, 0, 2)
    runs = ir.reshape(_woven(ir.reshape(planes, band, -1), lanes), -1, height // band, width, band)
    return ir.reshape(ir.transpose(runs, 0, 2, 1, 3), *node.shape)


def _useful_lanes(node: Node[ir.Transpose], axis: int, limits: Limits) -> list[int]:
    """How many short runs to move at once, so that they fill a good part of a brick."""
    x, place = node.inputs[0], node.op.perm.index(axis)
    if place > axis or x.dtype is INT32 or limits.transpose or x.size <= MAX_BLOCK:
        return []
    runs, length = math.prod(x.shape[place:axis]), math.prod(x.shape[axis + 1 :])
    return [n for n in divisors(runs) if n > 1 and LANES < n * length <= 3 * LANES][:2]


def _by_lanes(node: Node[ir.Transpose], axis: int, lanes: int) -> Node:
    """As `_by_slices`, but a convolution gathers several runs into each pixel that it writes."""
    x, before = node.inputs[0], math.prod(node.shape[: node.op.perm.index(axis)])
    _, count, inner = ir.around(x.shape, axis)
    depth = lanes * count * inner
    pixels, weights = ir.reshape(x, 1, before, -1, depth), np.eye(depth).reshape(lanes, count, -1)
    parts = [_picking(pixels, weights[:, i].reshape(-1, 1, 1, depth)) for i in range(count)]
    return ir.reshape(ir.concat(parts, 2), *node.shape)


def _sorted_without(perm: tuple[int, ...], axis: int) -> bool:
    rest = [other for other in perm if other != axis]
    return rest == sorted(rest)


def _pixels_apart(node: Node[ir.Transpose]) -> Iterator[Form]:
    """Sorts the last few axes apart from the rest, as a convolution can within each pixel.

    What is left moves longer runs. A pixel shuffle sorts first, and its inverse sorts last.
    """
    (x,), perm = node.inputs, node.op.perm
    for outer in range(1, x.rank - 1):
        first = (*range(outer), *sorted(range(outer, x.rank), key=perm.index))
        last = (*perm[:outer], *sorted(perm[outer:]))
        for name, shape, between in ("first", x.shape, first), ("last", node.shape, last):
            rest = tuple(map(between.index, perm))
            steps = (x.shape, between), (tuple(x.shape[axis] for axis in between), rest)
            ranks = [len(merge_transpose(*step)[1]) for step in steps]
            moving = ranks[1] if name == "first" else ranks[0]
            if math.prod(shape[outer:]) <= MAX_BLOCK and min(ranks) > 1 and moving < x.rank:
                yield f"pixels of axis {outer} {name}", partial(_through, x, between, rest)


def _through(x: Node, first: tuple[int, ...], second: tuple[int, ...]) -> Node:
    return ir.transpose(ir.transpose(x, *first), *second)


def _two_steps(node: Node[ir.Transpose], side: int) -> Node:
    """Brings two axes together that will end up neighbours, which leaves one axis fewer.

    Any rotation of the axes is a transpose of two merged ones, and so is a rotation of those
    before or after a fixed run. Two such rotations can put any axis after any other.
    """
    x, perm = node.inputs[0], list(node.op.perm)
    left, right = perm[:2] if side == 0 else perm[-2:]
    order = list(range(x.rank))
    steps = []
    if right < left:
        order = order[left:] + order[:left]
        steps.append(order)
    if (start := order.index(left) + 1) != (cut := order.index(right)):
        steps.append(order[:start] + order[cut:] + order[start:cut])
    current = list(range(x.rank))
    for order in [*steps, perm]:
        x, current = ir.transpose(x, *map(current.index, order)), order
    return x


def _in_pieces(node: Node[ir.Transpose], axis: int, size: int) -> Node:
    x = node.inputs[0]
    starts = range(0, x.shape[axis], size)
    parts = [node.op(ir.narrow(x, axis, i, min(size, x.shape[axis] - i))) for i in starts]
    return ir.concat(parts, node.op.perm.index(axis))


def _by_slices(node: Node[ir.Transpose], axis: int) -> Node:
    """One short axis moves: each of its positions is copied to its place."""
    x, place = node.inputs[0], node.op.perm.index(axis)
    outer, count, inner = ir.around(x.shape, axis)
    before, _, after = ir.around(node.shape, place)
    if place > axis:
        rows = ir.reshape(x, outer, count * (before // outer), after)
        parts = [ir.narrow(rows, 1, i * (before // outer), before // outer) for i in range(count)]
        return ir.reshape(ir.concat(parts, 2), *node.shape)
    rows = ir.reshape(x, before, math.prod(x.shape[place:axis]), count * inner)
    parts = [ir.narrow(rows, 2, i * inner, inner) for i in range(count)]
    return ir.reshape(ir.concat(parts, 1), *node.shape)
