"""Follows each channel of a laid-out graph from the op that makes it to the ops that read it.

Every channel of a computed tensor has a number, its slot. Reshapes, and ops that only move
channels within each pixel, compute nothing: such a tensor is a list of other tensors' slots.

An op that treats each channel alone, such as an activation, a depthwise convolution or an add, ties
each slot of its result to one of each operand. Slots that are tied together form a wire. A dense
convolution can write its wires in any order and read them in any order, since only its weights
change. Any other op, and the graph's inputs and outputs, pin the wires that they touch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.ir import INT32, Node
from ethosc.transform.rewrite import rewired
from ethosc.transform.shapes import FEW_SLICES, count_runs

Choice = Callable[[Node], np.ndarray]
"""Some of a node's channels, by their positions in it, in the order in which they are wanted."""


def is_dense(node: Node) -> bool:
    return isinstance(node.op, ir.Conv) and node.op.groups == 1


class Wiring:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.slots: dict[Node, np.ndarray] = {}
        self.computed: list[Node] = []
        """The nodes that have slots of their own."""
        self.tied: dict[Node, list[Node]] = {}
        """For each op that treats channels alone, the operands that it ties its result to."""
        self.mixing: list[Node[ir.Conv]] = []
        """The dense convolutions that can read their input's channels in any order."""
        self.pinned: list[Node] = list(graph.outputs)
        """The tensors that must keep all their channels, in their order."""
        self._starts = [0]
        for node in graph.nodes:
            moved = self._moved_slots(node)
            self.slots[node] = self._add_computed(node) if moved is None else moved
        self.wire_of_slot = self._join_slots()
        """A wire has the number of its first slot."""

    @property
    def slot_count(self) -> int:
        return self._starts[-1]

    def wires(self, node: Node) -> np.ndarray:
        return self.wire_of_slot[self.slots[node]]

    def every(self, node: Node) -> np.ndarray:
        return np.arange(len(self.slots[node]))

    def is_scattered(self, slots: np.ndarray) -> bool:
        """Whether the slots are more than one run from each tensor that they come from."""
        return count_runs(slots) > len(np.unique(self.owners(slots)))

    def owners(self, slots: np.ndarray) -> np.ndarray:
        """For each slot, the index in `computed` of the node that has it."""
        return np.searchsorted(self._starts, slots, "right") - 1

    def has_channels_last(self, node: Node) -> bool:
        return node.shape[-1:] == self.slots[node].shape

    def _moved_slots(self, node: Node) -> np.ndarray | None:
        """The slots that the node lists, if it only moves channels within each pixel."""
        op = node.op
        if isinstance(op, ir.Reshape):
            return self.slots[node.inputs[0]]
        if not isinstance(op, ir.Slice | ir.Take | ir.Concat | ir.Transpose):
            return None
        shape, pixels = node.inputs[0].shape, {x.size // len(self.slots[x]) for x in node.inputs}
        outer = next((n for n in range(len(shape)) if {math.prod(shape[:n])} == pixels), None)
        if outer is None or min(_axes_touched(node), default=outer) < outer:
            return None
        one_pixel = (self.slots[x].reshape((1,) * outer + x.shape[outer:]) for x in node.inputs)
        return op.evaluate(*one_pixel).ravel()

    def _add_computed(self, node: Node) -> np.ndarray:
        width = node.shape[-1] if node.rank else 1
        if is_dense(node) and self.has_channels_last(node.inputs[0]):
            self.mixing.append(node)
        elif tied := self._operands_to_tie(node):
            self.tied[node], width = tied, len(self.slots[tied[0]])
            self.pinned += [x for x in node.inputs if x not in tied]
        else:
            self.pinned += node.inputs if is_dense(node) else (*node.inputs, node)
        self.computed.append(node)
        self._starts.append(self.slot_count + width)
        return np.arange(*self._starts[-2:])

    def _operands_to_tie(self, node: Node) -> list[Node]:
        """None if the op mixes channels. Constants and broadcast operands are never tied."""
        op = node.op
        # Some ops on int32 are defined only for the values that the model gives them.
        if any(x.dtype is INT32 for x in node.inputs) or not node.rank:
            return []
        if isinstance(op, ir.Unary) and not _scales_each_channel(op):
            return list(node.inputs)
        if node.rank - 1 in _axes_touched(node):
            return []
        tied = [x for x in node.inputs if x.shape[-1] == node.shape[-1] and not x.match(ir.Const)]
        return tied if all(map(self.has_channels_last, tied)) else []

    def _join_slots(self) -> np.ndarray:
        """For each slot, the lowest slot that it is tied to through any number of ops."""
        lowest = np.arange(self.slot_count)
        ties = [(self.slots[node], self.slots[x]) for node, xs in self.tied.items() for x in xs]
        if not ties:
            return lowest
        ends = np.concatenate(ties, 1)
        while not np.array_equal(*(found := lowest[ends])):
            np.minimum.at(lowest, found.max(0), found.min(0))
            while not np.array_equal(shorter := lowest[lowest], lowest):
                lowest = shorter
        return lowest

    def rebuilt(self, kept: Choice, read: Choice, regathered: Container[Node] = ()) -> ir.Graph:
        """The graph in which each tensor that is free to change has only its `kept` channels.

        `read` gives the channels of its input that a dense convolution is to read. The moves in
        `regathered` are written anew along the last axis even if their channels stay the same.
        """
        new, mixing, computed = _Rebuilt(self), set(self.mixing), set(self.computed)
        for node in self.graph.nodes:
            if node in mixing:
                new.compute(node, kept(node), {node.inputs[0]: read(node)})
            elif node in self.tied:
                new.compute(node, channels := kept(node), dict.fromkeys(self.tied[node], channels))
            elif node in computed:
                new.compute(node, kept(node) if is_dense(node) else self.every(node), {})
            elif node not in regathered and all(x in new.intact for x in node.inputs):
                new.intact[node] = rewired(node, new.intact)
        return ir.Graph(self.graph.inputs, tuple(map(new.whole, self.graph.outputs)))


class _Rebuilt:
    """The nodes of the new graph so far, and where each slot of the old one is in them."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.intact: dict[Node, Node] = {}
        """For each old node that still has an equal in the new graph, that equal."""
        self._made: dict[Node, Node] = {}
        self._position = np.full(wiring.slot_count, -1)

    def compute(self, old: Node, channels: np.ndarray, read: dict[Node, np.ndarray]) -> None:
        """Makes those channels of an old node, from the channels that it is to `read`."""
        if not len(channels):
            return
        is_same = all(self._is_all(x, part) for x, part in [(old, channels), *read.items()])
        if is_same and all(x in self.intact for x in old.inputs):
            node = rewired(old, self.intact)
        else:
            operands = [self._operand(old, x, channels, read.get(x)) for x in old.inputs]
            op = old.op if is_same else _for_channels(old.op, channels)
            if isinstance(op, ir.Conv) and is_dense(old) and read:
                op = replace(op, weights=op.weights[..., read[old.inputs[0]]])
            node = op(*operands).attribute(old.origin)
        self._position[self.wiring.slots[old][channels]] = np.arange(len(channels))
        if self._is_all(old, channels):
            self.intact[old] = ir.reshape(node, *old.shape).attribute(old.origin)
        is_last = node.shape[-1:] == channels.shape
        self._made[old] = node if is_last else ir.reshape(node, 1, 1, -1, len(channels))

    def _is_all(self, old: Node, channels: np.ndarray) -> bool:
        return np.array_equal(channels, self.wiring.every(old))

    def _operand(self, old: Node, x: Node, channels: np.ndarray, read: np.ndarray | None) -> Node:
        if read is not None:
            part = self.gathered(x, read)
            return ir.reshape(part, *x.shape[:-1], -1) if self.wiring.has_channels_last(x) else part
        is_per_channel = old in self.wiring.tied and x.shape[-1] == old.shape[-1]
        return ir.take(self.whole(x), x.rank - 1, channels) if is_per_channel else self.whole(x)

    def whole(self, old: Node) -> Node:
        if old in self.intact:
            return self.intact[old]
        channels = self.gathered(old, self.wiring.every(old))
        return ir.reshape(channels, *old.shape).attribute(old.origin)

    def gathered(self, old: Node, channels: np.ndarray) -> Node:
        """Those channels of an old node along the last axis, in the shape of their first source."""
        slots = self.wiring.slots[old][channels]
        owners, positions = self.wiring.owners(slots), self._position[slots]
        ir.require(positions.min() >= 0, "a channel is read that was dropped")
        made = {i: self._made[self.wiring.computed[i]] for i in dict.fromkeys(owners.tolist())}
        pixels = made[owners[0]].shape[:-1]
        sources, axis = {i: ir.reshape(x, *pixels, -1) for i, x in made.items()}, len(pixels)
        breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(positions) != 1)) + 1
        if len(breaks) < max(FEW_SLICES, len(sources)):
            runs = zip(np.split(owners, breaks), np.split(positions, breaks), strict=True)
            parts = [ir.take(sources[owner[0]], axis, run) for owner, run in runs]
            return ir.concat(parts, axis).attribute(old.origin)
        offset = 0
        for index, source in sources.items():
            positions[owners == index] += offset
            offset += source.shape[axis]
        joined = ir.concat(list(sources.values()), axis)
        return ir.take(joined, axis, positions).attribute(old.origin)


def _scales_each_channel(op: ir.Op) -> bool:
    scaled = isinstance(op, ir.Rescale | ir.Add | ir.Mul | ir.Sum)
    return scaled and op.out.per_channel  # type: ignore[attr-defined]


def _axes_touched(node: Node) -> list[int]:
    """The axes along which an element of the result may come from another position."""
    op = node.op
    if isinstance(op, ir.Slice | ir.Pad):
        return [axis for axis, size in enumerate(node.inputs[0].shape) if node.shape[axis] != size]
    if isinstance(op, ir.Transpose):
        return [axis for axis, source in enumerate(op.perm) if axis != source]
    if isinstance(op, ir.Take | ir.Concat | ir.Reverse | ir.Resample):
        return [op.axis]
    if isinstance(op, ir.Reduce):
        return list(op.axes)
    if isinstance(op, ir.MaxPool | ir.Resize) or (isinstance(op, ir.Conv) and op.is_depthwise):
        return [1, 2]
    return [] if isinstance(op, ir.Unary | ir.Binary) else list(range(node.rank))


def _for_channels(op: ir.Op, channels: np.ndarray) -> ir.Op:
    """The op that computes only those channels."""
    if isinstance(op, ir.Conv):
        return op.select(channels, len(channels) if op.is_depthwise else 1)
    if isinstance(op, ir.Slice):
        return replace(op, size=(*op.size[:-1], len(channels)))
    if isinstance(op, ir.Rescale | ir.Add | ir.Mul | ir.Sum):
        return replace(op, out=op.out.select(channels))
    return op
