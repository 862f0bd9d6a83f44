"""Finds tensors to store as int16, at few cycles, until every output is accurate enough."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from ethosc.errors import CompileError
from ethosc.graph.model import Call
from ethosc.ir import INT8
from ethosc.quantize.candidate import Candidate, Cost, Evaluator
from ethosc.quantize.sensitivity import estimate_noise

# After the search, this many of the costliest choices are tried without.
PRUNING_TRIALS = 6


def promote(
    exact: Candidate,
    build: Callable[[Collection[Call]], Candidate],
    fixed: Collection[Call],
    samples: Sequence[Sequence[Tensor]],
    evaluator: Evaluator,
    wanted: float,
) -> list[Call]:
    """`build` makes the model with some of `exact`'s calls in int16. `fixed` ones cannot be."""

    @functools.cache
    def reached(calls: frozenset[Call]) -> float:
        return float(evaluator.errors(build(calls)).min())

    if reached(frozenset()) >= wanted:
        return []
    model, costs = exact.model, evaluator.costs(exact)
    noise = estimate_noise(model, exact.quants, samples)

    def price(call: Call) -> float:
        """Its readers take twice the arithmetic, and it takes twice the traffic."""
        readers = (costs.get(user, Cost()).least_cycles for user in model.users[call])
        return sum(readers) + call.numel() / 2

    narrow = [c for c, quant in exact.quants.items() if quant.dtype is INT8 and c not in fixed]
    narrow.sort(key=lambda call: -(noise.rounding[call] + noise.clipping[call]) / price(call))
    if (best := reached(frozenset(narrow))) < wanted:
        held = " The inputs and outputs stay int8, as asked." if fixed else ""
        raise CompileError(
            f"{wanted:g} dB cannot be reached: with every tensor in int16, the worst output has "
            f"{best:.1f} dB.{held} Weights are int8 at any precision; QAT may do better."
        )
    count = bisect.bisect_left(
        range(len(narrow)), True, key=lambda n: reached(frozenset(narrow[:n])) >= wanted
    )
    chosen = narrow[:count]
    for call in sorted(chosen, key=price, reverse=True)[:PRUNING_TRIALS]:
        if reached(frozenset(chosen) - {call}) >= wanted:
            chosen.remove(call)
    return chosen
