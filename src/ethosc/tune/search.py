"""The search over whole graphs. It is deterministic, and bounded by a count of trials."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ethosc import ir
from ethosc.backend.schedule import FEATURES, Schedule
from ethosc.backend.vela import Compiled, Vela
from ethosc.errors import VelaError
from ethosc.transform.blocks import in_blocks
from ethosc.transform.legalize import Choose, NoForm, first_form, legalize
from ethosc.transform.tiling import tilings
from ethosc.transform.variants import Variant, variants
from ethosc.tune.forms import FormRanking
from ethosc.tune.goal import Goal
from ethosc.tune.proposals import FormChoice, arena_sizes, form_changes

# Each takes Vela a few milliseconds, so this bounds a model of all different layers to seconds.
FORM_TRIALS = 1500
# Vela's time goes with the weights that it encodes and the nodes that it schedules. The count of
# whole-graph trials is this much work divided by a graph's own.
WORK = 16_000_000
WORK_PER_NODE = 4000
MIN_TRIALS, MAX_TRIALS = 3, 16
# Beyond this, Vela's time grows with the square of the nodes, and no runner-up is worth a run.
MANY_NODES = 2500
TILINGS, TILING_ROUNDS = 6, 2
# To meet a budget, a recurrent layer projects so many steps at a time. For size, it takes one.
BLOCK_STEPS = (32, 8, 3)
# Two sweeps of so many sizes in all place the arena to within a few percent.
MAX_ARENA_TRIALS = 12
# A variant of the graph that takes twice the SRAM must save a sixth of the cycles.
SRAM_WEIGHT = 0.25


@dataclass(frozen=True)
class Trial:
    compiled: Compiled
    kept: tuple[int, ...]
    """Which inputs of the tuned graph the compiled one takes."""


class Tuner:
    def __init__(
        self,
        vela: Vela,
        goal: Goal,
        schedule: Schedule,
        on_trial: Callable[[], None] = lambda: None,
    ) -> None:
        """An arena size or a strategy that `schedule` states is kept as it is."""
        self.vela, self.goal, self.schedule, self.on_trial = vela, goal, schedule, on_trial
        self.ranking = FormRanking(vela, FORM_TRIALS if goal.tunes else 0)

    def untuned(self, graph: ir.Graph, *, profile: bool = False) -> Trial:
        """The starting point: the first form of every node, and Vela's own schedule."""
        return self._compile(graph, first_form, self.schedule, profile)

    def ranked(self, graph: ir.Graph) -> Trial:
        """A good guess at the tuned result: the forms that are best alone."""
        return self._compile(graph, self.ranking.choose, self.schedule)

    def tune(self, graph: ir.Graph) -> Trial:
        """Raises `NoForm` or `VelaError` if no trial compiles."""
        if not self.goal.tunes:
            return self.untuned(graph, profile=True)
        weights = sum(n.op.weights.size for n in graph.nodes if isinstance(n.op, ir.Conv))
        count = WORK // (weights + WORK_PER_NODE * len(graph.nodes))
        count = min(max(count, MIN_TRIALS), MAX_TRIALS)
        is_huge = len(graph.nodes) > MANY_NODES or weights > MIN_TRIALS * WORK
        if is_huge and not self.goal.smallest:
            with contextlib.suppress(NoForm, VelaError):
                only = self._compile(graph, self.ranking.choose, self.schedule, profile=True)
                if self.goal.fits(only.compiled.sram):
                    return only
        if self.schedule.optimise is None and self.schedule.arena is None:
            trials = self._search_freely(graph, count)
        else:
            graph = self._search_variants(graph, Goal(self.goal.smallest), self.schedule)
            trials = self._search_forms(graph, Goal(self.goal.smallest), self.schedule, count)
            trials += self._search_tilings(graph, self.schedule) if self.goal.smallest else []
        best = self._best(trials, self.goal)
        profiled = self.vela.compile(best.compiled.graph, best.compiled.schedule, profile=True)
        return replace(best, compiled=profiled)

    def alternatives(self, graph: ir.Graph, tuned: Trial) -> Iterator[Trial]:
        """Other ways to compile a graph whose best one is wrong, the least costly first."""
        schedule = tuned.compiled.schedule
        schedules = [
            replace(schedule, disabled=tuple(dict.fromkeys([*schedule.disabled, *features])))
            for features in ([], *([name] for name in FEATURES), FEATURES)
        ]
        attempts = [(self.ranking.choose, each) for each in schedules]
        for place in 0, 1, -1:
            choose = functools.partial(_form_at, place)
            attempts += [(choose, schedules[0]), (choose, schedules[-1])]
        seen = {tuned.compiled.payload}
        for attempt in attempts:
            with contextlib.suppress(NoForm, VelaError):
                trial = self._compile(graph, *attempt, profile=True)
                if trial.compiled.payload not in seen and self.goal.fits(trial.compiled.sram):
                    seen.add(trial.compiled.payload)
                    yield trial

    @staticmethod
    def _best(trials: list[Trial], goal: Goal) -> Trial:
        return goal.best(trials, lambda trial: (trial.compiled.mean_cycles, trial.compiled.sram))

    def _compile(
        self, graph: ir.Graph, choose: Choose, schedule: Schedule, profile: bool = False
    ) -> Trial:
        trimmed = legalize(graph, self.vela.target.limits, choose)
        self.on_trial()
        return Trial(self.vela.compile(trimmed.graph, schedule, profile=profile), trimmed.kept)

    def _search_freely(self, graph: ir.Graph, count: int) -> list[Trial]:
        """For speed first, and then for size as far as the goal needs that."""

        def needs_less_sram() -> bool:
            return self.goal.smallest or not any(self.goal.fits(t.compiled.sram) for t in trials)

        fastest, smallest = Goal(), Goal(smallest=True)
        small = replace(self.schedule, optimise="Size")
        # Where weights take most of Vela's time, they take most of the cycles too.
        is_light = count > MIN_TRIALS
        fast = self._search_variants(graph, fastest, self.schedule) if is_light else graph
        trials = self._search_forms(fast, fastest, self.schedule, count)
        trials += self._search_schedules(self._best(trials, fastest), count)
        for steps in () if self.goal.smallest else BLOCK_STEPS:
            if needs_less_sram() and (blocked := in_blocks(graph, steps)) is not graph:
                with contextlib.suppress(NoForm, VelaError):
                    trials.append(self._compile(blocked, self.ranking.choose, self.schedule))
        if needs_less_sram():
            graph = self._search_variants(graph, smallest, small)
            lean = self._search_forms(graph, smallest, small, count)
            trials += lean + self._search_schedules(self._best(lean, smallest), count // 2)
        if needs_less_sram():
            trials += self._search_tilings(graph, small)
        return trials

    def _search_variants(self, graph: ir.Graph, goal: Goal, schedule: Schedule) -> ir.Graph:
        """Keeps each rewrite of the whole graph that gains, with the forms that are best alone."""

        @functools.cache
        def cost(each: ir.Graph) -> tuple[float, int]:
            compiled = self._compile(each, self.ranking.choose, schedule).compiled
            weight = 1 if goal.smallest else compiled.sram**SRAM_WEIGHT
            return compiled.mean_cycles * weight, compiled.sram

        by_steps: list[Variant] = [functools.partial(in_blocks, steps=1)] * goal.smallest
        for variant in (*by_steps, *variants(self.vela.target.limits)):
            if (changed := variant(graph)) != graph:
                with contextlib.suppress(NoForm, VelaError):
                    graph = goal.best([graph, changed], cost)
        return graph

    def _search_forms(
        self, graph: ir.Graph, goal: Goal, schedule: Schedule, count: int
    ) -> list[Trial]:
        """Starts from the forms that are best alone, then tries their runners-up in context."""
        start = FormChoice(self.ranking, {})
        try:
            trials = [self._compile(graph, start, schedule)]
        except (NoForm, VelaError):
            return [self._compile(graph, first_form, schedule)]
        leader, kept = trials[0], start.overrides
        if any(use.name != use.first for use in start.uses):
            with contextlib.suppress(NoForm, VelaError):
                trials.append(self._compile(graph, first_form, schedule))
        for change in form_changes(start, leader.compiled.mean_cycles, goal)[:count]:
            with contextlib.suppress(NoForm, VelaError):
                choice = FormChoice(self.ranking, kept | change)
                trials.append(self._compile(graph, choice, schedule))
                if self._best([leader, trials[-1]], goal) is not leader:
                    leader, kept = trials[-1], choice.overrides
        return trials

    def _search_tilings(self, graph: ir.Graph, schedule: Schedule) -> list[Trial]:
        """Each round tiles the best graph of the round before."""
        trials: list[Trial] = []
        for _ in range(TILING_ROUNDS):
            graphs: dict[int, ir.Graph] = {}
            for tiled in itertools.islice(tilings(graph), TILINGS):
                with contextlib.suppress(NoForm, VelaError):
                    trials.append(self._compile(tiled, first_form, schedule))
                    graphs.setdefault(trials[-1].compiled.sram, tiled)
            if not graphs:
                break
            graph = graphs[min(graphs)]
            with contextlib.suppress(NoForm, VelaError):
                trials.append(self._compile(graph, self.ranking.choose, schedule))
        return trials

    def _search_schedules(self, start: Trial, count: int) -> list[Trial]:
        """Cycles do not fall steadily as the arena grows, so sizes are swept, and then refined."""
        trials, compiled = [start], start.compiled

        def attempt(optimise: str | None = None, arena: int | None = None) -> None:
            with contextlib.suppress(VelaError):
                self.on_trial()
                schedule = replace(self.schedule, optimise=optimise, arena=arena)
                again = self.vela.compile(compiled.graph, schedule, data=compiled.tosa)
                trials.append(Trial(again, start.kept))

        attempt(optimise=None if compiled.schedule.optimise else "Size")
        low, high = (extreme(t.compiled.sram for t in trials) for extreme in (min, max))
        if (budget := self.goal.sram_budget) is not None and budget < high:
            attempt(arena=budget)
            high = budget
        count = min(count, MAX_ARENA_TRIALS)
        for sweep, points in enumerate((count - count // 3, count // 3)):
            if not (sizes := arena_sizes(low, high, points)):
                break
            # The second sweep starts at a size that the first has tried.
            for size in sizes[sweep:]:
                attempt(arena=size)
            high = self._best(trials, self.goal).compiled.sram
            low = max((size for size in sizes if size < high), default=high)
        return trials[1:]


def _form_at(place: int, node: ir.Node, names: list[str]) -> str:
    return names[place]
