"""Searches for a faster or smaller schedule of a U55 or U65 stream that computes the same bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ethosc.errors import SimulationError
from ethosc.formats.payload import Payload
from ethosc.sim.kernels import round_up
from ethosc.stream.assemble import Assembler, Assembly
from ethosc.stream.dataflow import ALIGNMENT, NotLiftable, lift
from ethosc.stream.elision import without_copies
from ethosc.stream.mend import made_safe
from ethosc.stream.operations import Rewritten, lay_out, rewritten
from ethosc.stream.parts import Ways
from ethosc.stream.placement import Placement, Placer
from ethosc.stream.prefetch import Part, Piece, Prefetcher
from ethosc.stream.system import system_of
from ethosc.stream.timing import time_operations, time_stream
from ethosc.stream.weights import ConstantPool, WeightEncoder
from ethosc.target import Target

_LEAST_GAIN = 0.02
# A stream with more tasks than this gets a coarser search.
_MANY_TASKS = 400
_STRIPE_LIMITS = (3, 8, 32)
# If the tensors do not fit in their lower bound, they are given so many times as much.
_SLACKS = (1, 1.02, 1.06, 1.15, 1.3)
_LEAST_ZONE, _USUAL_ZONE = 256, 8 << 10


class Figures(NamedTuple):
    """The two estimates of a stream's cycles, and its bytes of SRAM."""

    cycles: int
    corrected_cycles: int
    sram: int

    @classmethod
    def of(cls, payload: Payload, target: Target) -> Figures:
        timing = time_stream(payload, target)
        return cls(timing.cycles, timing.corrected_cycles, sram_of(payload, target))

    @property
    def mean_cycles(self) -> float:
        """What searches lower, since no measurement says which estimate is nearer."""
        return (self.cycles + self.corrected_cycles) / 2

    def justifies_leaving(self, velas: Figures) -> bool:
        """No board has run a rescheduled stream, so it must be clearly faster, or smaller."""
        most = 1 - _LEAST_GAIN
        is_faster = (
            self.cycles <= most * velas.cycles
            and self.corrected_cycles <= most * velas.corrected_cycles
        )
        return is_faster or self.sram < velas.sram


Rank = Callable[[Figures], Any]
"""The figures with the least key are the best."""


class Draft(NamedTuple):
    """A schedule whose weights are not encoded yet, so that its figures are near, not exact."""

    figures: Figures
    placement: Placement
    zone: int
    """The SRAM that it may use beyond what the tensors need."""


class Rescheduled(NamedTuple):
    change: Rewritten
    sram_in_use: dict[int, int]
    """While each operation of the original stream runs, by that operation's offset."""


def sram_of(payload: Payload, target: Target) -> int:
    return (payload.fast_scratch_size or 0) + (0 if target.dedicated_sram else payload.scratch_size)


class Rescheduler:
    """`search` drafts schedules, and `finish` makes one. Inputs and outputs may move.

    A stream that Vela compiled without buffering gives the best results.
    """

    def __init__(
        self, payload: Payload, target: Target, port_alignment: int, most_sram: int | None
    ) -> None:
        self._payload, self._target, self._system = payload, target, system_of(target)
        self._most_sram = min(most_sram or target.arena_cache_size, target.arena_cache_size)
        flow = lift(payload, self._system)
        self._flow = flow = without_copies(flow, payload, self._system) or flow
        self._placer = Placer(flow, self._system, port_alignment)
        self._ways = Ways(flow, self._system)
        sizes = {constant.key: constant.size for constant in self._ways.constants if constant}
        # An eighth more allows for gaps, and for weights that grow when they are encoded again.
        self._constant_bytes = sum(sizes.values()) * 9 // 8
        self._encoder = WeightEncoder(payload.weights, self._system)
        self._pool = ConstantPool(payload.weights, flow.tasks)

    @classmethod
    def of(
        cls,
        payload: Payload,
        target: Target,
        port_alignment: int = ALIGNMENT,
        most_sram: int | None = None,
    ) -> Rescheduler | None:
        """None if the stream cannot be rescheduled. Constants get no SRAM beyond `most_sram`."""
        if target.family == "u85":
            return None
        try:
            return cls(payload, target, port_alignment, most_sram)
        except NotLiftable:
            return None

    def estimate(self) -> Figures:
        """From one draft, for comparing graphs. Its SRAM is that of the tensors alone."""
        placement = self._placer.original()
        figures = self._draft(placement, max(placement.size // 8, _USUAL_ZONE)).figures
        return figures._replace(sram=placement.size)

    def sketch(self, rank: Rank) -> Draft:
        """The better of two drafts with the tensors where they are, for comparing streams."""
        placement = self._placer.original()
        zones = {self._allowed(placement, placement.size // share) for share in (16, 3)}
        return min(
            (self._draft(placement, x) for x in sorted(zones)), key=lambda x: rank(x.figures)
        )

    def search(self, rank: Rank, rival: Figures | None = None) -> Draft:
        """It tries ever tighter placements, each with more or less room for constants.

        It saves time by leaving out the drafts that cannot be better than `rival`.
        """
        placements = self._placements()
        first = previous = next(placements)
        # Nothing is much faster than the draft that has room for all the constants.
        best = roomy = self._draft(first, self._constant_bytes)
        is_limited = roomy.figures.sram > self._most_sram
        if is_limited:
            best = self._draft(first, self._allowed(first, self._constant_bytes))
        tried = set[tuple[Placement, int]]()

        def attempt(placement: Placement, zone: int) -> None:
            nonlocal best
            zone = self._allowed(placement, zone)
            hope = rank(roomy.figures._replace(sram=placement.size + zone))
            is_promising = hope < rank(best.figures) and (rival is None or hope < rank(rival))
            if is_promising and (placement, zone) not in tried:
                tried.add((placement, zone))
                best = min(best, self._draft(placement, zone), key=lambda x: rank(x.figures))

        is_long = len(self._flow.tasks) > _MANY_TASKS
        zone, factor = 0, 4 if is_long else 2
        while zone < roomy.figures.sram - first.size:
            attempt(first, zone)
            zone = max(factor * zone, first.size // 64, _LEAST_ZONE)
        for placement in placements:
            zone = min(best.zone, best.figures.sram - best.placement.size)
            saved = best.placement.size - placement.size
            zones = zone, zone // 2, zone + saved // 2, zone + saved // 8, 0
            for each in zones[: 1 if is_long else None] + (self._constant_bytes,) * is_limited:
                attempt(placement, each)
            if previous is not first and best.placement not in (placement, previous):
                break
            previous = placement
        for share in () if is_long or not best.zone else (0.75, 1.3):
            attempt(best.placement, int(share * best.zone))
        return best

    def finish(self, draft: Draft) -> Rescheduled | None:
        """None if the result has a hazard, or something that the simulator cannot decode."""
        try:
            assembly, items = self._assemble(draft.placement, draft.zone, exact=True)
            change = rewritten(assembly.payload, assembly.operations)
            change = change.then(made_safe(change.payload, self._target, strict=True))
        except SimulationError:
            return None
        in_use: dict[int, int] = {}
        most = sram_of(change.payload, self._target)
        for part in (item for item in items if isinstance(item, Part)):
            offset = self._flow.tasks[part.task].operation.offset
            in_use[offset] = min(max(in_use.get(offset, 0), part.sram), most)
        return Rescheduled(change, in_use)

    def _placements(self) -> Iterator[Placement]:
        """From one without stripes to the smallest that can be found."""
        placer = self._placer
        best = placer.original()
        for count in (1, *_STRIPE_LIMITS):
            least, found = placer.least_size(count), None
            for slack in _SLACKS:
                size = round_up(int(least * slack), ALIGNMENT)
                if size > best.size - ALIGNMENT * (count > 1) or (found := placer.place(size)):
                    break
            if found or count == 1:
                best = found or best
                yield best

    def _allowed(self, placement: Placement, zone: int) -> int:
        room = (self._most_sram - placement.size) // ALIGNMENT * ALIGNMENT
        return max(min(zone, self._constant_bytes, room), 0)

    def _draft(self, placement: Placement, zone: int) -> Draft:
        assembly = self._assemble(placement, zone, exact=False)[0]
        timing = time_operations(lay_out(assembly.operations)[1], self._system)
        sram = sram_of(assembly.payload, self._target)
        return Draft(Figures(timing.cycles, timing.corrected_cycles, sram), placement, zone)

    def _assemble(
        self, placement: Placement, zone: int, exact: bool
    ) -> tuple[Assembly, list[Part | Piece]]:
        capacity = placement.size + round_up(zone, ALIGNMENT)
        if zone < self._constant_bytes:
            placement = self._placer.spread(placement, capacity)
        flow, ways, system = self._flow, self._ways, self._system
        items = Prefetcher(flow, ways, self._encoder, system, placement, capacity, exact).plan()
        assembler = Assembler(flow, ways, self._pool, system, placement, items)
        return assembler.assemble(self._payload), items
