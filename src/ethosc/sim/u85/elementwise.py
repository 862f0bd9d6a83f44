"""Elementwise operations on one or two feature maps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import (
    FeatureMap,
    MapShape,
    Scalar,
    element_type,
    output_shape,
    zero_point,
)
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import leading_zeros, shift_amounts, shift_right
from ethosc.sim.u85.output import U85Output
from ethosc.sim.u85.scales import ScaleRegister, global_scale
from ethosc.sim.u85.storage import ChainBuffer, StorageMode, map_in_memory


class U85Function(IntEnum):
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
    LSR = 10
    DIV = 11
    EQ = 16
    NE = 17
    GE = 18
    GT = 19
    AND = 33
    OR = 34
    XOR = 35
    NOT = 36
    AND_NOT = 42


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not b.all():
        raise SimulationError("it divides by zero")
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _comparison(test: np.ufunc) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """True has every bit set."""
    return lambda a, b: -test(a, b).astype(np.int64)


# A unary operation is given its operand twice. LRELU's two are scaled differently.
_FUNCTIONS: dict[U85Function, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    U85Function.MUL: np.multiply,
    U85Function.ADD: np.add,
    U85Function.SUB: np.subtract,
    U85Function.MIN: np.minimum,
    U85Function.MAX: np.maximum,
    U85Function.LRELU: lambda a, b: np.where(a > 0, a, 0) + np.where(b < 0, b, 0),
    U85Function.ABS: lambda a, _: np.abs(a),
    U85Function.CLZ: lambda a, _: leading_zeros(a),
    U85Function.SHL: lambda a, b: (a << shift_amounts(b, 31)).astype(np.int32).astype(np.int64),
    U85Function.DIV: _divide,
    U85Function.EQ: _comparison(np.equal),
    U85Function.NE: _comparison(np.not_equal),
    U85Function.GE: _comparison(np.greater_equal),
    U85Function.GT: _comparison(np.greater),
    U85Function.AND: np.bitwise_and,
    U85Function.OR: np.bitwise_or,
    U85Function.XOR: np.bitwise_xor,
    U85Function.NOT: lambda a, _: ~a,
    U85Function.AND_NOT: lambda a, b: a & ~b,
}
_MODES = {mode.value: mode for mode in U85Function}
_UNARY = {U85Function.LRELU, U85Function.ABS, U85Function.CLZ, U85Function.NOT}
_UNSCALED_RESULT = {U85Function.SHR, U85Function.SHL, U85Function.LSR, U85Function.DIV}
_SCALAR = 8

Operand = FeatureMap | ChainBuffer | Scalar


@dataclass(slots=True)
class U85Elementwise:
    mode: U85Function
    operands: list[Operand]
    operand_scales: list[ScaleRegister]
    input_type: np.dtype
    shape: MapShape
    scale: ScaleRegister
    output: U85Output

    @classmethod
    def decode(cls, registers: Registers, parameter: int) -> U85Elementwise:
        if (mode := _MODES.get(parameter)) is None:
            raise SimulationError(f"elementwise mode {parameter} is not modelled")
        if registers["IFM_UPSCALE"]:
            raise SimulationError("upscaling in an elementwise operation is not modelled")
        shape, dtype = output_shape(registers), element_type(registers, "IFM")
        names = ("IFM",) if mode in _UNARY else ("IFM", "IFM2")
        operands = [_operand(registers, name, shape) for name in names]
        scaled = ("IFM", "IFM2") if mode is U85Function.LRELU else names
        scales = [ScaleRegister.decode(registers, f"{name}_SCALE") for name in scaled]
        wide, result_scale = dtype.itemsize == 4, global_scale(registers)
        if (wide or mode in (U85Function.MUL, U85Function.DIV)) and not all(
            s.is_unit for s in scales
        ):
            raise SimulationError(f"scaling the {dtype} operands of {mode.name} is not modelled")
        if mode in _UNSCALED_RESULT and not result_scale.is_unit:
            raise SimulationError(f"scaling the result of {mode.name} is not modelled")
        if mode is U85Function.CLZ and not wide:
            raise SimulationError(f"CLZ of {dtype} is not modelled")
        if mode is U85Function.MUL and wide:
            # Only the shift applies to a 32-bit product, whatever the multiplier's register holds.
            result_scale = replace(result_scale, multiplier=1)
        return cls(mode, operands, scales, dtype, shape, result_scale, U85Output.decode(registers))

    def footprint(self) -> Footprint:
        return self.output.footprint([block for each in self.operands for block in each.blocks])

    def execute(self, machine: Machine) -> np.ndarray:
        memory = machine.memory
        values = [
            each.read(machine) if isinstance(each, ChainBuffer) else each.read(memory)
            for each in self.operands
        ]
        if self.mode is U85Function.LRELU:
            values *= 2
        values = [s.apply(memory, v) for s, v in zip(self.operand_scales, values, strict=True)]
        result = self.scale.apply(memory, self._compute(values[0], values[-1]))
        if result.shape != self.shape:
            result = np.broadcast_to(result, self.shape).copy()
        return self.output.store(machine, result)

    def _compute(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if self.mode is U85Function.SHR:
            return shift_right(a, shift_amounts(b, 63), self.scale.rounding)
        if self.mode is U85Function.LSR:
            bits = a & (1 << 8 * self.input_type.itemsize) - 1
            return (bits >> shift_amounts(b, 31)).astype(self.input_type).astype(np.int64)
        return _FUNCTIONS[self.mode](a, b)

    def __str__(self) -> str:
        text = self.mode.name.lower()
        if not all(each.is_unit for each in self.operand_scales):
            text += f" operand_scales={','.join(map(str, self.operand_scales))}"
        return f"{text} scale={self.scale}: {', '.join(map(str, self.operands))} -> {self.output}"


def _operand(registers: Registers, name: str, shape: MapShape) -> Operand:
    broadcast = registers[f"{name}_BROADCAST"]
    if broadcast > _SCALAR:
        raise SimulationError(f"broadcast mode {broadcast} is not modelled")
    if broadcast == _SCALAR:
        dtype = element_type(registers, name)
        level = int(np.array(registers["OP_SCALAR"]).astype(dtype))
        return Scalar(level - zero_point(registers, name, dtype))
    height, width, depth = (1 if broadcast >> axis & 1 else n for axis, n in enumerate(shape))
    if StorageMode.decode(registers, name) is StorageMode.CHAINED:
        return ChainBuffer.decode(registers, name, (height, width, depth))
    return map_in_memory(registers, name, (height, width, depth))
