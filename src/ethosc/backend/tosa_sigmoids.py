"""The NPU's built-in int16 sigmoid and tanh, which TOSA cannot ask for.

Each is written as a rescale and then a clamp to a range that no other op of the graph has. Vela
makes one pooling operation of the two. In the command stream, the function then takes the place of
that range. The result is the operation that Vela itself writes for an int16 .tflite.
"""

from __future__ import annotations

import itertools
import math

from ethosc import ir
from ethosc.errors import VelaError
from ethosc.formats.payload import Payload
from ethosc.ir import INT16
from ethosc.stream.operations import POOL, Rewritten, read, rewritten

_TANH, _SIGMOID = 3, 4
_REGISTER_BITS = 0xFFFF


def marks(graph: ir.Graph) -> dict[bool, ir.Clamp]:
    """The clamps that stand for the two functions, by `as_tanh`."""
    taken = {node.op.low for node in graph.nodes if isinstance(node.op, ir.Clamp)}
    free = (low for low in itertools.count(INT16.min + 1) if low not in taken)
    return {as_tanh: ir.Clamp(next(free), INT16.max - 1) for as_tanh in (False, True)}


def with_sigmoids(payload: Payload, graph: ir.Graph) -> Rewritten | None:
    """None if the graph has none. Raises `VelaError` if a mark is lost or is on another op."""
    left = sum(node.size for node in graph.nodes if node.match(ir.Sigmoid))
    if not left:
        return None
    functions = {
        (mark.low & _REGISTER_BITS, mark.high): _TANH if as_tanh else _SIGMOID
        for as_tanh, mark in marks(graph).items()
    }
    operations = read(payload.commands)
    for operation in operations:
        registers = operation.registers
        if function := functions.get((registers["ACTIVATION_MIN"], registers["ACTIVATION_MAX"])):
            window = registers["KERNEL_HEIGHT_M1"], registers["KERNEL_WIDTH_M1"]
            if operation.code != POOL or any(window) or registers["ACTIVATION"]:
                raise VelaError("Vela joined a built-in sigmoid to another operation")
            low = INT16.min & _REGISTER_BITS
            registers.update(ACTIVATION=function, ACTIVATION_MIN=low, ACTIVATION_MAX=INT16.max)
            left -= math.prod(registers[f"OFM_{x}_M1"] + 1 for x in ("HEIGHT", "WIDTH", "DEPTH"))
    if left > 0:
        raise VelaError("Vela left out a built-in sigmoid")
    return rewritten(payload, operations)
