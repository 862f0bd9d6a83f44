"""Rewrites that never cost cycles, whatever the layout and the chip."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, Node
from ethosc.transform.rewrite import Rules, Uses
from ethosc.transform.shapes import FEW_SLICES, count_runs
from ethosc.transform.vela.folding import rescale_each_part

simplify = Rules()
LEVELS = np.arange(-128, 128, dtype=np.int8)
MAX_PICKING_WEIGHTS = 1 << 17
# A smaller op does not repay being split in two.
MIN_SPLIT_ELEMENTS = 2048


@simplify.rule(ir.Op)
def fold_constants(node: Node, uses: Uses) -> Node | None:
    if not node.inputs or not all(x.match(ir.Const) for x in node.inputs):
        return None
    return ir.Const(np.asarray(node.op.evaluate(*(x.op.evaluate() for x in node.inputs))))()


@simplify.rule(ir.Reshape)
def merge_reshapes(node: Node[ir.Reshape], uses: Uses) -> Node | None:
    x = node.inputs[0]
    return ir.reshape(x, *node.shape) if x.match(ir.Reshape) or x.shape == node.shape else None


@simplify.rule(ir.Transpose)
def merge_transposes(node: Node[ir.Transpose], uses: Uses) -> Node | None:
    """transpose(transpose(x, p), q) -> transpose(x, p[q])"""
    if inner := node.inputs[0].match(ir.Transpose):
        return ir.transpose(inner.inputs[0], *(inner.op.perm[axis] for axis in node.op.perm))
    return None


@simplify.rule(ir.Slice)
def shorten_slice(node: Node[ir.Slice], uses: Uses) -> Node | None:
    """A slice of everything, of another slice, or from within one part of a concatenation."""
    x, start = node.inputs[0], node.op.start
    if x.shape == node.shape:
        return x
    if inner := x.match(ir.Slice):
        starts = tuple(a + b for a, b in zip(start, inner.op.start, strict=True))
        return ir.Slice(starts, node.shape)(inner.inputs[0])
    if joined := x.match(ir.Concat):
        axis = joined.op.axis
        offset = start[axis]
        for part in joined.inputs:
            if 0 <= offset <= part.shape[axis] - node.shape[axis]:
                return ir.Slice(ir.resized(start, axis, offset), node.shape)(part)
            offset -= part.shape[axis]
    return None


@simplify.rule(ir.Concat)
def shorten_concat(node: Node[ir.Concat], uses: Uses) -> Node | None:
    """Splices in nested concatenations, and joins slices that were neighbours."""
    axis = node.op.axis
    nested = (x.inputs if x.op == node.op and uses(x) == 1 else [x] for x in node.inputs)
    parts: list[Node] = []
    for part in itertools.chain.from_iterable(nested):
        left, right = parts[-1].match(ir.Slice) if parts else None, part.match(ir.Slice)
        if left and right and left.inputs == right.inputs:
            start, size = left.op.start, left.shape[axis]
            if right.op.start == ir.resized(start, axis, start[axis] + size):
                shape = ir.resized(left.shape, axis, size + right.shape[axis])
                parts[-1] = ir.Slice(start, shape)(*left.inputs)
                continue
        parts.append(part)
    return None if tuple(parts) == node.inputs else ir.concat(parts, axis)


@simplify.rule(ir.Take)
def merge_takes(node: Node[ir.Take], uses: Uses) -> Node | None:
    inner = node.inputs[0].match(ir.Take)
    if inner and inner.op.axis == node.op.axis:
        return ir.take(inner.inputs[0], node.op.axis, inner.op.indices[node.op.indices])
    return None


@simplify.rule(ir.Pad)
def merge_pads(node: Node[ir.Pad], uses: Uses) -> Node | None:
    inner = node.inputs[0].match(ir.Pad)
    if not inner or inner.op.value != node.op.value or uses(inner) > 1:
        return None
    pairs = zip(inner.op.widths, node.op.widths, strict=True)
    return ir.Pad(tuple((a + c, b + d) for (a, b), (c, d) in pairs), node.op.value)(*inner.inputs)


@simplify.rule(ir.Rescale)
def drop_unit_rescale(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    x, op = node.inputs[0], node.op
    unchanged = op.out.is_unit and (x.dtype, op.zero_point) == (node.dtype, op.out.zero_point)
    return x if unchanged else None


# This one also frees each part to take the rescale itself, so it runs before legalizing too.
simplify.rule(ir.Rescale)(rescale_each_part)


@simplify.rule(ir.Clamp)
def shorten_clamp(node: Node[ir.Clamp], uses: Uses) -> Node | None:
    x, op = node.inputs[0], node.op
    if (op.low, op.high) == (x.dtype.min, x.dtype.max):
        return x
    if inner := x.match(ir.Clamp):
        low, high = op.evaluate(np.array([inner.op.low, inner.op.high])).tolist()
        return ir.Clamp(low, high)(*inner.inputs)
    return None


@simplify.rule(ir.Table)
def table_as_clamp(node: Node[ir.Table], uses: Uses) -> Node | None:
    low, high = int(node.op.entries.min()), int(node.op.entries.max())
    if node.dtype is INT8 and np.array_equal(node.op.entries, np.clip(LEVELS, low, high)):
        return ir.Clamp(low, high)(*node.inputs)
    return None


@simplify.rule(ir.Table, ir.Clamp, ir.Rescale)
def compose_tables(node: Node, uses: Uses) -> Node | None:
    """An int8 table absorbs its unary neighbours: an NPU operation takes only one of them free."""
    inner = node.inputs[0]
    if not isinstance(inner.op, ir.Unary) or not (inner.match(ir.Table) or node.match(ir.Table)):
        return None
    if any(isinstance(n.op, ir.Rescale) and n.op.out.per_channel for n in (inner, node)):
        return None
    if inner.inputs[0].dtype is not INT8 or node.dtype is ir.INT32 or uses(inner) > 1:
        return None
    # A table from int8 to int16 is slower than a rescale, and may itself have become one.
    if node.dtype is not INT8 and any(x.match(ir.Rescale) for x in (node, inner)):
        return None
    return ir.Table(node.op.evaluate(inner.op.evaluate(LEVELS)))(*inner.inputs)


absorb = Rules(simplify)
"""Also folds ops into convolutions. This comes before legalizing, which may take them out again."""


@absorb.rule(ir.Conv)
def pad_within_conv(node: Node[ir.Conv], uses: Uses) -> Node | None:
    """conv(pad(x)) -> conv(x), if the pad is the convolution's zero."""
    padded, op = node.inputs[0].match(ir.Pad), node.op
    if not padded or padded.op.value != op.zero_point:
        return None
    batch, *pixels, channels = padded.op.widths
    if any(batch + channels):
        return None
    for axis, (before, after) in enumerate(pixels, 1):
        span = op.span(axis)
        op = op.with_span(
            axis, replace(span, before=span.before + before, after=span.after + after)
        )
    return op(*padded.inputs)


@absorb.rule(ir.Slice)
def crop_within_window(node: Node[ir.Slice], uses: Uses) -> Node | None:
    """slice(window(x)) -> window(x) with less padding, if that is all that the slice undoes."""
    (y,) = node.inputs
    activation = y if isinstance(y.op, ir.Clamp | ir.Table) and uses(y) == 1 else None
    window = (y.inputs[0] if activation else y).match(ir.Window)
    if not window or uses(window) > 1 or node.shape[::3] != window.shape[::3]:
        return None
    op, (x,) = window.op, window.inputs
    for axis in 1, 2:
        span = op.span(axis)
        before = span.before - node.op.start[axis] * span.stride
        after = span.after - (y.shape[axis] - node.op.start[axis] - node.shape[axis]) * span.stride
        if min(before, after) < 0:
            return None
        op = op.with_span(axis, replace(span, before=before, after=after))
    result = op(x).attribute(window.origin)
    return activation.op(result).attribute(activation.origin) if activation else result


@absorb.rule(ir.Transpose)
def pad_after_transpose(node: Node[ir.Transpose], uses: Uses) -> Node | None:
    """Moves a pad toward the convolution that may absorb it."""
    padded = node.inputs[0].match(ir.Pad)
    if not padded or uses(padded) > 1:
        return None
    widths = tuple(padded.op.widths[axis] for axis in node.op.perm)
    return ir.Pad(widths, padded.op.value)(node.op(*padded.inputs))


@absorb.rule(ir.Reshape)
def pad_after_unsqueeze(node: Node[ir.Reshape], uses: Uses) -> Node | None:
    padded = node.inputs[0].match(ir.Pad)
    if not padded or uses(padded) > 1:
        return None
    axes = [(n, w) for n, w in zip(padded.shape, padded.op.widths, strict=True) if n > 1]
    if [n for n, _ in axes] != [n for n in node.shape if n > 1]:
        return None
    widths = tuple(axes.pop(0)[1] if n > 1 else (0, 0) for n in node.shape)
    shape = (n - sum(w) for n, w in zip(node.shape, widths, strict=True))
    return ir.Pad(widths, padded.op.value)(ir.reshape(padded.inputs[0], *shape))


@absorb.rule(ir.Conv)
def take_within_conv(node: Node[ir.Conv], uses: Uses) -> Node | None:
    """conv(take(x, channels)) -> conv(x), with the weights moved to those channels."""
    taken, op = node.inputs[0].match(ir.Take), node.op
    if not taken or taken.op.axis != 3 or op.groups > 1:
        return None
    x, channels = taken.inputs[0], taken.op.indices
    if len(set(channels.tolist())) < len(channels) or x.shape[3] > 2 * len(channels):
        return None
    weights = np.zeros((*op.weights.shape[:3], x.shape[3]), op.weights.dtype)
    weights[..., channels] = op.weights
    return replace(op, weights=weights)(x)


@absorb.rule(ir.Rescale)
def rescale_while_picking(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """Scattered channels are best picked by a convolution, which can then rescale them too."""
    taken = node.inputs[0].match(ir.Take)
    if not taken or uses(taken) > 1 or (taken.rank, taken.op.axis, taken.dtype) != (4, 3, INT8):
        return None
    x, channels = taken.inputs[0], taken.op.indices
    if count_runs(channels) <= FEW_SLICES or x.shape[3] * len(channels) > MAX_PICKING_WEIGHTS:
        return None
    matrix = channels[:, None] == np.arange(x.shape[3])
    return ir.Conv.pointwise(matrix, node.op.zero_point, node.op.out)(x)


@absorb.rule(ir.Add)
def add_only_real_channels(node: Node[ir.Add], uses: Uses) -> Node | None:
    """A residual that is padded to more channels adds a constant to those. That is a table."""
    for index, x in enumerate(node.inputs):
        padded, other = x.match(ir.Pad), node.inputs[1 - index]
        if not padded or uses(x) > 1 or x.shape != other.shape or not x.dtype is node.dtype is INT8:
            continue
        *pixels, (before, after) = padded.op.widths
        if np.any(pixels) or before or x.size < MIN_SPLIT_ELEMENTS:
            continue
        (real,), axis, order = padded.inputs, x.rank - 1, 1 - 2 * index
        count, level = real.shape[axis], np.full(1, padded.op.value, np.int8)
        table = ir.Table(node.op.evaluate(*(level, LEVELS)[::order]))
        summed = node.op(*(real, ir.narrow(other, axis, 0, count))[::order])
        return ir.concat([summed, table(ir.narrow(other, axis, count, after))], axis)
    return None


@absorb.rule(ir.MaxPool)
def pool_before_table(node: Node[ir.MaxPool], uses: Uses) -> Node | None:
    """A table halves the rate at which results are written, so it is best applied to the fewest."""
    table = node.inputs[0].match(ir.Table)
    if not table or uses(table) > 1 or table.inputs[0].dtype is not node.dtype:
        return None
    never_falls = np.diff(table.op.entries.astype(int)).min() >= 0
    if not never_falls or 2 * node.size > table.size or not always_reads_input(node.op):
        return None
    return table.op(node.op(*table.inputs).attribute(node.origin)).attribute(table.origin)


def always_reads_input(op: ir.Window) -> bool:
    """Whether no step of the window lies wholly in its padding."""
    spans = op.rows, op.columns
    return all(span.dilation == 1 and max(span.before, span.after) < span.kernel for span in spans)


@absorb.rule(ir.Mul)
def widen_while_repeating(node: Node[ir.Mul], uses: Uses) -> Node | None:
    """A column of int8, widened and multiplied by a row of constants, is a convolution.

    That is how positions become int64. An elementwise op would fill only two of its lanes.
    """
    cast, factors = ir.past_reshape(node.inputs[0]).match(ir.Rescale), node.inputs[1]
    if not cast or not isinstance(factors.op, ir.Const) or node.dtype is not cast.dtype:
        return None
    row, is_column = factors.op.value.reshape(-1, 1), node.inputs[0].shape[-1] == 1
    if not is_column or not 1 < len(row) == node.shape[-1] or np.abs(row).max() > INT8.max:
        return None
    is_cast = cast.op.out.is_unit and (cast.inputs[0].dtype, cast.dtype) == (INT8, ir.INT32)
    if not is_cast or node.op.out != ir.Requant.unit(ir.INT32):
        return None
    conv = ir.Conv.pointwise(row, cast.op.zero_point, node.op.out)
    return ir.reshape(conv(ir.reshape(cast.inputs[0], 1, 1, -1, 1)), *node.shape)
