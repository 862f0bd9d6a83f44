"""Convolution, full and depthwise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, require_modest
from ethosc.sim.hardware import Hardware
from ethosc.sim.kernels import Traversal
from ethosc.sim.memory import ByteRange
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.u55.channel_scales import ChannelScales, active_cores, core_streams
from ethosc.sim.u55.output import U55Output, accumulator_bits
from ethosc.sim.u55.weights import U55WeightOrder
from ethosc.sim.window import SlidingWindow, require_no_overflow


@dataclass(slots=True)
class U55Convolution:
    input: FeatureMap
    window: SlidingWindow
    order: U55WeightOrder
    weight_streams: list[ByteRange]
    scales: ChannelScales
    accumulator_bits: int
    output: U55Output

    @classmethod
    def decode(cls, registers: Registers, hardware: Hardware, *, depthwise: bool) -> U55Convolution:
        output = U55Output.decode(registers, hardware)
        window = SlidingWindow.decode(registers)
        channels = output.map.shape[2]
        depth = channels if depthwise else registers["IFM_DEPTH_M1"] + 1
        source = window.decode_input(registers, depth)
        if source.dtype.itemsize > 2:
            raise SimulationError("convolution of 32-bit input is not modelled")
        if registers["OFM_PRECISION"] & 0x100:
            raise SimulationError("convolution with a global scale is not modelled")
        order = U55WeightOrder(
            traversal=Traversal.decode(registers["KERNEL_STRIDE"], depthwise=depthwise),
            kernel=window.kernel,
            dilation=window.dilation,
            inputs=1 if depthwise else depth,
            outputs=channels,
            input_bytes=source.dtype.itemsize,
            block_depth=registers["OFM_BLK_DEPTH_M1"] + 1,
            micro_block_depth=4 if hardware.macs == 32 else 8,
            cores=active_cores(registers, hardware),
        )
        require_modest((*order.kernel, order.inputs, order.outputs))
        weights = core_streams(registers, hardware, "WEIGHT")
        scales = ChannelScales.decode(registers, hardware)
        return cls(source, window, order, weights, scales, accumulator_bits(registers), output)

    def footprint(self) -> Footprint:
        streams = [span.block() for span in (*self.weight_streams, *self.scales.streams)]
        return self.output.footprint([*self.input.blocks, *streams])._replace(prefetched=streams)

    def execute(self, machine: Machine) -> np.ndarray:
        memory = machine.memory
        kernel = machine.kernels.get(tuple(map(memory.read_bytes, self.weight_streams)), self.order)
        depthwise = self.order.traversal is Traversal.DEPTHWISE
        sums = kernel.convolve(self.input, self.window, memory, depthwise=depthwise)
        if kernel.gain * self.input.peak >= 1 << (self.accumulator_bits - 1):
            require_no_overflow(sums, self.accumulator_bits)
        return self.output.store(memory, self.scales.apply(memory, sums, self.output.rounding))

    def __str__(self) -> str:
        name = "depthwise" if self.order.traversal is Traversal.DEPTHWISE else "conv"
        weights = self.weight_streams[0]
        return f"{name} {self.window} weights={weights}: {self.input} -> {self.output}"
