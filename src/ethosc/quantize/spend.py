"""Automatic precision: int16 where it is nearly free, and for a price while an output is poor."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Sequence

from ethosc.metrics import POOR_DB, is_poor, quality
from ethosc.quantize.candidate import Candidate, Estimate, needs_mending, noise_of
from ethosc.quantize.promote import Promotable, Promoter

# The shares of int8's cycles that may be added: in any case, and to mend a poor output.
NEARLY_FREE, WHILE_POOR = 0.03, 0.15
# In a tiny model, no share would pay for a wider state. It may have this many cycles in any case.
FOR_STATE = 500
# An output is mended to this much above poor, since other data than the probes will measure less.
MARGIN_DB = 3.0
# Less than this is not worth a cycle, and less than this is not worth a change to firmware.
MIN_GAIN_DB, MIN_EDGE_GAIN_DB = 0.3, 1.0
# Tensors that together make less than this share of the noise stay as they are.
NEGLIGIBLE = 0.02
# Each try at a number of tensors is one run of Vela. Each attempt is a whole tuning.
TRIES, ATTEMPTS = 4, 3
# So many of the noisiest tensors are tried in place of the best buys.
FEW = 12


def spend(
    promoter: Promoter,
    narrow: Candidate,
    finish: Callable[[Candidate], Candidate],
    shorten: Callable[[Candidate, float], Candidate] | None,
    sram: float,
) -> Candidate:
    """`narrow` is the promoter's base, once `finish` has traded its weights for speed.

    With int16, `finish` leaves the weights finer, which costs cycles too. Rather than leave an
    output poor for that, `shorten` makes them only as fine as the cycles allow.
    """
    search = _Search(promoter, narrow)
    evaluator, held_back = promoter.evaluator, 0.0
    for _ in range(ATTEMPTS):
        chosen, share = search.choose(held_back)
        if not chosen:
            break
        candidate = finish(wide := promoter.widened(chosen))
        if shorten and narrow.trade and is_poor(evaluator.with_logits(narrow)):
            limit = (1 + share - held_back) * evaluator.estimated(narrow).cycles
            if evaluator.estimated(candidate).cycles > limit:
                candidate = shorten(wide, limit)
        if search.gain(candidate, narrow) < MIN_GAIN_DB:
            break
        before, after = evaluator.tuned(narrow), evaluator.tuned(candidate)
        excess = after.cycles / before.cycles - 1 - share if before.cycles else 0
        if after.sram > max(sram, before.sram):
            search.leave_largest(chosen)
        elif excess <= 0 and after.on_cpu <= before.on_cpu:
            return candidate
        # One run of Vela shows neither what tuning gains nor what finer weights will cost.
        if excess > 0:
            unused = share - search.added(chosen) if share == NEARLY_FREE else 0
            held_back = max(held_back, unused) + 1.2 * excess + 0.002
    return narrow


class _Search:
    def __init__(self, promoter: Promoter, narrow: Candidate) -> None:
        self.promoter, self.evaluator, self.narrow = promoter, promoter.evaluator, narrow
        self.ranked = promoter.ranked

    @property
    def noise(self) -> float:
        return sum(x.noise for x in self.ranked) + sum(self.promoter.noise.weights.values())

    def is_negligible(self, ranked: list[Promotable]) -> bool:
        """By an estimate that holds only for small errors, so a poor model is measured anyway."""
        has_state = any(x.is_state for x in ranked)
        return not has_state and sum(x.noise for x in ranked) < NEGLIGIBLE * self.noise

    def choose(self, held_back: float) -> tuple[list[Promotable], float]:
        """What to widen, and the share of cycles that this is allowed."""
        inner = [x for x in self.ranked if not x.is_edge]
        free = [] if self.is_negligible(inner) else self.within(inner, NEARLY_FREE - held_back)
        share = (
            WHILE_POOR if needs_mending(self.evaluator.with_logits(self.narrow)) else NEARLY_FREE
        )
        if share == WHILE_POOR and any(x.is_state for x in self.ranked):
            share = max(share, FOR_STATE / max(self.evaluator.estimated(self.narrow).cycles, 1))
        if self.lowest(free) >= POOR_DB:
            return free, share
        chosen = self.mending(inner, free, share - held_back)
        for ranked in self.with_edges(chosen):
            if self.lowest(chosen) < POOR_DB and len(ranked) > len(inner):
                wider = self.mending(ranked, free, share - held_back)
                if self.gain(self.candidate(wider), self.candidate(chosen)) >= MIN_EDGE_GAIN_DB:
                    chosen = wider
        if self.gain(self.candidate(chosen), self.candidate(free)) < MIN_GAIN_DB:
            chosen = free
        return chosen, share

    def with_edges(self, chosen: list[Promotable]) -> Iterator[list[Promotable]]:
        """The inner tensors and the edges that matter by the estimate. Then every input too, since
        a gradient cannot tell what is lost where a faint one rounds to zero."""
        least = NEGLIGIBLE * sum(x.noise for x in self.ranked if x not in chosen)
        matter = [x for x in self.ranked if not x.is_edge or x.is_state or x.noise > least]
        yield matter
        inputs = set(self.promoter.base.model.inputs)
        more = [x for x in self.ranked if x in matter or not inputs.isdisjoint(x.calls)]
        if len(more) > len(matter):
            yield more

    def mending(
        self, ranked: list[Promotable], free: list[Promotable], share: float
    ) -> list[Promotable]:
        """`free`, and as few more as mend the outputs, or else as many as `share` pays for."""
        most = self.within(ranked, share)
        if self.lowest(most) < POOR_DB + MARGIN_DB:
            # Many small estimates are less sure than a few large ones.
            noisiest = sorted(ranked, key=lambda x: (not x.is_state, -x.noise))
            few = most if len(most) == len(ranked) else self.within(noisiest[:FEW], share)
            return few if self.gain(self.candidate(few), self.candidate(most)) > 0 else most
        extra = [x for x in most if x not in free]
        # Coarse steps keep this to a few measurements.
        counts = sorted({math.ceil(len(extra) * eighths / 8) for eighths in range(1, 8)})
        place = bisect.bisect_left(
            counts, True, key=lambda n: self.lowest(free + extra[:n]) >= POOR_DB + MARGIN_DB
        )
        fewer = free + extra[: counts[place]] if place < len(counts) else most
        return fewer if self.added(fewer) < self.added(most) else most

    def within(self, ranked: list[Promotable], share: float) -> list[Promotable]:
        """The best buys that add at most `share` to the cycles."""
        if not ranked:
            return []
        cycles = self.evaluator.estimated(self.narrow).cycles
        # Between two int16 tensors nothing need be converted, so all may cost less than most.
        if sum(x.price for x in ranked) < 10 * share * cycles and self.added(ranked) <= share:
            return ranked
        best: list[Promotable] = []
        budget, low, high = share * cycles, 0.0, math.inf
        for _ in range(TRIES if share > 0 else 0):
            chosen = _best_buys(ranked, budget, NEGLIGIBLE * self.noise / len(ranked))
            added = self.added(chosen)
            if added <= share:
                best, low = chosen, budget
                if added > 0.8 * share:
                    break
            else:
                high = budget
            budget *= min(max(0.9 * share / max(added, 1e-4), 0.25), 4)
            if not low < budget < high:
                budget = (low + high) / 2
        return best

    def leave_largest(self, chosen: Sequence[Promotable]) -> None:
        """SRAM peaks at the largest tensors, so those and their like stay int8."""
        largest = max(call.numel() for x in chosen for call in x.calls)
        self.ranked = [x for x in self.ranked if x.calls[0].numel() <= largest / 2]

    def candidate(self, chosen: Sequence[Promotable]) -> Candidate:
        return self.promoter.widened(chosen)

    def added(self, chosen: Sequence[Promotable]) -> float:
        """The share of cycles, with the weights left as coarse as they are in int8."""
        before: Estimate = self.evaluator.estimated(self.narrow)
        after = self.evaluator.estimated(self.promoter.widened(chosen, self.narrow))
        return (
            after.cycles / max(before.cycles, 1) - 1 if after.on_cpu <= before.on_cpu else math.inf
        )

    def lowest(self, chosen: Sequence[Promotable]) -> float:
        return float(quality(self.evaluator.with_logits(self.candidate(chosen))).min())

    def gain(self, candidate: Candidate, other: Candidate) -> float:
        ours, theirs = (
            noise_of(quality(self.evaluator.errors(x)), self.evaluator.steady(x))
            for x in (candidate, other)
        )
        return 10 * math.log10(theirs / ours)


def _best_buys(ranked: Sequence[Promotable], budget: float, least: float) -> list[Promotable]:
    chosen = []
    for each in ranked:
        if each.price <= budget and (each.noise >= least or each.is_state):
            chosen.append(each)
            budget -= each.price
    return chosen
