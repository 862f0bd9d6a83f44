"""Adds plain copies within the scratch to a command stream, before and after all its work.

The commands are the same on every chip, and the same that Vela uses to copy a tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ethosc.errors import CompileError
from ethosc.formats.payload import SCRATCH

_CONFIGURATION, _STREAM = 1, 2
_STOP, _DMA_START, _DMA_WAIT, _KERNEL_WAIT = 0xFFFF0000, 0x10, 0x11, 0x12
_SOURCE_REGION, _TARGET_REGION, _SOURCE, _TARGET, _LENGTH = 0x130, 0x131, 0x4030, 0x4031, 0x4032


class DmaCopy(NamedTuple):
    """The addresses and the length are multiples of 16 bytes."""

    source: int
    target: int
    length: int
    source_region: int = SCRATCH


def with_copies(commands: bytes, before: Sequence[DmaCopy], after: Sequence[DmaCopy]) -> bytes:
    """No two copies on one side may touch the same bytes, unless both only read them."""
    if not before and not after:
        return commands
    head, work = _split(commands)
    drain = [_KERNEL_WAIT, _DMA_WAIT] if after else []
    return _joined(head, [*_copies(before), *work, *drain, *_copies(after)])


def emptied(commands: bytes) -> bytes:
    """A stream for the same chip that does nothing."""
    return _joined(_split(commands)[0], [])


def _copies(copies: Sequence[DmaCopy]) -> Iterator[int]:
    for source, target, length, region in copies:
        yield from (_SOURCE_REGION | region << 16, _SOURCE, source)
        yield from (_TARGET_REGION | SCRATCH << 16, _TARGET, target)
        yield from (_LENGTH, length, _DMA_START, _DMA_WAIT)


def _split(commands: bytes) -> tuple[list[int], list[int]]:
    """The driver's words before that which gives the stream's length, and the stream's work."""
    words, position = np.frombuffer(commands, "<u4").tolist(), 1
    while position < len(words) and (action := words[position] & 0xFF) != _STREAM:
        position += 3 if action == _CONFIGURATION else 1
    if commands[:4] != b"COP1" or position >= len(words) or words[-1] != _STOP:
        raise CompileError("Vela's command stream is not of the form that ethosc knows")
    return words[:position], words[position + 1 : -1]


def _joined(head: list[int], work: list[int]) -> bytes:
    high, low = divmod(len(work) + 1, 1 << 16)
    return np.array([*head, _STREAM | high << 8 | low << 16, *work, _STOP], "<u4").tobytes()
