"""Lets a first convolution read a camera's bytes directly, without a copy that makes them signed.

TOSA has no convolution of uint8, so the graph flips each byte's top bit first. The NPU
does have one. Vela is given the graph without the flip, and the kernels that read the input are
then marked as unsigned, with a zero point that is 128 higher. That computes the same bits.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.formats.payload import Payload, Slot
from ethosc.stream.operations import (
    CONV,
    DEPTHWISE,
    Operation,
    Registers,
    Rewritten,
    read,
    rewritten,
)

_FLIP = np.arange(-128, 128) ^ -128
_SIGNED = 1


def without_flips(graph: ir.Graph) -> tuple[ir.Graph, dict[int, int]]:
    """The graph without the flips that only convolutions read.

    Also gives, by the position of each such input, how many elements those convolutions make.
    """
    new: dict[ir.Node, ir.Node] = {}
    sizes = {}
    for position, x in enumerate(graph.inputs):
        # A table cannot stand alone on every chip, so it may have been given a copy to follow.
        copies = [y for y in _beyond_views(graph, x) if y.match(ir.Copy)]
        readers = (y for source in (x, *copies) for y in _beyond_views(graph, source))
        flips = [y for y in readers if y not in copies]
        layers = [y for flip in flips for y in _beyond_views(graph, flip)]
        if layers and all(map(_is_flip, flips)) and all(y.match(ir.Conv) for y in layers):
            sizes[position] = sum(y.size for y in layers)
            new |= {y: replace(y, op=ir.Reshape(y.shape)) for y in (*copies, *flips)}
    for node in graph.nodes if new else ():
        if any(x in new for x in node.inputs):
            inputs = tuple(new.get(x, x) for x in node.inputs)
            new[node] = replace(new.get(node, node), inputs=inputs)
    return ir.Graph(graph.inputs, tuple(new.get(x, x) for x in graph.outputs)), sizes


def reading_unsigned(payload: Payload, sizes: Mapping[int, int]) -> Rewritten | None:
    """None unless the stream reads those inputs with just the convolutions that were expected."""
    operations = read(payload.commands)
    for position, remaining in sizes.items():
        # Once the last of them has run, the input's memory may hold other tensors.
        for index, operation in enumerate(operations):
            if remaining > 0 and _reads(operation, payload.inputs[position]):
                if operation.code not in (CONV, DEPTHWISE):
                    return None
                r = Registers(operation.registers)
                r["IFM_PRECISION"] &= ~_SIGNED
                r["IFM_ZERO_POINT"] = (r["IFM_ZERO_POINT"] + 128) & 0xFF
                operations[index] = replace(operation, registers=r)
                remaining -= (
                    (r["OFM_HEIGHT_M1"] + 1) * (r["OFM_WIDTH_M1"] + 1) * (r["OFM_DEPTH_M1"] + 1)
                )
        if remaining:
            return None
    return rewritten(payload, operations)


def _is_flip(node: ir.Node) -> bool:
    table = node.match(ir.Table)
    return table is not None and np.array_equal(table.op.entries, _FLIP)


def _beyond_views(graph: ir.Graph, node: ir.Node) -> list[ir.Node]:
    """What reads the node's bytes where they lie. An output stands for its own reader."""
    found = [node] * (node in graph.outputs)
    for reader in graph.readers[node]:
        is_view = isinstance(reader.op, ir.Reshape | ir.Slice)
        found += _beyond_views(graph, reader) if is_view else [reader]
    return found


def _reads(operation: Operation, slot: Slot) -> bool:
    r = operation.registers
    names = (
        ("DMA0_SRC_REGION", "DMA0_SRC") if operation.is_transfer else ("IFM_REGION", "IFM_BASE0")
    )
    return r[names[0]] == slot.region and 0 <= r[names[1]] - slot.offset < slot.nbytes
