"""The parts common to all C headers: the model's bytes, and the constants that firmware needs."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ethosc.export import c_source as c
from ethosc.formats.metadata import Metadata, Port, StateTie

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
    """Its offset in the arena, or None if the runtime allocates it."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.port.shape) * self.dtype.itemsize

    def with_shape(self, shape: tuple[int, ...]) -> Buffer:
        """Fills in a shape that the file does not state."""
        if self.port.shape:
            return self
        port = replace(self.port, shape=shape, dim_order=tuple(range(len(shape))))
        return replace(self, port=port)


class Meaning(NamedTuple):
    """What a buffer's values stand for."""

    name: str
    scale: float | None = None
    zero_point: int = 0


@dataclass(frozen=True)
class StateBuffer:
    name: str
    initial: bytes
    constants: Mapping[str, object]
    """The macros that locate it: an arena offset, or the indices of an input and an output."""

    @property
    def fill(self) -> int | None:
        """The fill byte, if every byte of the initial value is the same."""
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
    warnings: Sequence[str] = ()
    """The compiler's warnings, repeated because the header's user may not have seen them."""


def write(header: Header, name: str, section: str | None = None) -> str:
    """The header's text. Symbols start with `name`, made into a C identifier."""
    c.require_section(section)
    symbol = c.identifier(name)
    macro, arrays = symbol.upper(), []
    for side, buffers in ("input", header.inputs), ("output", header.outputs):
        for index, buffer in enumerate(buffers):
            if buffer.test is not None:
                arrays += c.array(f"{symbol}_test_{side}{index}", buffer.test)
    state_constants = []
    for index, state in enumerate(header.states):
        described = {"NAME": c.string(state.name), "BYTES": len(state.initial), **state.constants}
        if state.fill is not None:
            described["FILL"] = state.fill
        state_constants += c.defines(f"{macro}_STATE{index}", described)
        arrays += c.byte_array(f"{symbol}_state{index}_initial", state.initial)
    lines = [
        f"/* A model for {header.runtime} on Ethos-U, written by ethosc. */",
        *(c.comment(f"Warning: {warning}") for warning in header.warnings),
        f"#ifndef ETHOSC_{macro}_H",
        f"#define ETHOSC_{macro}_H",
        "",
        *(f"#include {each}" for each in header.includes),
        "",
        *constants(header, macro),
        *state_constants,
        *arrays,
        *c.byte_array(f"{symbol}_data", header.data, section and f'"{section}"'),
        *header.functions,
    ]
    return "\n".join([*lines, "#endif", ""])


def constants(header: Header, macro: str) -> list[str]:
    """The lines that define the model's sizes, and describe each input and output."""
    metadata = header.metadata
    overall = {
        "TARGET": c.string(metadata.target),
        "MEMORY_MODE": c.string(metadata.memory_mode),
        "DATA_SIZE": len(header.data),
        "DATA_CRC32": c.hexadecimal(zlib.crc32(header.data)),
        **header.sizes,
        "INPUT_COUNT": len(header.inputs),
        "OUTPUT_COUNT": len(header.outputs),
        "STATE_COUNT": len(header.states),
    }
    lines = [*c.defines(macro, overall), _LEGEND]
    for side, buffers in ("INPUT", header.inputs), ("OUTPUT", header.outputs):
        for index, buffer in enumerate(buffers):
            lines += c.defines(f"{macro}_{side}{index}", _described(buffer, metadata))
    return lines


def _described(buffer: Buffer, metadata: Metadata) -> dict[str, object]:
    port = buffer.port
    described: dict[str, object] = {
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
        described["OFFSET"] = buffer.offset
    if buffer.is_image and metadata.pixels:
        for key, values in zip(("MEAN", "STD"), metadata.pixels, strict=True):
            described[key] = c.initializer(map(c.real, values))
    meaning, scale, zero_point = meaning_of(buffer, metadata)
    described["MEANING"] = c.string(meaning)
    if scale is not None:
        described |= {"SCALE": c.real(scale), "ZERO_POINT": f"({zero_point})"}
    return described


def meaning_of(buffer: Buffer, metadata: Metadata) -> Meaning:
    port = buffer.port
    if buffer.is_image and metadata.pixels:
        return Meaning("pixels", 1 / 255, int(np.iinfo(buffer.dtype).min))
    if buffer.dtype.kind in "iu":
        return Meaning(
            "integer" if port.scale is None else "quantized", port.scale, port.zero_point
        )
    if buffer.dtype.name in ("float32", "float64"):
        # The program quantizes internally. A scale of 1 keeps the header's formula true.
        return Meaning("real", 1.0)
    return Meaning(buffer.dtype.name)


def first_state(buffer: Buffer, tie: StateTie) -> bytes:
    """A state's initial bytes: from the model, else from the calibration data, else 0.0."""
    port = buffer.port
    levels = tie.initial or tie.start
    if buffer.dtype.kind in "iu":
        return levels or np.full(port.shape, port.zero_point, buffer.dtype).tobytes()
    if not levels or port.scale is None:
        return bytes(buffer.nbytes)
    real = (np.frombuffer(levels, port.dtype).astype(np.float32) - port.zero_point) * port.scale
    return real.astype(buffer.dtype).tobytes()
