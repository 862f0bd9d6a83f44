"""Pooling and the sum over channels. A 1x1 average is also how the NPU copies and rescales."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap
from ethosc.sim.hardware import Hardware
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import GlobalScale
from ethosc.sim.u55.channel_scales import ChannelScales
from ethosc.sim.u55.output import Output, accumulator_bits
from ethosc.sim.window import Window, require_no_overflow


class PoolingMode(IntEnum):
    MAX_POOL = 0
    AVERAGE_POOL = 1
    REDUCE_SUM = 2


@dataclass(slots=True)
class Pooling:
    mode: PoolingMode
    input: FeatureMap
    window: Window
    scale: GlobalScale | ChannelScales
    accumulator_bits: int
    output: Output

    @classmethod
    def decode(cls, registers: Registers, hardware: Hardware, parameter: int) -> Pooling:
        if parameter > PoolingMode.REDUCE_SUM:
            raise SimulationError(f"pooling mode {parameter} is not modelled")
        mode = PoolingMode(parameter)
        output = Output.decode(registers, hardware)
        window = Window.decode(registers)
        depth = output.map.shape[2]
        if mode is PoolingMode.REDUCE_SUM:
            if depth != 1 or window.kernel != (1, 1):
                raise SimulationError("a sum over channels needs a 1x1 kernel and one output")
            depth = registers["IFM_DEPTH_M1"] + 1
        source = window.decode_input(registers, depth)
        if source.dtype.itemsize > 2 and mode is not PoolingMode.REDUCE_SUM:
            raise SimulationError("pooling of 32-bit input is not modelled")
        scale: GlobalScale | ChannelScales = GlobalScale()
        # A maximum is never scaled, and a padded average has a divider of its own.
        if mode is PoolingMode.REDUCE_SUM or (
            mode is PoolingMode.AVERAGE_POOL and not window.padded
        ):
            scale = GlobalScale.decode(registers) or ChannelScales.decode(registers, hardware)
        return cls(mode, source, window, scale, accumulator_bits(registers), output)

    def footprint(self) -> Footprint:
        streams = self.scale.streams if isinstance(self.scale, ChannelScales) else []
        return self.output.footprint([*self.input.blocks, *(span.block() for span in streams)])

    def execute(self, machine: Machine) -> np.ndarray:
        memory = machine.memory
        values = self.input.read(memory)
        if self.mode is PoolingMode.MAX_POOL:
            result = self.window.maximum(values)
        elif self.mode is PoolingMode.REDUCE_SUM:
            result = self.window.slide(values).sum(axis=(2, 3, 4))[:, :, None]
            require_no_overflow(result, self.accumulator_bits)
        else:
            result = self.window.total(values)
            require_no_overflow(result, self.accumulator_bits)
            if self.window.padded:
                result = self.window.average(result)
        return self.output.store(memory, self.scale.apply(memory, result, self.output.rounding))

    def __str__(self) -> str:
        name = self.mode.name.lower()
        return f"{name} {self.window} scale={self.scale}: {self.input} -> {self.output}"
