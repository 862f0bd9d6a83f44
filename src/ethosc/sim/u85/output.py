"""The last stage of every operation: zero point, clamp, table, narrowing, reordering, store."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.activations import BuiltIn
from ethosc.sim.feature_map import LIMITS, FeatureMap, output_shape
from ethosc.sim.memory import Block
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.tables import LookupTable, table_bytes
from ethosc.sim.u85.storage import ChainBuffer, StorageMode, map_in_memory

_AXES = "hwc"
_TRANSPOSES = {0: "hwc", 1: "whc", 2: "hcw", 3: "wch", 6: "chw", 7: "cwh"}
_TABLE_TYPES = {
    function: (np.dtype(index), np.dtype(result))
    for function, index, result in (
        (1, "u1", "u1"),
        (4, "i1", "i1"),
        (5, "i1", "<i2"),
        (7, "i1", "<i4"),
        (8, "<i2", "<i2"),
        (9, "<i2", "<i4"),
    )
}
_BUILT_IN = {10: BuiltIn.TANH, 11: BuiltIn.SIGMOID}
_NO_CLAMP = 0x1000


@dataclass(slots=True)
class U85Output:
    map: FeatureMap | ChainBuffer
    clamp: tuple[int, int] | None
    table: LookupTable | None
    built_in: BuiltIn | None
    reversed_axis: int | None
    axes: str
    """The order in which it stores height, width and channels."""

    @classmethod
    def decode(cls, registers: Registers) -> U85Output:
        bits, shape = registers["OFM_PRECISION"], output_shape(registers)
        reverse, axes = bits >> 9 & 3, _TRANSPOSES.get(bits >> 11 & 7)
        chained = StorageMode.decode(registers, "OFM") is StorageMode.CHAINED
        if axes is None or bool(reverse) + (axes != _AXES) + chained > 1:
            raise SimulationError(f"OFM_PRECISION {bits:#x} is not modelled")
        target: FeatureMap | ChainBuffer
        if chained:
            target = ChainBuffer.decode(registers, "OFM", shape)
        else:
            height, width, depth = (shape[_AXES.index(axis)] for axis in axes)
            target = map_in_memory(registers, "OFM", (height, width, depth), widest=8)
        built_in = _BUILT_IN.get(registers["ACTIVATION"] & 0x1F)
        table = _table(registers["ACTIVATION"], target.dtype)
        if built_in:
            built_in.require_modelled(target.dtype)
        clamped_type = table.index_type if table else target.dtype
        if target.zero_point and clamped_type.itemsize >= 4:
            raise SimulationError("a zero point on a 32-bit output is not modelled")
        clamp = None
        if not registers["ACTIVATION"] & _NO_CLAMP:
            signed = clamped_type.kind == "i"
            low, high = (
                registers.level(f"ACTIVATION_{end}", signed=signed) for end in ("MIN", "MAX")
            )
            if low > high:
                raise SimulationError(f"its activation range, {low} to {high}, is empty")
            clamp = low, high
        return cls(target, clamp, table, built_in, reverse - 1 if reverse else None, axes)

    def footprint(self, reads: list[Block]) -> Footprint:
        """The footprint of a whole operation, given what it reads before this output stage."""
        table = [self.table.span.block()] if self.table else []
        return Footprint(reads + table, self.map.blocks, isinstance(self.map, ChainBuffer))

    def store(self, machine: Machine, values: np.ndarray) -> np.ndarray:
        """Applies this stage to scaled `values`, possibly in place, and returns what it stored."""
        if self.built_in:
            values = self.built_in(values)
        if self.map.zero_point:
            values += self.map.zero_point
        if self.clamp:
            np.maximum(values, self.clamp[0], out=values)
            np.minimum(values, self.clamp[1], out=values)
        if self.table:
            _require_within(values, self.table.index_type, "the index of its table")
            values = self.table.look_up(machine.memory, values)
        elif self.map.dtype.itemsize == 4 and not self.clamp:
            _require_within(values, self.map.dtype, "its result")
        # Without a clamp, a narrow result wraps. Casts rely on that.
        stored = values.astype(self.map.dtype)
        if self.reversed_axis is not None:
            stored = np.flip(stored, self.reversed_axis)
        stored = stored.transpose([_AXES.index(axis) for axis in self.axes])
        if isinstance(self.map, ChainBuffer):
            machine.chain_buffers[self.map.number] = stored
        else:
            self.map.write(machine.memory, stored)
            machine.chain_buffers.clear()
        machine.accumulators = None
        return stored

    def __str__(self) -> str:
        text = str(self.map) + (f" {self.built_in.value}" if self.built_in else "")
        if self.axes != _AXES:
            text += f" transpose={self.axes}"
        if self.reversed_axis is not None:
            text += f" reverse={_AXES[self.reversed_axis]}"
        if self.clamp not in (None, LIMITS[self.map.dtype]):
            text += " clamp={}..{}".format(*self.clamp or ())
        return text + (f" table={self.table.span}" if self.table else "")


def _table(activation: int, output_type: np.dtype) -> LookupTable | None:
    function, number = activation & 0x1F, activation >> 5 & 7
    if not function or function in _BUILT_IN:
        return None
    if function not in _TABLE_TYPES:
        raise SimulationError(f"activation function {function} is not modelled")
    index, result = _TABLE_TYPES[function]
    if result != output_type:
        raise SimulationError(f"its table gives {result}, but its output is {output_type}")
    return LookupTable(number * table_bytes(index, result), index, result)


def _require_within(values: np.ndarray, dtype: np.dtype, what: str) -> None:
    low, high = LIMITS[dtype]
    if values.min() < low or values.max() > high:
        raise SimulationError(f"{what} overflows {dtype}, which is not modelled")
