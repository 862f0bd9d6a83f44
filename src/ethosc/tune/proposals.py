"""What is worth a trial of the whole graph. Nothing here runs one."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ethosc import ir
from ethosc.tune.forms import CostKey, FormRanking, cost_key
from ethosc.tune.goal import Goal

# A form that is this much slower alone may still win among its neighbours.
CONTENDER = 1.6
# A layer with less of the cycles than this cannot gain more than the goal counts as a tie.
MIN_SHARE = 1 / 200
# Only so many forms are tried on all their layers at once, which leaves trials for single layers.
MAX_JOINT_CHANGES = 3
# Arena sizes that differ by less than this share, or this many bytes, get the same schedule.
ARENA_SHARE, ARENA_BYTES = 1 / 50, 64
# Below this share of the fastest schedule's arena, Vela has nothing left to buffer.
LEAST_ARENA = 1 / 16

Overrides = dict[CostKey, str]


class FormUse(NamedTuple):
    key: CostKey
    name: str
    first: str
    """The form that the untuned graph takes."""


class FormChoice:
    """For `legalize`: the form that is best alone, but for `overrides`. It records its answers."""

    def __init__(self, ranking: FormRanking, overrides: Overrides) -> None:
        self.ranking, self.overrides = ranking, overrides
        self.uses: Counter[FormUse] = Counter()

    def __call__(self, node: ir.Node, names: list[str]) -> str:
        key = cost_key(node)
        name = self.overrides.get(key)
        if name is None or name not in names:
            name = self.ranking.choose(node, names)
        self.uses[FormUse(key, name, names[0])] += 1
        return name


def form_changes(start: FormChoice, total: float, goal: Goal) -> list[Overrides]:
    """Other forms to try, for the costliest layers first. `total` is the cycles of `start`."""
    single: list[tuple[float, Overrides]] = []
    by_form: dict[str, Overrides] = {}
    for use, count in start.uses.items():
        costs = start.ranking.costs.get(use.key, {})
        if use.name not in costs:
            continue
        own, own_sram = costs[use.name]
        for other, (cost, sram) in costs.items():
            close = cost <= CONTENDER * own or other == use.first
            if other != use.name and (goal.smallest or (close and own * count > MIN_SHARE * total)):
                # What is at stake, times how near the other form comes.
                worth = own_sram**2 / max(sram, 1) if goal.smallest else count * own**2 / cost
                single.append((worth, {use.key: other}))
                by_form.setdefault(other, {})[use.key] = other
    # Neighbours that take the same form need no reshape between them.
    joint = sorted((x for x in by_form.values() if len(x) > 1), key=len, reverse=True)
    return [
        *(_leanest(start, goal) if goal.smallest else ()),
        *joint[:MAX_JOINT_CHANGES],
        *(change for _, change in sorted(single, key=lambda item: -item[0])),
    ]


def _leanest(start: FormChoice, goal: Goal) -> list[Overrides]:
    """The peak is often a plateau that no one change lowers: all layers, then those of each op."""
    measured = {key: costs for key, costs in start.ranking.costs.items() if costs}
    best = {key: goal.best(list(costs), costs.__getitem__) for key, costs in measured.items()}
    ops = dict.fromkeys(use.key[0] for use in start.uses if best.get(use.key, use.name) != use.name)
    return [best, *({key: name for key, name in best.items() if key[0] == op} for op in ops)]


def arena_sizes(low: int, high: int, count: int) -> list[int]:
    """In equal ratios from `low` to just under `high`. None if the two are as good as equal."""
    if high - low < max(ARENA_SHARE * high, ARENA_BYTES):
        return []
    low = max(low, int(LEAST_ARENA * high))
    return [round(low * (high / low) ** (step / count)) for step in range(count)]
