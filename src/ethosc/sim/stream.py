"""The driver's envelope around a command stream, and the commands inside it."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np

from ethosc.errors import SimulationError
from ethosc.formats.payload import Payload
from ethosc.sim.hardware import CONFIGURATIONS, Hardware

MAX_STREAM_BYTES = 64 << 20

HAS_PAYLOAD = 0x4000
"""This bit of a command's code is set if a 32-bit payload follows the command."""

_CONFIGURATION, _STREAM, _NO_OP = 1, 2, 5
_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}
_CUT_SHORT = "the command stream is cut short"

_COP2_HEADER = struct.Struct("<4xH2xQ")  # major version, length of the entries
_COP2_ENTRY = struct.Struct("<III")  # type, length of the rest, length of the metadata
_COP2_METADATA = struct.Struct("<4s8xI")  # magic, configuration word
_COP2_STREAM = 1


def chip_name(payload: Payload) -> str:
    """The configuration that the stream was compiled for, such as ethos-u55-128."""
    return _open_envelope(payload.commands)[0]


def open_stream(data: bytes) -> tuple[Hardware, Iterator[tuple[int, int, int]]]:
    """The chip, and the byte offset, code and value of each command."""
    name, words = _open_envelope(data)
    if name not in CONFIGURATIONS:
        raise SimulationError(f"the simulator does not model {name}")
    return CONFIGURATIONS[name], split_commands(words.tolist())


def _open_envelope(data: bytes) -> tuple[str, np.ndarray]:
    if len(data) > MAX_STREAM_BYTES:
        raise SimulationError(f"the command stream is over {MAX_STREAM_BYTES >> 20} MiB")
    if data[:4] == b"COP1":
        return _open_cop1(data)
    if data[:4] == b"COP2":
        return _open_cop2(data)
    raise SimulationError(f"the command stream starts with {data[:4]!r}, not b'COP1' or b'COP2'")


def _open_cop1(data: bytes) -> tuple[str, np.ndarray]:
    words = np.frombuffer(data, "<u4", len(data) // 4)
    name, position = None, 1
    while position < len(words):
        word = int(words[position])
        action = word & 0xFF
        position += 1
        if action == _CONFIGURATION and position < len(words):
            name = _configured(int(words[position]))
            position += 2
        elif action == _STREAM and name is not None:
            length = (word >> 16) | (word & 0xFF00) << 8
            if position + length > len(words):
                break
            return name, words[position : position + length]
        elif action != _NO_OP:
            raise SimulationError(f"the command stream has an unexpected driver action, {action}")
    raise SimulationError(_CUT_SHORT)


def _open_cop2(data: bytes) -> tuple[str, np.ndarray]:
    metadata = _COP2_HEADER.size + _COP2_ENTRY.size
    if len(data) < metadata + _COP2_METADATA.size:
        raise SimulationError(_CUT_SHORT)
    version, entries_length = _COP2_HEADER.unpack_from(data)
    kind, entry_length, metadata_length = _COP2_ENTRY.unpack_from(data, _COP2_HEADER.size)
    magic, configuration = _COP2_METADATA.unpack_from(data, metadata)
    start, end = metadata + metadata_length, metadata - 4 + entry_length
    if version != 1:
        raise SimulationError(f"version {version} of the COP2 envelope is not modelled")
    if (kind, magic, end) != (_COP2_STREAM, b"VEUM", _COP2_HEADER.size + entries_length):
        raise SimulationError("the COP2 envelope holds something other than one command stream")
    if not start <= end <= len(data):
        raise SimulationError(_CUT_SHORT)
    return _configured(configuration), np.frombuffer(data, "<u4", (end - start) // 4, start)


def _configured(word: int) -> str:
    return f"ethos-{_PRODUCTS.get(word >> 28, 'unknown')}-{1 << (word & 0xF)}"


def split_commands(words: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yields (offset, code, value). With a payload, the value is `parameter << 32 | payload`."""
    numbered = enumerate(words)
    for position, word in numbered:
        value = word >> 16
        if word & HAS_PAYLOAD:
            following = next(numbered, None)
            if following is None:
                return
            value = value << 32 | following[1]
        yield 4 * position, word & 0xFFFF, value
