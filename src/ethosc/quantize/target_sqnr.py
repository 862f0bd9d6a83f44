"""Reaches `min_sqnr` at few cycles, with int16 tensors and with weights in two parts."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ethosc.errors import CompileError
from ethosc.graph.layers import Layer
from ethosc.graph.model import Call
from ethosc.graph.weights import Weights
from ethosc.metrics import figures
from ethosc.quantize.blame import blame
from ethosc.quantize.candidate import Candidate, Cost
from ethosc.quantize.promote import CYCLES_PER_ELEMENT, Promotable, Promoter
from ethosc.quantize.rounding import split_weights
from ethosc.quantize.sensitivity import estimate_noise

# After the search, this many of the costliest choices are tried without.
PRUNING_TRIALS = 6


@dataclass(frozen=True)
class _Split:
    """The layers that share one set of weights."""

    calls: tuple[Call, ...]
    noise: float
    price: float

    @cached_property
    def weights(self) -> Weights:
        return split_weights(Layer(self.calls[0]))


def reach(
    promoter: Promoter, start: Candidate, finish: Callable[[Candidate], Candidate], wanted: float
) -> Candidate:
    """Goes on from `start`. `finish` may trade a candidate's weights for speed."""
    base = replace(promoter.base, dtypes=start.dtypes)

    def build(chosen: Sequence[Promotable | _Split]) -> Candidate:
        split = {call: x.weights for x in chosen if isinstance(x, _Split) for call in x.calls}
        wide = promoter.widened((x for x in chosen if isinstance(x, Promotable)), base)
        return replace(wide, weights={**base.weights, **split})

    def lowest(candidate: Candidate) -> float:
        return float(figures(promoter.evaluator.errors(candidate)).min())

    if lowest(start) >= wanted:
        return start
    steps: list[Promotable | _Split] = [x for x in promoter.ranked if x.calls[0] not in base.dtypes]
    if lowest(build(steps)) < wanted:
        steps = sorted([*steps, *_splits(promoter)], key=lambda x: -x.noise / x.price)
        if (best := lowest(everything := build(steps))) < wanted:
            raise CompileError(_out_of_reach(promoter, everything, wanted, best))
    count = bisect.bisect_left(
        range(len(steps)), True, key=lambda n: lowest(build(steps[:n])) >= wanted
    )
    chosen = steps[:count]
    for step in sorted(chosen, key=lambda x: -x.price)[:PRUNING_TRIALS]:
        if lowest(build(others := [x for x in chosen if x is not step])) >= wanted:
            chosen = others
    return finish(build(chosen))


def _splits(promoter: Promoter) -> list[_Split]:
    """A second part takes as long as the first, and must be added to it."""
    base, costs = promoter.base, promoter.evaluator.costs(promoter.base)
    sharing: dict[Weights, list[Call]] = {}
    for call, weights in base.weights.items():
        if call in costs:
            sharing.setdefault(weights, []).append(call)
    return [
        _Split(
            tuple(calls),
            sum(promoter.noise.weights[x] for x in calls),
            sum(costs.get(x, Cost()).cycles + CYCLES_PER_ELEMENT * x.numel() for x in calls),
        )
        for calls in sharing.values()
    ]


def _out_of_reach(promoter: Promoter, candidate: Candidate, wanted: float, best: float) -> str:
    noise = estimate_noise(candidate.model, candidate.quants, promoter.samples)
    noise.weights.clear()
    message = (
        f"{wanted:g} dB cannot be reached: with int16 wherever it is allowed, and weights in two "
        f"parts, the worst output has {best:.1f} dB."
    )
    if loss := next(blame(noise, candidate, promoter.signature), None):
        message += f" Of what is left, {loss.origin} loses most, and {loss.advice}."
    return message
