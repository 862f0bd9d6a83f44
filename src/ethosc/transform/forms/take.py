"""Forms of a fixed choice of positions, of concatenations, and of repeats."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import INT32, Node, Requant
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms, legal, native
from ethosc.transform.repeats import repeat_factor
from ethosc.transform.shapes import FEW_SLICES, ceil_div, count_runs, grid
from ethosc.transform.vela.restrictions import slices_five_axes

# Each run is one copy on the NPU. Many are a last resort, and too many would not fit in flash.
FEW_RUNS = 64
MAX_RUNS = 8192
MAX_MATRIX = 1 << 20
MAX_PERIOD = 4096
MIN_FILLED = 1024
MAX_PARTS = 64
"""The TOSA level that Vela accepts allows no more operands than this."""


def _runs(indices: np.ndarray) -> list[np.ndarray]:
    return np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)


def _period(indices: np.ndarray) -> tuple[int, int] | None:
    """(p, s) such that every p outputs, the indices have advanced by s."""
    for period in range(1, min(len(indices) // 2, MAX_PERIOD) + 1):
        step = int(indices[period] - indices[0])
        if step > 0 and np.all(indices[period:] - indices[:-period] == step):
            return period, step
    return None


@forms(ir.Take)
def take_forms(node: Node[ir.Take], limits: Limits) -> Iterator[Form]:
    x, axis, indices = node.inputs[0], node.op.axis, node.op.indices
    outer, length, inner = ir.around(x.shape, axis)
    count = count_runs(indices)
    narrow = x.dtype is not INT32
    offers: list[Form] = []
    if count <= FEW_SLICES:
        offers.append(("runs", partial(_by_runs, node)))
    if count > 2 and (period := _period(indices)):
        if len(_runs(indices[: period[0]])) <= FEW_RUNS:
            offers.append(("periodic", partial(_periodic, node, *period)))
        if factor := repeat_factor(node):
            offers += _repeats(node, factor, limits)
    if length == 1 and count > FEW_SLICES:
        offers.append(("doubling", partial(_doubling, node)))
    if narrow and length > 1 and np.array_equal(indices, np.arange(length)[::-1]):
        if inner > 1 and max(outer, length, inner) <= limits.axis:
            flat = ir.reshape(x, 1, outer, length, inner)
            offers.append(("reverse", lambda: ir.reshape(ir.Reverse(2)(flat), *node.shape)))
        elif inner == 1 and outer > 1:
            offers.append(("moved first", partial(_moved_first, node)))
    if (
        narrow
        and length * len(indices) <= MAX_MATRIX
        and (inner < limits.brick or count > FEW_RUNS)
    ):
        offers.append(("matrix", partial(_by_matrix, node)))
    if FEW_SLICES < count <= (FEW_RUNS if offers else MAX_RUNS):
        offers.append(("runs", partial(_by_runs, node)))
    if not offers and len(indices) > 1:
        offers.append(("halves", partial(_halves, node)))
    yield from offers


def _by_runs(node: Node[ir.Take]) -> Node:
    axis = node.op.axis
    return ir.concat([ir.take(node.inputs[0], axis, run) for run in _runs(node.op.indices)], axis)


def _halves(node: Node[ir.Take]) -> Node:
    x, axis = node.inputs[0], node.op.axis
    parts = [
        ir.take(ir.narrow(x, axis, half.min(), np.ptp(half) + 1), axis, half - half.min())
        for half in np.array_split(node.op.indices, 2)
    ]
    return ir.concat(parts, axis)


def _periodic(node: Node[ir.Take], period: int, step: int) -> Node:
    """With `step` positions to a row, each run of the first period is one slice of all rows."""
    x, axis, indices = node.inputs[0], node.op.axis, node.op.indices
    outer, length, inner = ir.around(x.shape, axis)
    repeats = ceil_div(len(indices), period)
    row, column = np.divmod(indices[:period], step)
    rows = max(int(row.max()) + repeats, length // step if length % step == 0 else 0)
    # The padding is never read. Any level but 0 needs no constant: see backend.tosa.
    x = ir.pad(ir.reshape(x, outer, length, inner), 1, 0, rows * step - length, -1)
    x = ir.reshape(x, outer, rows, step * inner)
    # One more than the row's length apart, so that no run goes on into the next row.
    runs = _runs(row * (step + 1) + column)
    parts = [
        ir.narrow(ir.narrow(x, 1, first, repeats), 2, start * inner, len(run) * inner)
        for run in runs
        for first, start in [divmod(int(run[0]), step + 1)]
    ]
    y = ir.reshape(ir.concat(parts, 2), outer, repeats * period, inner)
    return ir.reshape(ir.narrow(y, 1, 0, len(indices)), *node.shape)


def _repeats(node: Node[ir.Take], factor: int, limits: Limits) -> Iterator[Form]:
    x = node.inputs[0]
    outer, length, inner = ir.around(x.shape, node.op.axis)
    if x.dtype is not INT32 and limits.upscales((1, outer, length, inner), 1, factor):
        flat = ir.reshape(x, 1, outer, length, inner)
        yield "resize", lambda: ir.reshape(ir.Repeat(1, factor)(flat), *node.shape)
    if factor > FEW_SLICES:
        rows = ir.reshape(x, outer * length, 1, inner)
        yield "each alone", lambda: ir.reshape(ir.take(rows, 1, [0] * factor), *node.shape)


def _doubling(node: Node[ir.Take]) -> Node:
    """Many copies of one position are a few copies of a quarter of them."""
    (x,), axis = node.inputs, node.op.axis
    quarter, rest = divmod(node.shape[axis], 4)
    return ir.concat([ir.take(x, axis, [0] * quarter)] * 4 + [x] * rest, axis)


def _moved_first(node: Node[ir.Take]) -> Node:
    x = node.inputs[0]
    columns = ir.transpose(ir.reshape(x, -1, x.shape[node.op.axis]), 1, 0)
    return ir.reshape(ir.transpose(ir.take(columns, 0, node.op.indices), 1, 0), *node.shape)


def _by_matrix(node: Node[ir.Take]) -> Node:
    x, axis, indices = node.inputs[0], node.op.axis, node.op.indices
    matrix = (indices[:, None] == np.arange(x.shape[axis])).astype(np.int8)
    unit = Requant.unit(x.dtype, bits=ir.conv_multiplier_bits(x.dtype))
    return ir.Resample(axis, matrix, 0, unit)(x)


@legal(ir.Concat, ir.Slice, ir.Pad)
def copy_is_legal(node: Node, limits: Limits) -> bool:
    return not slices_five_axes(node)


@native(ir.Concat)
def concat_is_native(node: Node[ir.Concat], limits: Limits) -> bool:
    return len(node.inputs) <= MAX_PARTS and _few_copies(node.shape)


@native(ir.Slice, ir.Pad)
def copy_is_native(node: Node, limits: Limits) -> bool:
    return _few_copies(node.shape) or (node.rank == 4 and _merged_axes(node) is None)


def _few_copies(shape: ir.Shape) -> bool:
    """Vela copies three axes at a time, with an operation for each position of the others."""
    return len(shape) <= 3 or (len(shape) == 4 and shape[0] == 1)


@forms(ir.Concat)
def concat_forms(node: Node[ir.Concat], limits: Limits) -> Iterator[Form]:
    axis, parts = node.op.axis, node.inputs
    if not _few_copies(node.shape) and axis == node.rank - 1:
        # The last axis stays last, where it fills the NPU's lanes.
        rows, columns = grid(node.size // node.shape[axis])
        pixels = [ir.reshape(x, rows, columns, -1) for x in parts]
        yield "three axes", lambda: ir.reshape(ir.concat(pixels, 2), *node.shape)
    elif not _few_copies(node.shape):
        flat = [ir.reshape(x, *ir.around(x.shape, axis)) for x in parts]
        yield "three axes", lambda: ir.reshape(ir.concat(flat, 1), *node.shape)
    elif len(parts) > MAX_PARTS:
        groups = [parts[i : i + MAX_PARTS] for i in range(0, len(parts), MAX_PARTS)]
        yield "nested", lambda: ir.concat([ir.concat(group, axis) for group in groups], axis)


def _widths(node: Node) -> list[tuple[int, int, int]]:
    """For each axis of a slice or pad: its size, and what is added before and after."""
    x, op = node.inputs[0], node.op
    if isinstance(op, ir.Slice):
        return [(m, -a, a + n - m) for a, n, m in zip(op.start, op.size, x.shape, strict=True)]
    return [(size, a, b) for size, (a, b) in zip(x.shape, op.widths, strict=True)]


def _merged_axes(node: Node) -> list[tuple[int, int, int]] | None:
    """`_widths` over fewer axes, if untouched ones can merge."""
    merged: list[tuple[int, int, int]] = []
    for size, before, after in _widths(node):
        if merged and not before and not after:
            outer, first, last = merged.pop()
            merged.append((outer * size, first * size, last * size))
        else:
            merged.append((size, before, after))
    return merged if len(merged) < node.rank else None


@forms(ir.Slice, ir.Pad)
def copy_forms(node: Node, limits: Limits) -> Iterator[Form]:
    def build(axes: list[tuple[int, int, int]]) -> Node:
        y = ir.reshape(node.inputs[0], *(size for size, _, _ in axes))
        value = getattr(node.op, "value", 0)
        for axis, (size, before, after) in enumerate(axes):
            if y.rank <= 4:
                y = ir.pad(y, axis, before, after, value)
            else:
                rows = ir.pad(ir.reshape(y, *ir.around(y.shape, axis)), 1, before, after, value)
                y = ir.reshape(rows, *ir.resized(y.shape, axis, size + before + after))
        return ir.reshape(y, *node.shape)

    if not copy_is_native(node, limits):
        yield "fewer axes", partial(build, _merged_axes(node) or _widths(node))


@forms(ir.Pad)
def pad_forms(node: Node[ir.Pad], limits: Limits) -> Iterator[Form]:
    """Vela stores the padding in flash. An elementwise operation writes it sooner."""
    (x,), widths = node.inputs, node.op.widths
    narrow = all(max(pair) <= size for pair, size in zip(widths, x.shape, strict=True))
    plain = x.rank == 4 and _few_copies(x.shape) and x.dtype is not INT32
    if narrow and plain and node.size - x.size >= MIN_FILLED:
        yield "filled", partial(_filled, node)


def _filled(node: Node[ir.Pad]) -> Node:
    (x,), fill = node.inputs, ir.Clamp(node.op.value, node.op.value)
    for axis, widths in enumerate(node.op.widths):
        before, after = ([fill(ir.Copy()(ir.narrow(x, axis, 0, n)))] if n else [] for n in widths)
        x = ir.concat([*before, x, *after], axis)
    return x


@native(ir.Gather, ir.Scatter)
def gather_is_native(node: Node[ir.Gather], limits: Limits) -> bool:
    return limits.gather
