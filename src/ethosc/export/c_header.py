"""What every C header has: the model's bytes, and the constants that firmware needs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ethosc.export import c_source as c
from ethosc.formats.metadata import Metadata, Port

_LEGEND = """\
/* Inputs and outputs as firmware writes and reads them: real = (stored - ZERO_POINT) * SCALE.
 * For pixels, the model sees (real - MEAN) / STD, which the NPU computes.
 * SHAPE is in memory order, and DIM_ORDER gives the PyTorch axis of each entry. */"""


@dataclass(frozen=True)
class Buffer:
    """An input or an output, as firmware sees it."""

    port: Port
    dtype: np.dtype
    is_image: bool = False
    test: np.ndarray | None = None
    """Its part of the test vector, in memory order."""
    offset: int | None = None
    """In the arena, if the header places it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.port.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class StateBuffer:
    name: str
    initial: bytes
    constants: Mapping[str, int]
    """Where firmware finds it."""

    @property
    def fill(self) -> int | None:
        """The byte that the initial value repeats, if it is that simple."""
        first = self.initial[0]
        return first if self.initial.count(first) == len(self.initial) else None


@dataclass(frozen=True)
class Header:
    runtime: str
    data: bytes
    metadata: Metadata
    sizes: Mapping[str, int]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    states: Sequence[StateBuffer] = ()
    includes: Sequence[str] = ("<stdint.h>",)
    functions: Sequence[str] = ()


def write(header: Header, name: str, section: str | None = None) -> str:
    """The header's text. Symbols start with `name`, made into a C identifier."""
    c.require_section(section)
    symbol = c.identifier(name)
    macro, metadata = symbol.upper(), header.metadata
    overall = {
        "TARGET": c.string(metadata.target),
        "MEMORY_MODE": c.string(metadata.memory_mode),
        "DATA_SIZE": len(header.data),
        **header.sizes,
        "INPUT_COUNT": len(header.inputs),
        "OUTPUT_COUNT": len(header.outputs),
        "STATE_COUNT": len(header.states),
    }
    constants, arrays = [*c.defines(macro, overall), _LEGEND], []
    for side, buffers in ("input", header.inputs), ("output", header.outputs):
        for index, buffer in enumerate(buffers):
            constants += c.defines(f"{macro}_{side.upper()}{index}", _described(buffer, metadata))
            if buffer.test is not None:
                arrays += c.array(f"{symbol}_test_{side}{index}", buffer.test)
    for index, state in enumerate(header.states):
        described = {"NAME": c.string(state.name), "BYTES": len(state.initial), **state.constants}
        if state.fill is not None:
            described["FILL"] = state.fill
        constants += c.defines(f"{macro}_STATE{index}", described)
        arrays += c.byte_array(f"{symbol}_state{index}_initial", state.initial)
    lines = [
        f"/* A model for {header.runtime} on Ethos-U, written by ethosc. */",
        f"#ifndef ETHOSC_{macro}_H",
        f"#define ETHOSC_{macro}_H",
        "",
        *(f"#include {each}" for each in header.includes),
        "",
        *constants,
        *arrays,
        *c.byte_array(f"{symbol}_data", header.data, section),
        *header.functions,
    ]
    return "\n".join([*lines, "#endif", ""])


def _described(buffer: Buffer, metadata: Metadata) -> dict[str, object]:
    port = buffer.port
    constants: dict[str, object] = {
        "NAME": c.string(port.name),
        "TYPE": c.type_of(buffer.dtype),
        "RANK": len(port.shape),
        # C has no empty initializer, so a scalar gets one entry.
        "SHAPE": c.initializer(port.stored_shape or (1,)),
        "DIM_ORDER": c.initializer(port.dim_order or (0,)),
        "LAYOUT": c.string(port.layout),
        "ELEMENTS": math.prod(port.shape),
        "BYTES": buffer.nbytes,
    }
    if buffer.offset is not None:
        constants["OFFSET"] = buffer.offset
    meaning, scale, zero_point = buffer.dtype.name, None, 0
    if buffer.is_image and metadata.pixels:
        meaning, scale = "pixels", 1 / 255
        for key, values in zip(("MEAN", "STD"), metadata.pixels, strict=True):
            constants[key] = c.initializer(map(c.real, values))
    elif buffer.dtype.kind in "iu":
        meaning = "integer" if port.scale is None else "quantized"
        scale, zero_point = port.scale, port.zero_point
    elif meaning in ("float32", "float64"):
        # The program does the quantizing, and the formula still holds.
        meaning, scale = "real", 1.0
    constants["MEANING"] = c.string(meaning)
    if scale is not None:
        constants |= {"SCALE": c.real(scale), "ZERO_POINT": f"({zero_point})"}
    return constants


def initial_state(port: Port, own: bytes | None) -> bytes:
    """State that the caller tied has no first value of its own, so it starts as real zeros."""
    return own or np.full(port.shape, port.zero_point, port.dtype).tobytes()
