"""Computes runs of layers a strip of rows at a time, so that their inner tensors are never whole.

Vela does the like only along a straight chain. This also holds across branches, at the price of
computing again the rows that neighbouring strips share. Tensors up to some size are stored, and
each is made in as few strips as will do from the stored ones before it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import rewired
from ethosc.transform.rows import Rows, axis_read, is_local, row_axis, rows_read, strip

# Strips may compute at most this many times the elements that the whole tensors have.
MAX_RECOMPUTATION = 2.5
COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
# What the strips may take, as a share of what the stored tensors take at their peak.
SLACKS = (0.25, 0.5)
# A tensor this much smaller than the largest is always stored.
LEAST_SHARE = 1 / 16


def tilings(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The lowest peak first, by a rough count that knows nothing of Vela's cascades."""
    found: dict[frozenset[tuple[Node, int, int]], tuple[int, list[_Split]]] = {}
    for inner in dict.fromkeys(_inner_nodes(graph, large) for large in _large_nodes(graph)):
        stored = _stored_bytes(graph, inner)
        runs = {end: _splits(end, inner) for end in stored if inner & {*end.inputs}}
        for slack in SLACKS if runs else ():
            room = (1 + slack) * max(stored.values())
            chosen = [
                next((x for x in splits if stored[end] + x.peak <= room), splits[-1])
                for end, splits in runs.items()
            ]
            peak = max(*stored.values(), *(stored[x.run[0]] + x.peak for x in chosen))
            if chosen := [x for x in chosen if x.count > 1]:
                key = frozenset((x.run[0], len(x.run), x.count) for x in chosen)
                found.setdefault(key, (peak, chosen))
    for _, chosen in sorted(found.values(), key=lambda item: item[0]):
        yield _in_strips(graph, chosen)


def _bytes(node: Node) -> int:
    return node.size * node.dtype.bits // 8


def _large_nodes(graph: ir.Graph) -> Iterator[set[Node]]:
    """The nodes above each size in turn. Then again, with a branch's siblings counted too."""
    alone = {node: _bytes(node) for node in graph.nodes if node.inputs}
    alive, beside = set[Node](), {}
    for node, size in alone.items():
        alive = {x for x in alive if graph.readers[x][-1:] != [node]} | {node}
        beside[node] = min(sum(map(_bytes, alive)), 2 * size)
    least = LEAST_SHARE * max(alone.values(), default=0)
    for sizes in alone, beside:
        for limit in sorted({size for size in alone.values() if size >= least}):
            yield {node for node, size in sizes.items() if size > limit}


def _inner_nodes(graph: ir.Graph, large: set[Node]) -> frozenset[Node]:
    """Those that need never be whole, if all but the `large` ones may be."""
    inner, statistics = set[Node](), set[Node]()
    for node in graph.nodes:
        users, computed = graph.readers[node], {x for x in node.inputs if not x.match(ir.Const)}
        follows = all(
            is_local(user) and axis_read(user, node, row_axis(user)) == row_axis(node)
            for user in users
        )
        if node in graph.outputs or not is_local(node) or not follows:
            continue
        # Storing a row's sum or maximum would mean computing the rows once more after it.
        is_summary = isinstance(node.op, ir.Reduce) and computed <= inner
        if is_summary or (computed <= statistics and not isinstance(node.op, ir.Window)):
            statistics.add(node)
        # An activation is free only in the operation that computes its input.
        goes_on = len(users) == 1 and isinstance(users[0].op, ir.Unary | ir.Binary)
        is_view = node.match(ir.Reshape) and not computed & inner
        if node in statistics or (goes_on and computed & inner) or (node in large and not is_view):
            inner.add(node)
    return frozenset(inner)


def _stored_bytes(graph: ir.Graph, inner: frozenset[Node]) -> dict[Node, int]:
    """For each stored node, the bytes of those that are in SRAM while it is computed."""
    sources: dict[Node, set[Node]] = {}
    last_read: dict[Node, Node] = {}
    for node in graph.nodes:
        read = set[Node]().union(*(sources[x] for x in node.inputs))
        is_view = isinstance(node.op, ir.Reshape) and len(read) == 1
        if node in inner or is_view or node.match(ir.Const):
            sources[node] = read
        else:
            sources[node] = {node}
        if node not in inner:
            last_read |= dict.fromkeys(read, node)
    alive, found = set(graph.inputs), {}
    for node in graph.nodes:
        if node.inputs and node not in inner:
            alive |= sources[node]
            found[node] = sum(map(_bytes, alive))
            alive = {x for x in alive if last_read.get(x) is not node or x in graph.outputs}
    return found


@dataclass(frozen=True)
class _Split:
    run: list[Node]
    """A stored node and the inner ones that it is made from, last first."""
    count: int

    @cached_property
    def strips(self) -> list[dict[Node, Rows]]:
        """The rows that each strip needs of each node in the run."""
        end = self.run[0]
        edges = np.linspace(0, end.shape[row_axis(end)], self.count + 1).astype(int).tolist()
        return [self._needs(rows) for rows in itertools.pairwise(edges)]

    def _needs(self, rows: Rows) -> dict[Node, Rows]:
        needs, members = {self.run[0]: rows}, set(self.run)
        for node in filter(needs.__contains__, self.run):
            for x in members.intersection(node.inputs):
                start, stop = rows_read(node, x, needs[node], row_axis(node))
                known = needs.get(x, (start, stop))
                if start < stop:
                    needs[x] = min(start, known[0]), max(stop, known[1])
        return needs

    @cached_property
    def _shares(self) -> list[dict[Node, float]]:
        return [
            {x: (stop - start) / x.shape[row_axis(x)] for x, (start, stop) in needs.items()}
            for needs in self.strips
        ]

    @cached_property
    def work(self) -> float:
        return sum(x.size * share for shares in self._shares for x, share in shares.items())

    @cached_property
    def peak(self) -> int:
        """The most that one operation reads and writes, beside what is stored."""
        return int(max(
            sum(_bytes(x) * shares.get(x, 0) for x in {node, *node.inputs} - {self.run[0]})
            # A product is in int32 before it is rescaled.
            + 4 * node.size * share * bool(node.match(ir.MatMul))
            for shares in self._shares
            for node, share in shares.items()
        ))  # fmt: skip

    def joined(self, new: dict[Node, Node]) -> Node:
        """`new` has what stands for each stored node."""
        parts = []
        for needs in self.strips:
            made: dict[Node, Node] = {}
            for node in filter(needs.__contains__, reversed(self.run)):
                inputs, axis = [], row_axis(node)
                for x in node.inputs:
                    start, stop = rows_read(node, x, needs[node], axis)
                    if start < stop:
                        source, offset = (made[x], needs[x][0]) if x in made else (new[x], 0)
                        along = axis_read(node, x, axis)
                        inputs.append(ir.narrow(source, along, start - offset, stop - start))
                made[node] = strip(node, needs[node], axis, inputs).attribute(node.origin)
            parts.append(made[self.run[0]])
        return ir.concat(parts, row_axis(self.run[0])).attribute(self.run[0].origin)


def _splits(end: Node, inner: frozenset[Node]) -> list[_Split]:
    """Into more and more strips."""
    run = ir.postorder([end], lambda node: [x for x in node.inputs if x in inner])[::-1]
    splits = [_Split(run, count) for count in COUNTS if count <= end.shape[row_axis(end)]]
    return list(itertools.takewhile(lambda x: x.work <= MAX_RECOMPUTATION * splits[0].work, splits))


def _in_strips(graph: ir.Graph, splits: list[_Split]) -> ir.Graph:
    by_end, new = {split.run[0]: split for split in splits}, dict[Node, Node]()
    for node in graph.nodes:
        new[node] = by_end[node].joined(new) if node in by_end else rewired(node, new)
    return ir.Graph(graph.inputs, tuple(new[node] for node in graph.outputs))
