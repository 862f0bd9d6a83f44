"""The last stage of every operation: zero point, clamp, lookup table, store."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.activations import BuiltIn
from ethosc.sim.feature_map import LIMITS, FeatureMap, output_shape
from ethosc.sim.hardware import TABLE_BYTES, Hardware
from ethosc.sim.memory import SHRAM, Block, ByteRange, Memory
from ethosc.sim.operation import Footprint
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import Rounding
from ethosc.sim.tables import LookupTable

_FIRST_TABLE, _TABLES, _TABLE_SLOT_BYTES = 16, 8, 256
_FORCED_RANGES: dict[int, np.dtype] = {
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    5: np.dtype(np.int16),
}
_ROUNDINGS = (Rounding.DOUBLE, Rounding.FLOOR, Rounding.NATURAL)
_ACCUMULATOR_BITS = {0: 32, 1: 40}
_BUILT_IN = {3: BuiltIn.TANH, 4: BuiltIn.SIGMOID}
_SMALLEST_SHRAM = 16 << 10
"""With this little SHRAM, an operation that has no lookup table overwrites the table area."""


def accumulator_bits(registers: Registers) -> int:
    if (bits := _ACCUMULATOR_BITS.get(registers["ACC_FORMAT"])) is None:
        raise SimulationError(f"accumulator format {registers['ACC_FORMAT']} is not modelled")
    return bits


def decode_rounding(precision: int) -> Rounding:
    if precision >> 14 >= len(_ROUNDINGS):
        raise SimulationError("rounding mode 3 is not modelled")
    return _ROUNDINGS[precision >> 14]


def _table(slot: int, hardware: Hardware, index: np.dtype, result: np.dtype) -> LookupTable:
    if not ((index.itemsize == 1 and result.itemsize != 2) or index == result == np.int16):
        raise SimulationError(f"a table from {index} to {result} is not modelled")
    return LookupTable(hardware.shram_size - TABLE_BYTES + slot * _TABLE_SLOT_BYTES, index, result)


@dataclass(slots=True)
class U55Output:
    map: FeatureMap
    rounding: Rounding
    zero_point: int
    low: int
    high: int
    table: LookupTable | None
    built_in: BuiltIn | None
    borrowed: ByteRange | None
    """The table area, if the operation overwrites it."""

    @classmethod
    def decode(cls, registers: Registers, hardware: Hardware) -> U55Output:
        target = FeatureMap.decode(registers, "OFM", output_shape(registers))
        activation = registers["ACTIVATION"]
        function, forced = activation & 0x1F, activation >> 12 & 7
        if forced and forced not in _FORCED_RANGES:
            raise SimulationError(f"activation range {forced} is not modelled")
        clamped_type = _FORCED_RANGES[forced] if forced else target.dtype

        zero_point, (low, high) = 0, LIMITS[clamped_type]
        # The zero point and clamp registers have 16 bits, and 32-bit results bypass them.
        if clamped_type.itemsize < 4:
            signed = clamped_type.kind == "i"
            zero_point = target.zero_point
            low = max(low, registers.level("ACTIVATION_MIN", signed=signed))
            high = min(high, registers.level("ACTIVATION_MAX", signed=signed))
            if low > high:
                raise SimulationError(f"its activation range, {low} to {high}, is empty")

        table = built_in = None
        if _FIRST_TABLE <= function < _FIRST_TABLE + _TABLES:
            table = _table(function - _FIRST_TABLE, hardware, clamped_type, target.dtype)
        elif function in _BUILT_IN:
            built_in = _BUILT_IN[function].require_modelled(target.dtype)
        elif function:
            raise SimulationError(f"activation function {function} is not modelled")
        rounding = decode_rounding(registers["OFM_PRECISION"])
        borrowed = None
        if table is None and hardware.shram_size == _SMALLEST_SHRAM:
            borrowed = ByteRange(SHRAM, hardware.shram_size - TABLE_BYTES, TABLE_BYTES)
        return cls(target, rounding, zero_point, low, high, table, built_in, borrowed)

    def footprint(self, reads: list[Block]) -> Footprint:
        """The footprint of a whole operation, given what it reads before this output stage."""
        table = [self.table.span.block()] if self.table else []
        borrowed = [self.borrowed.block()] if self.borrowed else []
        return Footprint(reads + table, self.map.blocks + borrowed)

    def store(self, memory: Memory, values: np.ndarray) -> np.ndarray:
        """Applies this stage to scaled `values`, possibly in place, and returns what it stored."""
        if self.built_in:
            values = self.built_in(values)
        if self.zero_point:
            values += self.zero_point
        np.maximum(values, self.low, out=values)
        np.minimum(values, self.high, out=values)
        if self.table is not None:
            values = self.table.look_up(memory, values)
        if self.borrowed:
            memory.forget(SHRAM)
        stored = values.astype(self.map.dtype)
        self.map.write(memory, stored)
        return stored

    def __str__(self) -> str:
        text = str(self.map) + (f" {self.built_in.value}" if self.built_in else "")
        if (self.low, self.high) != LIMITS[self.map.dtype]:
            text += f" clamp={self.low}..{self.high}"
        return text + (f" table={self.table.span}" if self.table else "")
