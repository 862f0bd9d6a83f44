"""What one operation asks of the NPU and of its memories. docs/performance.md has the rules."""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

from ethosc.sim.u55.elementwise import U55Function
from ethosc.sim.u55.pooling import U55PoolingMode
from ethosc.stream.geometry import (
    BRICK,
    SUB_KERNEL,
    Axis,
    Block,
    Format,
    Geometry,
    Kind,
    block_of,
    ceil_div,
    geometry_of,
    pieces,
)
from ethosc.stream.operations import INTERNAL, Operation, Registers
from ethosc.stream.system import EXTERNAL, SRAM, System

START_CYCLES = 100
"""What a kernel loses on an empty pipeline, beyond reading one block and writing one."""

_BURST_BYTES = 64
# A MAC step takes this many cycles for each micro-block, and for each channel's weights.
_STEP_CYCLES = 4
_INDEXED = 0x800
_NO_OUTPUT_IN_MEMORY = 0x8000
# By the U85's transpose field: which of the rows, columns and channels each axis in memory is.
_U85_ORDERS = {1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_CACHE_SIZE = 1 << 15


class Demand(NamedTuple):
    busy: float
    """The cycles that it takes if the buses are as wide as it needs."""
    latency: float
    """The cycles that it adds when it overlaps nothing before it."""
    reads: tuple[int, int] = (0, 0)
    writes: tuple[int, int] = (0, 0)
    """Like `reads`, the beats on the port of each memory."""

    def bus_cycles(self, system: System, memory: int) -> float:
        return (self.reads[memory] + self.writes[memory]) * system.memories[memory].cycles_per_beat

    def cycles(self, system: System) -> float:
        """When it has the buses to itself, and without its latency."""
        return max(self.busy, self.bus_cycles(system, SRAM), self.bus_cycles(system, EXTERNAL), 1)

    def reading(self, memory: int, beats: int) -> Demand:
        return Demand(self.busy, self.latency, _added(self.reads, memory, beats), self.writes)


class _Traffic(NamedTuple):
    beats: int
    bursts: int
    largest: float
    """The cycles that the largest single block takes, with the memory's latency."""


def demand_of(operation: Operation, system: System) -> Demand:
    """Of a transfer on any chip, or of a kernel on the U55 or U65."""
    registers = operation.registers
    if operation.is_transfer:
        return _transfer_demand(registers, system)
    geometry, block = geometry_of(operation), block_of(registers)
    demand = kernel_demand(geometry, block, system)
    if not geometry.has_weights:
        return demand
    streams = ("", "1") if system.cores > 1 and registers["PARALLEL_MODE"] else ("",)
    for name in "WEIGHT", "SCALE":
        size = sum(registers[f"{name}{stream}_LENGTH"] for stream in streams)
        memory = system.memory_of(registers[name + "_REGION"] & 7)
        demand = demand.reading(memory, passes(geometry, block) * size // system.beat_bytes)
    return demand


def u85_demand(operation: Operation, system: System, busy: float | None) -> Demand:
    """Of a U85 kernel. `busy` is Vela's figure for it.

    Without that figure, the kernel is given a full MAC array and a beat of output a cycle.
    """
    registers, geometry = operation.registers, geometry_of(operation)
    block, shape = block_of(registers), (geometry.y.outputs, geometry.x.outputs, geometry.depth)
    if busy is None:
        elements = shape[0] * shape[1] * shape[2]
        products = geometry.y.taps * geometry.x.taps
        products *= geometry.input_depth if geometry.mixes_channels else 1
        busy = elements * max(products / system.hardware.macs, 1 / system.beat_bytes)
    demand = Demand(busy, 0)
    if not registers["OFM_PRECISION"] & _NO_OUTPUT_IN_MEMORY:
        order = _U85_ORDERS.get(registers["OFM_PRECISION"] >> 11 & 7, (0, 1, 2))
        height, width, depth = (shape[axis] for axis in order)
        where, store = system.memory_of(geometry.ofm.region), geometry.ofm
        memory, pixel = system.memories[where], depth * store.element_bytes
        is_scattered = not store.bricked and width > 1 and store.pixel_stride != pixel
        bursts = height * width if is_scattered else height
        demand = Demand(
            max(busy, bursts * memory.cycles_per_burst(memory.write_latency)),
            START_CYCLES + memory.read_latency + memory.write_latency,
            writes=_added((0, 0), where, height * width * pixel // system.beat_bytes),
        )
    if geometry.has_weights and not geometry.mode & 1:
        size = sum(
            registers[f"WEIGHT{x or ''}_LENGTH"] for x in range(system.hardware.weight_decoders)
        )
        for name, length in ("WEIGHT", size), ("SCALE", registers["SCALE_LENGTH"]):
            beats = passes(geometry, block) * length // system.beat_bytes
            demand = demand.reading(system.memory_of(registers[name + "_REGION"] & 7), beats)
    return demand


def is_chained(operation: Operation) -> bool:
    """Whether a U85 kernel hands its result straight to the next one."""
    return operation.registers["OFM_PRECISION"] >> 14 == 2


def passes(geometry: Geometry, block: Block) -> int:
    """Weights and scales are read again for each block of rows and columns."""
    return ceil_div(geometry.y.outputs, block[0]) * ceil_div(geometry.x.outputs, block[1])


@functools.lru_cache(_CACHE_SIZE)
def kernel_demand(geometry: Geometry, block: Block, system: System) -> Demand:
    """Of a U55 or U65 kernel, without its weights and scales."""
    y, x, depth = geometry.y, geometry.x, geometry.depth
    arithmetic, first_block = _arithmetic(geometry, block, system)
    depth_blocks = ceil_div(depth, block[2])
    if geometry.mixes_channels:
        chunk = geometry.input_block_depth
        # The input buffer holds two blocks. If those are all the channels, they are read once.
        is_held = geometry.input_depth <= 2 * chunk and max(y.reach, x.reach) <= SUB_KERNEL
        repeats = 1 if is_held else depth_blocks
    else:
        chunk, repeats = block[2], 1
    rows, columns = _extents(y, block[0]), _extents(x, block[1])
    first = _traffic(geometry.ifm, rows, columns, geometry.input_depth, chunk, False, system)
    operands = [(geometry.ifm, first, repeats)]
    if second := geometry.ifm2:
        bits = geometry.broadcast
        rows = ((1, ceil_div(y.outputs, block[0])),) if bits & 1 else rows
        columns = ((1, ceil_div(x.outputs, block[1])),) if bits & 2 else columns
        traffic = _traffic(second, rows, columns, 1 if bits & 4 else depth, chunk, False, system)
        operands.append((second, traffic, depth_blocks if bits & 4 else 1))
    reads, bursts = [0, 0], [0, 0]
    for store, traffic, times in operands:
        reads[system.memory_of(store.region)] += times * traffic.beats
        bursts[system.memory_of(store.region)] += times * traffic.bursts
    rows, columns = _extents(Axis(y.outputs), block[0]), _extents(Axis(x.outputs), block[1])
    written = _traffic(geometry.ofm, rows, columns, depth, block[2], True, system)
    where = system.memory_of(geometry.ofm.region)
    (sram, external), target = system.memories, system.memories[where]
    busy = max(
        arithmetic,
        bursts[SRAM] * sram.cycles_per_burst(sram.read_latency),
        bursts[EXTERNAL] * external.cycles_per_burst(external.read_latency),
        written.bursts * target.cycles_per_burst(target.write_latency),
    )
    latency = START_CYCLES + first.largest + first_block + written.largest
    return Demand(busy, latency, (reads[0], reads[1]), _added((0, 0), where, written.beats))


def _arithmetic(geometry: Geometry, block: Block, system: System) -> tuple[float, float]:
    """The cycles of the slower of the MAC and output units, and one block's in the faster."""
    rate, lanes = _output_rate(geometry, system), system.micro_block[2]
    if geometry.kind is Kind.POOLING and geometry.depth == 1:
        lanes = 1
    y, x, depth = geometry.y.outputs, geometry.x.outputs, geometry.depth
    output = rate * y * x * ceil_div(depth, lanes) * lanes
    if geometry.kind is Kind.ELEMENTWISE:
        return output, 0
    micro_rows, micro_columns, micro_depth = system.micro_block
    is_one_row = geometry.kind is Kind.CONVOLUTION and y == geometry.y.reach == 1
    if micro_rows == 2 and is_one_row and x % 2 == 0:
        micro_rows, micro_columns = 1, 4
    steps, least, each = _mac_steps(geometry, system)

    def group_cycles(rows: int, columns: int) -> float:
        area = ceil_div(rows, micro_rows) * ceil_div(columns, micro_columns)
        return steps * max(least, each * area) / system.cores

    macs = ceil_div(depth, micro_depth) * sum(
        row_count * column_count * group_cycles(rows, columns)
        for rows, row_count in pieces(y, block[0])
        for columns, column_count in pieces(x, block[1])
    )
    rows, columns, channels = min(y, block[0]), min(x, block[1]), min(depth, block[2])
    block_macs = ceil_div(channels, micro_depth) * group_cycles(rows, columns)
    block_output = rate * rows * columns * ceil_div(channels, lanes) * lanes
    return max(macs, output), min(block_macs, block_output)


@functools.lru_cache(_CACHE_SIZE)
def _mac_steps(geometry: Geometry, system: System) -> tuple[int, int, int]:
    """The steps for a group of channels, the least cycles of one, and its cycles a micro-block."""
    size, micro_depth = geometry.ifm.element_bytes, system.micro_block[2]
    parts = [
        (rows * columns, row_count * column_count)
        for rows, row_count in pieces(geometry.y.taps, SUB_KERNEL // geometry.y.dilation)
        for columns, column_count in pieces(geometry.x.taps, SUB_KERNEL // geometry.x.dilation)
    ]
    if geometry.kind is Kind.POOLING:
        return (
            sum(max(taps, 4) * count for taps, count in parts),
            0,
            size if micro_depth == 8 else 1,
        )
    loading = _STEP_CYCLES * micro_depth
    if geometry.kind is Kind.DEPTHWISE:
        return sum(ceil_div(taps, 4) * count for taps, count in parts), loading, _STEP_CYCLES * size
    taps_a_step, channels = (
        (4 // size, 8) if geometry.part_kernel else (1, geometry.input_block_depth)
    )
    steps = sum(ceil_div(taps, taps_a_step) * count for taps, count in parts)
    return steps * ceil_div(geometry.input_depth, channels), loading, _STEP_CYCLES


def _output_rate(geometry: Geometry, system: System) -> float:
    rates, mode = system.output_rates, geometry.mode
    if geometry.kind is not Kind.ELEMENTWISE:
        is_maximum = geometry.kind is Kind.POOLING and mode == U55PoolingMode.MAX_POOL
        rate = rates.maximum if is_maximum else rates.plain
        rate = rates.product if geometry.wide_accumulators else rate
    elif geometry.ifm.element_bytes == 4:
        is_unary = U55Function.LRELU <= mode <= U55Function.CLZ
        rate = rates.unary_32 if is_unary else rates.binary_32
    elif mode == U55Function.MUL:
        rate = rates.widening_product if geometry.ofm.element_bytes == 4 else rates.product
    else:
        rate = rates.addition if mode in (U55Function.ADD, U55Function.SUB) else rates.plain
    # Each core looks up one element a cycle.
    return max(rate, 1 / system.cores) if geometry.has_table else rate


@functools.lru_cache(_CACHE_SIZE)
def _extents(axis: Axis, block: int) -> tuple[tuple[int, int], ...]:
    """Each length of input that a block and a part of the window read, and how many read it."""
    if axis == Axis(axis.outputs):
        return tuple(pieces(axis.outputs, block))
    lengths = Counter[int]()
    for tap in range(0, axis.reach, SUB_KERNEL):
        reach = min(axis.reach - tap, SUB_KERNEL)
        skipped = axis.reach - tap - reach
        part = axis._replace(reach=reach, before=axis.before - tap, after=axis.after - skipped)
        for first in range(0, axis.outputs, block):
            start, end = part.inputs(first, min(block, axis.outputs - first))
            lengths[end - start] += 1
    return tuple(item for item in lengths.items() if item[0] > 0)


def _traffic(
    store: Format,
    rows: tuple[tuple[int, int], ...],
    columns: tuple[tuple[int, int], ...],
    depth: int,
    chunk: int,
    is_write: bool,
    system: System,
) -> _Traffic:
    """Of moving a feature map in blocks, `chunk` channels at a time."""
    beats, bursts, pace = _row_traffic(store, columns, depth, chunk, is_write, system)
    memory = system.memories[system.memory_of(store.region)]
    total = tallest = 0
    for length, count in rows:
        total, tallest = total + length * count, max(tallest, length)
    latency = memory.write_latency if is_write else memory.read_latency
    return _Traffic(total * beats, total * bursts, tallest * pace + latency)


@functools.lru_cache(_CACHE_SIZE)
def _row_traffic(
    store: Format,
    columns: tuple[tuple[int, int], ...],
    depth: int,
    chunk: int,
    is_write: bool,
    system: System,
) -> tuple[int, int, float]:
    """The beats and the bursts of one row, and the cycles of its part in the largest block."""
    memory, size = system.memories[system.memory_of(store.region)], store.element_bytes
    burst_cycles = memory.cycles_per_burst(
        memory.write_latency if is_write else memory.read_latency
    )
    all_beats, all_bursts, slowest = 0, 0, 0.0
    for width, column_count in columns:
        for channels, chunk_count in pieces(depth, chunk):
            # A run is a stretch of adjacent bytes. The output unit writes a brick at a time.
            if store.bricked:
                runs, length = ceil_div(channels, BRICK), width * BRICK
            elif store.pixel_stride == channels * size and (channels <= BRICK or not is_write):
                runs, length = 1, width * channels
            else:
                length = min(channels, BRICK * system.cores) if is_write else channels
                runs = width * ceil_div(channels, length)
            beats = runs * ceil_div(length * size, system.beat_bytes)
            bursts = runs * ceil_div(length * size, _BURST_BYTES)
            all_beats += beats * column_count * chunk_count
            all_bursts += bursts * column_count * chunk_count
            slowest = max(slowest, beats * memory.cycles_per_beat, bursts * burst_cycles)
    return all_beats, all_bursts, slowest


def _transfer_demand(registers: Registers, system: System) -> Demand:
    source, target = registers["DMA0_SRC_REGION"], registers["DMA0_DST_REGION"]
    rows = 1
    if (source | target) & _INDEXED:
        for axis in range(source >> 9 & 3):
            rows *= registers[f"DMA0_SIZE{axis}"]
    beats = rows * ceil_div(registers["DMA0_LEN"], system.beat_bytes)
    origin = system.memory_of(source & 7)
    written = 0 if target & INTERNAL else beats
    return Demand(
        0,
        system.memories[origin].read_latency,
        _added((0, 0), origin, beats),
        _added((0, 0), system.memory_of(target & 7), written),
    )


def _added(beats: tuple[int, int], memory: int, more: int) -> tuple[int, int]:
    return (beats[0] + more, beats[1]) if memory == SRAM else (beats[0], beats[1] + more)
