"""Formats values as source text that is valid in both C99 and C++17."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Mapping

import numpy as np

from ethosc.errors import InputError

ALIGNMENT = 32
"""The size of a data cache line, in bytes. The driver itself needs only 16."""

_TYPES = {
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
    # C has no portable type for these, so they are written as bit patterns.
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    # The real and imaginary parts are interleaved.
    "complex64": "float",
    "complex128": "double",
}
_STORAGE = {"float": "float32", "double": "float64"}
_LISTED_BYTES = 16 << 10
_ITEMS_PER_LINE, _BYTES_PER_LINE, _COMMENT_WIDTH = 16, 256, 94
# Octal digits are escaped too, or C would read them as part of a preceding escape.
_ESCAPES = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"?\\01234567' else f"\\{byte:o}"
    for byte in range(256)
]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def require_section(section: str | None) -> None:
    if section is not None and not re.fullmatch(r"[A-Za-z_.][A-Za-z0-9_.$]*", section):
        raise InputError(f"{section!r} is not a section name; use letters, digits, '.' and '_'")


def identifier(name: str) -> str:
    word = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def type_of(dtype: np.dtype) -> str:
    if dtype.kind not in "iu" and dtype.name not in _TYPES:
        raise InputError(f"a C header has no type for {dtype.name}")
    return _TYPES.get(dtype.name, f"{dtype.name}_t")


def string(text: str) -> str:
    """A literal in which nothing can end the string, open a comment or form a trigraph."""
    characters = map(chr, text.encode(errors="replace"))
    safe = (c if re.fullmatch(r"[A-Za-z0-9_. -]", c) else f"\\{ord(c):03o}" for c in characters)
    return f'"{"".join(safe)}"'


def hexadecimal(word: int) -> str:
    return f"{word:#010x}u"


def real(value: float, dtype: type[np.floating] = np.float32) -> str:
    suffix = "f" if dtype is np.float32 else ""
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        return f"{'-' * (value < 0)}__builtin_inf{suffix}()"
    return np.format_float_scientific(dtype(value), trim="0") + suffix


def initializer(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def comment(text: str) -> str:
    """A wrapped comment. Nothing in `text` can end it, join two lines or form a trigraph."""
    printable = re.sub(r"[^ -~]|\\", "?", " ".join(text.split()))
    safe = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable)
    return "/* " + "\n * ".join(textwrap.wrap(safe, _COMMENT_WIDTH)) + " */"


def defines(prefix: str, constants: Mapping[str, object]) -> list[str]:
    return [*(f"#define {prefix}_{key} {value}" for key, value in constants.items()), ""]


def array(symbol: str, values: np.ndarray) -> list[str]:
    c_type = type_of(values.dtype)
    flat = np.ascontiguousarray(values).ravel().view(_STORAGE.get(c_type, c_type[:-2]))
    if flat.dtype.kind == "f":
        items = [real(value, flat.dtype.type) for value in flat.tolist()]
    else:
        # C parses the smallest int64 as the negation of a literal that overflows.
        items = ["INT64_MIN" if value == -(2**63) else str(value) for value in flat.tolist()]
    return _listed(c_type, symbol, items or ["0"], None)


def byte_array(symbol: str, data: bytes, section: str | None = None) -> list[str]:
    """A large array is written as a string, which is under half the text and compiles many times
    faster. `section` is C source: a string literal, or a macro for one."""
    if len(data) <= _LISTED_BYTES:
        return _listed("uint8_t", symbol, [f"0x{byte:02x}" for byte in data], section)
    # A string literal gains a final zero. Both file formats end in a zero, so drop theirs.
    text = data.removesuffix(b"\0").decode("latin-1")
    rows = (text[at : at + _BYTES_PER_LINE] for at in range(0, len(text), _BYTES_PER_LINE))
    # __extension__ lifts -pedantic's limit on the length of a string.
    opening = f"__extension__ {_declaration('uint8_t', symbol, len(text) + 1, section)} ="
    return [opening, *(f'"{row.translate(_ESCAPES)}"' for row in rows), ";", ""]


def _listed(c_type: str, symbol: str, items: list[str], section: str | None) -> list[str]:
    rows = (items[at : at + _ITEMS_PER_LINE] for at in range(0, len(items), _ITEMS_PER_LINE))
    opening = f"{_declaration(c_type, symbol, len(items), section)} = {{"
    return [opening, *(",".join(row) + "," for row in rows), "};", ""]


def _declaration(c_type: str, symbol: str, count: int, section: str | None) -> str:
    attributes = f"aligned({ALIGNMENT}), unused" + (f", section({section})" if section else "")
    return f"static const {c_type} {symbol}[{count}] __attribute__(({attributes}))"
