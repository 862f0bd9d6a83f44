"""Resizing, by the nearest element or bilinear."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, output_shape, require_modest
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.u85.output import U85Output
from ethosc.sim.u85.scales import ScaleRegister, global_scale
from ethosc.sim.u85.storage import map_in_memory

_BILINEAR, _NEAREST = 0, 2
_FRACTION_BITS = 16
"""The result is shifted left by this much before it is scaled."""


@dataclass(slots=True)
class U85Sampling:
    """Along one axis, output i lies at (i * step + offset) / unit in the input."""

    count: int
    step: int
    offset: int
    unit: int

    @classmethod
    def decode(cls, registers: Registers, axis: str, count: int) -> U85Sampling:
        unit = (registers[f"RESIZE_{axis}_SCALE_N_M1"] & 0x7FF) + 1
        steps, offset = registers[f"RESIZE_{axis}"], registers[f"RESIZE_{axis}_OFFSET"]
        step = (steps >> 32 & 0xF) * unit + (steps & 0x7FF)
        return cls(count, step, (offset & 0x7FF) - (offset & 0x800), unit)

    def apply(self, values: np.ndarray, axis: int, *, bilinear: bool) -> np.ndarray:
        """A bilinear result is not divided by the unit."""
        index, fraction = np.divmod(np.arange(self.count) * self.step + self.offset, self.unit)
        if not bilinear:
            return values.take(index + (2 * fraction >= self.unit), axis, mode="clip")
        weight = fraction.reshape(-1, *[1] * (2 - axis))
        before, after = (values.take(i, axis, mode="clip") for i in (index, index + 1))
        return before * (self.unit - weight) + after * weight


@dataclass(slots=True)
class U85Resize:
    bilinear: bool
    input: FeatureMap
    rows: U85Sampling
    columns: U85Sampling
    scale: ScaleRegister
    output: U85Output

    @classmethod
    def decode(cls, registers: Registers, parameter: int) -> U85Resize:
        if parameter not in (_BILINEAR, _NEAREST) or registers["IFM_UPSCALE"]:
            raise SimulationError(f"resize mode {parameter} is not modelled")
        height, width, depth = output_shape(registers)
        # The kernel's registers hold the size of the input.
        shape = registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1, depth
        require_modest((height, shape[1], depth))
        return cls(
            parameter == _BILINEAR,
            map_in_memory(registers, "IFM", shape, widest=2),
            U85Sampling.decode(registers, "Y", height),
            U85Sampling.decode(registers, "X", width),
            global_scale(registers),
            U85Output.decode(registers),
        )

    def footprint(self) -> Footprint:
        return self.output.footprint(self.input.blocks)

    def execute(self, machine: Machine) -> np.ndarray:
        values = self.input.read(machine.memory)
        for axis, sampling in enumerate((self.rows, self.columns)):
            values = sampling.apply(values, axis, bilinear=self.bilinear)
        scaled = self.scale.apply(machine.memory, values << _FRACTION_BITS)
        return self.output.store(machine, scaled)

    def __str__(self) -> str:
        name = "bilinear" if self.bilinear else "nearest"
        steps = "x".join(f"{each.step / each.unit:.6g}" for each in (self.rows, self.columns))
        return f"resize {name} step={steps} scale={self.scale}: {self.input} -> {self.output}"
