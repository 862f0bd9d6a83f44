"""Finds the channels that have one value whatever the input, by interval arithmetic."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, INT32, Node
from ethosc.transform.channels.wiring import is_dense
from ethosc.transform.rewrite import rewired
from ethosc.transform.simplify import always_reads_input

Bounds = np.ndarray
"""Two rows: the least and the greatest level at each position of a tensor's last axis."""


def fold_constant_channels(graph: ir.Graph) -> ir.Graph:
    """A dense convolution takes such channels into its bias, and gives them zero weights.

    A vector that has only such channels becomes a constant.
    """
    bounds: dict[Node, Bounds] = {}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        known = _bounds(node.op, node, *(bounds[x] for x in node.inputs)) if node.rank else None
        bounds[node] = low, high = _any_level(node) if known is None else known.astype(np.int64)
        new[node] = rewired(node, new)
        if is_dense(node) and (op := _folded(node.op, bounds[node.inputs[0]])):
            new[node] = op(*new[node].inputs).attribute(node.origin)
        is_vector = node.inputs and node.size == len(low)
        if is_vector and np.array_equal(low, high):
            new[node] = ir.Const(low.astype(node.dtype.numpy).reshape(node.shape))()
    result = ir.Graph(graph.inputs, tuple(new[node] for node in graph.outputs))
    # An NPU program must compute something.
    return result if any(result.uses[x] for x in result.inputs) else graph


def _is_padded(op: ir.Window) -> bool:
    return any((op.rows.before, op.rows.after, op.columns.before, op.columns.after))


def _folded(op: ir.Conv, x: Bounds) -> ir.Conv | None:
    levels = x[0] - op.zero_point
    # Padding stands for the zero point, so a channel at another level adds less at the edges.
    constant = (x[0] == x[1]) & ((levels == 0) | (not _is_padded(op)))
    if not op.weights[..., constant].any():
        return None
    bias = op.bias + op.weights[..., constant].sum((1, 2), np.int64) @ levels[constant]
    if np.abs(bias).max() > INT32.max:
        return None
    return replace(op, weights=op.weights * ~constant, bias=bias)


def _any_level(node: Node) -> Bounds:
    return np.broadcast_to([[node.dtype.min], [node.dtype.max]], (2, *(node.shape[-1:] or (1,))))


@functools.singledispatch
def _bounds(op: ir.Op, node: Node, *operands: Bounds) -> Bounds | None:
    """None if nothing is known."""
    return None


@_bounds.register
def _constant(op: ir.Const, node: Node) -> Bounds:
    rows = op.value.reshape(-1, node.shape[-1])
    return np.stack([rows.min(0), rows.max(0)])


@_bounds.register
def _reshape(op: ir.Reshape, node: Node, x: Bounds) -> Bounds | None:
    return x if node.shape[-1] == x.shape[1] else None


@_bounds.register
def _slice(op: ir.Slice, node: Node, x: Bounds) -> Bounds:
    return x[:, op.start[-1] :][:, : node.shape[-1]]


@_bounds.register
def _concat(op: ir.Concat, node: Node, *parts: Bounds) -> Bounds | None:
    return np.concatenate(parts, 1) if op.axis == node.rank - 1 else None


@_bounds.register
def _max_pool(op: ir.MaxPool, node: Node, x: Bounds) -> Bounds | None:
    return x if always_reads_input(op) else None


@_bounds.register(ir.Clamp)
@_bounds.register(ir.Rescale)
def _never_falling(op: ir.Unary, node: Node, x: Bounds) -> Bounds:
    return op.evaluate(x)


@_bounds.register
def _table(op: ir.Table, node: Node, x: Bounds) -> Bounds | None:
    if node.inputs[0].dtype is not INT8:
        return None
    ranges, which = np.unique((x[0] + 128) * 256 + x[1] + 128, return_inverse=True)
    entries = [op.entries[low : high + 1] for low, high in zip(*divmod(ranges, 256), strict=True)]
    return np.array([(part.min(), part.max()) for part in entries])[which].T


@_bounds.register
def _add(op: ir.Add, node: Node, a: Bounds, b: Bounds) -> Bounds | None:
    if node.inputs[0].dtype is INT32:
        return None
    return op.evaluate(a, b if op.gains[1] > 0 else b[::-1])


@_bounds.register
def _sum(op: ir.Sum, node: Node, x: Bounds) -> Bounds | None:
    if node.rank - 1 in op.axes or node.inputs[0].dtype is INT32:
        return None
    return op.out(np.clip(x * (node.inputs[0].size // node.size) + op.offset, INT32.min, INT32.max))


@_bounds.register
def _conv(op: ir.Conv, node: Node, x: Bounds) -> Bounds:
    low, high = x - op.zero_point
    if _is_padded(op):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    shape = op.groups, -1, op.weights.shape[3]
    total = op.weights.sum((1, 2), np.int32).reshape(shape)
    rising = np.maximum(op.weights, 0).sum((1, 2), np.int32).reshape(shape)
    low, high = (end.reshape(op.groups, -1, 1).astype(float) for end in (low, high))
    spread = rising @ (high - low)
    sums = np.stack([total @ high - spread, total @ low + spread]).reshape(2, -1) + op.bias
    if node.inputs[0].dtype is INT8:
        sums = np.clip(sums, INT32.min, INT32.max)
    return op.out(sums.astype(np.int64))
