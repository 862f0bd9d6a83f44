"""Folds an upsampling into the convolution that reads it, which then runs on the smaller tensor.

Each phase of the larger grid gets weights of its own. Those are rounded to int8 again, so this is
not bit-exact: it adds as much noise as the first rounding of the weights did, and takes away that
of rounding the upsampled tensor.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, Conv, Node, Requant, Span
from ethosc.transform.rewrite import rewired
from ethosc.transform.shapes import ceil_div

MAX_FACTOR = 4
MAX_LENGTH = 2048
# The first and the last rows of a bilinear upsampling need weights of their own.
MAX_RUNS = 5
# `_rough_cycles` is no more than that, so a fold must look clearly faster.
WORTH_IT = 0.9

Activate = Callable[[Node], Node]


@dataclass(frozen=True)
class Upsampled:
    """A tensor that is gain * rows @ (source - zero_point) @ columns.T, about its zero point."""

    source: Node
    zero_point: int
    gain: float
    rows: np.ndarray
    columns: np.ndarray
    """Each row of these two matrices adds up to 1."""
    widening: tuple[Node, ...]
    """The nodes that make `columns`, first to last."""

    @property
    def factors(self) -> tuple[int, int]:
        return len(self.rows) // self.source.shape[1], len(self.columns) // self.source.shape[2]


def fold_upsampling(graph: ir.Graph) -> ir.Graph:
    """The graph must be laid out. It is returned as it is if nothing gains."""
    reader = {x: node for node in graph.nodes for x in node.inputs}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in new:
            continue
        new[node] = rewired(node, new)
        if (conv := node.match(Conv)) and (found := _upsampled_part(conv, graph)):
            # An activation is free only in the operation that computes its input.
            last = reader.get(node) if graph.uses[node] == 1 else None
            last = last if last and isinstance(last.op, ir.Clamp | ir.Table) else node
            activate = (lambda x: x) if last is node else last.op
            kept = {found[1].source, *_skips(conv, found[0]).values()}
            best = min(_folds(conv, *found, activate), key=lambda y: _rough(y, kept), default=None)
            if best and _rough(best, kept) < WORTH_IT * _rough(node, kept):
                moved = {x: new[x] for x in kept}
                for x in _between(best.attribute(node.origin), kept):
                    moved[x] = rewired(x, moved)
                new[last] = moved[best]
    outputs = tuple(new[node] for node in graph.outputs)
    return graph if outputs == graph.outputs else ir.Graph(graph.inputs, outputs)


def _parts(conv: Node[Conv]) -> tuple[Node, ...]:
    (x,) = conv.inputs
    return x.inputs if x.op == ir.Concat(3) else (x,)


def _skips(conv: Node[Conv], place: int) -> dict[Node, Node]:
    """The other parts of the input, each with what it rescales."""
    others = (x for index, x in enumerate(_parts(conv)) if index != place)
    return {x: x.inputs[0] if _is_plain_rescale(x) else x for x in others}


def _is_plain_rescale(x: Node) -> bool:
    return isinstance(x.op, ir.Rescale) and x.inputs[0].dtype is INT8 and not x.op.out.per_channel


def _upsampled_part(conv: Node[Conv], graph: ir.Graph) -> tuple[int, Upsampled] | None:
    op, (x,) = conv.op, conv.inputs
    plain = op.groups == 1 and x.dtype is INT8 and x.shape[:3] == conv.shape[:3]
    steps = {(span.stride, span.dilation) for span in (op.rows, op.columns)}
    if not plain or steps != {(1, 1)} or graph.uses[x] > 1 or max(x.shape[1:3]) > MAX_LENGTH:
        return None
    for place, part in enumerate(_parts(conv)):
        if found := _traced(part, op.zero_point, graph):
            return place, found
    return None


def _traced(x: Node, zero_point: int, graph: ir.Graph) -> Upsampled | None:
    """Follows `x` back through the ops that only stretch it, weigh neighbours or change scale."""
    maps = {axis: np.eye(x.shape[axis]) for axis in (1, 2)}
    gain, widening = 1.0, list[Node]()
    while graph.uses[x] == 1:
        op = x.op
        if isinstance(op, ir.Take | ir.Resample):
            if op.axis not in maps or x.shape[op.axis] < x.inputs[0].shape[op.axis]:
                break
            if op.axis == 2:
                widening.insert(0, x)
        elif not _is_plain_rescale(x):
            break
        if isinstance(op, ir.Take):
            maps[op.axis] = maps[op.axis] @ np.eye(x.inputs[0].shape[op.axis])[op.indices]
        elif isinstance(op, ir.Rescale | ir.Resample):
            if op.out.zero_point != zero_point:
                return None
            matrix = op.matrix if isinstance(op, ir.Resample) else np.ones((1, 1))
            sums = matrix.sum(1, dtype=np.float64)
            gains = sums * op.out.scales
            if matrix.min() < 0 or not gains.min() > 0.9999 * gains.max():
                return None
            gain, zero_point = gain * gains[0], op.zero_point
            if isinstance(op, ir.Resample):
                maps[op.axis] = maps[op.axis] @ (matrix / sums[:, None])
        x = x.inputs[0]
    found = Upsampled(x, zero_point, gain, maps[1], maps[2], tuple(widening))
    whole = not any(len(maps[axis]) % x.shape[axis] for axis in maps)
    last_weighs = not any(node.match(ir.Resample) for node in widening[:-1])
    fits = found.factors[0] > 1 and max(found.factors) <= MAX_FACTOR
    return found if whole and last_weighs and fits and x.dtype is INT8 else None


def _folds(conv: Node[Conv], place: int, up: Upsampled, activate: Activate) -> Iterator[Node]:
    """With the rows folded, and then with the columns too."""
    op, parts, (down, across) = conv.op, _parts(conv), up.factors
    runs = _runs(up.rows, op.rows)
    if len(runs) > MAX_RUNS:
        return
    pieces = np.split(op.weights * 1.0, np.cumsum([x.shape[3] for x in parts])[:-1], 3)
    own = pieces.pop(place) * up.gain
    # Padding is one level for all channels, so the source must fit about the others' zero point.
    zero_point = op.zero_point if pieces else up.zero_point
    ends = ((end - zero_point, end - up.zero_point) for end in (INT8.min, INT8.max))
    shrink = min(1.0, *(room / needed for room, needed in ends if needed))
    if shrink < 0.5 or len(_skips(conv, place)) < len(pieces):
        return
    op = replace(op, zero_point=zero_point)
    # Another part's row is `down` rows of the larger grid, side by side in the channels.
    reach = runs[0][2].shape[2] // 2
    phase, tap = np.ogrid[:down, : op.rows.kernel]
    places = np.eye((2 * reach + 1) * down)[phase + tap - op.rows.before + reach * down]
    places = places.reshape(down, op.rows.kernel, -1, down)
    beside = [np.einsum("otxc,ptdq->podxqc", piece, places) for piece in pieces]
    beside = [weights.reshape(*weights.shape[:4], -1) for weights in beside]

    def folded(taps: np.ndarray) -> np.ndarray:
        return np.concatenate([np.einsum("otxc,ptd->podxc", own / shrink, taps), *beside], 4)

    def woven(phases: list[Node]) -> Node:
        return ir.reshape(ir.concat(phases, 2), *conv.shape)

    x = _half_grown(up, Requant.of(shrink, zero_point, INT8), _skips(conv, place))
    if len(runs) > 1:
        bands = [
            activate(_convolved(op, np.concatenate(folded(taps)), x, (start, stop)))
            for start, stop, taps in runs
        ]
        y, count = ir.concat(bands, 1), conv.shape[3]
        yield woven([ir.narrow(y, 3, row * count, count) for row in range(down)])
        return
    by_phase, every = folded(runs[0][2]), (0, x.shape[1])
    yield woven([activate(_convolved(op, weights, x, every)) for weights in by_phase])
    if pieces or len(columns := _runs(up.columns, op.columns)) > 1:
        return
    both = np.einsum("podxc,qxe->pqodec", by_phase, columns[0][2])
    op = op.with_span(2, Span(both.shape[4], before=both.shape[4] // 2, after=both.shape[4] // 2))
    for groups in {1, across}:
        yield woven([
            ir.concat([
                activate(_convolved(op, np.concatenate(group), up.source, every))
                for group in np.split(row, groups)
            ], 3)
            for row in both
        ])  # fmt: skip


def _runs(matrix: np.ndarray, span: Span) -> list[tuple[int, int, np.ndarray]]:
    """Runs of the source's positions, each with what a phase's tap reads of the neighbours.

    That is an array of (phase, tap, neighbour), with the position itself in the middle.
    """
    length = matrix.shape[1]
    factor = len(matrix) // length
    reach = ceil_div(span.kernel, factor) + 1
    padded = np.pad(matrix, ((span.before, span.after), (reach, reach)))
    step, phase, tap, near = np.ogrid[:length, :factor, : span.kernel, : 2 * reach + 1]
    taps = padded[step * factor + phase + tap, step + near]
    if not np.allclose(taps.sum(3), padded.sum(1)[step * factor + phase + tap][..., 0]):
        return [(i, i + 1, taps[0]) for i in range(MAX_RUNS + 1)]
    # Beyond the ends there is only padding, which any weight will do for.
    inside = (step + near >= reach) & (step + near < length + reach)
    usual = np.isclose(taps, taps[length // 2] * inside).all((1, 2, 3))
    runs = []
    for index, group in itertools.groupby(range(length), lambda i: length // 2 if usual[i] else i):
        members = list(group)
        runs.append((members[0], members[-1] + 1, taps[index]))
    return runs


def _half_grown(up: Upsampled, out: Requant, skips: dict[Node, Node]) -> Node:
    """The source with all its columns, beside the rows of the other parts that each row covers.

    There is one concatenation, so that every piece is written straight into its place.
    """
    (down, across), x = up.factors, up.source
    weighs = up.widening[-1].match(ir.Resample) if up.widening else None
    if not weighs and (out.zero_point != up.zero_point or not out.is_unit):
        x = ir.Rescale(up.zero_point, out)(x)
    for node in up.widening[:-1]:
        x = node.op(x)
    pieces: list[Node] = []
    for column in range(across):
        if weighs:
            matrix = weighs.op.matrix[column::across]
            scale = Requant.of(out.scales / matrix.sum(1), out.zero_point, INT8)
            pieces.append(ir.Resample(2, matrix, up.zero_point, scale)(x))
        else:
            last = up.widening[-1].op.indices if up.widening else np.arange(x.shape[2])
            pieces.append(ir.take(x, 2, last[column::across]))
        for (part, source), row in itertools.product(skips.items(), range(down)):
            same = ir.Rescale(0, Requant.unit(INT8))
            scaling, count = same if part is source else part.op, source.shape[3]
            ones, bias = np.ones((count, 1, 1, 1), np.int8), np.zeros(count, np.int64)
            steps = Span(stride=down), Span(stride=across)
            every = Conv(*steps, ones, bias, count, scaling.zero_point, scaling.out)
            pieces.append(every(ir.pad(ir.pad(source, 1, -row, 0, 0), 2, -column, 0, 0)))
    return ir.reshape(ir.concat(pieces, 3), *x.shape[:2], len(up.columns), -1)


def _convolved(op: Conv, weights: np.ndarray, x: Node, rows: tuple[int, int]) -> Node:
    """Those rows of `op` with these real weights, whose middle row is each row's own."""
    reach, (start, stop) = weights.shape[1] // 2, rows
    near = np.arange(-reach, reach + 1)
    used = weights.any((0, 2, 3)) & (near + stop > 0) & (near + start < x.shape[1]) | (near == 0)
    first, last = near[used][[0, -1]].tolist()
    x = ir.narrow(x, 1, top := max(start + first, 0), min(stop + last, x.shape[1]) - top)
    before = top - start - first
    vertical = Span(last - first + 1, 1, 1, before, stop + last - top - x.shape[1])
    columns = np.arange(op.columns.kernel) - op.columns.before
    left, right = columns[weights.any((0, 1, 3)) | (columns == 0)][[0, -1]].tolist()
    weights = weights[:, first + reach : last + reach + 1, (left <= columns) & (columns <= right)]
    op = op.select(np.arange(len(weights)) % len(op.weights))
    steps = np.maximum(np.abs(weights).max((1, 2, 3)) / INT8.max, 1)
    return replace(
        op,
        rows=vertical,
        columns=Span(right - left + 1, 1, 1, -left, right),
        weights=np.rint(weights / steps[:, None, None, None]).astype(np.int8),
        bias=np.rint(op.bias / steps).astype(np.int64),
        out=Requant.of(op.out.scales * steps, op.out.zero_point, op.out.dtype),
    )(x)


def _between(end: Node, sources: set[Node]) -> list[Node]:
    nodes = ir.postorder([end], lambda x: () if x in sources else x.inputs)
    return [node for node in nodes if node not in sources]


def _rough(end: Node, sources: set[Node]) -> float:
    return sum(map(_rough_cycles, _between(end, sources)))


def _rough_cycles(node: Node) -> float:
    """On a U55-128 with its weights in flash. Larger chips are quicker at all of it alike."""
    op, writing = node.op, node.size / 2 + 100
    if isinstance(op, Conv):
        outputs, rows, columns, inputs = op.weights.shape
        # The NPU takes 32 inputs of one tap at a time, or 8 inputs of each of 4 taps.
        taps = rows * columns
        turns = min(taps * ceil_div(inputs, 32), ceil_div(taps, 4) * ceil_div(inputs, 8))
        macs = math.prod(node.shape[:3]) * 8 * ceil_div(outputs, 8) * 32 * turns
        return max(macs / 128, writing, op.weights.size + 10 * outputs)
    if isinstance(op, ir.Concat):
        return sum(x.size / 2 for x in node.inputs if not _is_one_operation(x))
    if isinstance(op, ir.Reshape | ir.Slice | ir.Clamp | ir.Table):
        return 0
    return writing * (1 if node.inputs[0].dtype is INT8 else 1.5)


def _is_one_operation(x: Node) -> bool:
    """Only such a node writes straight into a concatenation."""
    if isinstance(x.op, ir.Resample):
        return x.size <= x.inputs[0].size
    return isinstance(x.op, Conv | ir.Rescale | ir.Clamp | ir.Table)
