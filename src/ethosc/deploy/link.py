"""The host's side of the serial protocol. templates/validate/main.c.jinja is the board's.

One request is in flight at a time, and is repeated until its reply arrives intact. Both are SLIP
frames (RFC 1055) that end in their CRC-32, and all numbers are little-endian:

    request   sequence: u16, command: u8, tensor: u8, offset: u32, count: u32, data for a WRITE
    reply     sequence: u16, command + 0x80: u8, status: i8, data
"""

from __future__ import annotations

import contextlib
import enum
import secrets
import struct
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import serial

from ethosc.errors import Error, InputError

VERSION = 1
MAX_CHUNK = 512
"""The most bytes of a tensor in one frame. The firmware's buffer has this size."""
_MIN_CHUNK = 16
"""Each lost frame halves the next one, down to this, so that some get through a noisy line."""
_MIN_PATIENCE = 0.02
"""Seconds to wait for a reply before repeating a request. It grows on a line that is slow."""
_LEAST_ATTEMPTS = 20
"""The wait stops growing where about this many attempts fit in the timeout."""
_BITS_PER_BYTE = 10

_END, _ESCAPE, _ESCAPED_END, _ESCAPED_ESCAPE = b"\xc0", b"\xdb", b"\xdb\xdc", b"\xdb\xdd"
_REQUEST, _REPLY, _CRC = struct.Struct("<HBBII"), struct.Struct("<HBb"), struct.Struct("<I")
_IS_REPLY = 0x80


class BoardError(Error):
    """The board, its firmware or the line to it failed."""


class Command(enum.IntEnum):
    HELLO, SELF_TEST, RESET, WRITE, RUN, READ = range(6)


class Status(enum.IntEnum):
    """`ethosc_status` of ethosc.h, and then those of the protocol."""

    OK = 0
    BUSY = 1
    RUN_FAILED = -1
    OUT_OF_ORDER = -2
    DAMAGED = -3
    DIFFERS = -4
    NO_FAST_MEMORY = -5
    NOT_LOADED = -6
    NO_NPU = -64
    RESTARTED = -65
    BAD_REQUEST = -66


class Reply(NamedTuple):
    status: int
    data: bytes


@contextlib.contextmanager
def open_link(port: str, baud: int, timeout: float) -> Iterator[Link]:
    """`port` is a device or any URL that pyserial takes."""
    try:
        line = serial.serial_for_url(
            port, baud, timeout=_MIN_PATIENCE / 2, write_timeout=timeout, exclusive=True
        )
    except (OSError, ValueError, TypeError, OverflowError) as error:
        reason = getattr(error.__context__, "strerror", None) or error
        raise InputError(f"cannot open the port {port}: {reason}") from error
    with line:
        yield Link(line, timeout)


class Link:
    def __init__(self, line: serial.SerialBase, timeout: float) -> None:
        self.port: str = line.port
        self.timeout = timeout
        self.repeats = 0
        """How many transfers of tensors had to be sent again."""
        self._line, self._chunk, self._patience = line, MAX_CHUNK, _MIN_PATIENCE
        # A reply that is left over from an earlier session must not match.
        self._sequence = secrets.randbits(16)
        self._unfinished, self._noise, self._has_answered = b"", b"", False

    def ask(
        self, command: Command, tensor: int = 0, offset: int = 0, data: bytes = b"", count: int = 0
    ) -> Reply:
        """Sends a new request. It may cover only the first part of `data`, or of `count` bytes."""
        self._sequence = (self._sequence + 1) & 0xFFFF
        return self._exchange(command, tensor, offset, data, count or len(data))

    def ask_again(self, command: Command) -> Reply:
        """Repeats the last request, to which the board has said that it is busy."""
        return self._await(command, 0) or self._exchange(command, 0, 0, b"", 0)

    def _exchange(
        self, command: Command, tensor: int, offset: int, data: bytes, count: int
    ) -> Reply:
        began, patience, self._noise = time.monotonic(), self._patience, b""
        is_first, longest = True, self.timeout / _LEAST_ATTEMPTS
        while time.monotonic() - began < self.timeout:
            chunk = min(count, self._chunk)
            head = _REQUEST.pack(self._sequence, command, tensor, offset, chunk)
            self._send(head + data[:chunk])
            # Only a transfer tells of the line. Other commands take as long as the model does.
            if (reply := self._await(command, chunk, patience)) is not None:
                if count and is_first:
                    self._chunk = min(self._chunk + self._chunk // 4, MAX_CHUNK)
                    self._patience = min(_MIN_PATIENCE + time.monotonic() - began, longest)
                return reply
            patience, is_first = min(2 * patience, longest), False
            if count:
                self.repeats += 1
                self._chunk, self._patience = max(self._chunk // 2, _MIN_CHUNK), patience
        raise BoardError(self._silence(command))

    def _send(self, body: bytes) -> None:
        body += _CRC.pack(zlib.crc32(body))
        escaped = body.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(_END, _ESCAPED_END)
        with self._connected():
            self._line.write(_END + escaped + _END)

    def _await(self, command: Command, count: int, patience: float = _MIN_PATIENCE) -> Reply | None:
        """The reply to the current request, or None if it does not come in time."""
        overhead = _REQUEST.size + _REPLY.size + 2 * _CRC.size
        # Escapes can double a frame.
        transit = 2 * (overhead + count) * _BITS_PER_BYTE / self._line.baudrate
        deadline = time.monotonic() + transit + patience
        shortest = _REPLY.size + _CRC.size + (count if command == Command.READ else 0)
        while time.monotonic() < deadline:
            with self._connected():
                received = self._line.read(max(shortest - len(self._unfinished), 1))
            self._noise = (self._noise + received)[:60]
            *frames, self._unfinished = (self._unfinished + received).split(_END)
            for frame in frames:
                if (reply := self._parse(frame, command)) is not None:
                    self._has_answered = True
                    return reply
        return None

    def _parse(self, frame: bytes, command: Command) -> Reply | None:
        frame = frame.replace(_ESCAPED_END, _END).replace(_ESCAPED_ESCAPE, _ESCAPE)
        body, crc = frame[: -_CRC.size], frame[-_CRC.size :]
        if len(body) < _REPLY.size or crc != _CRC.pack(zlib.crc32(body)):
            return None
        sequence, answered, status = _REPLY.unpack_from(body)
        if (sequence, answered) != (self._sequence, command | _IS_REPLY):
            return None
        return Reply(status, body[_REPLY.size :])

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BoardError(f"the connection to {self.port} was lost: {error}") from error

    def _silence(self, command: Command) -> str:
        waited = f"{self.timeout:g} s"
        if self._noise and self._has_answered:
            return (
                f"the line to {self.port} is too noisy: no reply arrived intact in {waited}. "
                "Check the cable and its ground, or use a lower baud rate on both sides."
            )
        if self._noise:
            return (
                f"{self.port} sends data, but no intact reply: {self._noise!r}. The baud rate may "
                f"not be {self._line.baudrate} (see --baud), the line may be very noisy, or the "
                "board may be running other firmware than that of `ethosc project`."
            )
        if not self._has_answered:
            return (
                f"nothing answered on {self.port} in {waited}. Check that the board has power and "
                "runs the firmware of `ethosc project`, and that this is its port and baud rate."
            )
        if command in (Command.READ, Command.WRITE):
            return f"the board at {self.port} stopped answering for {waited}. Check the cable."
        return (
            f"the board at {self.port} did not answer for {waited} while it ran the model. Its CPU "
            "may have faulted, or the line may be dead. If it is only slow, raise --timeout."
        )
