"""Places a stream's tensors in SRAM. A result may overlap its input, if it is made in stripes."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ethosc.sim.kernels import round_up
from ethosc.stream.blocks import follows_rule
from ethosc.stream.cuts import can_stripe, stripe_access, stripes
from ethosc.stream.dataflow import ALIGNMENT, Dataflow, Task
from ethosc.stream.geometry import Kind, ceil_div
from ethosc.stream.system import System

STRIPE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32)

# The beam has about so many placements of a buffer in all, within these limits on its width.
_BEAM_WORK, _BEAM_WIDTHS = 1500, (2, 12)
_WIDE_BEAM, _RETREAT = 64, 8

Interval = tuple[int, int]


class Striping(NamedTuple):
    height: int
    is_bottom_up: bool


@dataclass(frozen=True, eq=False)
class Placement:
    size: int
    shifts: list[int]
    """What is added to the addresses of each buffer."""
    stripings: dict[int, Striping]
    """By the index of the task."""


class _Overlap(NamedTuple):
    """Stripes of some height let a result's shift, less its input's, be anywhere outside this."""

    stripe_count: int
    height: int
    forbidden: Interval


class _State(NamedTuple):
    restarts: int
    """How often its placements make the pipeline start again from empty."""
    total_crowding: int
    crowding: int
    shifts: dict[int, int]
    """Of the buffers that later ones may meet."""
    previous: _State | None = None
    shift: int = 0
    striping: Striping | None = None


class Placer:
    def __init__(self, flow: Dataflow, system: System, port_alignment: int) -> None:
        self._flow, self._port_alignment = flow, port_alignment
        self._found: Placement | None = None
        self._extents = [(int(x.starts.min()), int(x.ends.max())) for x in flow.buffers]
        self._live = np.zeros(len(flow.tasks) + 2, np.int64)
        """The bytes in use in each task, from the time before the first."""
        self._conflicts: list[dict[int, Interval]] = []
        """For each buffer and each earlier one that it meets, the differences of their shifts
        at which they would share a byte."""
        self._just_read: list[dict[int, Interval]] = []
        """The same for dead inputs of a kernel that could still run when the buffer is written."""
        self._earlier: list[list[int]] = []
        earlier: list[int] = []
        for index, buffer in enumerate(flow.buffers):
            self._live[buffer.birth + 1 : buffer.death + 2] += buffer.ends - buffer.starts
            earlier = [x for x in earlier if flow.buffers[x].death >= buffer.birth - 1]
            live = [x for x in earlier if flow.buffers[x].death >= buffer.birth]
            dead = [x for x in earlier if x not in live] if _may_overlap(flow, buffer.birth) else []
            self._conflicts.append({x: self._conflict(index, x) for x in live})
            self._just_read.append({x: self._adjacent(index, x) for x in dead})
            self._earlier.append(earlier)
            earlier = [*earlier, index]
        self._overlaps: dict[int, tuple[int, list[_Overlap]]] = {}
        """For a buffer, the input that it may overlap, and the ways in which it may."""
        self._savings = np.zeros((len(STRIPE_COUNTS), len(self._live)), np.int64)
        # No placement is smaller than this, so tasks that use less need no stripes.
        floor = int(self._live.max()) // 2
        for time, task in enumerate(flow.tasks):
            if self._live[time + 1] > floor and can_stripe(task):
                assert task.geometry
                if follows_rule(task.geometry, task.operation.registers, system):
                    self._add_overlaps(time, task, system)

    def original(self) -> Placement:
        """The buffers where they are. If they have no places yet, the first that are found."""
        if self._flow.is_placed:
            shifts = [0] * len(self._extents)
            return Placement(self._size(shifts), shifts, {})
        size = self.least_size(1)
        while not self._found:
            self._found = self.place(round_up(size, self._port_alignment))
            size += max(size // 8, ALIGNMENT)
        return self._found

    def least_size(self, stripe_count: int) -> int:
        """A lower bound, if no kernel has more than so many stripes."""
        allowed = self._savings[: np.searchsorted(STRIPE_COUNTS, stripe_count, "right")]
        return int((self._live - allowed.max(0, initial=0)).max())

    def place(self, size: int) -> Placement | None:
        """A beam search, in the order of the buffers' births, for the fewest restarts.

        From a dead end it goes back a few buffers, and tries again with a much wider beam.
        """
        count = len(self._flow.buffers)
        width = int(np.clip(_BEAM_WORK // max(count, 1), *_BEAM_WIDTHS))
        beams, wide_until = [[_State(0, 0, 0, {})]], -1
        while (index := len(beams) - 1) < count:
            if states := self._extended(beams[-1], index, size):
                # Half of the beam goes to the states that leave most room, whatever they cost.
                half = (_WIDE_BEAM if index <= wide_until else width) // 2
                roomy = heapq.nsmallest(half, states[half:], key=lambda x: x.crowding)
                beams.append(states[:half] + roomy)
            elif index <= wide_until:
                return None
            else:
                del beams[max(index - _RETREAT, 1) :]
                wide_until = index
        return self._placement(beams[-1][0])

    def _extended(self, states: list[_State], index: int, size: int) -> list[_State]:
        """With one more buffer placed in every way, from the cheapest on."""
        is_last = index + 1 == len(self._earlier)
        kept, live = ([], {}) if is_last else (self._earlier[index + 1], self._conflicts[index + 1])
        found: dict[tuple[int, ...], _State] = {}
        for state in states:
            for shift, restarts, striping in self._options(index, state.shifts, size):
                shifts = {x: shift if x == index else state.shifts[x] for x in kept}
                rival = found.get(key := tuple(shifts.values()))
                crowding = rival.crowding if rival else self._crowding(live, shifts, size)
                costs = state.restarts + restarts, state.total_crowding + crowding
                if not rival or costs < rival[:2]:
                    found[key] = _State(*costs, crowding, shifts, state, shift, striping)
        return sorted(found.values(), key=lambda x: x[:2])

    def spread(self, placement: Placement, size: int) -> Placement:
        """Moves the upper tensors to the top of a larger space, to leave one large gap."""
        step = (size - placement.size) // self._port_alignment * self._port_alignment
        is_upper = [
            start + end + 2 * shift > placement.size
            for (start, end), shift in zip(self._extents, placement.shifts, strict=True)
        ]
        for index, conflicts in enumerate(self._conflicts):
            for other, (low, high) in conflicts.items():
                if is_upper[index] != is_upper[other]:
                    is_above = 2 * (placement.shifts[index] - placement.shifts[other]) > low + high
                    striping = placement.stripings.get(self._flow.buffers[index].birth)
                    if striping and self._overlaps.get(index, (None,))[0] == other:
                        is_above = striping.is_bottom_up
                    if is_above != is_upper[index]:
                        return placement
        shifts = [x + step * upper for x, upper in zip(placement.shifts, is_upper, strict=True)]
        return Placement(self._size(shifts), shifts, placement.stripings)

    def _placement(self, state: _State) -> Placement:
        shifts, stripings = [], {}
        for buffer in reversed(self._flow.buffers):
            shifts.append(state.shift)
            if state.striping:
                stripings[buffer.birth] = state.striping
            state = state.previous or state
        shifts.reverse()
        return Placement(self._size(shifts), shifts, stripings)

    def _size(self, shifts: list[int]) -> int:
        return max((end + x for (_, end), x in zip(self._extents, shifts, strict=True)), default=0)

    def _options(
        self, index: int, shifts: dict[int, int], size: int
    ) -> Iterator[tuple[int, int, Striping | None]]:
        """Shifts at either end of each gap, with the restarts and the stripes that each takes."""
        start, end = self._extents[index]
        unit = self._port_alignment if self._flow.buffers[index].is_port else ALIGNMENT
        partner, overlaps = self._overlaps.get(index, (None, []))
        fixed, avoided = (
            [(shifts[x] + low, shifts[x] + high) for x, (low, high) in each.items() if x != partner]
            for each in (self._conflicts[index], self._just_read[index])
        )

        def ends(*more: Interval) -> list[int]:
            return _gap_ends([*fixed, *more], -start, size - end, unit)

        base = 0 if partner is None else shifts[partner]
        ways = [
            _Overlap(1, 0, (0, 0) if partner is None else self._conflicts[index][partner]),
            *overlaps,
        ]
        found = ends()
        for way in ways if partner is not None or avoided else ():
            beside = [(base + way.forbidden[0], base + way.forbidden[1])] * (partner is not None)
            if more := ends(*beside):
                found += more + (ends(*beside, *avoided) if avoided else [])
                break
        if self._flow.buffers[index].birth < 0:
            # With the inputs at the bottom, a runtime can put its own tensors right above them.
            found = found[:1]
        for shift in dict.fromkeys(found):
            for count, height, (low, high) in ways:
                if not low < shift - base < high:
                    if height:
                        yield shift, count, Striping(height, shift - base >= high)
                    else:
                        yield shift, any(low < shift < high for low, high in avoided), None
                    break

    def _crowding(self, live: Iterable[int], shifts: dict[int, int], size: int) -> int:
        """The negated size of the largest gap."""
        extents = self._extents
        spans = sorted((extents[x][0] + shifts[x], extents[x][1] + shifts[x]) for x in live)
        largest = reached = 0
        for start, end in spans:
            largest, reached = max(largest, start - reached), max(reached, end)
        return -max(largest, size - reached)

    def _conflict(self, index: int, other: int) -> Interval:
        ours, theirs = self._flow.buffers[index], self._flow.buffers[other]
        count, first = min(ours.death, theirs.death) - ours.birth + 1, ours.birth - theirs.birth
        low = theirs.starts[first : first + count] - ours.ends[:count]
        high = theirs.ends[first : first + count] - ours.starts[:count]
        return int(low.min()), int(high.max())

    def _adjacent(self, index: int, other: int) -> Interval:
        ours, theirs = self._flow.buffers[index], self._flow.buffers[other]
        return int(theirs.starts[-1] - ours.ends[0]), int(theirs.ends[-1] - ours.starts[0])

    def _add_overlaps(self, time: int, task: Task, system: System) -> None:
        """A stripe may write over input rows that the stripes before it have finished with."""
        buffers, geometry, registers = self._flow.buffers, task.geometry, task.operation.registers
        result, used = task.buffers.get("OFM"), list(task.buffers.values())
        dying = [
            name
            for name, x in task.buffers.items()
            if name in ("IFM", "IFM2") and buffers[x].death == time and used.count(x) == 1
        ]
        if not geometry or result is None or buffers[result].birth != time or not dying:
            return
        source, target = (
            max(map(task.access, dying), key=lambda x: x.end - x.start),
            task.access("OFM"),
        )
        partner, overlaps = task.buffers[source.name], list[_Overlap]()
        apart = self._conflicts[result][partner]
        for row, count in enumerate(STRIPE_COUNTS):
            height = round_up(ceil_div(geometry.y.outputs, count), system.micro_block[0])
            if height >= geometry.y.outputs or (overlaps and overlaps[-1].height == height):
                continue
            pairs = [
                [stripe_access(access, geometry, registers, rows) for access in (source, target)]
                for rows in stripes(geometry, height)
            ]
            low = min(read.start - write.end for read, write in pairs) // ALIGNMENT * ALIGNMENT
            high = round_up(max(read.end - write.start for read, write in pairs), ALIGNMENT)
            overlaps.append(_Overlap(len(pairs), height, (low, high)))
            sizes = source.end - source.start, target.end - target.start
            self._savings[row, time + 1] = min(max(low - apart[0], apart[1] - high), *sizes)
        self._overlaps[result] = partner, overlaps


def _may_overlap(flow: Dataflow, time: int) -> bool:
    """Whether a task may start before the one before it ends. An elementwise kernel divides the
    internal RAM in another way than all others, so it can overlap only its own kind."""
    first, second = (flow.tasks[x].geometry if x >= 0 else None for x in (time - 1, time))
    if not first or not second:
        return False
    return (first.kind is Kind.ELEMENTWISE) == (second.kind is Kind.ELEMENTWISE)


def _gap_ends(forbidden: list[Interval], low: int, high: int, unit: int) -> list[int]:
    """The least and the greatest multiple of `unit` in each gap between open intervals."""
    ends = []
    for start, end in [*sorted(forbidden), (high, high)]:
        first, last = round_up(low, unit), min(start, high) // unit * unit
        if first <= last:
            ends += [first, last] if first < last else [first]
        low = max(low, end)
    return ends
