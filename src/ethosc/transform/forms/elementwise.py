"""Forms of elementwise ops: shapes that are one full-width operation, and wide tables."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, INT16, INT32, Node, Requant, Shape
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms, legal, native
from ethosc.transform.shapes import divisors, grid, merge_runs, regroup
from ethosc.transform.simplify import LEVELS
from ethosc.transform.vela.restrictions import broadcasts_both_operands, rounds_product_twice
from ethosc.transform.words import Word


def _is_wide_table(node: Node) -> bool:
    return isinstance(node.op, ir.Table) and (node.inputs[0].dtype, node.dtype) == (INT8, INT16)


def _best_shape(node: Node, limits: Limits, deepest: int = 256) -> Shape:
    """Merges the axes that broadcast alike, then splits any that is too long."""
    patterns = list(zip(*([size > 1 for size in x.shape] for x in node.inputs), strict=True))
    shape = [size for size, _ in merge_runs(node.shape, patterns)] or [1]
    if len(shape) < 3 and shape[-1] > 1024:
        lanes = [d for d in divisors(shape[-1]) if d % limits.brick == 0 and d <= deepest]
        lanes = lanes or [d for d in divisors(shape[-1]) if 64 <= d <= limits.axis][:1]
        shape[-1:] = [shape[-1] // lanes[-1], lanes[-1]] if lanes else shape[-1:]
    if len(shape) == 2 and shape[0] > limits.axis:
        shape[:1] = grid(shape[0])
    return (1,) * (4 - len(shape)) + tuple(shape)


def _well_shaped(node: Node, limits: Limits) -> bool:
    shape = node.shape
    if isinstance(node.op, ir.Rescale) and node.op.out.per_channel:
        return True
    fits = 0 < len(shape) <= 4 and math.prod(shape[:-3]) == 1 and max(shape) <= limits.axis
    fills_lanes = fits and (shape[-1] >= limits.brick // 2 or shape[-1] == node.size)
    # A run of channels is read where it lies, and would have to be copied to take another shape.
    in_place = fits and all(
        x.match(ir.Slice) and x.shape == shape and x.inputs[0].shape[-1] > shape[-1]
        for x in node.inputs
    )
    return fills_lanes or (in_place and len(node.inputs) == 2) or shape == _best_shape(node, limits)


@legal(ir.Unary, ir.Binary)
def elementwise_is_legal(node: Node, limits: Limits) -> bool:
    if isinstance(node.op, ir.Sigmoid):
        # The built-in function follows a rescale, and Vela would drop one that changes nothing.
        return limits.built_in_sigmoid and not node.op.scaling.is_unit
    return not (
        _is_wide_table(node) or broadcasts_both_operands(node) or rounds_product_twice(node)
    )


@native(ir.Unary, ir.Binary)
def elementwise_is_native(node: Node, limits: Limits) -> bool:
    return elementwise_is_legal(node, limits) and _well_shaped(node, limits)


@forms(ir.Unary, ir.Binary)
def elementwise_forms(node: Node, limits: Limits) -> Iterator[Form]:
    if _is_wide_table(node):
        yield from _wide_table(node)
        return
    if isinstance(node.op, ir.Sigmoid) and not elementwise_is_legal(node, limits):
        yield "in words", partial(_sigmoid_in_words, node)
        return
    if broadcasts_both_operands(node):
        index = max((0, 1), key=lambda i: (not node.inputs[i].match(ir.Const), node.inputs[i].size))
        yield "repeated", partial(_repeated, node, index)
        return
    if not _well_shaped(node, limits):
        yield "merged", partial(_reshaped, node, _best_shape(node, limits))
        shallow = _best_shape(node, limits, limits.brick)
        if limits.chains and shallow != _best_shape(node, limits) and max(shallow) <= limits.axis:
            # The U85 reads in long bursts only where a block of its work is whole pixels.
            yield "one brick deep", partial(_reshaped, node, shallow)
        return
    if isinstance(node.op, ir.Rescale):
        yield from _rescale(node)
        return
    if isinstance(node.op, ir.Mul):
        yield from _product_by_weights(node)
    if isinstance(node.op, ir.Add):
        yield from _sum_by_bias(node)
    if node.shape[-1] < limits.brick and node.rank > 1 and len(node.inputs) == 2:
        for index, (x, other) in enumerate([node.inputs, node.inputs[::-1]]):
            thin = x.shape[-2:] == (node.shape[-2], 1) and other.shape[-2:] == node.shape[-2:]
            if thin and min(node.shape[-2:]) > 1 and x.size * node.shape[-1] * 8 <= node.size:
                yield "expanded", partial(_expanded, node, index)


def _rescale(node: Node[ir.Rescale]) -> Iterator[Form]:
    """Vela rescales with a 1x1 average pool, which is as slow as its copies."""
    op, x = node.op, node.inputs[0]
    if INT32 in (x.dtype, node.dtype) or op.out.per_channel or x.size < 32:
        return
    yield "product", lambda: ir.Mul((op.zero_point, 0), op.out)(x, ir.scalar(1, x))
    yield from _depthwise(x, np.ones(1, np.int8), op.zero_point, op.out)


def _product_by_weights(node: Node[ir.Mul]) -> Iterator[Form]:
    """A depthwise convolution writes a product with a constant in two thirds of the time."""
    for index, x in enumerate(node.inputs):
        factor = node.inputs[1 - index].match(ir.Const)
        if factor and x.shape == node.shape and factor.size == factor.shape[-1]:
            weights = factor.op.value.ravel().astype(np.int16) - node.op.zero_points[1 - index]
            if node.dtype is not INT32:
                yield from _depthwise(x, weights, node.op.zero_points[index], node.op.out)


def _sum_by_bias(node: Node[ir.Add]) -> Iterator[Form]:
    """If the gains are whole multiples of the constant's, that constant can be a bias."""
    (x, other), op = node.inputs, node.op
    weight = op.gains[0] / abs(op.gains[1])
    if not isinstance(other.op, ir.Const) or x.shape != node.shape or other.size != other.shape[-1]:
        return
    if x.dtype is not INT8 or node.dtype is INT32 or weight not in range(1, 256):
        return
    levels = other.op.value.ravel()
    bias = (levels.astype(np.int64) - op.zero_points[1]) * int(np.sign(op.gains[1]))
    out = Requant.of(op.out.scales * abs(op.gains[1]), op.out.zero_point, op.out.dtype)
    sums = (LEVELS[:, None].astype(np.int64) - op.zero_points[0]) * int(weight) + bias
    if np.array_equal(out(sums), op.evaluate(LEVELS[:, None], levels)):
        yield from _depthwise(x, np.array([weight], np.int16), op.zero_points[0], out, bias)


def _depthwise(
    x: Node, weights: np.ndarray, zero_point: int, out: Requant, offsets: np.ndarray | int = 0
) -> Iterator[Form]:
    """Multiplies by one weight or by one a channel, if enough pixels repay fetching them."""
    if x.dtype is INT8 and 1 < x.rank <= 4 and 1 < (channels := x.shape[-1]) <= x.size // 32:
        kernel = np.broadcast_to(weights, channels).reshape(-1, 1, 1, 1)
        bias = np.zeros(channels, np.int64) + offsets
        conv = ir.Conv(ir.Span(), ir.Span(), kernel, bias, channels, zero_point, out)
        pixels = ir.reshape(x, *[1] * (4 - x.rank), *x.shape)
        yield "depthwise", lambda: ir.reshape(conv(pixels), *x.shape)


def _reshaped(node: Node, shape: Shape) -> Node:
    operands = [ir.reshape(x, *regroup(x.shape, node.shape, shape) or ()) for x in node.inputs]
    return ir.reshape(node.op(*operands), *node.shape)


def _repeated(node: Node, index: int) -> Node:
    operands = list(node.inputs)
    for axis, size in reversed(list(enumerate(node.shape))):
        if operands[index].shape[axis] < size:
            operands[index] = ir.take(operands[index], axis, [0] * size)
    return node.op(*operands)


def _expanded(node: Node, index: int) -> Node:
    """A small operand is repeated along a thin last axis, which then merges with the one before."""
    operands = list(node.inputs)
    operands[index] = ir.take(operands[index], node.rank - 1, [0] * node.shape[-1])
    merged = [ir.reshape(x, *x.shape[:-2], -1) for x in operands]
    return ir.reshape(node.op(*merged), *node.shape)


def _wide_table(node: Node[ir.Table]) -> Iterator[Form]:
    """From int8 to int16."""
    x, entries = node.inputs[0], node.op.entries.astype(np.int32)
    if np.abs(np.diff(entries)).max() <= INT16.max:
        knots = np.pad(entries, (128, 129), mode="edge").astype(np.int16)
        yield "at knots", lambda: ir.Table(knots)(ir.Rescale(0, Requant.of(128, 0, INT16))(x))
    high, low = (ir.Table(half.astype(np.int8)) for half in (entries >> 8, (entries & 255) - 128))
    gains, step = ir.add_gains(256, 1, INT8)
    yield "by bytes", lambda: ir.Add(gains, (0, -128), Requant.of(step, 0, INT16))(high(x), low(x))


def _sigmoid_in_words(node: Node[ir.Sigmoid]) -> Node:
    """Its segments are too long for an int16 table, so it interpolates in int32."""
    op, bits = node.op, node.op.segment_bits
    scaled = Word(ir.Rescale(0, op.scaling)(*node.inputs))
    size = scaled.maximum(0 - scaled).minimum(op.largest)
    segment = (size - (1 << bits - 1)) >> bits
    index = segment.stored(INT8, INT8.min)
    start, rise = (
        Word.widened(ir.Table(entries.astype(np.int16))(index))
        for entries in (op.knots, np.diff(op.knots, append=op.knots[-1]))
    )
    height = start.times(1 << bits) + rise.times(size - segment.times(1 << bits))
    result = (height >> (8 if op.as_tanh else 10)).times(scaled.clipped(-1, 1))
    return result.stored(INT16, 0 if op.as_tanh else 1 << 14)
