"""The search over the schedules of graphs whose forms are chosen, and the choice of what ships."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ethosc.backend.schedule import FEATURES, Schedule
from ethosc.backend.vela import Compiled, Vela
from ethosc.errors import SimulationError, VelaError
from ethosc.formats.payload import Payload
from ethosc.stream import Figures, made_safe
from ethosc.stream.hazards import HazardError
from ethosc.stream.search import Draft, Rescheduler
from ethosc.tune.goal import PLAIN_SRAM_WEIGHT, SRAM_WEIGHT, Goal
from ethosc.tune.proposals import arena_sizes

# Two sweeps of so many sizes in all place the arena to within a few percent. Fewer are enough
# where the stream is rescheduled, since the arena then only sets how much Vela cascades.
MAX_ARENA_TRIALS, MAX_CASCADE_TRIALS = 12, 4
# Of the streams in a sweep, only so many of the most promising get a full search.
FULL_SEARCHES = 2


@dataclass(frozen=True)
class Trial:
    compiled: Compiled
    kept: tuple[int, ...]
    """Which inputs of the tuned graph the compiled one takes."""


class _Candidate(NamedTuple):
    figures: Figures
    trial: Trial
    draft: Draft | None = None
    """None for Vela's own stream."""


def safe(trial: Trial, vela: Vela) -> Trial:
    """With its hazards mended. If one cannot be, the graph is compiled without what causes it.

    Raises `VelaError` if nothing helps.
    """
    compiled = given = trial.compiled
    remedies = [("ifm-reuse",), ("chaining",), tuple(FEATURES)]
    while True:
        try:
            change = made_safe(compiled.payload, vela.target)
        except HazardError as error:
            if not remedies:
                raise VelaError(str(error)) from None
            disabled = tuple(dict.fromkeys([*given.schedule.disabled, *remedies.pop(0)]))
            compiled = vela.compile(
                given.graph, replace(given.schedule, disabled=disabled), profile=True
            )
            continue
        except SimulationError:
            # The simulator cannot decode the stream, which the check of its values reports.
            change = None
        return Trial(compiled.with_stream(change, vela.target) if change else compiled, trial.kept)


class Scheduler:
    """Collects the candidates for one graph: Vela's own streams, and drafts of rescheduled ones."""

    def __init__(
        self, vela: Vela, goal: Goal, schedule: Schedule, on_trial: Callable[[], None]
    ) -> None:
        self._vela, self._goal, self._schedule, self._on_trial = vela, goal, schedule, on_trial
        self._reschedules = (
            schedule.reschedule
            and vela.target.family != "u85"
            and "buffering" not in schedule.disabled
        )
        self._sram_weight = SRAM_WEIGHT if self._reschedules else PLAIN_SRAM_WEIGHT
        self._reschedulers: dict[Payload, Rescheduler | None] = {}
        self._estimates: dict[Payload, Figures] = {}
        self.untuned: Figures | None = None
        """Of Vela's own stream for the graph as it was given, if that was compiled."""
        self._searched: set[Payload] = set()
        self._candidates: list[_Candidate] = []

    def for_trials(self) -> Schedule:
        """Rescheduling does best with whole layers, which Vela leaves if it buffers no weights."""
        unbuffered = replace(self._schedule, disabled=(*self._schedule.disabled, "buffering"))
        return unbuffered if self._reschedules else self._schedule

    def estimate(self, trial: Trial) -> Figures:
        """About what its figures would be in the end."""
        payload = trial.compiled.payload
        if payload not in self._estimates:
            rescheduler = self._rescheduler(payload)
            self._estimates[payload] = (
                rescheduler.estimate() if rescheduler else trial.compiled.figures
            )
        return self._estimates[payload]

    def rank(self, trial: Trial, goal: Goal) -> tuple[float, ...]:
        return goal.rank(self.estimate(trial), self._sram_weight)

    def has_fit(self) -> bool:
        return any(self._goal.fits(each.figures.sram) for each in self._candidates)

    def is_fast_enough(self) -> bool:
        best, limits = self._best().figures, self._goal.cycle_limits
        return limits is None or (best.cycles <= limits[0] and best.corrected_cycles <= limits[1])

    def add(self, trial: Trial) -> None:
        """Vela's stream, and the best rescheduling of it that can be found."""
        if rescheduler := self._add_as_it_is(trial):
            payload = trial.compiled.payload
            if payload not in self._searched:
                self._searched.add(payload)
                draft = rescheduler.search(self._rank, self._best().figures)
                self._candidates.append(_Candidate(draft.figures, trial, draft))

    def _add_as_it_is(self, trial: Trial) -> Rescheduler | None:
        payload = trial.compiled.payload
        if all(each.trial.compiled.payload != payload for each in self._candidates):
            self._candidates.append(_Candidate(trial.compiled.figures, trial))
        return self._rescheduler(payload)

    def sweep(self, start: Trial, count: int) -> None:
        """Cycles do not fall steadily as the arena grows, so sizes are swept, and then refined."""
        if self._reschedules:
            with contextlib.suppress(VelaError):
                self._add_velas_own(start)
        self.add(start)
        tried: dict[Payload, _Candidate] = {}

        def attempt(optimise: str | None = None, arena: int | None = None) -> None:
            with contextlib.suppress(VelaError):
                schedule = replace(self.for_trials(), optimise=optimise, arena=arena)
                trial = self._again(start, schedule)
                if (payload := trial.compiled.payload) not in {*tried, start.compiled.payload}:
                    rescheduler = self._add_as_it_is(trial)
                    draft = rescheduler.sketch(self._rank) if rescheduler else None
                    figures = draft.figures if draft else trial.compiled.figures
                    tried[payload] = _Candidate(figures, trial, draft)
                    self._candidates += [tried[payload]] if draft else []

        attempt(optimise=None if start.compiled.schedule.optimise else "Size")
        seen = [start.compiled.sram, *(each.trial.compiled.sram for each in tried.values())]
        low, high = min(seen), max(seen)
        if (budget := self._goal.most_sram) is not None and budget < high:
            attempt(arena=budget)
            high = budget
        count = min(count, MAX_CASCADE_TRIALS if self._reschedules else MAX_ARENA_TRIALS)
        for sweep, points in enumerate((count - count // 3, count // 3)):
            # The second sweep starts at a size that the first has tried. Without buffers, so does
            # the first, since the least arena then gives the stream that is optimised for size.
            skipped = int(sweep or self._reschedules)
            if not (sizes := arena_sizes(low, high, points + self._reschedules)):
                break
            for size in sizes[skipped:]:
                attempt(arena=size)
            high = self._best().trial.compiled.sram
            low = max((size for size in sizes if size < high), default=high)
        for each in sorted(tried.values(), key=lambda x: self._rank(x.figures))[:FULL_SEARCHES]:
            self.add(each.trial)

    def finish(self) -> Trial:
        """The best candidate, free of hazards. A rescheduled one must be clearly the better."""
        if self._reschedules:
            with contextlib.suppress(VelaError):
                self._add_velas_own(self._best().trial)
        ranked = sorted(self._candidates, key=lambda each: self._rank(each.figures))
        velas = safe(next(each.trial for each in ranked if each.draft is None), self._vela)
        best, to_beat = velas, velas.compiled.figures

        def is_better(figures: Figures) -> bool:
            is_best = self._rank(figures) < self._rank(best.compiled.figures)
            return is_best and figures.justifies_leaving(to_beat)

        for figures, trial, draft in ranked:
            new = self._rescheduled(trial, draft) if draft and is_better(figures) else None
            if new and is_better(new.compiled.figures):
                best = new
                # Encoding its weights shifts its figures. Unless that broke a limit, it is the one.
                if self._rank(new.compiled.figures)[:-1] <= self._rank(figures)[:-1]:
                    break
        return best

    def _rank(self, figures: Figures) -> tuple[float, ...]:
        """Unless the goal has other limits, no SRAM is worth being slower than plain Vela."""
        goal, first = self._goal, self._candidates[0].figures
        if goal.cycle_limits is None:
            cycles, corrected, _ = map(max, first, self.untuned or first)
            goal = replace(goal, cycle_limits=(cycles, corrected))
        return goal.rank(figures, self._sram_weight)

    def _best(self) -> _Candidate:
        return min(self._candidates, key=lambda each: self._rank(each.figures))

    def _add_velas_own(self, trial: Trial) -> None:
        """The same graph and arena, with the weights that Vela buffers."""
        schedule = trial.compiled.schedule
        schedule = replace(self._schedule, optimise=schedule.optimise, arena=schedule.arena)
        key = trial.compiled.tosa, schedule.for_graph(trial.compiled.graph)
        if all((x.trial.compiled.tosa, x.trial.compiled.schedule) != key for x in self._candidates):
            own = self._again(trial, schedule)
            if self._vela.target.dedicated_sram:
                # There, Vela's choice of the tensors that live in SRAM depends on its buffers.
                self.add(own)
            else:
                self._candidates.append(_Candidate(own.compiled.figures, own))

    def _again(self, trial: Trial, schedule: Schedule) -> Trial:
        self._on_trial()
        compiled = trial.compiled
        again = self._vela.compile(compiled.graph, schedule, profile=True, data=compiled.tosa)
        return Trial(again, trial.kept)

    def _rescheduler(self, payload: Payload) -> Rescheduler | None:
        if self._reschedules and payload not in self._reschedulers:
            target, alignment = self._vela.target, self._schedule.alignment
            most_sram = min(
                filter(None, (self._goal.most_sram, self._schedule.arena)), default=None
            )
            self._reschedulers[payload] = Rescheduler.of(payload, target, alignment, most_sram)
        return self._reschedulers.get(payload)

    def _rescheduled(self, trial: Trial, draft: Draft) -> Trial | None:
        rescheduler, compiled = self._rescheduler(trial.compiled.payload), trial.compiled
        if not (rescheduler and (result := rescheduler.finish(draft))):
            return None
        compiled = replace(compiled, profile=compiled.profile.with_sram(result.sram_in_use))
        return replace(trial, compiled=compiled.with_stream(result.change, self._vela.target))
