"""Puts other commands in the place of some of Vela's."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ethosc.runtime_weights.generator import Generator
from ethosc.runtime_weights.operations import Stage
from ethosc.sim.registers import Opcode
from ethosc.sim.stream import HAS_PAYLOAD, open_stream, split_commands

Command = tuple[int, int]
"""A code and a value."""

_OPCODES = set(Opcode)
_WAITS = (Opcode.DMA_WAIT, Opcode.KERNEL_WAIT)
_BARRIER: list[Command] = [(code, 0) for code in _WAITS]


class Patch(NamedTuple):
    after: int
    last: int
    """It replaces the commands whose offsets are over `after`, up to this one."""
    commands: list[Command]


def staged_commands(stages: Sequence[Stage], generator: Generator) -> list[Command]:
    """The NPU is idle before each stage, and after the last. The generator's waits know neither
    of the commands around these, nor that weights may be written by an earlier operation."""
    starts = (index == 0 for stage in stages for index in range(len(stage)))
    words = generator.commands([operation for stage in stages for operation in stage])
    commands: list[Command] = []
    for _, code, value in split_commands(words):
        if code == Opcode.STOP or (code in _OPCODES and code not in _WAITS and next(starts)):
            commands += _BARRIER
        if code not in (Opcode.STOP, *_WAITS):
            commands.append((code, value))
    return commands


def size_of(commands: Iterable[Command]) -> int:
    return sum(8 if code & HAS_PAYLOAD else 4 for code, _ in commands)


def splice(data: bytes, patches: Sequence[Patch]) -> tuple[bytes, dict[int, int]]:
    """The new stream in its COP1 envelope, and the new offset of each operation that is left.

    Vela sets a register only when it changes, so those that a patch has set, or has kept from being
    set, are put right before the next operation.
    """
    original = list(open_stream(data)[1])
    pending = sorted(patches, reverse=True)
    expected: dict[int, int] = {}
    stale: set[int] = set()
    words: list[int] = []
    moved: dict[int, int] = {}
    for offset, code, value in original:
        if code not in _OPCODES:
            expected[code] = value
        if pending and pending[-1].after < offset <= pending[-1].last:
            stale.add(code)
        else:
            stale.discard(code)
            if code in _OPCODES:
                words += _words((x, expected[x]) for x in sorted(stale) if x in expected)
                stale.clear()
            moved[offset] = 4 * len(words)
            words += _words([(code, value)])
        if pending and offset == pending[-1].last:
            commands = pending.pop().commands
            words += _words(commands)
            stale.update(code for code, _ in commands)
            moved.setdefault(offset, 4 * (len(words) - len(_BARRIER) - 1))
    # The envelope ends in a word with the stream's length, in two parts, above an action's code.
    envelope = data[: len(data) - size_of(command[1:] for command in original)]
    length = struct.pack("<BH", len(words) >> 16, len(words) & 0xFFFF)
    return envelope[:-3] + length + struct.pack(f"<{len(words)}I", *words), moved


def _words(commands: Iterable[Command]) -> Iterator[int]:
    for code, value in commands:
        if code & HAS_PAYLOAD:
            yield from (value >> 32 << 16 | code, value & 0xFFFFFFFF)
        else:
            yield value << 16 | code
