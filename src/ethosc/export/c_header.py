"""Writing a C header that holds a .pte or a .tflite, and the constants that firmware needs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from ethosc.errors import InputError
from ethosc.formats import tflite_schema
from ethosc.formats.metadata import Metadata, Port
from ethosc.formats.payload import Payload, Slot

_PER_LINE = 16
_HEX = [f"0x{byte:02x}," for byte in range(256)]


def write(
    container: bytes,
    payload: Payload,
    metadata: Metadata,
    *,
    name: str,
    section: str | None = None,
    test_inputs: Sequence[np.ndarray] | None = None,
    test_outputs: Sequence[np.ndarray] | None = None,
) -> str:
    """The header's text. Symbols start with `name`, made into a C identifier.

    Test vectors are the integers that the NPU reads and writes, in the order that it stores them.
    """
    metadata.require_describes(payload)
    require_section(section)
    symbol = _identifier(name)
    macro = symbol.upper()
    is_tflite = container[4:8] == tflite_schema.IDENTIFIER
    runtime = "TFLite Micro" if is_tflite else "ExecuTorch"
    lines = [
        f"/* A model for {runtime} on Ethos-U, written by ethosc. */",
        f"#ifndef ETHOSC_{macro}_H",
        f"#define ETHOSC_{macro}_H",
        "",
        "#include <stdint.h>",
        "",
        f"#define {macro}_TARGET {_string(metadata.target)}",
        f"#define {macro}_MEMORY_MODE {_string(metadata.memory_mode)}",
        f"#define {macro}_DATA_SIZE {len(container)}",
        f"#define {macro}_SCRATCH_SIZE {payload.scratch_size}",
        f"#define {macro}_FAST_SCRATCH_SIZE {metadata.fast_scratch_size}",
        f"#define {macro}_INPUT_COUNT {len(metadata.inputs)}",
        f"#define {macro}_OUTPUT_COUNT {len(metadata.outputs)}",
        "",
        "/* Inputs and outputs as the NPU stores them: real = (stored - ZERO_POINT) * SCALE.",
        " * SHAPE is in memory order, and DIM_ORDER gives the PyTorch axis of each entry. */",
    ]
    sides = (
        ("input", metadata.inputs, payload.inputs, test_inputs),
        ("output", metadata.outputs, payload.outputs, test_outputs),
    )
    for side, ports, slots, _ in sides:
        for index, (port, slot) in enumerate(zip(ports, slots, strict=True)):
            prefix = f"{macro}_{side.upper()}{index}"
            lines += [f"#define {prefix}_{key} {value}" for key, value in _constants(port, slot)]
            lines.append("")
    for side, ports, slots, arrays in sides:
        if arrays is not None:
            for index, (port, slot, array) in enumerate(zip(ports, slots, arrays, strict=True)):
                items = [f"{level}," for level in _levels(port, slot, array)]
                lines += _array(_c_type(port), f"{symbol}_test_{side}{index}", items)
    lines += _array("uint8_t", f"{symbol}_data", [_HEX[byte] for byte in container], section)
    return "\n".join([*lines, "#endif", ""])


def require_section(section: str | None) -> None:
    if section is not None and not re.fullmatch(r"[A-Za-z_.][A-Za-z0-9_.$]*", section):
        raise InputError(f"{section!r} is not a section name; use letters, digits, '.' and '_'")


def _constants(port: Port, slot: Slot) -> Iterator[tuple[str, object]]:
    yield "NAME", _string(port.name)
    yield "TYPE", _c_type(port)
    yield "RANK", len(port.shape)
    # C has no empty initializer, so a scalar gets one entry.
    yield "SHAPE", _initializer(port.stored_shape or (1,))
    yield "DIM_ORDER", _initializer(port.dim_order or (0,))
    yield "LAYOUT", _string(port.layout)
    yield "ELEMENTS", slot.elements
    yield "BYTES", slot.nbytes
    if port.scale is not None:
        yield "SCALE", np.format_float_scientific(np.float32(port.scale), trim="0") + "f"
        yield "ZERO_POINT", f"({port.zero_point})"


def _levels(port: Port, slot: Slot, array: np.ndarray) -> list[int]:
    if array.dtype.kind not in "iub" or array.nbytes != slot.nbytes or array.size != slot.elements:
        raise InputError(f"the test vector for {port.name!r} must be {slot.elements} {port.dtype}")
    return array.astype(_storage(port)).ravel().tolist()


def _array(c_type: str, symbol: str, items: list[str], section: str | None = None) -> list[str]:
    attributes = "aligned(16), unused" + (f', section("{section}")' if section else "")
    rows = (" ".join(items[at : at + _PER_LINE]) for at in range(0, len(items), _PER_LINE))
    return [
        f"static const {c_type} {symbol}[{len(items)}] __attribute__(({attributes})) = {{",
        *(f"    {row}" for row in rows),
        "};",
        "",
    ]


def _storage(port: Port) -> str:
    return "uint8" if port.dtype == "bool" else port.dtype


def _c_type(port: Port) -> str:
    return f"{_storage(port)}_t"


def _initializer(values: Sequence[int]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _identifier(name: str) -> str:
    word = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def _string(text: str) -> str:
    """A C literal in which nothing can end the string, open a comment or form a trigraph."""
    characters = map(chr, text.encode(errors="replace"))
    safe = (c if re.fullmatch(r"[A-Za-z0-9_. -]", c) else f"\\{ord(c):03o}" for c in characters)
    return f'"{"".join(safe)}"'
