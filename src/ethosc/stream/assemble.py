"""Turns a placement and a plan of parts and transfers into the operations of a new stream."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ethosc.formats.payload import CONSTANTS, SCRATCH, Payload, Slot
from ethosc.stream.blocks import layout_of, set_block
from ethosc.stream.cuts import (
    cut_slice,
    cut_stripe,
    slice_geometry,
    stripe_access,
    stripe_geometry,
    stripes,
)
from ethosc.stream.dataflow import ALIGNMENT, Dataflow
from ethosc.stream.footprint import Access, Synchronizer
from ethosc.stream.geometry import Block, block_of
from ethosc.stream.operations import DMA_START, Operation, Registers
from ethosc.stream.parts import Ways
from ethosc.stream.placement import Placement
from ethosc.stream.prefetch import Part, Piece
from ethosc.stream.system import System
from ethosc.stream.weights import ConstantPool

_MAX_BLOCKDEP = 3


class Assembly(NamedTuple):
    operations: list[Operation]
    """Each has the offset of the original operation that it serves."""
    payload: Payload
    """With the new constants, scratch and ports, and still the original commands."""


class Assembler:
    def __init__(
        self,
        flow: Dataflow,
        ways: Ways,
        pool: ConstantPool,
        system: System,
        placement: Placement,
        items: Sequence[Part | Piece],
    ) -> None:
        self._flow, self._ways, self._pool, self._system = flow, ways, pool, system
        self._placement, self._items = placement, items
        self._parts = [item for item in items if isinstance(item, Part)]
        streams = [stream for part in self._parts for stream in part.streams]
        self._constants, self._addresses = pool.with_streams(streams)
        self._previous: Part | None = None
        """The last kernel's part."""

    def assemble(self, payload: Payload) -> Assembly:
        operations, synchronizer = [], Synchronizer(self._system)
        for item in self._items:
            for operation, accesses in (
                self._transfers(item) if isinstance(item, Piece) else self._operations(item)
            ):
                synchronizer.add(operation, accesses)
                operations.append(operation)
        loads = (part.load.address + part.load.size for part in self._parts if part.load)
        size = max([self._placement.size, *loads])
        is_scratch = self._system.sram_region == SCRATCH
        changed = replace(
            payload,
            weights=self._constants,
            scratch_size=size if is_scratch else payload.scratch_size,
            fast_scratch_size=payload.fast_scratch_size if is_scratch else size,
            inputs=self._slots(payload.inputs, False),
            outputs=self._slots(payload.outputs, True),
        )
        return Assembly(operations, changed)

    def _slots(self, slots: Sequence[Slot], are_outputs: bool) -> tuple[Slot, ...]:
        buffers = (self._flow.ports.get((are_outputs, index)) for index in range(len(slots)))
        return tuple(
            slot
            if buffer is None
            else replace(slot, offset=slot.offset + self._placement.shifts[buffer])
            for slot, buffer in zip(slots, buffers, strict=True)
        )

    def _sources(self, part: Part) -> list[tuple[int, int]]:
        """The address and the size of each run of constants that its load is a copy of."""
        constant = self._ways.constants[part.task]
        if constant and (access := constant.access):
            return [
                (access.start // ALIGNMENT * ALIGNMENT + self._pool.shift(access), constant.size)
            ]
        runs: list[tuple[int, int]] = []
        for stream in part.streams:
            if runs and sum(runs[-1]) == self._addresses[stream.key]:
                runs[-1] = runs[-1][0], runs[-1][1] + stream.size
            else:
                runs.append((self._addresses[stream.key], stream.size))
        return runs

    def _transfers(self, piece: Piece) -> Iterator[tuple[Operation, list[Access]]]:
        part, region, position = piece.part, self._system.sram_region, 0
        assert part.load
        for source, size in self._sources(part):
            start, end = max(piece.start, position), min(piece.end, position + size)
            if start < end:
                target = part.load.address + start
                registers = Registers(
                    DMA0_SRC_REGION=CONSTANTS, DMA0_SRC=source + start - position,
                    DMA0_DST_REGION=region, DMA0_DST=target, DMA0_LEN=end - start,
                )  # fmt: skip
                origin = self._flow.tasks[part.task].operation.offset
                written = Access("DMA0_DST", region, target, target + end - start, True, ())
                yield Operation(DMA_START, 0, registers, offset=origin), [written]
            position += size

    def _operations(self, part: Part) -> Iterator[tuple[Operation, list[Access]]]:
        task = self._flow.tasks[part.task]
        original, geometry = task.operation, task.geometry
        registers = Registers(original.registers)
        accesses = self._relocate(part, registers)
        if geometry is None or part.way.block is None:
            yield replace(original, registers=registers), accesses
            return
        if len(part.channels) < geometry.depth:
            cut_slice(registers, task, part.channels)
        striping = self._placement.stripings.get(part.task)
        if not self._is_unchanged(part):
            shape = slice_geometry(geometry, len(part.channels))
            shape = stripe_geometry(shape, range(striping.height)) if striping else shape
            layout = layout_of(shape, part.way.block, self._system)
            assert layout
            set_block(registers, part.way.block, layout)
        registers["BLOCKDEP"] = self._blockdep(part)
        self._previous = part
        if not striping:
            yield replace(original, registers=registers), accesses
            return
        for rows in stripes(geometry, striping.height)[:: -1 if striping.is_bottom_up else 1]:
            cut_stripe(stripe := Registers(registers), geometry, rows)
            touched = [stripe_access(access, geometry, registers, rows) for access in accesses]
            yield replace(original, registers=stripe), touched

    def _relocate(self, part: Part, registers: Registers) -> list[Access]:
        """Sets the registers to the new addresses, and returns the accesses there."""
        task, constant, load = (
            self._flow.tasks[part.task],
            self._ways.constants[part.task],
            part.load,
        )
        sram, accesses = self._system.sram_region, []
        for access in task.accesses:
            region, shift = access.region, 0
            if access.name in task.buffers:
                shift = self._placement.shifts[task.buffers[access.name]]
            elif access in task.weights:
                continue
            elif load and constant and access is constant.access:
                region, shift = sram, load.address - access.start // ALIGNMENT * ALIGNMENT
                registers[access.region_register] = sram
            elif region == CONSTANTS:
                shift = self._pool.shift(access)
            for base in access.bases:
                registers[base] += shift
            accesses.append(access.moved(region, shift))
        position = load.address if load else 0
        for stream in part.streams:
            region, address = (sram, position) if load else (CONSTANTS, self._addresses[stream.key])
            accesses.append(Access(stream.name, region, address, address + stream.size, False, ()))
            registers[accesses[-1].region_register] = region
            registers[stream.name + "_BASE"], registers[stream.name + "_LENGTH"] = (
                address,
                stream.size,
            )
            position += stream.size
        return accesses

    def _is_unchanged(self, part: Part) -> bool:
        task = self._flow.tasks[part.task]
        is_whole = task.geometry is not None and len(part.channels) == task.geometry.depth
        is_same_block = part.way.block == block_of(task.operation.registers)
        return is_whole and is_same_block and part.task not in self._placement.stripings

    def _blockdep(self, part: Part) -> int:
        """By Vela's rule, which gives zero unless the kernel reads the last result as it is."""
        previous, task = self._previous, self._flow.tasks[part.task]
        if previous is None or part.task in self._placement.stripings:
            return 0
        if previous.task == part.task:
            return _MAX_BLOCKDEP
        before = self._flow.tasks[previous.task]
        written = before.access("OFM")
        reads = [x for x in task.accesses if not x.is_write and x.meets(written)]
        if not reads:
            return task.operation.registers["BLOCKDEP"]
        ours, theirs = task.geometry, before.geometry
        assert ours and theirs and part.way.block and previous.way.block
        shape = ours.y.extent, ours.x.extent, ours.input_depth
        is_same_map = (
            all(access.grids == written.grids for access in reads)
            and shape == (theirs.y.outputs, theirs.x.outputs, theirs.depth)
            and ours.y.upscale == 1
        )
        loses_table = theirs.has_table and not ours.has_table and not self._system.has_table_ram
        if not is_same_map or loses_table or previous.task in self._placement.stripings:
            return 0
        height, width, depth = part.way.block
        job = (
            (height - 1) * ours.y.stride + ours.y.reach,
            (width - 1) * ours.x.stride + ours.x.reach,
            ours.input_block_depth if ours.mixes_channels else depth,
        )
        channels = range(ours.input_depth) if ours.mixes_channels else part.channels
        first = _jobs((range(shape[0]), range(shape[1]), channels), job, False)
        last = _jobs(
            (range(shape[0]), range(shape[1]), previous.channels), previous.way.block, True
        )
        most = min(len(first), len(last))
        for blockdep in range(most):
            pairs = (zip(first[x], last[blockdep - x], strict=True) for x in range(blockdep + 1))
            if any(all(a.start < b.stop and b.start < a.stop for a, b in pair) for pair in pairs):
                return blockdep
        return most


def _jobs(
    area: tuple[range, range, range], size: Block, backwards: bool
) -> list[tuple[range, ...]]:
    """The first few boxes of some size in an area, or the last few from the very last on."""
    axes = (
        [
            axis[start : start + step]
            for start in range(0, len(axis), step)[:: -1 if backwards else 1][:_MAX_BLOCKDEP]
        ]
        for axis, step in zip(area, size, strict=True)
    )
    return list(itertools.islice(itertools.product(*axes), _MAX_BLOCKDEP))
