"""The bytes that each block job of a kernel reads and writes, for the check of hazards.

A kernel makes its output a block at a time: along the channels first, then the columns, then the
rows. A kernel that mixes channels takes one job for each block of its input channels. This module
works from the simulator's decoding, and shares nothing with the code that reschedules streams.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ethosc.sim import Operation
from ethosc.sim.feature_map import FeatureMap, MapShape, output_shape
from ethosc.sim.kernels import Traversal
from ethosc.sim.memory import Block
from ethosc.sim.registers import Registers
from ethosc.sim.u85.convolution import MatrixProduct, U85Convolution
from ethosc.sim.u85.resize import U85Resize, U85Sampling
from ethosc.sim.window import SlidingWindow

Box = tuple[range, range, range]
"""Rows, columns and channels."""

_BRICK = 16
# A large window is applied in parts, one after another. Vela's older compiler, whose streams run on
# boards, takes only so many of its rows and columns to be read early.
_EARLY_REACH = (32, 64)
# The U85 can transpose or reverse its output, which changes the order of its blocks in memory.
_U85_REORDERING = 0x3E00


@dataclass(frozen=True)
class Kernel:
    operation: Operation
    shape: MapShape
    block: MapShape
    input: FeatureMap | None
    """What its window slides over, or what it resizes."""
    operands: tuple[FeatureMap, ...]
    """The other maps that it reads from memory."""
    output: FeatureMap | None
    is_reordered: bool
    input_chunk: int | None
    """The input channels that one job reads, if it mixes them."""

    @classmethod
    def decode(cls, operation: Operation, registers: Registers, is_u85: bool) -> Kernel:
        work: Any = operation.work
        accumulators = getattr(work, "accumulators", None)
        stage = (accumulators.drain or (None, None))[1] if accumulators else work.output
        others = [*getattr(work, "operands", ()), accumulators and accumulators.preload]
        others += [work.weights] if isinstance(work, MatrixProduct) else []
        height, width, depth = (
            registers[f"OFM_BLK_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH")
        )
        return cls(
            operation,
            output_shape(registers),
            (height, width, depth),
            getattr(work, "input", None),
            tuple(each for each in others if isinstance(each, FeatureMap)),
            stage.map if stage and isinstance(stage.map, FeatureMap) else None,
            is_u85 and bool(registers["OFM_PRECISION"] & _U85_REORDERING),
            _input_chunk(work, is_u85),
        )

    @property
    def window(self) -> SlidingWindow | None:
        return getattr(self.operation.work, "window", None)

    @property
    def maps_read(self) -> list[FeatureMap]:
        return [*filter(None, [self.input]), *self.operands]

    @property
    def block_count(self) -> int:
        return math.prod(self._counts)

    @property
    def jobs_a_block(self) -> int:
        return -(-self.input.shape[2] // self.input_chunk) if self.input and self.input_chunk else 1

    def written(self, index: int) -> list[Block]:
        """By the output block with this number."""
        if self.output is None or self.is_reordered:
            return self.output.blocks if self.output else []
        return _blocks_in(self.output, self._box(index))

    def read(self, index: int, chunk: int) -> list[Block]:
        """For the output block with this number, by its job for one block of input channels."""
        work, (rows, columns, channels) = self.operation.work, self._box(index)
        inputs = channels
        if self.input_chunk:
            inputs = range(chunk * self.input_chunk, (chunk + 1) * self.input_chunk)
        blocks = []
        for operand in self.operands:
            if isinstance(work, MatrixProduct):
                blocks += _blocks_in(operand, (range(1), channels, inputs))
                continue
            y, x, c = (
                part if size > 1 else range(1)
                for part, size in zip((rows, columns, channels), operand.shape, strict=True)
            )
            blocks += _blocks_in(operand, (y, x, c))
        if isinstance(work, U85Resize):
            height, width, _ = work.input.shape
            box = _sampled(rows, work.rows, height), _sampled(columns, work.columns, width), inputs
            blocks += _blocks_in(work.input, box)
        elif self.input and (window := self.window):
            box = _under(rows, window, 0), _under(columns, window, 1), inputs
            blocks += _blocks_in(self.input, box)
        return blocks

    @property
    def _counts(self) -> list[int]:
        return [-(-size // step) for size, step in zip(self.shape, self.block, strict=True)]

    def _box(self, index: int) -> Box:
        _, across, deep = self._counts
        place = index // (across * deep), index // deep % across, index % deep
        rows, columns, channels = (
            range(at * step, min((at + 1) * step, size))
            for at, step, size in zip(place, self.block, self.shape, strict=True)
        )
        return rows, columns, channels


def _input_chunk(work: Any, is_u85: bool) -> int | None:
    traversal = getattr(getattr(work, "order", None), "traversal", None)
    is_sum = getattr(getattr(work, "mode", None), "name", "") == "REDUCE_SUM"
    if traversal is Traversal.PART_KERNEL_FIRST:
        return 16
    if (
        traversal is not Traversal.DEPTH_FIRST
        and not is_sum
        and not isinstance(work, MatrixProduct)
    ):
        return None
    if not is_u85:
        return 16 if work.input.dtype.itemsize == 2 else 32
    if isinstance(work, U85Convolution):
        if work.order.sparse and work.order.input_bytes == 1:
            return 128
        is_narrow = work.order.micro_block_depth == 16 and work.order.hardware.macs <= 256
        return 32 if is_narrow and not work.order.sparse else 64
    return 32 if work.input.dtype.itemsize == 4 else 64


def _under(outputs: range, window: SlidingWindow, axis: int) -> range:
    """The stored inputs under the windows of these outputs."""
    start = outputs[0] * window.stride[axis] - window.before[axis]
    last = outputs[-1] * window.stride[axis] - window.before[axis]
    last += min((window.kernel[axis] - 1) * window.dilation[axis], _EARLY_REACH[axis] - 1)
    scale = 2 if window.upscale else 1
    return range(start // scale, last // scale + 1)


def _sampled(outputs: range, sampling: U85Sampling, size: int) -> range:
    first, last = (
        (at * sampling.step + sampling.offset) // sampling.unit for at in (outputs[0], outputs[-1])
    )
    return range(min(first, size - 1), max(last + 2, 1))


def _blocks_in(feature_map: FeatureMap, box: Box) -> list[Block]:
    """The memory of the part of a map that is in a box."""
    blocks = []
    for place, block in feature_map.pieces:
        rows, columns, channels = (
            range(max(want.start, has.start) - has.start, min(want.stop, has.stop) - has.start)
            for want, has in zip(box, place, strict=True)
        )
        if not (rows and columns and channels):
            continue
        groups = range(1)
        if block.shape[2] > 1:
            groups = range(channels[0] // _BRICK, channels[-1] // _BRICK + 1)
            channels = range(_BRICK)
        parts = rows, columns, groups, channels
        start = sum(part[0] * stride for part, stride in zip(parts, block.strides, strict=True))
        blocks.append(block._replace(address=block.address + start, shape=tuple(map(len, parts))))
    return blocks
