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
from ethosc.stream.slicing import Remainder, transfer_cycles
from ethosc.stream.system import System
from ethosc.stream.weights import Stream, WeightEncoder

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
        self._system = system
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
        in_use = self._space.used(part.task, part.task) | self._held
        part.sram = in_use.bit_count() * self._space.cell
        start = max(self._kernel_end, part.load.arrival if part.load else 0)
        if part.way.block is None:
            # A transfer's cycles are only those that the kernel before it does not hide.
            if self._ways.waits_for_kernel[part.task]:
                self._release()
                self._now = self._kernel_end
            duration = max(part.way.port_cycles, part.way.cycles)
            self._port_free = max(self._port_free, self._now) + duration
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
            assert part.load
            size = self._bytes_before_next_user(part)
            if size < min(_LEAST_PIECE, part.load.size - part.load.sent):
                return
            self._send(size)

    def _bytes_before_next_user(self, part: Part) -> float:
        """How much of a part's load can be sent before an earlier part needs the port itself."""
        user = self._port_users[0] if self._port_users else part
        if user is part or user.start > part.start:
            return math.inf
        needed, pace = user.start + self._delay, self._system.cycles_per_constant_byte
        if user.way.block is None and not self._ways.waits_for_kernel[user.task]:
            needed += user.way.cycles - user.way.port_cycles
        return (needed - self._port_free - transfer_cycles(0, self._system)) / pace

    def _send(self, most: float) -> None:
        part = self._sending
        assert part and part.load
        load = part.load
        size = int(min(most, load.size - load.sent)) // ALIGNMENT * ALIGNMENT
        self._items.append(Piece(part, load.sent, load.sent + size))
        load.sent += size
        self._port_free = max(self._port_free, self._now) + transfer_cycles(size, self._system)
        load.arrival = self._port_free
        if load.sent == load.size:
            self._sending = None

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
        oldest = self._running or next(iter(self._planned), None)
        since = oldest.task if oldest else index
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
        second, largest = [0, 0, *(size for size, _ in gaps(index, False))][-2:]
        remainder, release = self._remainder(constant, rest), None if must else self._kernel_end
        count = remainder.next_slice(_largest(free), (second, largest), release)
        while count:
            if self._place(part := self._part(rest[:count], True), constant, free, index):
                return self._add(part)
            # The slice has been encoded, and is larger than its estimate.
            count = (count - 1) // remainder.unit * remainder.unit
        return count is not None and self._add(self._part(rest, False))

    def _remainder(self, constant: Constant, rest: range) -> Remainder:
        share, is_striped = len(rest) / rest.stop, self._next_task in self._placement.stripings
        buffered, direct = (self._way(self._next_task, rest.stop, x) for x in (True, False))
        return Remainder(
            self._system,
            channels=len(rest),
            unit=rest.stop if is_striped else constant.slice_unit,
            size=constant.size * len(rest) / rest.stop,
            buffered_cycles=share * (buffered.cycles - buffered.latency),
            direct_cycles=share * (direct.cycles - direct.latency)
            + direct.latency
            - buffered.latency,
            direct_port_cycles=share * direct.port_cycles,
            latency=buffered.latency,
            port_free=max(self._port_free, self._now),
            needed=self._next_start + self._delay,
        )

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
