"""Adds as convolutions. The U55 takes three times as long to write a sum as a convolution."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, Node, Requant, Span
from ethosc.target import Limits
from ethosc.transform.rewrite import mapped
from ethosc.transform.simplify import LEVELS

# A smaller add does not repay the operation that copies an operand, nor the weights.
MIN_ELEMENTS, MIN_PIXELS = 2048, 32
# The most that `snap_gains` moves the smaller gain, as a share of the larger.
MAX_SNAP = 1 / 1000


@dataclass(frozen=True)
class ConvolvedAdd(ir.Add):
    """An add until its shape is settled. Then `convolve_adds` replaces it."""


def is_large_add(node: Node) -> bool:
    alike = all(
        (x.shape, x.dtype) == (node.shape, INT8) and not x.match(ir.Const) for x in node.inputs
    )
    return isinstance(node.op, ir.Add) and alike and node.size >= MIN_ELEMENTS


def _weights(op: ir.Add) -> tuple[int, int]:
    """The two int8 weights that are nearest to the gains in proportion."""
    small, large = sorted(map(abs, op.gains))
    ratio = Fraction(small / large).limit_denominator(INT8.max)
    first, second = (round(gain / large * ratio.denominator) for gain in op.gains)
    return first, second


def snap_gains(graph: ir.Graph) -> ir.Graph:
    """Gives large adds gains that int8 weights can match.

    This is not bit-exact: it moves a sum by at most a quarter of a step of its coarser operand.
    """

    def snapped(node: Node[ir.Add]) -> Node:
        op, weights = node.op, _weights(node.op)
        largest = max(map(abs, op.gains))
        first, second = (weight / max(map(abs, weights)) * largest for weight in weights)
        near = max(abs(first - op.gains[0]), abs(second - op.gains[1])) <= MAX_SNAP * largest
        if not near or not first * second or abs(first) == abs(second):
            return node
        return replace(op, gains=(first, second))(*node.inputs)

    adds = set(filter(is_large_add, graph.nodes))
    return mapped(graph, snapped, adds) if adds else graph


def adds_as_convolutions(graph: ir.Graph, largest: float) -> ir.Graph:
    """Marks the adds of at most `largest` elements."""
    plain = (node for node in graph.nodes if not node.match(ConvolvedAdd))
    adds = {node for node in plain if is_large_add(node) and node.size <= largest}
    return mapped(graph, partial(_as_kind, ConvolvedAdd), adds) if adds else graph


def convolve_adds(graph: ir.Graph, limits: Limits) -> ir.Graph:
    """Makes each marked add a convolution, if that changes no bit."""

    def convolved(node: Node[ir.Add]) -> Node:
        return _as_convolution(node, limits) or _as_kind(ir.Add, node)

    marked = {node for node in graph.nodes if node.match(ConvolvedAdd)}
    return mapped(graph, convolved, marked) if marked else graph


def _as_kind(kind: type[ir.Add], node: Node[ir.Add]) -> Node:
    return kind(node.op.gains, node.op.zero_points, node.op.out)(*node.inputs)


def _as_convolution(node: Node[ir.Add], limits: Limits) -> Node | None:
    """The operands' rows take turns in one tensor, and a depthwise kernel adds each pair."""
    op, weights = node.op, np.array(_weights(node.op))
    channels = node.shape[-1]
    fits = node.rank == 4 and node.shape[0] == 1 and 2 * max(node.shape) <= limits.axis
    if not fits or not is_large_add(node) or not 8 <= channels <= node.size / MIN_PIXELS:
        return None
    step = max(map(abs, op.gains)) / np.abs(weights).max()
    out = Requant.of(op.out.scales * step, op.out.zero_point, op.out.dtype)
    bias = -int(weights @ op.zero_points)
    a, b = LEVELS[:, None], LEVELS[None, :]
    if not np.array_equal(out(weights[0] * a + weights[1] * b + bias), op.evaluate(a, b)):
        return None
    kernel = np.tile(weights.astype(np.int8).reshape(1, 2, 1, 1), (channels, 1, 1, 1))
    rows = Span(2, stride=min(node.shape[1], 2))
    conv = ir.Conv(rows, Span(), kernel, np.full(channels, bias), channels, 0, out)
    return conv(ir.reshape(ir.concat(node.inputs, 2), 1, -1, *node.shape[2:]))
