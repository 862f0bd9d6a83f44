"""Block shapes of U55 and U65 kernels: which ones Vela could choose, and which is fastest."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ethosc.sim.kernels import round_up
from ethosc.stream.cost import Demand, kernel_demand, passes
from ethosc.stream.geometry import (
    BLOCK_REGISTERS,
    BRICK,
    SUB_KERNEL,
    Axis,
    Block,
    Geometry,
    Kind,
    block_of,
    ceil_div,
)
from ethosc.stream.operations import Registers
from ethosc.stream.system import System

MAX_BLOCK: Block = (32, 64, 128)

_BANK_BYTES = 1024
_OUTPUT_BANKS = _TABLE_BANKS = 2
_SCALAR = 0x80
# The timing model charges nothing for starting a block. The search does, so that it does not
# choose tiny blocks for a gain that a chip would not give.
_CYCLES_PER_BLOCK = 8


class _Granules(NamedTuple):
    """The multiples of banks in which each part of the internal RAM is given out."""

    narrow_input: int
    input_32: int
    accumulators_32: int
    accumulators_40: int


_GRANULES = {
    32: _Granules(2, 4, 4, 4),
    64: _Granules(2, 4, 4, 8),
    128: _Granules(4, 8, 8, 12),
    256: _Granules(8, 16, 16, 20),
}


class Layout(NamedTuple):
    """How a kernel divides the internal RAM, in banks."""

    input_end: int
    accumulators_start: int
    second_input_start: int


def layout_of(geometry: Geometry, block: Block, system: System) -> Layout | None:
    """By Vela's rule, with room for two blocks of everything. None if that does not fit."""
    granules, size = _GRANULES[system.hardware.macs // system.cores], geometry.ifm.element_bytes
    micro_rows, micro_columns, _ = system.micro_block
    height, width, depth = block
    rows = round_up(_input_length(geometry.y, height), micro_rows)
    columns = round_up(_input_length(geometry.x, width), micro_columns)
    channels = depth
    if geometry.mixes_channels:
        channels = min(geometry.input_depth, geometry.input_block_depth)
        channels = round_up(channels, 4 if size == 2 else 8)
    input_granule = granules.input_32 if size == 4 else granules.narrow_input
    inputs = _banks(rows * columns * round_up(channels * size, 8), input_granule)
    end = system.hardware.shram_size // _BANK_BYTES
    end -= _TABLE_BANKS if system.has_table_ram or geometry.has_table else 0
    input_end = _OUTPUT_BANKS + inputs
    if geometry.kind is Kind.ELEMENTWISE:
        return Layout(end, end, input_end) if input_end + inputs <= end else None
    if geometry.y.outputs == geometry.y.reach == 1:
        height = 1
    width_bytes, granule = (
        (5, granules.accumulators_40)
        if geometry.wide_accumulators
        else (4, granules.accumulators_32)
    )
    start = end - _banks(height * width * round_up(depth, 8) * width_bytes, granule)
    return Layout(input_end, start, input_end) if input_end <= start else None


def follows_rule(geometry: Geometry, registers: Registers, system: System) -> bool:
    """Whether a kernel is laid out as `layout_of` says. Only such a kernel gets another block."""
    if geometry.y.upscale > 1:
        return False
    if geometry.ifm2 and geometry.ifm2.element_bytes != geometry.ifm.element_bytes:
        return False
    block = block_of(registers)
    layout = layout_of(geometry, block, system)
    if layout is None:
        # With a scalar operand, Vela may give the one input more than half of the RAM.
        return geometry.kind is Kind.ELEMENTWISE and bool(registers["IFM2_BROADCAST"] & _SCALAR)
    is_second_placed = not geometry.ifm2 or layout.second_input_start == registers["IFM2_IB_START"]
    return is_second_placed and layout[:2] == (registers["IFM_IB_END"], registers["AB_START"])


def set_block(registers: Registers, block: Block, layout: Layout) -> None:
    for name, size in zip(BLOCK_REGISTERS, block, strict=True):
        registers[name] = size - 1
    registers["IFM_IB_END"], registers["AB_START"] = layout[:2]
    if "IFM2_IB_START" in registers:
        registers["IFM2_IB_START"] = layout.second_input_start


def demand_with_weights(
    geometry: Geometry, block: Block, weight_bytes: float, memory: int, system: System
) -> Demand:
    beats = int(passes(geometry, block) * weight_bytes) // system.beat_bytes
    return kernel_demand(geometry, block, system).reading(memory, beats)


@functools.lru_cache(1 << 14)
def best_block(
    geometry: Geometry, weight_bytes: int, memory: int, depth: int | None, system: System
) -> Block:
    """The fastest block, if the weights are read from `memory`. `depth` may fix its channels.

    The search goes along one axis at a time, from a small block and from a large one of each depth.
    """
    y, x = geometry.y.outputs, geometry.x.outputs
    micro_rows, micro_columns, micro_depth = system.micro_block
    whole = round_up(geometry.depth, micro_depth)
    depths = [*range(BRICK, min(geometry.depth, MAX_BLOCK[2] + 1), BRICK)]
    depths += [whole] if whole <= MAX_BLOCK[2] else []
    heights, widths = _sizes(y, micro_rows, MAX_BLOCK[0]), _sizes(x, micro_columns, MAX_BLOCK[1])
    # Weights that come from outside take the port from the transfers for later layers.
    port_cycles = weight_bytes * system.cycles_per_constant_byte if memory else 0

    @functools.cache
    def cost(block: Block) -> float:
        if layout_of(geometry, block, system) is None:
            return math.inf
        demand = demand_with_weights(geometry, block, weight_bytes, memory, system)
        count = passes(geometry, block)
        overhead = _CYCLES_PER_BLOCK * ceil_div(geometry.depth, block[2]) + port_cycles / 4
        return demand.cycles(system) + demand.latency + count * overhead

    candidates = []
    for channels in [depth] if depth else depths:
        # For each width, the tallest block that fits. Then lower ones of the best width.
        tallest = [
            (height, width, channels)
            for width in widths
            if (
                height := next(
                    (h for h in heights[::-1] if layout_of(geometry, (h, width, channels), system)),
                    0,
                )
            )
        ]
        for _, width, _ in sorted(tallest, key=cost)[:2]:
            height = min(heights, key=lambda h: cost((h, width, channels)))
            candidates.append(min(((height, w, channels) for w in widths), key=cost))
    return min(candidates, key=cost, default=(micro_rows, micro_columns, depth or depths[0]))


@functools.cache
def _sizes(total: int, unit: int, most: int) -> list[int]:
    """For each count of blocks along an axis, the least size that gives it. In rising order."""
    units = ceil_div(total, unit)
    sizes = range(1, min(units, most // unit) + 1)
    return sorted({unit * ceil_div(units, ceil_div(units, size)) for size in sizes})


def _input_length(axis: Axis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + min(axis.reach, SUB_KERNEL)


def _banks(size: int, granule: int) -> int:
    return round_up(2 * ceil_div(size, _BANK_BYTES), granule)
