"""Plans the transfers that bring constants into SRAM while earlier kernels run.

Constants are taken in the order of their use. The plan keeps two rough clocks, for the kernels and
for the port of the constants. Whenever the port would be idle, it loads as much of the next layer's
weights as fits in the free SRAM and arrives in time. That is also what cuts a layer into slices.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ethosc.sim.kernels import round_up
from ethosc.stream.dataflow import ALIGNMENT, Dataflow
from ethosc.stream.geometry import ceil_div
from ethosc.stream.parts import Constant, Way, Ways
from ethosc.stream.placement import Placement
from ethosc.stream.system import System
from ethosc.stream.weights import Stream, WeightEncoder

# The bytes of commands that a transfer with its waits takes, and that one more slice takes.
_TRANSFER_COMMAND_BYTES, _SLICE_COMMAND_BYTES = 36, 44
# A transfer is not cut into pieces that are smaller than this.
_LEAST_PIECE = 256
# Free SRAM is kept as a mask of about so many bits.
_CELLS = 4096


@dataclass
class Load:
    """A copy of constants in SRAM."""

    address: int
    size: int
    cells: int
    last_use: int
    sent: int = 0
    arrival: float = 0


@dataclass
class Part:
    """A task, or a slice of one."""

    task: int
    channels: range
    way: Way
    streams: list[Stream] = field(default_factory=list)
    load: Load | None = None
    start: float = 0
    """When it would start if nothing ever waited."""
    sram: int = 0
    """The bytes in use while it runs."""


class Piece(NamedTuple):
    """One transfer, of some bytes of a part's load."""

    part: Part
    start: int
    end: int


class _Space:
    """The SRAM that tensors leave free, as masks with a bit for each cell."""

    def __init__(self, flow: Dataflow, placement: Placement, capacity: int) -> None:
        self.cell = round_up(max(ceil_div(capacity, _CELLS), 1), ALIGNMENT)
        self._all = (1 << capacity // self.cell) - 1
        self._used = [0] * (len(flow.tasks) + 2)
        for buffer, shift in zip(flow.buffers, placement.shifts, strict=True):
            starts, ends = (
                (buffer.starts + shift) // self.cell,
                -((-buffer.ends - shift) // self.cell),
            )
            for time, (start, end) in enumerate(
                zip(starts.tolist(), ends.tolist(), strict=True), buffer.birth + 1
            ):
                self._used[time] |= (1 << end) - (1 << start)
        self._during = functools.cache(self._used_during)

    def used(self, first: int, last: int) -> int:
        """In any of these tasks."""
        level = (last - first + 1).bit_length() - 1
        return self._during(first, level) | self._during(last + 1 - (1 << level), level)

    def _used_during(self, first: int, level: int) -> int:
        if not level:
            return self._used[first + 1]
        return self._during(first, level - 1) | self._during(first + (1 << level - 1), level - 1)

    def gaps(self, used: int) -> list[tuple[int, int]]:
        """The size and the address of each, from the smallest up."""
        free, gaps = self._all & ~used, []
        while free:
            lowest = free & -free
            above = free + lowest
            start, end = lowest.bit_length() - 1, (above & -above).bit_length() - 1
            gaps.append(((end - start) * self.cell, start * self.cell))
            free &= above
        return sorted(gaps)

    def cells(self, address: int, size: int) -> int:
        return (1 << ceil_div(address + size, self.cell)) - (1 << address // self.cell)


class Prefetcher:
    def __init__(
        self,
        flow: Dataflow,
        ways: Ways,
        encoder: WeightEncoder,
        system: System,
        placement: Placement,
        capacity: int,
        exact: bool,
    ) -> None:
        """With `exact`, weights are encoded. Otherwise their sizes are estimated."""
        self._tasks, self._ways, self._encoder, self._exact = flow.tasks, ways, encoder, exact
        self._placement, self._space = placement, _Space(flow, placement, capacity)
        self._pace = system.cycles_per_constant_byte
        self._latency = system.memories[system.constants].read_latency
        self._items: list[Part | Piece] = []
        self._planned = deque[Part]()
        self._port_users = deque[Part]()
        """The planned parts that need the DMA channel or the port for themselves."""
        self._sending: Part | None = None
        self._next_task = self._next_channel = 0
        self._next_start = 0.0
        self._resident: dict[Hashable, Load] = {}
        self._held = 0
        """The cells of all loads that are still needed."""
        self._running: Part | None = None
        self._now = self._kernel_end = self._port_free = 0.0
        self._delay = 0.0
        """How far the stream is behind the parts' own starts."""

    def plan(self) -> list[Part | Piece]:
        while self._planned or self._next_task < len(self._tasks):
            if not self._planned and not self._plan_next(must=False):
                self._plan_next(must=True)
            part = self._planned.popleft()
            if part is self._sending:
                self._send(math.inf)
            self._run(part)
            self._prefetch()
        return self._items

    def _run(self, part: Part) -> None:
        self._items.append(part)
        if self._port_users and self._port_users[0] is part:
            self._port_users.popleft()
        part.sram = (
            self._space.used(part.task, part.task) | self._held
        ).bit_count() * self._space.cell
        start = max(self._kernel_end, part.load.arrival if part.load else 0)
        if part.way.block is None:
            # A transfer's cycles are only those that the kernel before it does not hide.
            if self._ways.waits_for_kernel[part.task]:
                self._release()
                self._now = self._kernel_end
            self._port_free = max(self._port_free, self._now) + max(
                part.way.port_cycles, part.way.cycles
            )
            self._kernel_end = max(self._kernel_end, self._port_free)
            self._free(part)
        else:
            self._release()
            self._running, self._now, self._kernel_end = part, start, start + part.way.cycles
            self._port_free = max(self._port_free, start) + part.way.port_cycles
            self._kernel_end = max(self._kernel_end, start + part.way.port_cycles)
        self._delay = self._kernel_end - part.start - part.way.cycles

    def _release(self) -> None:
        """The running kernel ends."""
        if self._running:
            self._free(self._running)
        self._running = None

    def _free(self, part: Part) -> None:
        if part.load and part.load.last_use == part.task:
            self._held &= ~part.load.cells

    def _prefetch(self) -> None:
        """A transfer holds up the commands after it until the one before it has ended."""
        while self._port_free < self._kernel_end:
            if not (part := self._sending):
                if self._next_task == len(self._tasks) or not self._plan_next(must=False):
                    return
                continue
            size = math.inf
            if (
                self._port_users
                and (user := self._port_users[0]).start <= part.start
                and user is not part
            ):
                needed = user.start + self._delay
                if user.way.block is None and not self._ways.waits_for_kernel[user.task]:
                    needed += user.way.cycles - user.way.port_cycles
                size = (
                    needed - self._port_free - self._latency
                ) / self._pace - _TRANSFER_COMMAND_BYTES
            assert part.load
            if size < min(_LEAST_PIECE, part.load.size - part.load.sent):
                return
            self._send(size)

    def _send(self, most: float) -> None:
        part = self._sending
        assert part and part.load
        load = part.load
        size = int(min(most, load.size - load.sent)) // ALIGNMENT * ALIGNMENT
        self._items.append(Piece(part, load.sent, load.sent + size))
        load.sent += size
        load.arrival = self._port_free = max(self._port_free, self._now) + self._transfer_cycles(
            size
        )
        if load.sent == load.size:
            self._sending = None

    def _transfer_cycles(self, size: float) -> float:
        return self._latency + (size + _TRANSFER_COMMAND_BYTES) * self._pace

    def _plan_next(self, must: bool) -> bool:
        """Plans one more part, unless it is better to wait until more SRAM is free."""
        index, first = self._next_task, self._next_channel
        geometry, constant = self._tasks[index].geometry, self._ways.constants[index]
        rest = range(first, geometry.depth if geometry else 1)
        if constant is None:
            return self._add(self._part(rest, False))
        if load := self._resident.get(constant.key):
            part = self._part(rest, True)
            part.load = load
            return self._add(part)
        if must:
            self._release()
            self._now = self._kernel_end
        since = (
            self._running.task
            if self._running
            else self._planned[0].task
            if self._planned
            else index
        )
        staying = sum(x.cells for x in self._resident.values() if x.last_use >= index)

        def gaps(last: int, now: bool) -> list[tuple[int, int]]:
            used = self._space.used(since if now else index, last)
            return self._space.gaps(used | (self._held if now else staying))

        # Constants that later tasks read too stay in SRAM until the last of those.
        if constant.last_use > index and _largest(gaps(constant.last_use, False)) >= constant.size:
            part, free = self._part(rest, True), gaps(constant.last_use, True)
            if self._place(part, constant, free, constant.last_use):
                assert part.load
                self._resident[constant.key] = part.load
                return self._add(part)
            if not must:
                return False
        free = gaps(index, True)
        count = self._channels_to_load(constant, rest, _largest(free), gaps(index, False), must)
        while count:
            if self._place(part := self._part(rest[:count], True), constant, free, index):
                return self._add(part)
            # The slice has been encoded, and is larger than its estimate.
            unit = self._slice_unit(constant, rest)
            count = (count - 1) // unit * unit
        return count is not None and self._add(self._part(rest, False))

    def _channels_to_load(
        self,
        constant: Constant,
        rest: range,
        free: int,
        eventually: list[tuple[int, int]],
        must: bool,
    ) -> int | None:
        """Zero if the rest should be read where it is, and None if it is better to decide later.

        `free` is the largest gap now, and `eventually` has the gaps once earlier layers have run.
        """
        unit, left = self._slice_unit(constant, rest), len(rest)
        size = constant.size * left / rest.stop

        def within(room: float) -> int:
            if room >= size:
                return left
            return max(int((room - 2 * ALIGNMENT) / size * left), 0) // unit * unit

        # Slices that follow each other must leave room for the next one to arrive.
        second, largest = [0, 0, *(gap for gap, _ in eventually)][-2:]
        doubled = left if largest >= size else within(max(largest / 2, second))
        if not (most := doubled or within(largest)):
            return 0
        buffered, direct = (self._way(self._next_task, rest.stop, x) for x in (True, False))
        work, direct_work = ((x.cycles - x.latency) * left / rest.stop for x in (buffered, direct))
        loading = size * self._pace
        # What a kernel takes from the port beyond one reading is partly lost to later layers.
        direct_work += max(direct.port_cycles * left / rest.stop - loading, 0) / 2
        commands = _SLICE_COMMAND_BYTES * self._pace + self._transfer_cycles(0)
        overhead = buffered.latency + commands
        start, needed = max(self._port_free, self._now), self._next_start + self._delay

        # This size balances the wait for a first slice against the overhead of all of them.
        balanced = math.sqrt(size * overhead / self._pace * max(loading / max(work, 1), 1))
        least = min(within(balanced) or min(unit, left), most)
        count = min(max(within((needed - start + overhead) / self._pace), least), most)
        if left - count < least / 2 and most == left:
            count = left

        share = count / left
        first = self._transfer_cycles(size * share)
        begin = max(needed, start + first) + buffered.latency
        more = (left - count) / most if count == most else math.sqrt((left - count) / count)
        if doubled:
            arrival = start + self._transfer_cycles(size) + more * commands
            all_loaded = max(
                begin + work + more * buffered.latency,
                arrival + buffered.latency + work / (more + 1),
            )
        else:
            all_loaded = begin + work + loading * (1 - share) + more * overhead
        first_loaded = (
            begin + work * share + (overhead + direct_work * (1 - share)) * (count < left)
        )
        none_loaded = max(needed, start) + direct.latency + direct_work
        # Time on the port that would have been idle is a gain for the layers after this one.
        gain = min(needed - start, size * share * self._pace) / 2 - self._transfer_cycles(0)
        if none_loaded + gain < min(all_loaded, first_loaded):
            return 0
        if (fitting := within(free)) >= count:
            return count
        if not must and (fitting < min(least, most / 2) or self._kernel_end + first <= needed):
            return None
        return fitting

    def _slice_unit(self, constant: Constant, rest: range) -> int:
        return rest.stop if self._next_task in self._placement.stripings else constant.slice_unit

    def _way(self, index: int, channels: int, is_buffered: bool) -> Way:
        striping = self._placement.stripings.get(index)
        return self._ways.way(index, channels, striping and striping.height, is_buffered)

    def _part(self, channels: range, is_buffered: bool) -> Part:
        task, way = (
            self._tasks[self._next_task],
            self._way(self._next_task, len(channels), is_buffered),
        )
        part = Part(self._next_task, channels, way)
        if task.weights and way.block:
            part.streams = self._encoder.streams(task, channels, way.block[2], self._exact)
        return part

    def _place(
        self, part: Part, constant: Constant, gaps: list[tuple[int, int]], last: int
    ) -> bool:
        """Gives it a load in the smallest gap that fits, if there is one."""
        size = sum(stream.size for stream in part.streams) or constant.size
        for room, address in gaps:
            if room >= size:
                part.load = Load(address, size, self._space.cells(address, size), last)
                self._held |= part.load.cells
                self._sending = part
                return True
        return False

    def _add(self, part: Part) -> bool:
        geometry = self._tasks[part.task].geometry
        part.start, self._next_start = self._next_start, self._next_start + part.way.cycles
        self._planned.append(part)
        if not geometry or part.way.port_cycles > part.way.cycles / 2:
            self._port_users.append(part)
        self._next_channel = part.channels.stop
        if not geometry or part.channels.stop == geometry.depth:
            self._next_task, self._next_channel = part.task + 1, 0
        return True


def _largest(gaps: list[tuple[int, int]]) -> int:
    return gaps[-1][0] if gaps else 0
