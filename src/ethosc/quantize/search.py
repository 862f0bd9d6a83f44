"""Mixed precision: one list of moves, ranked by noise against cycles, and where to stop in it.

This is a greedy Pareto search, as in AIMET. It starts from the fastest model: all int8, with the
coarsest weights. Each prefix of the list is a candidate, more precise and slower than the one
before, so a bisection finds the shortest that is good enough, or the longest that is fast enough.
The default, `weight_loss`, `min_sqnr`, `min_metric` and `time_budget` only choose where to stop.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ethosc.ir import INT16
from ethosc.quantize.candidate import Candidate, Estimate, Evaluator
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.moves import Builder, Kind, Move, ranked
from ethosc.quantize.objective import MARGIN_DB, SPARE_LOSS_DB, WEIGHT_LOSS_DB, Score, weight_loss

# The shares of int8's cycles that the default may add: in any case, and while an output is poor.
NEARLY_FREE, WHILE_POOR = 0.03, 0.15
# In a model that runs in less than this many seconds, accuracy matters more than any share.
QUICK = 1e-3
# Fewer seconds than this are lost in the time that it takes to start the NPU.
NO_TIME = 1e-6
# A smaller gain than this is not worth a cycle, nor a change to firmware.
MIN_GAIN_DB = 0.3
# A smaller share of the cycles than this is not worth any accuracy.
MIN_SAVING = 0.01
# Prefixes whose cycles differ by less than this share are not told apart.
RESOLUTION = MIN_SAVING / 2
# So many times, a limit on cycles is aimed at anew, with what the last try has shown.
TRIES = 4

Moves = Sequence[Move]


@dataclass(frozen=True)
class Limits:
    """What the hardware and its firmware allow."""

    clock_hz: float
    sram: float = math.inf
    """No candidate takes more than this, or than int8 if that is more."""
    wide_edges: bool = True
    """Whether firmware can take inputs and outputs of int16."""


@dataclass
class Search:
    """`moves` are ranked, and `cycles` is roughly what a candidate takes. `finish` makes the last
    corrections to one. The loss of coarser weights is measured on `subsets` of the probes."""

    moves: Moves
    cycles: float
    build: Builder
    finish: Callable[[Candidate], Candidate]
    evaluator: Evaluator
    config: QuantConfig
    limits: Limits
    subsets: Sequence[Sequence[int]]
    has_outliers: bool
    is_stream: bool

    def __post_init__(self) -> None:
        self.levels = [move for move in self.moves if move.kind is Kind.LEVELS]
        self.wide = [move for move in self.moves if move.kind is Kind.INT16]
        self.allowance = self._allowance()
        self.int8_moves = self._with_fine_weights([], self.allowance)
        self.int8 = self.shipped(self.int8_moves)
        """What `precision="int8"` gives, or whichever types the user has set."""
        if self.wide and self.int8.levels:
            self._rank_levels_as_measured()

    def _rank_levels_as_measured(self) -> None:
        """The estimates ignore GPTQ, so they can overstate the noise of coarser weights tenfold.
        This scales them down to the noise that is measured in the int8 candidate."""
        left = _without(self.levels, self.int8_moves)
        fine, coarse = (
            self.evaluator.unrounded(self.build(x), self.subsets[-1]).db
            for x in (self.levels, self.int8_moves)
        )
        added = (10 ** (max(fine - coarse, MIN_GAIN_DB) / 10) - 1) * self.build.weight_noise
        if 0 < added < (estimated := sum(move.noise for move in left)):
            scaled = [replace(move, noise=move.noise * added / estimated) for move in left]
            self.moves = ranked([*_without(self.moves, left), *scaled])
            self.levels = [move for move in self.moves if move.kind is Kind.LEVELS]

    def shipped(self, taken: Moves) -> Candidate:
        return self.finish(self.build(taken))

    def result(self) -> Moves:
        """The moves to take. They miss the user's goal or budget only if all candidates do."""
        config = self.config
        if config.time_budget is not None:
            limit = config.time_budget * self.limits.clock_hz
            return self._unless_int16_beats(self._within_time(limit), limit)
        taken = self._automatic() if config.precision is None else self.int8_moves
        for held_out in (False, True) if config.has_goal else ():
            taken = self._reaching_goal(taken, held_out=held_out)
        return self._unless_int16_beats(taken)

    def _rough(self, *taken: Moves) -> float:
        return max(self.evaluator.estimated(self.build(*taken)).cycles, 1)

    def _tuned(self, taken: Moves) -> float:
        return max(self.evaluator.tuned(self.shipped(taken)).cycles, 1)

    # Where to stop

    def _allowance(self) -> float:
        """The dB that coarser weights may cost."""
        config = self.config
        if config.weight_loss is not None or not self.levels:
            return config.weight_loss or 0.0
        score = self.evaluator.score(self.build.base)
        if any(error.is_dormant for error in score.errors):
            # What they would cost on the events that matter cannot be measured.
            return 0.0
        # Whoever asks for int16 wants all the precision that it gives.
        if config.precision is INT16 or INT16 in config.by_module.values():
            return WEIGHT_LOSS_DB
        return min(max(score.spare_db, WEIGHT_LOSS_DB), SPARE_LOSS_DB)

    def loss(self, taken: Moves) -> float:
        """The dB that coarser weights cost the candidate."""
        fine, coarse, evaluator = self.build(taken, self.levels), self.build(taken), self.evaluator
        if not coarse.levels:
            return 0.0
        whole, unrounded = evaluator.score(fine), evaluator.unrounded
        return max(
            weight_loss(whole, unrounded(fine, x), unrounded(coarse, x)) for x in self.subsets
        )

    def _with_fine_weights(self, taken: Moves, allowance: float) -> Moves:
        """`taken`, and as many levels as keep the loss within the allowance."""
        fine = [*taken, *_without(self.levels, taken)]
        if not allowance:
            return fine
        chosen = self._shortest(taken, self.levels, lambda each: self.loss(each) <= allowance)
        is_coarser = len(chosen) < len(fine)
        pays = is_coarser and self._rough(chosen) < (1 - MIN_SAVING) * self._rough(fine)
        return chosen if pays else fine

    def _automatic(self) -> Moves:
        """int16 where it is nearly free, and for a price while an output is poor."""
        taken, evaluator = self.int8_moves, self.evaluator
        if not _without(self.moves, self.levels):
            return taken
        limit = (1 + NEARLY_FREE) * self._tuned(taken)
        if self.config.has_goal:
            # A goal of the user's replaces the default's own idea of what is good enough.
            return self._improved(taken, limit)
        if self.is_stream:
            # A stream's cells are int16 already, so it is often little slower with everything so.
            # That also spares the search, in which each measurement is a closed loop.
            score = evaluator.score(self.int8)
            taken = self._int16_within(
                taken, self._mending_limit(score) if score.shortfall() else limit
            )
        taken = self._improved(self._mended(taken, held_out=False), limit)
        probed, judged = (x(self.shipped(taken)) for x in (evaluator.score, evaluator.verdict))
        is_surprise = not probed.shortfall() or judged.db < probed.db - MARGIN_DB
        return self._mended(taken, held_out=True) if is_surprise else taken

    def _improved(self, taken: Moves, limit: float) -> Moves:
        """As precise as `limit` cycles allow, with no change that the caller would see.

        A stream is an exception. Its level will vary far more than it did in calibration, so it
        takes int16 wherever that fits, at its edges too.
        """
        if self._tuned(taken) > limit:
            return taken
        moves = [move for move in _without(self.moves, taken) if move.kind is not Kind.SPLIT]
        if not self.is_stream:
            # The tail of the list, which all together removes little noise, is not worth a cycle.
            total, moves = sum(x.noise for x in moves), [x for x in moves if not x.is_edge]
            remaining = np.cumsum([move.noise for move in reversed(moves)])
            moves = moves[: np.count_nonzero(remaining > NEARLY_FREE * total)]
        if not moves:
            return taken
        return self._shipping(self._longest, taken, moves, limit, gain=self.evaluator.score)

    def _is_quick(self) -> bool:
        return self._tuned(self.int8_moves) < QUICK * self.limits.clock_hz

    def _mending_limit(self, score: Score) -> float:
        """The cycles that a model with this poor score may take."""
        if self._is_quick() or self.has_outliers:
            return math.inf
        share = WHILE_POOR if score.is_plainly_poor else NEARLY_FREE
        if score.is_plainly_poor and self.int8.levels:
            # Whatever coarser weights have saved, a poor model may give back.
            saved = self._rough(self.levels) / self._rough(self.int8_moves) - 1
            share = max(share, saved + NEARLY_FREE)
        return (1 + share) * self._tuned(self.int8_moves)

    def _mended(self, taken: Moves, *, held_out: bool) -> Moves:
        """The fewest more moves that leave no output poor, or else that gain what can be gained."""
        judge = self.evaluator.verdict if held_out else self.evaluator.score
        if not (score := judge(self.shipped(taken))).shortfall():
            return taken
        moves = [move for move in self.moves if self._is_quick() or move.kind is not Kind.SPLIT]

        def as_good_as(best: Moves, margin: float) -> Callable[[Moves], bool]:
            reached, slack = self._score(best, held_out), 3 * MIN_GAIN_DB
            if not (least := reached.shortfall(margin)):
                return lambda each: not self._score(each, held_out).shortfall(margin)
            # A poor output's measured error varies by chance. So a move is left out only if its
            # estimated noise is small too.
            spare = 10 ** ((slack - reached.db) / 10) - 10 ** (-reached.db / 10)
            return lambda each: (
                sum(move.noise for move in _without(best, each) if not move.is_edge) <= spare
                and self._score(each, held_out).shortfall(margin) <= least + slack
            )

        def choose(start: Moves, allowed: Moves, aim: float) -> Moves:
            pool = self._longest(start, allowed, aim)
            pool = self._fewest_edges(start, pool, as_good_as(pool, 0))
            # The held-out samples may be a long stream, so they are measured as seldom as can be.
            step = WHILE_POOR if held_out else RESOLUTION
            chosen = self._shortest(start, pool, as_good_as(pool, MARGIN_DB), step)
            # The coarse weights were hidden by noise that is now gone.
            levels = [move for move in pool if move.kind is Kind.LEVELS]
            chosen = self._shortest(chosen, levels, lambda each: self.loss(each) <= self.allowance)
            # int16's wider ranges guard against clipping on unseen data, which no sample can show.
            # So it is also taken wherever it costs almost nothing.
            inner = [move for move in pool if move.kind is Kind.INT16 and not move.is_edge]
            wider = self._longest(chosen, inner, min(aim, (1 + RESOLUTION) * self._rough(chosen)))
            before, after = (self.evaluator.estimated(self.build(x)).sram for x in (chosen, wider))
            return wider if after <= max(self.limits.sram, before) else chosen

        return self._shipping(choose, taken, moves, self._mending_limit(score), gain=judge)

    def _reaching_goal(self, taken: Moves, *, held_out: bool) -> Moves:
        """The fewest more moves with which `min_sqnr` and `min_metric` hold."""

        def is_met(each: Moves) -> bool:
            return meets_goal(self._score(each, held_out), self.config)

        def choose(start: Moves, allowed: Moves, aim: float) -> Moves:
            return self._shortest(start, self._fewest_edges(start, allowed, is_met), is_met)

        return taken if is_met(taken) else self._shipping(choose, taken, self.moves, math.inf)

    def _within_time(self, limit: float) -> Moves:
        """The most accurate candidate that fits. If none does, it is the fastest."""

        def choose(start: Moves, allowed: Moves, aim: float) -> Moves:
            pool = self._longest(start, allowed, aim)
            least = self._score(pool, False).db - MIN_GAIN_DB
            return self._fewest_edges(start, pool, lambda x: self._score(x, False).db >= least)

        fits_int8 = self._tuned(self.int8_moves) <= limit
        taken = self.int8_moves if fits_int8 or self.config.weight_loss is not None else []
        return self._shipping(choose, taken, self.moves, limit, gain=self.evaluator.score)

    def _unless_int16_beats(self, taken: Moves, budget: float = 0) -> Moves:
        """Plain int16 instead, if that is more accurate, and no slower or within the `budget`.

        Between two int16 tensors nothing need be converted, so all may cost less than some.
        """
        if set(taken).issuperset(self.wide):
            return taken
        limit = max(self._tuned(taken), budget)
        roughly = (1 + NEARLY_FREE) * limit * self._rough(taken) / self._tuned(taken)
        if self._rough(self.wide, [move for move in taken if move.kind is Kind.LEVELS]) > roughly:
            return taken
        is_content = (
            not (self.is_stream or budget or self.config.has_goal)
            and any(move.is_edge for move in self.wide)
            and not self.evaluator.verdict(self.int8).shortfall()
        )
        # Where int8 is good enough, firmware should not have to change for a microsecond.
        negligible = is_content * NO_TIME * self.limits.clock_hz
        plain = self._int16_within(taken, limit - negligible)
        if is_content and plain is not taken:
            cycles = self._tuned(plain)
            if cycles + negligible > self._tuned(self.int8_moves):
                return self._improved(self.int8_moves, cycles - 1)
        return plain

    def _int16_within(self, taken: Moves, limit: float) -> Moves:
        """What `precision="int16"` gives, if that fits and is more accurate than `taken`."""
        evaluator, config = self.evaluator, self.config
        most = WEIGHT_LOSS_DB if config.weight_loss is None else math.inf
        plain = self._with_fine_weights(self.wide, min(self.allowance, most))
        ours, theirs = self.shipped(taken), self.shipped(plain)
        # The last word is the held-out samples', unless they are a stream that is slow to play.
        judge = evaluator.score if self.is_stream else evaluator.verdict
        is_better = (
            judge(theirs).db > judge(ours).db
            and judge(theirs).shortfall() <= judge(ours).shortfall()
            and self._tuned(plain) <= limit
            and self._fits_memory(evaluator.tuned(theirs))
            and (not config.has_goal or meets_goal(evaluator.verdict(theirs), config))
        )
        return plain if is_better else taken

    # How to get there

    def _score(self, taken: Moves, held_out: bool) -> Score:
        """A quick one to search by, or else one of the finished file on samples it has not met."""
        if held_out:
            return self.evaluator.verdict(self.shipped(taken))
        return self.evaluator.score(self.build(taken))

    def _shortest(
        self, taken: Moves, moves: Moves, holds: Callable[[Moves], bool], step: float = RESOLUTION
    ) -> Moves:
        """`taken`, with the shortest prefix of the other `moves` that holds, or else with all.

        The prefixes that are tried differ by at least the share `step` of the cycles.
        """
        left, stops, cycles = _without(moves, taken), [0], 0.0
        for count, move in enumerate(left, 1):
            cycles += move.cycles
            if cycles >= step * self.cycles or count == len(left):
                stops.append(count)
                cycles = 0.0
        place = bisect.bisect_left(stops[:-1], True, key=lambda n: holds([*taken, *left[:n]]))
        count = stops[place]
        if count and (last := left[count - 1].cycles) > max(step, NEARLY_FREE) * self.cycles:
            # A costly last move may gain far more than is needed, so later ones are tried instead.
            before, later = [*taken, *left[: count - 1]], _best_buys(left[count - 1 :], last - 1)
            if later and holds([*before, *later]):
                return self._shortest(before, later, holds, step)
        return [*taken, *left[:count]]

    def _fewest_edges(self, taken: Moves, moves: Moves, holds: Callable[[Moves], bool]) -> Moves:
        """`taken` and the other `moves`, with only as many of the noisiest edges as it takes."""
        left = _without(moves, taken)
        edges = sorted((move for move in left if move.is_edge), key=lambda move: -move.noise)

        def keeping(count: int) -> Moves:
            return [*taken, *_without(left, edges[count:])]

        return keeping(bisect.bisect_left(range(len(edges)), True, key=lambda n: holds(keeping(n))))

    def _longest(self, taken: Moves, moves: Moves, aim: float) -> Moves:
        """`taken`, with the longest prefix of the other `moves` that one run of Vela puts within
        `aim` cycles. A move that would not fit even alone is passed over."""
        left, evaluator = _without(moves, taken), self.evaluator
        if not left:
            return taken
        start, whole = (evaluator.estimated(self.build(taken, x)) for x in ([], left))
        if whole.cycles <= aim and whole.on_cpu <= start.on_cpu:
            return [*taken, *left]
        room, best, low, high = aim - start.cycles, list[Move](), 0.0, math.inf
        budget = min(room, sum(move.cycles for move in left) / 2)
        for tries in range(1, 2 * TRIES + 1) if room > 0 else ():
            chosen = _best_buys(left, budget)
            costs = evaluator.estimated(self.build(taken, chosen))
            added = costs.cycles - start.cycles if costs.on_cpu <= start.on_cpu else math.inf
            if added <= room:
                best, low = chosen, budget
            else:
                high = budget
            if 0 <= room - added < RESOLUTION * start.cycles or (low and tries >= TRIES):
                break
            # The prices are only estimates, so the budget is scaled by how far off they were.
            # Until something fits, each cut is larger, or every try could be just too slow.
            scale = max(room - RESOLUTION * start.cycles / 2, 0) / max(added, 1)
            budget *= min(max(scale ** (1 if low else tries), 1 / 4), 4)
            budget = budget if low < budget < high else (low + high) / 2
        return [*taken, *best]

    def _shipping(
        self,
        choose: Callable[[Moves, Moves, float], Moves],
        start: Moves,
        moves: Moves,
        limit: float,
        gain: Callable[[Candidate], Score] | None = None,
    ) -> Moves:
        """What `choose` adds to `start`, if after tuning it keeps within `limit` cycles and the
        SRAM, and measures better by `gain`.

        One run of Vela does not show what tuning will do. So `choose` is given the moves that it
        may take and the cycles to aim at, and both are cut down until its choice fits.
        """
        evaluator, before, aim = self.evaluator, self.shipped(start), limit
        if limit < math.inf:
            aim *= self._rough(start) / self._tuned(start)
        for _ in range(TRIES):
            if not (added := _without(taken := choose(start, moves, aim), start)):
                break
            if self.config.weight_loss is not None:
                taken = self._with_fine_weights(taken, self.allowance)
            after = self.shipped(taken)
            if gain and gain(after).db < gain(before).db + MIN_GAIN_DB:
                break
            costs = evaluator.tuned(after)
            if not self._fits_memory(costs):
                # SRAM peaks at the largest tensors, so those and their like stay as they are.
                largest = max(map(_size, added))
                moves = [move for move in moves if _size(move) <= largest / 2]
            elif costs.cycles <= limit:
                return taken
            if costs.cycles > limit:
                # The aim shrinks by as much as the added cycles were too many, and a little more.
                rough, tuned = self._rough(start), self._tuned(start)
                share = (limit - tuned) / max(costs.cycles - tuned, 1) * 0.9
                aim = rough + (min(aim, self._rough(taken)) - rough) * share
        return start

    def _fits_memory(self, costs: Estimate) -> bool:
        usual = self.evaluator.tuned(self.int8)
        return costs.sram <= max(self.limits.sram, usual.sram) and costs.on_cpu <= usual.on_cpu


def meets_goal(score: Score, config: QuantConfig) -> bool:
    if config.min_metric is not None and (score.metric is None or score.metric < config.min_metric):
        return False
    return config.min_sqnr is None or score.lowest >= config.min_sqnr


def _without(moves: Moves, others: Moves) -> list[Move]:
    excluded = set(others)
    return [move for move in moves if move not in excluded]


def _size(move: Move) -> int:
    """That of the tensors which the move makes larger in SRAM."""
    return 0 if move.kind is Kind.LEVELS else max(call.numel() for call in move.calls)


def _best_buys(moves: Moves, budget: float) -> list[Move]:
    """A layer's levels come in order, so once one of them is passed over, the rest are too."""
    chosen, passed = [], set[object]()
    for move in moves:
        if move.cycles <= budget and (move.kind, move.calls) not in passed:
            chosen.append(move)
            budget -= move.cycles
        else:
            passed.add((move.kind, move.calls))
    return chosen
