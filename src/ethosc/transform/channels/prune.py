"""Drops the channels that no output depends on.

Training with weight decay leaves many channels that only zero weights read, or that are the same
for every input. So does pruning by masks.
"""

from __future__ import annotations

import numpy as np

from ethosc import ir
from ethosc.ir import Node
from ethosc.target import Limits
from ethosc.transform.channels.bounds import fold_constant_channels
from ethosc.transform.channels.wiring import Wiring, is_dense


def prune_channels(graph: ir.Graph) -> ir.Graph:
    """The graph must be laid out."""
    if not any(map(is_dense, graph.nodes)):
        return graph
    graph = fold_constant_channels(graph)
    wiring = Wiring(graph)
    live = _live_wires(wiring)
    if all(live[wiring.wires(node)].all() for node in wiring.computed):
        return graph

    def kept(node: Node) -> np.ndarray:
        return np.flatnonzero(live[wiring.wires(node)])

    return wiring.rebuilt(kept, lambda conv: kept(conv.inputs[0]))


def _live_wires(wiring: Wiring) -> np.ndarray:
    live = np.zeros(wiring.slot_count, bool)
    for node in wiring.pinned:
        live[wiring.wires(node)] = True
    for conv in reversed(wiring.mixing):
        needed = conv.op.weights.any((1, 2))[live[wiring.wires(conv)]].any(0)
        live[wiring.wires(conv.inputs[0])[needed]] = True
    # The channels that are added from here on are computed but not used, so they need no inputs.
    for node in wiring.graph.nodes:
        if isinstance(node.op, ir.Concat | ir.Slice) and node not in wiring.tied:
            for run in node.inputs if node.match(ir.Concat) else [node]:
                _keep_whole_bricks(live, wiring.wires(run))
    for conv in wiring.mixing:
        # A convolution must read something, even if all its weights are zero.
        if not live[wires := wiring.wires(conv.inputs[0])].any():
            live[wires[0]] = True
    return live


def _keep_whole_bricks(live: np.ndarray, wires: np.ndarray) -> None:
    """A run of channels is read and written fastest if it starts at a multiple of 16."""
    if len(wires) % Limits.brick == 0:
        dead = wires[~live[wires]]
        live[dead[: len(dead) % Limits.brick]] = True
