"""A command stream as a list of operations, each with all the registers that it sees."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ethosc.formats.payload import Payload
from ethosc.sim import u55, u85
from ethosc.sim.registers import Opcode
from ethosc.sim.stream import HAS_PAYLOAD, open_stream

Command = tuple[int, int]
"""A code, and a value: the 16-bit parameter, above the 32-bit payload if there is one."""

CONV, DEPTHWISE, POOL, ELEMENTWISE, RESIZE, DMA_START, DMA_WAIT, KERNEL_WAIT = (
    int(Opcode[name])
    for name in "CONV DEPTHWISE POOL ELEMENTWISE RESIZE DMA_START DMA_WAIT KERNEL_WAIT".split()  # noqa: SIM905
)
STOP: Command = (int(Opcode.STOP), 0xFFFF)
INTERNAL = 0x100
"""The region of the NPU's internal RAM. A DMA register has this bit set for it."""
REGISTER_NAMES = {"u55": u55.REGISTER_NAMES, "u65": u55.REGISTER_NAMES, "u85": u85.REGISTER_NAMES}

_KERNELS = {CONV, DEPTHWISE, POOL, ELEMENTWISE, RESIZE}
_CODES = {name: code for code, name in u55.REGISTER_NAMES.items()}
# Where the COP2 envelope gives the length of all its entries, and of its one entry.
_COP2_LENGTHS = ((8, "<Q"), (20, "<I"))


class Registers(dict[str, int]):
    """Values by name. A register that no command has set reads as zero."""

    def __missing__(self, name: str) -> int:
        return 0


@dataclass(slots=True)
class Operation:
    """A kernel, which is any work of the MAC or elementwise units, or a DMA transfer."""

    code: int
    parameter: int
    registers: Registers
    """The DMA registers for a transfer, and all the others for a kernel."""
    waits: tuple[Command, ...] = ()
    """The waits between the previous operation and this one."""
    offset: int = 0
    """Of the command that starts it, in bytes from the first command."""
    waits_offset: int = 0
    """Of its first wait. If it has none, this equals `offset`."""

    @property
    def is_transfer(self) -> bool:
        return self.code == DMA_START


class Rewritten(NamedTuple):
    """What a pass made of a payload."""

    payload: Payload
    origins: dict[int, int]
    """For the offset of each operation, the offset of the one that it comes from."""

    def moved(self, values: Mapping[int, float]) -> dict[int, float]:
        """Values that were kept by the offsets of the old operations, by those of the new."""
        return {new: values[old] for new, old in self.origins.items() if old in values}

    def then(self, later: Rewritten | None) -> Rewritten:
        """After a further pass, if that changed anything."""
        if later is None:
            return self
        return Rewritten(later.payload, {new: self.origins[x] for new, x in later.origins.items()})


def read(data: bytes) -> list[Operation]:
    hardware, commands = open_stream(data)
    return read_commands(commands, hardware.family)


def read_commands(commands: Iterable[tuple[int, int, int]], family: str) -> list[Operation]:
    """`commands` gives the offset, the code and the value of each."""
    kernel, transfer = Registers(), Registers()
    places = {
        code: (transfer if name.startswith("DMA") else kernel, name)
        for code, name in REGISTER_NAMES[family].items()
    }
    operations: list[Operation] = []
    waits: tuple[Command, ...] = ()
    first_wait = 0
    for offset, code, value in commands:
        if place := places.get(code):
            place[0][place[1]] = value
        elif code in (DMA_WAIT, KERNEL_WAIT):
            first_wait, waits = first_wait if waits else offset, (*waits, (code, value))
        elif code in _KERNELS or code == DMA_START:
            registers = Registers(transfer if code == DMA_START else kernel)
            operations.append(
                Operation(code, value, registers, waits, offset, first_wait if waits else offset)
            )
            waits = ()
        elif code == Opcode.STOP:
            break
    return operations


def lay_out(operations: Sequence[Operation]) -> tuple[list[int], list[Operation]]:
    """The words of a U55 or U65 stream, and the operations with their places in it.

    The stream sets only the registers that change.
    """
    state: dict[str, int] = {}
    words: list[int] = []
    placed = []
    for operation in operations:
        code, parameter, registers = operation.code, operation.parameter, operation.registers
        changes = [item for item in registers.items() if state.get(item[0]) != item[1]]
        state.update(changes)
        words += encode((_CODES[name], value) for name, value in changes)
        waits_offset = 4 * len(words)
        words += encode([*operation.waits, (code, parameter)])
        offset = 4 * len(words) - 4
        placed.append(Operation(code, parameter, registers, operation.waits, offset, waits_offset))
    return words + encode([STOP]), placed


def rewritten(payload: Payload, operations: Sequence[Operation]) -> Rewritten:
    """Each operation must have the offset of the one in the payload that it comes from."""
    words, placed = lay_out(operations)
    origins = {new.offset: old.offset for new, old in zip(placed, operations, strict=True)}
    return Rewritten(replace(payload, commands=repacked(payload.commands, words)), origins)


def encode(commands: Iterable[Command]) -> list[int]:
    words: list[int] = []
    for code, value in commands:
        if code & HAS_PAYLOAD:
            words += (value >> 32 << 16 | code, value & 0xFFFFFFFF)
        else:
            words.append(value << 16 | code)
    return words


def repacked(data: bytes, words: Sequence[int]) -> bytes:
    """Other commands in the driver's envelope of the stream `data`."""
    body = np.array(words, "<u4").tobytes()
    old_size = sum(8 if code & HAS_PAYLOAD else 4 for _, code, _ in open_stream(data)[1])
    envelope = bytearray(data[: len(data) - old_size])
    if data.startswith(b"COP2"):
        for place, form in _COP2_LENGTHS:
            (length,) = struct.unpack_from(form, envelope, place)
            struct.pack_into(form, envelope, place, length + len(body) - old_size)
    else:
        # The last word of a COP1 envelope holds the count of words, with its high byte first.
        envelope[-3:] = struct.pack("<BH", *divmod(len(words), 1 << 16))
    return bytes(envelope) + body
