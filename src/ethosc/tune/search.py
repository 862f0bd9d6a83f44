"""The search over whole graphs. It is deterministic, and bounded by a count of trials."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ethosc import ir
from ethosc.backend.schedule import FEATURES, Schedule
from ethosc.backend.vela import Vela
from ethosc.errors import VelaError
from ethosc.transform.blocks import in_blocks
from ethosc.transform.legalize import Choose, NoForm, first_form, legalize
from ethosc.transform.tiling import tilings
from ethosc.transform.variants import Variant, variants
from ethosc.tune.forms import FormRanking
from ethosc.tune.goal import Goal
from ethosc.tune.proposals import FormChoice, form_changes
from ethosc.tune.schedules import Scheduler, Trial, safe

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
# A variant of the graph that takes twice the SRAM must save a sixth of the cycles.
VARIANT_SRAM_WEIGHT = 0.25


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
        self._scheduler = Scheduler(vela, goal, schedule, on_trial)

    def untuned(self, graph: ir.Graph, *, profile: bool = False) -> Trial:
        """The starting point: the first form of every node, and Vela's own schedule."""
        return self._compile(graph, first_form, self.schedule, profile)

    def ranked(self, graph: ir.Graph) -> Trial:
        """A good guess at the tuned result: the forms that are best alone."""
        return self._compile(graph, self.ranking.choose, self.schedule, profile=False)

    def tune(self, graph: ir.Graph) -> Trial:
        """The result is free of hazards. Raises `NoForm` or `VelaError` if no trial compiles."""
        if not self.goal.tunes:
            return safe(self.untuned(graph, profile=True), self.vela)
        scheduler = self._scheduler = Scheduler(self.vela, self.goal, self.schedule, self.on_trial)
        weights = sum(n.op.weights.size for n in graph.nodes if isinstance(n.op, ir.Conv))
        count = WORK // (weights + WORK_PER_NODE * len(graph.nodes))
        count = min(max(count, MIN_TRIALS), MAX_TRIALS)
        is_huge = len(graph.nodes) > MANY_NODES or weights > MIN_TRIALS * WORK
        if is_huge and not self.goal.smallest:
            with contextlib.suppress(NoForm, VelaError):
                scheduler.add(self._compile(graph, self.ranking.choose, self.schedule))
            if scheduler.has_fit():
                return scheduler.finish()
        if self.schedule.optimise is None and self.schedule.arena is None:
            self._search_freely(graph, count)
        else:
            goal, schedule = Goal(self.goal.smallest), scheduler.for_trials()
            graph = self._search_variants(graph, goal, schedule)
            trials = self._search_forms(graph, goal, schedule, count)
            trials += self._search_tilings(graph, schedule) if self.goal.smallest else []
            scheduler.add(self._best(trials, self.goal))
        return scheduler.finish()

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
                trial = safe(self._compile(graph, *attempt), self.vela)
                if trial.compiled.payload not in seen and self.goal.fits(trial.compiled.sram):
                    seen.add(trial.compiled.payload)
                    yield trial

    def _best(self, trials: list[Trial], goal: Goal) -> Trial:
        return min(trials, key=lambda trial: self._scheduler.rank(trial, goal))

    def _compile(
        self, graph: ir.Graph, choose: Choose, schedule: Schedule, profile: bool = True
    ) -> Trial:
        trimmed = legalize(graph, self.vela.target.limits, choose)
        self.on_trial()
        return Trial(self.vela.compile(trimmed.graph, schedule, profile=profile), trimmed.kept)

    def _search_freely(self, graph: ir.Graph, count: int) -> None:
        """For speed first, and then for size as far as the goal needs that."""
        scheduler = self._scheduler

        def needs_less_sram() -> bool:
            return self.goal.smallest or not scheduler.has_fit()

        fastest, smallest = Goal(), Goal(smallest=True)
        usual = scheduler.for_trials()
        small = replace(usual, optimise="Size")
        # Where weights take most of Vela's time, they take most of the cycles too.
        is_light = count > MIN_TRIALS
        fast = self._search_variants(graph, fastest, usual) if is_light else graph
        trials = self._search_forms(fast, fastest, usual, count)
        if is_light and self.goal.cycle_limits is None:
            with contextlib.suppress(NoForm, VelaError):
                scheduler.untuned = self.untuned(graph).compiled.figures
        scheduler.sweep(self._best(trials, fastest), count)
        scheduler.add(self._best(trials, self.goal))
        if is_light and not scheduler.is_fast_enough():
            # The forms that were chosen for speed may not fit where the plain ones do.
            with contextlib.suppress(NoForm, VelaError):
                scheduler.sweep(self._compile(graph, first_form, usual), count // 2)
        for steps in () if self.goal.smallest else BLOCK_STEPS:
            if needs_less_sram() and (blocked := in_blocks(graph, steps)) is not graph:
                with contextlib.suppress(NoForm, VelaError):
                    scheduler.add(self._compile(blocked, self.ranking.choose, usual))
        if needs_less_sram():
            graph = self._search_variants(graph, smallest, small)
            lean = self._search_forms(graph, smallest, small, count)
            scheduler.sweep(self._best(lean, smallest), count // 2)
            scheduler.add(self._best(lean, self.goal))
        if needs_less_sram() and (tiled := self._search_tilings(graph, small)):
            scheduler.add(self._best(tiled, self.goal))

    def _search_variants(self, graph: ir.Graph, goal: Goal, schedule: Schedule) -> ir.Graph:
        """Keeps each rewrite of the whole graph that gains, with the forms that are best alone."""

        @functools.cache
        def rank(each: ir.Graph) -> tuple[float, ...]:
            trial = self._compile(each, self.ranking.choose, schedule)
            return goal.rank(self._scheduler.estimate(trial), VARIANT_SRAM_WEIGHT)

        by_steps: list[Variant] = [functools.partial(in_blocks, steps=1)] * goal.smallest
        for variant in (*by_steps, *variants(self.vela.target.limits)):
            if (changed := variant(graph)) != graph:
                with contextlib.suppress(NoForm, VelaError):
                    graph = min(graph, changed, key=rank)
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


def _form_at(place: int, node: ir.Node, names: list[str]) -> str:
    return names[place]
