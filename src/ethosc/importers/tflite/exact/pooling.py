"""Operators that average: pools, means, sums and bilinear resizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.graph.qparams import QParams
from ethosc.importers.tflite.exact.fixed_point import divided_by, to
from ethosc.importers.tflite.exact.layers import template
from ethosc.importers.tflite.exact.registry import Inexact, activated, constant, kernel
from ethosc.importers.tflite.node import TfliteNode
from ethosc.importers.tflite.operators.layers import each_axis, padding
from ethosc.ir import INT8, INT32, Node, Requant, Span
from ethosc.lower.rules.convolution import interleave
from ethosc.lower.rules.pooling import elements_inside
from ethosc.lower.value import Value
from ethosc.transform.words import Word

# The integer resize counts positions in so many parts of a pixel.
_UNIT = 1024
# Up to this, the weights of a resize fit those of a convolution.
_MAX_DIVISOR = 256


def _stored_zero(node: TfliteNode) -> int:
    """Pools and resizes work on levels as the file stores them. This one is stored as 0."""
    return INT8.min if node.out.dtype == "uint8" else 0


@kernel("MEAN", "SUM")
def mean_or_sum(node: TfliteNode, out: QParams, x: Value) -> Node:
    axes = tuple(sorted({axis % x.rank for axis in constant(node, 1).ravel().tolist()}))
    count, scaling = math.prod(x.shape[axis] for axis in axes), to(out, x.quant.scale)
    if count * x.quant.peak > INT32.max:
        raise Inexact
    if node.name == "MEAN":
        places = min(count.bit_length() - 1, 62 - scaling.shift[0])
        multiplier = (scaling.multiplier[0] << places) // count
        scaling = replace(scaling, multiplier=(multiplier,), shift=(scaling.shift[0] + places,))
    total = ir.Sum(axes, -count * x.quant.zero_point, scaling)(x.node)
    if node.options and node.options.keepDims:
        return total
    return ir.reshape(total, *(size for axis, size in enumerate(x.shape) if axis not in axes))


@kernel("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool(node: TfliteNode, out: QParams, x: Value) -> Node:
    options, sizes = node.options, x.shape[1:3]
    window, strides = [options.filterHeight, options.filterWidth], each_axis(options, "stride{}")
    totals = padding(node, sizes, window, strides)
    spans = [
        Span(k, s, 1, n // 2, n - n // 2) for k, s, n in zip(window, strides, totals, strict=True)
    ]
    counts, zero = elements_inside(sizes, spans), _stored_zero(node)
    is_global = counts.shape == (1, 1) and counts.item() == math.prod(sizes)
    if node.name == "MAX_POOL_2D":
        return activated(node, (ir.Max((1, 2)) if is_global else ir.MaxPool(*spans))(x.node), out)
    if int(counts.max()) * (x.dtype.max - zero + 1) > 1 << 29:
        raise Inexact
    if is_global:
        mean = ir.Sum((1, 2), -counts.item() * zero, divided_by(counts.item(), zero, out.dtype))
        return activated(node, mean(x.node), out)
    # Padding does not count, so the windows at each edge are a smaller pool of their own.
    rows = [
        ir.concat(
            [
                activated(
                    node,
                    _mean(block, np.ones((down.kernel, across.kernel), int), down, across, zero),
                    out,
                )
                for across, block in _runs(band, 2, spans[1])
            ],
            2,
        )
        for down, band in _runs(x.node, 1, spans[0])
    ]
    return ir.concat(rows, 1)


def _runs(x: Node, axis: int, span: Span) -> Iterator[tuple[Span, Node]]:
    """Each run of windows that lie wholly inside, and each other window cut to what is inside."""
    starts = np.arange(span.steps(x.shape[axis])) * span.stride - span.before
    ends = zip(starts.clip(0), np.minimum(starts + span.kernel, x.shape[axis]), strict=True)
    inner = [int(start) for start in starts if 0 <= start <= x.shape[axis] - span.kernel]
    for start, end in ends:
        if end - start < span.kernel:
            yield Span(int(end - start)), ir.narrow(x, axis, int(start), int(end - start))
        elif start == inner[0]:
            part = Span(span.kernel, span.stride)
            yield part, ir.narrow(x, axis, inner[0], part.reach(len(inner)))


def _mean(x: Node, weights: np.ndarray, rows: Span, columns: Span, zero: int) -> Node:
    """The weighted mean of each window, with halves rounded away from the level `zero`."""
    weights = weights // np.gcd.reduce(weights.ravel())
    channels, scaling = x.shape[3], divided_by(int(weights.sum()), zero, x.dtype)
    kernel = np.tile(weights[None, :, :, None], (channels, 1, 1, 1))
    source = Value(x, QParams(1.0, zero, x.dtype))
    whole = Requant.unit(INT32, bits=ir.conv_multiplier_bits(x.dtype))
    op = template(source, kernel, None, scaling if x.dtype is INT8 else whole)
    total = replace(op, rows=rows, columns=columns)(x)
    return total if x.dtype is INT8 else ir.Rescale(0, scaling)(total)


@dataclass(frozen=True)
class _Axis:
    """Along one axis, output i lies at (i * step + offset) / _UNIT in the input."""

    count: int
    step: int
    offset: int
    is_rounded: bool

    @classmethod
    def of(cls, options: Any, length: int, count: int) -> _Axis:
        fewer = int(bool(options and options.alignCorners) and count > 1)
        span, steps = _UNIT * (length - fewer), count - fewer
        step = (span + steps // 2) // steps
        offset = step // 2 - _UNIT // 2 if options and options.halfPixelCenters else 0
        return cls(count, step, offset, span % (2 * steps) > 0)

    @property
    def period(self) -> int:
        """After so many outputs, the same weights come again."""
        return _UNIT // math.gcd(self.step, _UNIT)

    def taps(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each output, the first of its two inputs, and their weights in the lowest terms."""
        first, weights = np.divmod(np.arange(count) * self.step + self.offset, _UNIT)
        return first, np.stack([_UNIT - weights, weights], 1) // math.gcd(
            self.step, self.offset, _UNIT
        )

    def reached(self) -> np.ndarray:
        """The inputs that whole periods of outputs read. Some lie beyond the edges."""
        first, weights = self.taps(self.count + -self.count % self.period)
        return np.arange(first[0], (first + (weights[:, 1] > 0)).max() + 1)

    def phases(self, x: Node, axis: int) -> Iterator[tuple[Node, np.ndarray, Span]]:
        """For each output of a period: what it reads of those inputs, its weights and its span."""
        starts, weights = self.taps(self.period)
        for start, taps in zip((starts - starts[0]).tolist(), weights, strict=True):
            span = Span(int(np.count_nonzero(taps)), self.period * self.step // _UNIT)
            length = span.reach(math.ceil(self.count / self.period))
            yield ir.narrow(x, axis, start, length), taps[taps > 0], span


@kernel("RESIZE_BILINEAR")
def resize_bilinear(node: TfliteNode, out: QParams, x: Value) -> Node:
    sizes, zero = constant(node, 1).ravel().tolist(), _stored_zero(node)
    if x.shape[1:3] == (1, 1):
        return ir.take(ir.take(x.node, 2, [0] * sizes[1]), 1, [0] * sizes[0])
    rows, columns = map(_Axis.of, [node.options] * 2, x.shape[1:3], sizes)
    weights = [axis.taps(axis.count)[1] for axis in (rows, columns)]
    divisor = int(weights[0][0].sum() * weights[1][0].sum())
    # For uint8, the kernel finds its weights in float, which agrees only if these are not rounded.
    is_rounded = zero and (rows.is_rounded or columns.is_rounded)
    if is_rounded or divisor * (x.dtype.max - zero + 1) > 1 << 29:
        raise Inexact
    if divisor <= _MAX_DIVISOR and rows.step and columns.step:
        return _by_phases(x.node, rows, columns, zero)
    total = Word(ir.Rescale(zero, Requant.unit(INT32))(x.node))
    total = _weighed(_weighed(total, 1, rows), 2, columns)
    return ir.Rescale(0, divided_by(divisor, zero, out.dtype))(total.node)


def _by_phases(x: Node, rows: _Axis, columns: _Axis, zero: int) -> Node:
    """The outputs that share their weights are one depthwise convolution."""
    for axis, each in (1, rows), (2, columns):
        x = ir.take(x, axis, each.reached().clip(0, x.shape[axis] - 1))
    lines = []
    for band, down, row_span in rows.phases(x, 1):
        parts = [
            _mean(block, np.outer(down, across), row_span, span, zero)
            for block, across, span in columns.phases(band, 2)
        ]
        lines.append(interleave(parts, 2))
    return ir.narrow(ir.narrow(interleave(lines, 1), 1, 0, rows.count), 2, 0, columns.count)


def _weighed(x: Word, axis: int, along: _Axis) -> Word:
    first, weights = along.taps(along.count)
    left, right = (
        Word(ir.take(x.node, axis, (first + side).clip(0, x.node.shape[axis] - 1))).times(
            Word(ir.Const(shares.astype(np.int32).reshape(ir.resized((1,) * 4, axis, -1)))())
        )
        for side, shares in enumerate(weights.T)
    )
    return left + right
