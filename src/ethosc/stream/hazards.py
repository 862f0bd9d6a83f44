"""Finds what would make a stream wrong on a chip although it is right in the simulator.

The simulator runs whole operations in order. A chip overlaps them, as far as the stream's waits and
its BLOCKDEP registers allow, and it divides its internal RAM as the stream tells it to.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from ethosc.errors import SimulationError
from ethosc.formats.payload import Payload
from ethosc.sim.decoder import decode
from ethosc.sim.feature_map import FeatureMap
from ethosc.sim.hardware import TABLE_BYTES, Hardware
from ethosc.sim.kernels import SUB_KERNEL, round_up
from ethosc.sim.memory import SHRAM, Block
from ethosc.sim.ordering import races, shared_byte
from ethosc.sim.registers import Registers
from ethosc.stream.jobs import Kernel
from ethosc.stream.operations import read

_BANK_BYTES = 1024
# The first two banks of a U55's internal RAM hold output that is on its way to memory.
_OUTPUT_BANKS = 2
# A chip with this little internal RAM has no banks that are only for tables.
_SMALLEST_SHRAM = 16 << 10
# The bytes of a U85's input buffer and of its accumulators, by its count of MACs.
_U85_BUFFERS = {
    128: (8 << 10, 8 << 10),
    256: (16 << 10, 16 << 10),
    512: (16 << 10, 32 << 10),
    1024: (16 << 10, 64 << 10),
    2048: (32 << 10, 128 << 10),
}


class Cause(Enum):
    WAIT = "a missing wait"
    BLOCKDEP = "a BLOCKDEP that is too high"
    OVERLAP = "a kernel that overwrites its own input"
    INTERNAL_RAM = "a block that does not fit the internal RAM"


class HazardError(SimulationError):
    """A stream could give other results on a chip than in the simulator."""


class Hazard(NamedTuple):
    offset: int
    """Of the operation, or of the first in its chain."""
    cause: Cause
    text: str


def require_no_hazard(payload: Payload, *, strict: bool = False) -> None:
    for hazard in find_hazards(payload, strict=strict):
        raise HazardError(f"the command stream has {hazard.cause.value}: {hazard.text}")


def find_hazards(payload: Payload, *, strict: bool = False) -> Iterator[Hazard]:
    """Raises `SimulationError` if the stream has something that the simulator does not model.

    Vela lets a kernel overwrite what the one before it reads, and relies on the order of the
    pipeline. With `strict` that is a hazard too, unless the two cannot run at once.
    """
    hardware, operations = decode(payload.commands)
    for operation, text in races(operations, hardware):
        yield Hazard(operation.offset, Cause.WAIT, f"{operation.place}: {text}")
    is_u85 = hardware.family == "u85"
    running: list[Kernel] = []
    chain: list[Kernel] = []
    for operation, raw in zip(operations, read(payload.commands), strict=True):
        if operation.waits.operations == 0:
            running = []
        if operation.is_transfer:
            continue
        registers = Registers(raw.registers)
        chain.append(kernel := Kernel.decode(operation, registers, is_u85))
        misfit = (_u85_misfit if is_u85 else _u55_misfit)(kernel, registers, hardware)
        problems = [(Cause.INTERNAL_RAM, misfit), (Cause.OVERLAP, _self_overlap(kernel))]
        if running and (blockdep := registers["BLOCKDEP"]):
            early = _early_read(running[-1], kernel, chain[0], blockdep)
            early = early or _early_table_loss(running[-1], kernel, hardware)
            early = early or (_early_write(running, kernel) if strict else None)
            problems.append((Cause.BLOCKDEP, early and f"with a BLOCKDEP of {blockdep}, {early}"))
        for cause, problem in problems:
            if problem:
                text = f"{operation.place}: {problem}\n  {operation.work}"
                yield Hazard(chain[0].operation.offset, cause, text)
        if not operation.work.footprint().chained:
            running, chain = chain, []


def _early_read(before: Kernel, kernel: Kernel, first: Kernel, blockdep: int) -> str | None:
    """A job may start while so many jobs before it are unfinished, of this kernel or the last.

    `first` is the first kernel of the chain, which sets the jobs for all of it.
    """
    if not before.output or not _may_meet(before.output.blocks, _blocks(kernel.maps_read)):
        return None
    count = min(blockdep, before.block_count)
    unfinished = [before.written(before.block_count - 1 - back) for back in range(count)]
    for job in range(min(blockdep, first.block_count * first.jobs_a_block)):
        reads = kernel.read(*divmod(job, first.jobs_a_block))
        for blocks in unfinished[: blockdep - job]:
            if (where := shared_byte(reads, blocks)) is not None:
                return f"it may read {where} before {before.operation.place} has written it"
    return None


def _early_write(running: Sequence[Kernel], kernel: Kernel) -> str | None:
    for before in running if kernel.output else ():
        reads = before.operation.work.footprint().reads
        if (where := shared_byte(_blocks([kernel.output]), reads)) is not None:
            return f"it may write {where} while {before.operation.place} reads it"
    return None


def _early_table_loss(before: Kernel, kernel: Kernel, hardware: Hardware) -> str | None:
    if hardware.shram_size == _SMALLEST_SHRAM and _has_table(before) and not _has_table(kernel):
        return f"it may overwrite the table that {before.operation.place} reads"
    return None


def _self_overlap(kernel: Kernel) -> str | None:
    """Only a kernel that makes each element from the one in the same place may work in place."""
    window, output = kernel.window, kernel.output
    is_pointwise = not kernel.input_chunk and (window is None or window.kernel == (1, 1))
    for source in kernel.maps_read if output else ():
        assert output is not None
        if is_pointwise and not kernel.is_reordered and _places(source) == _places(output):
            continue
        if _keeps_to_its_pixels(kernel, source, output):
            continue
        if (where := shared_byte(source.blocks, output.blocks)) is not None:
            return f"it both reads and writes {where}"
    return None


def _keeps_to_its_pixels(kernel: Kernel, source: FeatureMap, output: FeatureMap) -> bool:
    """Whether one block makes all of each pixel, and writes over no other pixel's input.

    Run-time weights writes the header of a weight stream in this way.
    """
    window, (read, *more_read), (written, *more) = kernel.window, source.blocks, output.blocks
    if more or more_read or not window or window.padded or kernel.is_reordered:
        return False
    if (window.kernel, source.shape[:2]) != ((1, 1), (1, output.shape[1])) or output.shape[0] > 1:
        return False
    if kernel.block[2] < output.shape[2] or source.bricked or output.bricked:
        return False
    first = [x._replace(shape=(1, 1, *x.shape[2:])).span() for x in (read, written)]
    extent = max(x.end for x in first) - min(x.address for x in first)
    return output.shape[1] == 1 or read.strides[1] == written.strides[1] >= extent


def _places(feature_map: FeatureMap) -> list[object]:
    """Equal for two maps that keep every element at the same address."""
    return [
        (
            x.region,
            x.address,
            x.shape,
            [s * (n > 1) for s, n in zip(x.strides, x.shape, strict=True)],
        )
        for x in feature_map.blocks
    ]


def _u55_misfit(kernel: Kernel, registers: Registers, hardware: Hardware) -> str | None:
    """The inputs and the accumulators each need room for two blocks, below the tables."""
    height, width, depth = kernel.block
    if height > 32 or width > 64 or depth > 128:
        return f"its block, {height}x{width}x{depth}, is larger than 32x64x128"
    is_reserved = hardware.shram_size > _SMALLEST_SHRAM or _has_table(kernel)
    end = (hardware.shram_size - TABLE_BYTES * is_reserved) // _BANK_BYTES
    input_end, accumulators = registers["IFM_IB_END"], registers["AB_START"]
    if not input_end <= accumulators <= end:
        return f"its inputs end at bank {input_end}, its accumulators start at {accumulators}"
    bounds = [_OUTPUT_BANKS, input_end]
    if len(kernel.operands) == 2:
        bounds.insert(1, registers["IFM2_IB_START"])
    # The first operand has the shape of the output. The second may be broadcast, and so smaller.
    sources = sorted(kernel.maps_read, key=lambda x: x.shape != kernel.shape)
    needs = []
    for source, (low, high) in zip(sources, itertools.pairwise(bounds), strict=False):
        rows, columns, channels = map(min, _input_block(kernel), source.shape)
        size = rows * columns * round_up(channels * source.dtype.itemsize, 8)
        needs.append(("input", size, high - low))
    if kernel.window:
        rows, columns, channels = map(min, kernel.block, kernel.shape)
        sums = rows * columns * round_up(channels, 8) * (5 if registers["ACC_FORMAT"] == 1 else 4)
        needs.append(("accumulators", sums, end - accumulators))
    for name, size, banks in needs:
        if (needed := 2 * -(-size // _BANK_BYTES)) > banks:
            return f"it needs {needed} banks for its {name}, and is given {banks}"
    return None


def _u85_misfit(kernel: Kernel, registers: Registers, hardware: Hardware) -> str | None:
    """A U85 divides its RAM itself. Elementwise kernels and resizes use none of it."""
    if not kernel.window:
        return None
    rows, columns, channels = map(min, kernel.block, kernel.shape)
    sums = rows * columns * round_up(channels, 16) * (8 if registers["ACC_FORMAT"] & 3 else 4)
    rows, columns, channels = _input_block(kernel)
    inputs = rows * columns * channels * kernel.input.dtype.itemsize if kernel.input else 0
    for name, size, room in zip(
        ("input", "accumulators"), (inputs, sums), _U85_BUFFERS[hardware.macs], strict=True
    ):
        if size > room:
            return f"it needs {size:,} bytes for its {name}, and the chip has {room:,}"
    return None


def _input_block(kernel: Kernel) -> tuple[int, int, int]:
    """The rows, columns and channels of input that one job holds in the internal RAM."""
    rows, columns, channels = map(min, kernel.block, kernel.shape)
    if (window := kernel.window) and kernel.input:
        rows, columns = (
            ((count - 1) * stride + min((taps - 1) * gap + 1, SUB_KERNEL))
            // (1 + bool(window.upscale))
            for count, stride, taps, gap in zip(
                (rows, columns), window.stride, window.kernel, window.dilation, strict=True
            )
        )
        block = rows, columns, kernel.input_chunk or channels
        rows, columns, channels = map(min, block, kernel.input.shape)
    return rows, columns, channels


def _has_table(kernel: Kernel) -> bool:
    return any(block.region == SHRAM for block in kernel.operation.work.footprint().reads)


def _blocks(maps: Sequence[FeatureMap | None]) -> list[Block]:
    return [block for each in maps if each for block in each.blocks]


def _may_meet(ours: Sequence[Block], theirs: Sequence[Block]) -> bool:
    spans = [block.span() for block in theirs]
    return any(
        a.region == b.region and a.address < b.end and b.address < a.end
        for a in (block.span() for block in ours)
        for b in spans
    )
