"""Full and depthwise convolution, and the matrix product, whose weights are a feature map."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, output_shape, require_modest
from ethosc.sim.hardware import Hardware
from ethosc.sim.kernels import Kernel, Traversal
from ethosc.sim.memory import ByteRange
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.u85.accumulators import Accumulators
from ethosc.sim.u85.storage import map_in_memory, require_in_memory
from ethosc.sim.u85.weights import U85WeightOrder, micro_block_depth
from ethosc.sim.window import SlidingWindow

_FAST, _SPARSE = 0x01, 0x10


@dataclass(slots=True)
class U85Convolution:
    input: FeatureMap
    window: SlidingWindow
    order: U85WeightOrder
    weight_streams: list[ByteRange]
    accumulators: Accumulators

    @classmethod
    def decode(cls, registers: Registers, hardware: Hardware, *, depthwise: bool) -> U85Convolution:
        window, channels = SlidingWindow.decode(registers), output_shape(registers)[2]
        depth = channels if depthwise else registers["IFM_DEPTH_M1"] + 1
        source = _input(registers, window, depth)
        encoding = registers["WEIGHT_FORMAT"]
        if encoding & ~(_FAST | _SPARSE) or (encoding and depthwise):
            raise SimulationError(f"weight format {encoding:#x} is not modelled for this operation")
        order = U85WeightOrder(
            traversal=Traversal.decode(registers["KERNEL_STRIDE"], depthwise=depthwise),
            kernel=window.kernel,
            stride=window.stride,
            dilation=window.dilation,
            inputs=1 if depthwise else depth,
            outputs=channels,
            input_bytes=source.dtype.itemsize,
            block_depth=registers["OFM_BLK_DEPTH_M1"] + 1,
            micro_block_depth=micro_block_depth(hardware, registers["ACC_FORMAT"] >> 8 & 7),
            hardware=hardware,
            sparse=bool(encoding & _SPARSE),
            fast=bool(encoding & _FAST),
        )
        require_modest((*order.kernel, order.inputs, order.outputs))
        count = 1 if order.fast else hardware.weight_decoders
        streams = [registers.span("WEIGHT", stream) for stream in range(count)]
        return cls(source, window, order, streams, Accumulators.decode(registers))

    def footprint(self) -> Footprint:
        weights = (span.block() for span in self.weight_streams)
        return self.accumulators.footprint([*self.input.blocks, *weights])

    def execute(self, machine: Machine) -> np.ndarray | None:
        memory = machine.memory
        streams = tuple(memory.read_bytes(s) if s.length else b"" for s in self.weight_streams)
        kernel = machine.kernels.get(streams, self.order)
        depthwise = self.order.traversal is Traversal.DEPTHWISE
        sums = kernel.convolve(self.input, self.window, memory, depthwise=depthwise)
        small = kernel.gain * self.input.peak < 1 << (self.accumulators.bits - 1)
        return self.accumulators.finish(machine, sums, small=small)

    def __str__(self) -> str:
        name = "depthwise" if self.order.traversal is Traversal.DEPTHWISE else "conv"
        text = f"{name} {self.window} weights={self.weight_streams[0]}"
        text += " sparse" * self.order.sparse + " fast" * self.order.fast
        return self.accumulators.describe(text, self.input)


@dataclass(slots=True)
class MatrixProduct:
    input: FeatureMap
    window: SlidingWindow
    weights: FeatureMap
    """Of shape (1, outputs, inputs)."""
    accumulators: Accumulators

    @classmethod
    def decode(cls, registers: Registers) -> MatrixProduct:
        window, accumulators = SlidingWindow.decode(registers), Accumulators.decode(registers)
        if window.kernel != (1, 1) or accumulators.preload:
            raise SimulationError("a matrix product needs a 1x1 kernel, and IFM2 for its weights")
        depth, channels = registers["IFM_DEPTH_M1"] + 1, output_shape(registers)[2]
        weights = map_in_memory(registers, "IFM2", (1, channels, depth), widest=2)
        return cls(_input(registers, window, depth), window, weights, accumulators)

    def footprint(self) -> Footprint:
        return self.accumulators.footprint(self.input.blocks + self.weights.blocks)

    def execute(self, machine: Machine) -> np.ndarray | None:
        kernel = Kernel.of(self.weights.read(machine.memory, np.int32).transpose(0, 2, 1)[None])
        sums = kernel.convolve(self.input, self.window, machine.memory, depthwise=False)
        return self.accumulators.finish(machine, sums)

    def __str__(self) -> str:
        return self.accumulators.describe("matmul", self.input, self.weights)


def _input(registers: Registers, window: SlidingWindow, depth: int) -> FeatureMap:
    require_in_memory(registers, "IFM")
    source = window.decode_input(registers, depth)
    if source.dtype.itemsize > 2:
        raise SimulationError("convolution of 32-bit input is not modelled")
    return source
