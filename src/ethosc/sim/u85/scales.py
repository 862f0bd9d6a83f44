"""The scale registers, and the records that give each channel a bias and a scale of its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.memory import Block, ByteRange, Memory
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import Rounding, scale

_ROUNDINGS = {0: Rounding.DOUBLE, 1: Rounding.NATURAL, 3: Rounding.SYMMETRIC, 5: Rounding.FLOOR}

# A wider accumulator takes a wider bias, which leaves less room for the multiplier.
_RECORD_32 = np.dtype([("bias", "<i4"), ("multiplier", "<u4"), ("shift", "<u2")])
_RECORD_48 = np.dtype(
    [("bias", "<u4"), ("bias_top", "<i2"), ("multiplier", "<u2"), ("shift", "<u2")]
)


@dataclass(frozen=True, slots=True)
class ScaleRegister:
    multiplier: int
    shift: int
    rounding: Rounding
    headroom: int
    """Double rounding acts as if the value had first been shifted left by this many bits."""

    @classmethod
    def decode(cls, registers: Registers, name: str) -> ScaleRegister:
        multiplier, shift = registers.scale(name)
        parameter = registers[name] >> 32
        if (rounding := _ROUNDINGS.get(parameter >> 13)) is None:
            raise SimulationError(f"rounding mode {parameter >> 13} is not modelled")
        headroom = parameter >> 6 & 31 if rounding is Rounding.DOUBLE else 0
        if shift + headroom > 63:
            raise SimulationError(f"a total shift of {shift} + {headroom} bits is not modelled")
        return cls(multiplier & 0x7FFFFFFF, shift, rounding, headroom)

    @property
    def is_unit(self) -> bool:
        return self.multiplier == 1 << self.shift

    @property
    def blocks(self) -> list[Block]:
        return []

    def apply(self, memory: Memory, values: np.ndarray) -> np.ndarray:
        if self.is_unit:
            return values
        multiplier, shift = self.multiplier << self.headroom, self.shift + self.headroom
        return scale(values, multiplier, shift, self.rounding)

    def __str__(self) -> str:
        return f"{self.multiplier / 2**self.shift:.6g}"


@dataclass(slots=True)
class ScaleRecords:
    span: ByteRange
    wide: bool
    rounding: Rounding

    @property
    def blocks(self) -> list[Block]:
        return [self.span.block()]

    def apply(self, memory: Memory, sums: np.ndarray) -> np.ndarray:
        record, channels = _RECORD_48 if self.wide else _RECORD_32, sums.shape[-1]
        if self.span.length < channels * record.itemsize:
            raise SimulationError(f"its scale stream of {self.span.length} bytes is too short")
        records = np.frombuffer(memory.read_bytes(self.span), record, channels)
        bias = records["bias"].astype(np.int64)
        if self.wide:
            bias |= records["bias_top"].astype(np.int64) << 32
        multiplier = records["multiplier"].astype(np.int64) & (0x7FFF if self.wide else 0x7FFFFFFF)
        return scale(sums + bias, multiplier, records["shift"].astype(np.int64) & 63, self.rounding)

    def __str__(self) -> str:
        return str(self.span)


def output_scale(registers: Registers, *, wide: bool) -> ScaleRegister | ScaleRecords:
    register = ScaleRegister.decode(registers, "OFM_SCALE")
    if registers["OFM_PRECISION"] & 0x100:
        return register
    if register.headroom:
        raise SimulationError("shifted double rounding with per-channel scales is not modelled")
    return ScaleRecords(registers.span("SCALE"), wide, register.rounding)


def global_scale(registers: Registers) -> ScaleRegister:
    if not registers["OFM_PRECISION"] & 0x100:
        raise SimulationError("per-channel scaling of this operation is not modelled")
    return ScaleRegister.decode(registers, "OFM_SCALE")
