"""The ways to run one task: whole or in slices, with its constants in SRAM or where they are."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

from ethosc.formats.payload import CONSTANTS
from ethosc.stream.blocks import best_block, demand_with_weights, follows_rule, layout_of
from ethosc.stream.cost import demand_of
from ethosc.stream.cuts import slice_geometry, stripe_geometry, stripes
from ethosc.stream.dataflow import ALIGNMENT, Dataflow, Task
from ethosc.stream.footprint import Access, conflict
from ethosc.stream.geometry import BRICK, Block, Geometry, block_of, ceil_div
from ethosc.stream.system import EXTERNAL, SRAM, System

# Another block must gain this much, since Vela's may overlap the kernel before it.
_BLOCK_GAIN = 0.995


class Way(NamedTuple):
    block: Block | None
    """None for a transfer."""
    cycles: float
    """What it adds to the stream's time, if it does not have to wait."""
    latency: float
    port_cycles: float
    """How long it keeps the port of the constants busy."""


class Constant(NamedTuple):
    """What a task reads from the constants, and could read from a copy in SRAM."""

    key: Hashable
    size: int
    access: Access | None
    """The table or the feature map. None for weights with their scales."""
    last_use: int
    slice_unit: int
    """The channels that its slices are multiples of. All of them, if it cannot be sliced."""


class Ways:
    """It remembers its answers, which serve for every placement of one stream."""

    def __init__(self, flow: Dataflow, system: System) -> None:
        self._tasks, self._system = flow.tasks, system
        self.way = functools.cache(self._way)
        self._is_flexible = [
            bool(x.geometry and follows_rule(x.geometry, x.operation.registers, system))
            for x in flow.tasks
        ]
        found = [self._constant(index, task) for index, task in enumerate(flow.tasks)]
        last_uses = {constant.key: index for index, constant in enumerate(found) if constant}
        self.constants = [x and x._replace(last_use=last_uses[x.key]) for x in found]
        self.waits_for_kernel = [
            not task.geometry
            and bool(index and conflict(task.accesses, flow.tasks[index - 1].accesses))
            for index, task in enumerate(flow.tasks)
        ]
        """Whether each task is a transfer that cannot overlap the task before it."""

    def _constant(self, index: int, task: Task) -> Constant | None:
        if self._system.constants == SRAM:
            return None
        depth = task.geometry.depth if task.geometry else 1
        if task.weights:
            size = sum(access.end - access.start for access in task.weights)
            can_slice = self._is_flexible[index] and not task.shares_weights
            unit = min(BRICK * self._system.cores, depth) if can_slice else depth
            return Constant(tuple(access.start for access in task.weights), size, None, index, unit)
        # A transfer to SRAM gains nothing from a copy there.
        names = ("IFM", "IFM2") if task.geometry else () if task.buffers else ("DMA0_SRC",)
        choices = [x for x in task.accesses if x.region == CONSTANTS and x.name in names]
        if not choices:
            return None
        access = max(choices, key=lambda x: x.end - x.start)
        start, end = access.start // ALIGNMENT, ceil_div(access.end, ALIGNMENT)
        return Constant(range(start, end), (end - start) * ALIGNMENT, access, index, depth)

    def _way(self, index: int, channels: int, stripe_height: int | None, is_buffered: bool) -> Way:
        task, system, constant = self._tasks[index], self._system, self.constants[index]
        if task.geometry is None:
            demand = demand_of(task.operation, system)
            port = 0 if is_buffered else demand.bus_cycles(system, EXTERNAL)
            cycles = max(demand.reads) if is_buffered else demand.cycles(system)
            cycles += demand.latency
            if (
                index
                and not self.waits_for_kernel[index]
                and (before := self._tasks[index - 1].geometry)
            ):
                cycles = max(cycles - self.way(index - 1, before.depth, None, False).cycles, 0)
            return Way(None, cycles, 0, port)
        geometry = slice_geometry(task.geometry, channels)
        if is_buffered and constant and constant.access:
            name = constant.access.name.lower()
            store = getattr(geometry, name)._replace(region=system.sram_region)
            geometry = geometry._replace(**{name: store})
        count = len(stripes(geometry, stripe_height)) if stripe_height else 1
        if stripe_height:
            geometry = stripe_geometry(geometry, range(stripe_height))
        size = sum(x.end - x.start for x in task.weights) * channels // task.geometry.depth
        memory = SRAM if is_buffered else system.constants
        scale = task.geometry.y.outputs / geometry.y.outputs

        def way_with(block: Block) -> Way:
            demand = demand_with_weights(geometry, block, size, memory, system)
            cycles = scale * demand.cycles(system) + count * demand.latency
            return Way(block, cycles, demand.latency, scale * demand.bus_cycles(system, EXTERNAL))

        original = block_of(task.operation.registers)
        if not self._is_flexible[index]:
            return way_with(original)
        depth = original[2] if task.shares_weights else None
        block = best_block(geometry, _coarse(size), memory, depth, system)
        if not _fits(geometry, block, system):
            return way_with(original)
        found, before_search = way_with(block), way_with(original)
        is_whole = channels == task.geometry.depth and not stripe_height
        return (
            before_search
            if is_whole and found.cycles > _BLOCK_GAIN * before_search.cycles
            else found
        )


def _fits(geometry: Geometry, block: Block, system: System) -> bool:
    return layout_of(geometry, block, system) is not None


def _coarse(size: int) -> int:
    """To three significant bits, so that layers of one shape share a search."""
    shift = max(size.bit_length() - 3, 0)
    return size >> shift << shift
