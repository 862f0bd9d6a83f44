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
from ethosc.sim.u55.output import U55Output, accumulator_bits
from ethosc.sim.window import SlidingWindow, require_no_overflow


class U55PoolingMode(IntEnum):
    MAX_POOL = 0
    AVERAGE_POOL = 1
    REDUCE_SUM = 2


@dataclass(slots=True)
class U55Pooling:
    mode: U55PoolingMode
    input: FeatureMap
    window: SlidingWindow
    scale: GlobalScale | ChannelScales
    accumulator_bits: int
    output: U55Output

    @classmethod
    def decode(cls, registers: Registers, hardware: Hardware, parameter: int) -> U55Pooling:
        if parameter > U55PoolingMode.REDUCE_SUM:
            raise SimulationError(f"pooling mode {parameter} is not modelled")
        mode = U55PoolingMode(parameter)
        output = U55Output.decode(registers, hardware)
        window = SlidingWindow.decode(registers)
        depth = output.map.shape[2]
        if mode is U55PoolingMode.REDUCE_SUM:
            if depth != 1 or window.kernel != (1, 1):
                raise SimulationError("a sum over channels needs a 1x1 kernel and one output")
            depth = registers["IFM_DEPTH_M1"] + 1
        source = window.decode_input(registers, depth)
        if source.dtype.itemsize > 2 and mode is not U55PoolingMode.REDUCE_SUM:
            raise SimulationError("pooling of 32-bit input is not modelled")
        scale: GlobalScale | ChannelScales = GlobalScale()
        # A maximum is never scaled, and a padded average has a divider of its own.
        if mode is U55PoolingMode.REDUCE_SUM or (
            mode is U55PoolingMode.AVERAGE_POOL and not window.padded
        ):
            scale = GlobalScale.decode(registers) or ChannelScales.decode(registers, hardware)
        return cls(mode, source, window, scale, accumulator_bits(registers), output)

    def footprint(self) -> Footprint:
        streams = self.scale.streams if isinstance(self.scale, ChannelScales) else []
        return self.output.footprint([*self.input.blocks, *(span.block() for span in streams)])

    def execute(self, machine: Machine) -> np.ndarray:
        memory = machine.memory
        values = self.input.read(memory)
        if self.mode is U55PoolingMode.MAX_POOL:
            result = self.window.maximum(values)
        elif self.mode is U55PoolingMode.REDUCE_SUM:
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
