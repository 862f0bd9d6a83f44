"""Reading FlatBuffers that may be damaged.

The `flatbuffers` package has no verifier for Python: its readers follow any offset, negative ones
too, and believe any length.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

from ethosc.errors import InputError

T = TypeVar("T")


class Flatbuffer:
    def __init__(self, data: bytes, kind: str) -> None:
        """`kind` names the format in messages."""
        self._data = memoryview(data)
        self._kind = kind
        # Tables may share a vector, so a small file could otherwise cost unbounded time to read.
        self._allowance = 8 * len(data)

    def root(self) -> FlatTable:
        return FlatTable(self, self.follow(0))

    def damaged(self, reason: str) -> InputError:
        return InputError(f"the {self._kind} file is damaged or cut short: {reason}")

    def view(self, start: int, length: int) -> memoryview:
        if start < 0 or start + length > len(self._data):
            raise self.damaged("it refers to data past its end")
        return self._data[start : start + length]

    def copy(self, start: int, length: int) -> bytes:
        view = self.view(start, length)
        self._allowance -= length
        if self._allowance < 0:
            raise self.damaged("it refers to far more data than it holds")
        return bytes(view)

    def number(self, position: int, code: str) -> Any:
        return struct.unpack(f"<{code}", self.view(position, struct.calcsize(f"<{code}")))[0]

    def follow(self, position: int) -> int:
        return position + self.number(position, "I")

    def pick(self, items: Sequence[T], index: int, what: str) -> T:
        if not 0 <= index < len(items):
            raise self.damaged(f"it has no {what} number {index}")
        return items[index]


class FlatTable:
    """Fields are numbered as the schema declares them, and typed by `struct` codes.

    An absent number reads as zero, and an absent vector or string as empty.
    """

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self._file = file
        self._position = position
        self._vtable = position - file.number(position, "i")
        self._vtable_size = file.number(self._vtable, "H")

    def number(self, field: int, code: str) -> Any:
        position = self._locate(field)
        return 0 if position is None else self._file.number(position, code)

    def table(self, field: int) -> FlatTable | None:
        position = self._locate(field)
        return None if position is None else FlatTable(self._file, self._file.follow(position))

    def required(self, field: int) -> FlatTable:
        if (table := self.table(field)) is None:
            raise self._file.damaged("a required table is missing")
        return table

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        start, count = self._vector(field)
        data = self._file.copy(start, count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def tables(self, field: int) -> list[FlatTable]:
        start, _ = self._vector(field)
        offsets = enumerate(self.numbers(field, "I"))
        return [FlatTable(self._file, start + 4 * index + offset) for index, offset in offsets]

    def length(self, field: int) -> int:
        return self._vector(field)[1]

    def data(self, field: int) -> bytes:
        return self._file.copy(*self._vector(field))

    def text(self, field: int) -> str:
        return self.data(field).decode(errors="replace")

    def _locate(self, field: int) -> int | None:
        entry = 4 + 2 * field
        offset = self._file.number(self._vtable + entry, "H") if entry < self._vtable_size else 0
        return self._position + offset if offset else None

    def _vector(self, field: int) -> tuple[int, int]:
        if (position := self._locate(field)) is None:
            return 0, 0
        start = self._file.follow(position)
        return start + 4, self._file.number(start, "I")
