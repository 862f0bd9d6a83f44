"""Finds the race with DMA that Vela can leave in a graph with a batch of two.

Vela runs such an op once for each item. It takes the range of memory of the second for empty, and
so lets a transfer overwrite that item while the op still reads it.
"""

from __future__ import annotations

from ethosc import ir
from ethosc.errors import SimulationError
from ethosc.formats.payload import Payload
from ethosc.sim.decoder import decode
from ethosc.sim.ordering import require_no_race


def races_in_batch(graph: ir.Graph, payload: Payload) -> bool:
    if not any(node.shape[-4:-3] == (2,) for node in graph.nodes):
        return False
    try:
        hardware, operations = decode(payload.commands)
    except SimulationError:
        # The final check says what is wrong with it.
        return False
    try:
        require_no_race(operations, hardware)
    except SimulationError:
        return True
    return False
