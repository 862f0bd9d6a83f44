"""Forms of a fixed linear map along one axis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, Node, Resample, Span
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms
from ethosc.transform.forms.take import MAX_PARTS

MAX_PHASES = 32
# A map with no period takes an operation for each output, up to this many.
MAX_OUTPUTS = 256
BLOCK = 32
MAX_DENSE = 256


@forms(Resample)
def resample_forms(node: Node[Resample], limits: Limits) -> Iterator[Form]:
    op = node.op
    outputs, inputs = op.matrix.shape
    first, last = _support(op.matrix)
    inner = ir.around(node.shape, op.axis)[2]
    if inner > 1 and (last - first).max() < limits.conv_height and (phases := [*_phases_of(op)]):
        yield "phases", partial(_by_phases, node, phases)
    blocks = [np.arange(i, min(i + BLOCK, outputs)) for i in range(0, outputs, BLOCK)]
    banded = (
        sum((last[b].max() - first[b].min() + 1) * len(b) for b in blocks) < 0.6 * op.matrix.size
    )
    if not banded or inputs <= MAX_DENSE:
        yield "dense", partial(_in_blocks, node, [np.arange(outputs)])
    if banded and len(blocks) > 1:
        yield "banded", partial(_in_blocks, node, blocks)
    elif banded and inputs > MAX_DENSE:
        yield "dense", partial(_in_blocks, node, blocks)


def _support(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last input that each output reads."""
    used = matrix != 0
    return used.argmax(1), matrix.shape[1] - 1 - used[:, ::-1].argmax(1)


def _period(op: Resample, first: np.ndarray) -> tuple[int, int] | None:
    """(p, s) such that every p outputs, the same weights come again s inputs later."""
    outputs = len(op.matrix)
    for period in range(1, min(outputs - 1, MAX_PHASES) + 1):
        step = int(first[period] - first[0])
        if outputs % period or step <= 0:
            continue
        later, earlier = op.matrix[period:], op.matrix[:-period]
        same = np.array_equal(later[:, step:], earlier[:, :-step])
        whole = not later[:, :step].any() and not earlier[:, -step:].any()
        if same and whole and op.out == op.out.select(np.arange(outputs) % period):
            return period, step
    return (outputs, 1) if outputs <= MAX_OUTPUTS else None


def in_both_axes(node: Node[Resample]) -> Node | None:
    """A resize of the columns and then of the rows, or the reverse, as one depthwise convolution
    for each phase of the two. That is exact if the first rounds nothing."""
    inner = node.inputs[0].match(Resample)
    if not inner or not inner.op.out.is_unit or inner.op.out.zero_point != node.op.zero_point:
        return None
    (x,), (down, across) = inner.inputs, sorted((node.op, inner.op), key=lambda op: op.axis)
    largest = [int(np.abs(op.matrix, dtype=int).sum(1).max()) for op in (inner.op, node.op)]
    is_image = (down.axis, across.axis) == (x.rank - 3, x.rank - 2)
    saturates = largest[0] * 255 > inner.dtype.max
    if x.dtype is not INT8 or not is_image or saturates or node.op.out.per_channel:
        return None
    rows, columns = (list(_phases_of(op)) for op in (down, across))
    kernels = [np.outer(a.taps.astype(int), b.taps) for a in rows for b in columns]
    if not 0 < len(kernels) <= MAX_PARTS or max(np.abs(k).max() for k in kernels) > INT8.max:
        return None
    x, channels = ir.reshape(x, -1, *x.shape[-3:]), x.shape[-1]

    def phase(a: _Phase, b: _Phase) -> Node:
        kernel = np.outer(a.taps, b.taps).astype(np.int8)
        weights, bias = np.tile(kernel[..., None], (channels, 1, 1, 1)), np.zeros(channels, int)
        conv = ir.Conv(a.span, b.span, weights, bias, channels, inner.op.zero_point, node.op.out)
        return conv(b.read(a.read(x, 1), 2))

    lines = [ir.concat([phase(a, b) for b in columns], 3) for a in rows]
    return ir.reshape(ir.concat(lines, 2), *node.shape)


class _Phase(NamedTuple):
    """The outputs that lie a whole period apart. They share their taps."""

    first: int
    """The first input that they read."""
    taps: np.ndarray
    span: Span
    outputs: int

    def read(self, x: Node, axis: int) -> Node:
        return ir.narrow(x, axis, self.first, self.span.reach(self.outputs))


def _phases_of(op: Resample) -> Iterator[_Phase]:
    """None if there would be too many."""
    first, last = _support(op.matrix)
    period, step = _period(op, first) or (0, 0)
    for phase in range(period):
        taps = op.matrix[phase, first[phase] : last[phase] + 1]
        yield _Phase(first[phase], taps, Span(len(taps), step), len(op.matrix) // period)


def _by_phases(node: Node[Resample], phases: list[_Phase]) -> Node:
    """A depthwise convolution for each output of the first period, interleaved."""
    op, x = node.op, node.inputs[0]
    outer, length, inner = ir.around(x.shape, op.axis)
    channels = x.shape[-1] if x.shape[-1] > 1 and op.axis < x.rank - 1 else inner
    down_rows = channels < inner
    axis = 1 if down_rows else 2
    x = ir.reshape(x, *((outer, length, -1, channels) if down_rows else (1, outer, length, inner)))
    parts = []
    for index, phase in enumerate(phases):
        rows, columns = (phase.span, Span()) if down_rows else (Span(), phase.span)
        weights = np.tile(phase.taps.reshape(rows.kernel, -1, 1), (channels, 1, 1, 1))
        bias, out = np.zeros(channels, np.int64), op.out.select([index])
        conv = ir.Conv(rows, columns, weights, bias, channels, op.zero_point, out)
        parts.append(conv(phase.read(x, axis)))
    return ir.reshape(ir.concat(parts, axis + 1), *node.shape)


def _in_blocks(node: Node[Resample], blocks: list[np.ndarray]) -> Node:
    """With the axis as channels, each block of outputs is a convolution of the inputs it reads."""
    op, x = node.op, node.inputs[0]
    outer, length, inner = ir.around(x.shape, op.axis)
    if inner == 1 and x.rank == 4 and op.axis == 3:
        pixels = x
    else:
        columns = ir.transpose(ir.reshape(x, outer, length, inner), 0, 2, 1)
        pixels = ir.reshape(columns, 1, outer, inner, length)
    first, last = _support(op.matrix)
    conv, parts = ir.Conv.pointwise(op.matrix, op.zero_point, op.out), []
    for block in blocks:
        start, stop = (
            (first[block].min(), last[block].max() + 1) if len(blocks) > 1 else (0, length)
        )
        part = conv.select(block)
        part = replace(part, weights=part.weights[..., start:stop])
        parts.append(part(ir.narrow(pixels, 3, start, stop - start)))
    y = ir.reshape(ir.concat(parts, 3), outer, inner, -1)
    return ir.reshape(ir.transpose(y, 0, 2, 1), *node.shape)
