"""Exact rewrites of a whole graph that may gain or lose. The tuner tries each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.target import Limits
from ethosc.transform.adds import adds_as_convolutions
from ethosc.transform.channels import order_channels
from ethosc.transform.forms.patches import from_patches
from ethosc.transform.forms.resample import in_both_axes
from ethosc.transform.forms.windows import swapped
from ethosc.transform.layout import lay_out
from ethosc.transform.rewrite import mapped, rewired
from ethosc.transform.simplify import absorb

Variant = Callable[[ir.Graph], ir.Graph]
"""It returns a graph with the same outputs if it has nothing to change."""

# A piece is computed through at most so many ops before the slice.
MAX_STEPS = 8
# Swapping rows and columns is tried if it frees this share of the lanes.
MIN_IDLE_SHARE = 0.03


def variants(limits: Limits) -> list[Variant]:
    found: list[Variant] = [order_channels, _ordered_pieces]
    found += [join_resizes, swap_rows_and_columns, compute_pieces, longest_first]
    if not limits.fast_adds:
        # Both operands and the sum are in SRAM at once, which smaller adds can afford.
        found += [partial(_adds_up_to, share=share) for share in (0.5, 1)]
    return found


def _ordered_pieces(graph: ir.Graph) -> ir.Graph:
    """Each reader gets just its own channels, and those are computed straight into their place."""
    ordered = order_channels(graph, narrow=True)
    return graph if ordered is graph else compute_pieces(ordered)


def _adds_up_to(graph: ir.Graph, share: float) -> ir.Graph:
    return adds_as_convolutions(graph, share * max(node.size for node in graph.nodes))


def join_resizes(graph: ir.Graph) -> ir.Graph:
    """Resizes rows and columns at once, which needs no tensor of int16 in between."""
    seconds = {x for x in graph.nodes if x.match(ir.Resample) and graph.uses[x.inputs[0]] == 1}
    return mapped(graph, lambda node: in_both_axes(node) or node, seconds) if seconds else graph


def swap_rows_and_columns(graph: ir.Graph) -> ir.Graph:
    """The NPU computes two columns at a time, so a narrow tensor of odd width leaves lanes idle.

    Every window is swapped, so that data is transposed only at the two ends.
    """
    windows = [node for node in graph.nodes if node.match(ir.Window)]
    idle_if_swapped, idle = (
        sum(node.size // node.shape[axis] for node in windows if node.shape[axis] % 2)
        for axis in (1, 2)
    )
    if idle - idle_if_swapped <= MIN_IDLE_SHARE * sum(node.size for node in windows):
        return graph

    def turned(node: Node) -> Node:
        # Patches are quicker to transpose than single bytes are.
        return swapped((from_patches(node) if node.match(ir.Conv) else None) or node)

    sliding = {node for node in windows if not node.op.rows == node.op.columns == ir.Span()}
    return absorb(lay_out(mapped(graph, turned, sliding))) if sliding else graph


def longest_first(graph: ir.Graph) -> ir.Graph:
    """Vela computes an op's last operand first. With the longer branch there, the result of the
    shorter one does not wait in SRAM meanwhile."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = max((depth[x] for x in node.inputs), default=0) + (not node.match(ir.Reshape))

    def waits(node: Node) -> bool:
        op = node.op
        commutes = isinstance(op, ir.Mul | ir.Maximum | ir.Minimum) or (
            isinstance(op, ir.Add) and op.gains[1] > 0
        )
        if not commutes:
            return False
        first, last = node.inputs[0], ir.past_reshape(node.inputs[1])
        return bool(last.inputs) and graph.uses[last] == 1 and depth[first] > depth[last]

    def commuted(node: Node) -> Node:
        pairs = (name for name in ("gains", "zero_points") if hasattr(node.op, name))
        op = replace(node.op, **{name: getattr(node.op, name)[::-1] for name in pairs})
        return op(*node.inputs[::-1])

    return mapped(graph, commuted, set(filter(waits, graph.nodes)))


def compute_pieces(graph: ir.Graph) -> ir.Graph:
    """Where only runs of a tensor's channels are read, computes each run on its own.

    Then the gates of a recurrent cell, or the queries, keys and values of attention, need no copy
    and are not all in SRAM at once.
    """
    readers, ends = graph.readers, set(graph.outputs)
    cuts: dict[Node, tuple[Node, int, int]] = {}
    for node in graph.nodes:
        views = [x for x in readers[node] if x.match(ir.Reshape)]
        slices = [y for x in readers[node] for y in (readers[x] if x in views else [x])]
        if len(slices) > 1 and _divides(node) and ends.isdisjoint([node, *views]):
            runs = [run for x in slices if (run := _channels(x, node))]
            apart = all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(runs)))
            if len(runs) == len(slices) and apart:
                cuts |= {x: (node, *run) for x, run in zip(slices, runs, strict=True)}
    new: dict[Node, Node] = {}

    def piece(node: Node, start: int, stop: int, steps: int) -> Node:
        op = node.op
        if isinstance(op, ir.Conv):
            made = op.select(np.arange(start, stop))(new[node.inputs[0]])
            return made.attribute(node.origin)
        operands = []
        for x in node.inputs:
            inner = ir.past_reshape(x)
            alone = graph.uses[x] == graph.uses[inner] == 1 and inner.shape[-1:] == x.shape[-1:]
            if x.shape[-1] == 1:
                operands.append(new[x])
            elif steps and alone and _divides(inner):
                made = piece(inner, start, stop, steps - 1)
                operands.append(ir.reshape(made, *x.shape[:-1], -1))
            else:
                operands.append(ir.narrow(new[x], x.rank - 1, start, stop - start))
        return op(*operands).attribute(node.origin)

    for node in graph.nodes:
        if node in cuts:
            made = ir.reshape(piece(*cuts[node], MAX_STEPS), *node.shape)
            new[node] = made.attribute(node.origin)
        else:
            new[node] = rewired(node, new)
    return ir.Graph(graph.inputs, tuple(new[node] for node in graph.outputs))


def _divides(node: Node) -> bool:
    """Whether some of its channels can be computed without the others."""
    op = node.op
    if isinstance(op, ir.Rescale):
        return not op.out.per_channel
    return isinstance(op, ir.Unary | ir.Binary) or (isinstance(op, ir.Conv) and op.groups == 1)


def _channels(reader: Node, whole: Node) -> tuple[int, int] | None:
    """The run of `whole`'s last axis that a slice takes, in whatever shape it reads it."""
    if not isinstance(reader.op, ir.Slice):
        return None
    shape = reader.inputs[0].shape
    cut = [axis for axis, size in enumerate(shape) if reader.shape[axis] != size]
    if len(cut) != 1 or math.prod(shape[cut[0] :]) != whole.shape[-1]:
        return None
    inner = math.prod(shape[cut[0] + 1 :])
    start = reader.op.start[cut[0]] * inner
    return start, start + reader.shape[cut[0]] * inner
