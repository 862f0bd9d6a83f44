"""Rebuilds a kernel from weights in the order in which the NPU consumes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim import weight_codec
from ethosc.sim.hardware import Hardware
from ethosc.sim.kernels import SUB_KERNEL, Traversal, require_empty_padding, round_up
from ethosc.sim.u85 import fast_weights

_MICRO_BLOCKS = ("1x1", "1x2", "1x4", "2x2", "2x4", "4x4")
_MICRO_BLOCK_DEPTHS = {
    128: {"1x1": 16, "1x2": 8},
    256: {"1x2": 16, "1x4": 8, "2x2": 8},
    512: {"1x4": 16, "2x2": 16},
    1024: {"1x4": 32, "2x2": 32, "2x4": 16},
    2048: {"1x4": 64, "2x2": 64, "4x4": 16},
}
_MAX_SUB_KERNELS = 1 << 14
_OUTPUTS_IN_TURN = 4
"""Output channels are dealt to the weight decoders in turn, in groups of this size."""


def micro_block_depth(hardware: Hardware, code: int) -> int:
    """How many output channels are computed together. The register gives only the pixels."""
    pixels = _MICRO_BLOCKS[code] if code < len(_MICRO_BLOCKS) else f"code {code}"
    if (depth := _MICRO_BLOCK_DEPTHS[hardware.macs].get(pixels)) is None:
        raise SimulationError(f"{hardware.name} has no micro-block of {pixels}")
    return depth


class _SubKernel(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    slots: np.ndarray
    """Each tap's index among the `length` slots of the stream. The other slots are padding."""
    length: int


@dataclass(frozen=True, slots=True)
class U85WeightOrder:
    """The parameters that determine the order of the weights. That order is, outermost first:

    output block, input block, sub-kernel, input unit, output micro-block, tap, input group,
    output channel, input channel.

    Every second output block takes its input blocks backwards.
    """

    traversal: Traversal
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    inputs: int
    outputs: int
    input_bytes: int
    block_depth: int
    micro_block_depth: int
    hardware: Hardware
    sparse: bool
    fast: bool

    def unpack(self, streams: tuple[bytes, ...]) -> np.ndarray:
        micro, unit, group = self.micro_block_depth, self._input_unit, self._input_group
        if self.outputs > self.block_depth and self.block_depth % micro:
            raise SimulationError("a block that ends inside a micro-block is not modelled")
        parts = self._sub_kernels()
        inputs, outputs = round_up(self.inputs, unit), round_up(self.outputs, micro)
        stream = self._merged(streams, inputs * outputs * sum(part.length for part in parts))
        padded = np.empty((*self.kernel, inputs, outputs), np.int16)
        input_starts, position = range(0, inputs, self._input_block), 0
        for number, first_output in enumerate(range(0, outputs, round_up(self.block_depth, micro))):
            block = padded[..., first_output : first_output + round_up(self.block_depth, micro)]
            for first_input in input_starts[:: -1 if number % 2 else 1]:
                place = block[:, :, first_input : first_input + self._input_block]
                depth, width = place.shape[2:]
                for part in parts:
                    piece = stream[position : position + depth * width * part.length]
                    position += len(piece)
                    shape = (depth // unit, width // micro, part.length, -1, micro, group)
                    # To: tap; input unit, group and channel; output micro-block and channel.
                    taps = piece.reshape(shape).transpose(2, 0, 3, 5, 1, 4)[part.slots]
                    place[part.rows, part.columns] = taps.reshape(-1, depth, width)
        values = padded[:, :, : self.inputs, : self.outputs].copy()
        require_empty_padding(stream, values)
        return values

    def _merged(self, streams: tuple[bytes, ...], count: int) -> np.ndarray:
        """The `count` weights of all the decoders, in the order that a single one would take."""
        decoders = self.hardware.weight_decoders
        if self.fast:
            piece = self.micro_block_depth * self._input_unit * self._tap_multiple // decoders
            shares = fast_weights.decode(streams[0], count).reshape(-1, decoders, piece)
            shares = shares.transpose(1, 0, 2)
        else:
            shares = np.stack([weight_codec.decode(each, count // decoders) for each in streams])
        turns = shares.reshape(decoders, -1, _OUTPUTS_IN_TURN * self._input_group)
        return turns.transpose(1, 0, 2).ravel()

    @property
    def _input_block(self) -> int:
        if self.traversal is not Traversal.DEPTH_FIRST:
            return 1 if self.traversal is Traversal.DEPTHWISE else 16
        if self.sparse:
            return 128 if self.input_bytes == 1 else 64
        return 32 if self.hardware.macs <= 256 and self.micro_block_depth == 16 else 64

    @property
    def _input_unit(self) -> int:
        halved = self.traversal is Traversal.PART_KERNEL_FIRST and self.input_bytes == 2
        return 8 if halved and not self.sparse else self._input_block

    @property
    def _input_group(self) -> int:
        if self.traversal is Traversal.DEPTHWISE:
            return 1
        return 16 if self.sparse else 8

    @property
    def _tap_multiple(self) -> int:
        if self.traversal is Traversal.DEPTH_FIRST:
            return 1
        narrow = self.input_bytes == 1 and not self.sparse
        return 5 if narrow and self.traversal is Traversal.PART_KERNEL_FIRST else 10

    @property
    def _gap(self) -> int:
        """The number of padding taps after each group of `_tap_multiple` taps."""
        macs = self.hardware.macs
        if self.traversal is not Traversal.DEPTHWISE or (macs <= 256 and self.input_bytes == 1):
            return 0
        return 2 if macs <= 512 else 6

    def _sub_kernels(self) -> list[_SubKernel]:
        height, width = self.kernel
        step_y, step_x = (SUB_KERNEL // dilation for dilation in self.dilation)
        if len(range(0, height, step_y)) * len(range(0, width, step_x)) > _MAX_SUB_KERNELS:
            raise SimulationError(f"a kernel of {height}x{width} is not modelled")
        return [
            self._sub_kernel(range(y, height)[:step_y], range(x, width)[:step_x])
            for x in range(0, width, step_x)
            for y in range(0, height, step_y)
        ]

    def _sub_kernel(self, rows: range, columns: range) -> _SubKernel:
        """Orders the taps by stride phase. Within each phase, rows alternate in direction."""
        sy, sx = (1, 1) if self.traversal is Traversal.DEPTH_FIRST else self.stride
        taps = np.array(
            [
                (y, x)
                for phase_y in range(sy)
                for phase_x in range(sx)
                for turn, y in enumerate(rows[phase_y::sy])
                for x in columns[phase_x::sx][:: -1 if turn % 2 else 1]
            ]
        )
        multiple, order = self._tap_multiple, np.arange(len(taps))
        length = round_up(len(taps), multiple) // multiple * (multiple + self._gap)
        return _SubKernel(taps[:, 0], taps[:, 1], order + order // multiple * self._gap, length)
