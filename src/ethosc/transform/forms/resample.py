"""Forms of a fixed linear map along one axis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import Node, Resample, Span
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms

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
    if inner > 1 and (period := _period(op, first)) and (last - first).max() < limits.conv_height:
        yield "phases", partial(_phases, node, *period)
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


def _phases(node: Node[Resample], period: int, step: int) -> Node:
    """A depthwise convolution for each output of the first period, interleaved."""
    op, x = node.op, node.inputs[0]
    outer, length, inner = ir.around(x.shape, op.axis)
    channels = x.shape[-1] if x.shape[-1] > 1 and op.axis < x.rank - 1 else inner
    down_rows = channels < inner
    axis = 1 if down_rows else 2
    x = ir.reshape(x, *((outer, length, -1, channels) if down_rows else (1, outer, length, inner)))
    first, last = _support(op.matrix)
    parts = []
    for phase in range(period):
        taps = op.matrix[phase, first[phase] : last[phase] + 1]
        span = Span(len(taps), step)
        rows, columns = (span, Span()) if down_rows else (Span(), span)
        weights = np.tile(taps.reshape(1, rows.kernel, columns.kernel, 1), (channels, 1, 1, 1))
        bias, out = np.zeros(channels, np.int64), op.out.select([phase])
        source = ir.narrow(x, axis, first[phase], span.reach(len(op.matrix) // period))
        parts.append(ir.Conv(rows, columns, weights, bias, channels, op.zero_point, out)(source))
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
