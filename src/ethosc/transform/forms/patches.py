"""Fills the input lanes of a convolution that reads very few channels.

The NPU multiplies eight channels of each tap at once, so a spectrogram or a grey image uses an
eighth of it. A small convolution first gathers a patch of pixels into the channels of one. The
layer itself then has fewer taps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.ir import Conv, Node, Span
from ethosc.target import Limits
from ethosc.transform.forms import windows
from ethosc.transform.forms.registry import Form, forms
from ethosc.transform.shapes import ceil_div

# In one step the NPU takes this many channels of this many taps. It writes a result in two steps.
LANES, TAPS, STEPS_TO_WRITE = 8, 4, 2


@forms(Conv)
def patch_forms(node: Node[Conv], limits: Limits) -> Iterator[Form]:
    if windows.is_ready(node, limits) and (result := from_patches(node)):
        yield "patches", lambda: result


def from_patches(node: Node[Conv]) -> Node[Conv] | None:
    """The same layer on gathered patches, if that takes fewer steps."""
    op = node.op
    is_thin = op.groups == 1 and 2 * op.weights.shape[3] <= LANES
    if not is_thin or op.rows.dilation * op.columns.dilation > 1 or not windows.is_exact(node):
        return None
    choices = (_in_two_steps(node, whole) for whole in ({1}, {2}, {1, 2}))
    fewer = {y: total for y in choices if (total := _steps(y) + _steps(y.inputs[0])) < _steps(node)}
    return min(fewer, key=fewer.__getitem__, default=None)


def _steps(node: Node[Conv]) -> int:
    outputs, rows, columns, inputs = node.op.weights.shape
    each = max(ceil_div(rows * columns, TAPS) * ceil_div(inputs, LANES), STEPS_TO_WRITE)
    return math.prod(node.shape[:3]) * ceil_div(outputs, LANES) * each


def _in_two_steps(node: Node[Conv], whole: set[int]) -> Node[Conv]:
    """A patch spans the `whole` kernel along those axes, and one stride along the other."""
    op, (x,) = node.op, node.inputs
    (down, rows), (across, columns) = (
        (op.span(axis), Span()) if axis in whole else _by_strides(node, axis)
        for axis in windows.AXES
    )
    outputs, height, width, inputs = op.weights.shape
    depth = down.kernel * across.kernel * inputs
    picks = np.eye(depth, dtype=np.int8).reshape(depth, down.kernel, across.kernel, inputs)
    unit = ir.Requant.unit(x.dtype, op.zero_point, ir.conv_multiplier_bits(x.dtype))
    patches = Conv(down, across, picks, np.zeros(depth, np.int64), 1, op.zero_point, unit)(x)
    spare = rows.kernel * down.kernel - height, columns.kernel * across.kernel - width
    weights = np.pad(op.weights, ((0, 0), (0, spare[0]), (0, spare[1]), (0, 0)))
    weights = weights.reshape(outputs, rows.kernel, down.kernel, columns.kernel, -1).swapaxes(2, 3)
    weights = weights.reshape(outputs, rows.kernel, columns.kernel, depth)
    return replace(op, rows=rows, columns=columns, weights=weights)(patches)


def _by_strides(node: Node[Conv], axis: int) -> tuple[Span, Span]:
    """A span that gathers each stride's positions, and the span over those that is left."""
    span, size = node.op.span(axis), node.inputs[0].shape[axis]
    before, rest = divmod(span.before, span.stride)
    gather = Span(span.stride, span.stride, 1, rest, -(size + rest) % span.stride)
    kernel = ceil_div(span.kernel, span.stride)
    after = node.shape[axis] + kernel - 1 - before - gather.steps(size)
    return gather, Span(kernel, 1, 1, before, after)
