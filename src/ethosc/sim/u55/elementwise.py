"""Elementwise operations on one or two feature maps."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, MapShape, Scalar, element_type, zero_point
from ethosc.sim.hardware import Hardware
from ethosc.sim.memory import Memory
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import (
    GlobalScale,
    Rounding,
    leading_zeros,
    scale,
    shift_amounts,
    shift_right,
)
from ethosc.sim.u55.output import U55Output, decode_rounding


class U55Function(IntEnum):
    MUL = 0
    ADD = 1
    SUB = 2
    MIN = 3
    MAX = 4
    LRELU = 5
    ABS = 6
    CLZ = 7
    SHR = 8
    SHL = 9


_UNARY = {U55Function.LRELU, U55Function.ABS, U55Function.CLZ}
_SCALED = {U55Function.MUL, U55Function.ADD, U55Function.SUB, U55Function.LRELU, U55Function.ABS}
_SWAP, _SCALAR = 0x40, 0x80


@dataclass(slots=True)
class OperandScale:
    """The rescaling that brings an operand of an addition or subtraction to a common scale."""

    multiplier: int
    shift: int = 0
    rounding: Rounding = Rounding.NATURAL

    def apply(self, values: np.ndarray) -> np.ndarray:
        if self.shift:
            return scale(values, self.multiplier, self.shift, self.rounding)
        return values * self.multiplier


@dataclass(slots=True)
class U55Elementwise:
    mode: U55Function
    operands: list[FeatureMap | Scalar]
    operand_scales: list[OperandScale]
    scale: GlobalScale
    output: U55Output

    @classmethod
    def decode(cls, registers: Registers, hardware: Hardware, parameter: int) -> U55Elementwise:
        if parameter > U55Function.SHL:
            raise SimulationError(f"elementwise mode {parameter} is not modelled")
        if registers["IFM_UPSCALE"]:
            raise SimulationError("upscaling in an elementwise operation is not modelled")
        mode = U55Function(parameter)
        output = U55Output.decode(registers, hardware)
        first = FeatureMap.decode(registers, "IFM", output.map.shape)
        operands: list[FeatureMap | Scalar] = [first]
        if mode not in _UNARY:
            second = _second_operand(registers, first.shape)
            operands.insert(0 if registers["IFM2_BROADCAST"] & _SWAP else 1, second)
        size = first.dtype.itemsize
        if mode in (U55Function.CLZ, U55Function.SHL) and size != 4:
            raise SimulationError(f"{mode.name} of {first.dtype} is not modelled")
        result_scale = _result_scale(registers, mode, size, output.map.dtype.itemsize)
        scales = (
            _operand_scales(registers, size) if mode in (U55Function.ADD, U55Function.SUB) else []
        )
        return cls(mode, operands, scales, result_scale, output)

    def footprint(self) -> Footprint:
        return self.output.footprint([block for each in self.operands for block in each.blocks])

    def execute(self, machine: Machine) -> np.ndarray:
        memory = machine.memory
        values = [operand.read(memory) for operand in self.operands]
        if self.operand_scales:
            values = [s.apply(v) for s, v in zip(self.operand_scales, values, strict=True)]
        return self.output.store(memory, self._compute(memory, values[0], values[-1]))

    def _compute(self, memory: Memory, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        def scaled(values: np.ndarray) -> np.ndarray:
            return self.scale.apply(memory, values, self.output.rounding)

        match self.mode:
            case U55Function.MUL:
                return scaled(a * b)
            case U55Function.ADD:
                return scaled(a + b)
            case U55Function.SUB:
                return scaled(a - b)
            case U55Function.MIN:
                return np.minimum(a, b)
            case U55Function.MAX:
                return np.maximum(a, b)
            case U55Function.LRELU:
                return np.where(a < 0, scaled(a), a)
            case U55Function.ABS:
                return scaled(np.abs(a))
            case U55Function.CLZ:
                return leading_zeros(a)
            case U55Function.SHR:
                return shift_right(a, shift_amounts(b, 63), self.output.rounding)
            case U55Function.SHL:
                # Bits that leave the word are lost, as in TOSA's LOGICAL_LEFT_SHIFT.
                return (a << shift_amounts(b, 31)).astype(np.int32).astype(np.int64)

    def __str__(self) -> str:
        text = self.mode.name.lower() + (f" scale={self.scale}" if self.mode in _SCALED else "")
        return f"{text}: {', '.join(map(str, self.operands))} -> {self.output}"


def _second_operand(registers: Registers, shape: MapShape) -> FeatureMap | Scalar:
    bits = registers["IFM2_BROADCAST"]
    if bits & _SCALAR:
        dtype = element_type(registers, "IFM2")
        level = registers.level("IFM2_SCALAR", signed=dtype.kind == "i")
        return Scalar(level - zero_point(registers, "IFM2", dtype))
    height, width, depth = (1 if bits >> axis & 1 else size for axis, size in enumerate(shape))
    return FeatureMap.decode(registers, "IFM2", (height, width, depth))


def _result_scale(
    registers: Registers, mode: U55Function, size: int, output_size: int
) -> GlobalScale:
    if mode not in _SCALED:
        return GlobalScale()
    if (result := GlobalScale.decode(registers)) is None:
        raise SimulationError("per-channel scaling of an elementwise operation is not modelled")
    if mode is U55Function.MUL and size == 4:
        # Only the shift applies to a 32-bit product, whatever the multiplier's register holds.
        return GlobalScale(1, result.shift)
    if result.multiplier != 1 and 4 in (size, output_size):
        raise SimulationError(f"32-bit {mode.name} with a multiplier is not modelled")
    return result


def _operand_scales(registers: Registers, element_size: int) -> list[OperandScale]:
    precision = registers["IFM_PRECISION"]
    which = precision >> 8 & 3
    if which == 0:
        factors = [registers[name] & 0xFFFF for name in ("OPA_SCALE", "OPB_SCALE")]
        if element_size == 4 and factors != [1, 1]:
            raise SimulationError("scaling of 32-bit operands is not modelled")
        return [] if factors == [1, 1] else [OperandScale(factor) for factor in factors]
    # One operand, A or B, is scaled by OPA_SCALE. The other gets a fixed left shift.
    headroom = 20 if element_size == 1 else 15
    multiplier, shift = registers.scale("OPA_SCALE")
    if which == 3 or element_size == 4:
        raise SimulationError(f"operand scaling mode {which} is not modelled for this input")
    if shift + headroom > 63:
        raise SimulationError(f"an operand shift of {shift} is not modelled")
    full = OperandScale(multiplier << headroom, shift + headroom, decode_rounding(precision))
    fixed = OperandScale(1 << (headroom - 1))
    return [full, fixed] if which == 1 else [fixed, full]
