"""Moves fixed orders of channels into the weights.

A shuffle or an interleaved split picks channels from all over its input. If the convolution that
makes them writes the channels of each reader side by side, every pick is a slice.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.target import Limits
from ethosc.transform.channels.wiring import Wiring
from ethosc.transform.simplify import absorb


def pick_by_weights(graph: ir.Graph) -> ir.Graph:
    """Writes each slice that picks scattered channels as a `Take`, which a convolution can absorb.

    Models pick every other channel with a reshape and a slice, which would move single bytes.
    """
    slices = [x for x in graph.nodes if x.match(ir.Slice) and x.shape[-1] < Limits.brick // 2]
    if not slices:
        return graph
    wiring = Wiring(graph)
    computed = set(wiring.computed)
    moves = (x for x in slices if x not in computed and x.size > len(wiring.slots[x]))
    picks = {x for x in moves if wiring.is_scattered(wiring.slots[x])}
    if not wiring.mixing or not picks:
        return graph
    return absorb(wiring.rebuilt(wiring.every, lambda conv: wiring.every(conv.inputs[0]), picks))


def order_channels(graph: ir.Graph, *, narrow: bool = False) -> ir.Graph:
    """The graph must be laid out. It is returned as it is if every pick is a slice already.

    With `narrow`, a convolution reads only the channels for which it has weights. That saves
    products, but may take a copy where it read a concatenation in place.
    """
    wiring = Wiring(graph)
    needed = {conv: _channels_needed(conv, narrow) for conv in wiring.mixing}
    reads = [wiring.slots[x] for operands in wiring.tied.values() for x in operands]
    reads += [wiring.slots[conv.inputs[0]][channels] for conv, channels in needed.items()]
    picks = [*reads, *(wiring.slots[x] for x in wiring.pinned)]
    skips = any(len(channels) < conv.inputs[0].shape[3] for conv, channels in needed.items())
    if not wiring.mixing or not (skips or any(map(wiring.is_scattered, picks))):
        return graph
    rank = _ranks(wiring, [wiring.wire_of_slot[slots] for slots in reads])

    def in_order(node: Node) -> np.ndarray:
        wires = wiring.wires(node)
        # A tensor has a wire twice if its halves are added, say. Such halves stay apart.
        return np.lexsort((rank[wires], _repeats_before(wires)))

    def read(conv: Node) -> np.ndarray:
        channels = in_order(conv.inputs[0])
        return channels[np.isin(channels, needed[conv])]

    return absorb(wiring.rebuilt(in_order, read))


def _channels_needed(conv: Node[ir.Conv], narrow: bool) -> np.ndarray:
    used = conv.op.weights.any((0, 1, 2))
    return np.flatnonzero(used) if narrow and used.any() else np.arange(len(used))


def _ranks(wiring: Wiring, reads: list[np.ndarray]) -> np.ndarray:
    """A place for each wire. Every tensor stores its channels in the order of their wires' places.

    Wires are grouped by the tensor that first makes them, and then by the ops that read them.
    Pinned wires keep the order of the first tensor that pins them.
    """
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for index, wires in enumerate(reads):
        for wire in wires.tolist():
            readers[wire].append(index)
    makers = wiring.owners(np.arange(wiring.slot_count)).tolist()
    free = sorted(readers, key=lambda wire: (makers[wire], readers[wire], wire))
    pinned = [wire for x in wiring.pinned for wire in wiring.wires(x).tolist()]
    order = list(dict.fromkeys([*pinned, *free]))
    rank = np.full(wiring.slot_count, len(order))
    rank[order] = np.arange(len(order))
    return rank


def _repeats_before(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), int)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
