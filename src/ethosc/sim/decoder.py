"""From a stream of commands to a list of operations."""

from __future__ import annotations

from ethosc.errors import SimulationError
from ethosc.formats.payload import Payload
from ethosc.sim import u55, u85
from ethosc.sim.hardware import Hardware
from ethosc.sim.operation import Operation, Waits
from ethosc.sim.registers import Opcode, Registers
from ethosc.sim.stream import open_stream

_INSTRUCTION_SETS = {
    "u55": (u55.REGISTER_NAMES, u55.decode_work),
    "u65": (u55.REGISTER_NAMES, u55.decode_work),
    "u85": (u85.REGISTER_NAMES, u85.decode_work),
}


def decode(commands: bytes) -> tuple[Hardware, list[Operation]]:
    hardware, stream = open_stream(commands)
    names, decode_work = _INSTRUCTION_SETS[hardware.family]
    registers, waits = Registers(), Waits()
    operations: list[Operation] = []
    for offset, code, value in stream:
        if name := names.get(code):
            registers[name] = value
        elif code == Opcode.STOP:
            return hardware, operations
        elif code == Opcode.DMA_WAIT:
            waits = waits._replace(transfers=_stricter(waits.transfers, value))
        elif code == Opcode.KERNEL_WAIT:
            waits = waits._replace(operations=_stricter(waits.operations, value))
        elif code not in (Opcode.IRQ, Opcode.PMU_MASK):
            index = len(operations)
            try:
                work = decode_work(code, value, registers, hardware)
            except SimulationError as error:
                raise SimulationError(f"operation {index} at {offset:#x}: {error}") from None
            operations.append(Operation(index, offset, work, code == Opcode.DMA_START, waits))
            waits = Waits()
    raise SimulationError(
        f"the command stream ends after {len(operations)} operations, with no stop command"
    )


def listing(payload: Payload) -> list[str]:
    """One line for each operation: its index, its offset and what it does."""
    return [f"{op.index:5} {op.offset:#08x}  {op.work}" for op in decode(payload.commands)[1]]


def _stricter(earlier: int | None, count: int) -> int:
    return count if earlier is None else min(earlier, count)
