"""Plays a model with state through its data, and on until that state settles."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.data.spool import Spool
from ethosc.graph.saturation import Ranges
from ethosc.graph.signature import Signature, State
from ethosc.ir import INT16
from ethosc.metrics import GAP, decibels
from ethosc.quantize.calibration.samples import MAX_FIT, MIN_SAMPLES, CalibrationSet, Inputs

Run = Callable[[Inputs], Sequence[Any]]
"""The float model, from all of its inputs to all of its outputs."""

# A whole stream may take as long to play as this many of the search's measurements.
HORIZON = 32
# Two values of a state count as the same if they differ by less than this share of its peak.
TOLERANCE = 0.05
# Saturating a state changes no output if the outputs keep this SQNR.
UNCHANGED_DB = 50.0


@dataclass(frozen=True)
class Stream:
    data: CalibrationSet
    saturated: Ranges
    """The states that can saturate with no change to any output, and where."""
    unsettled: tuple[str, ...]
    """The states that were still growing when there was no more time to play."""
    starts_at_zero: bool = False
    """The samples are snapshots in no order, so the first one's state is not a starting value."""


def played(run: Run, signature: Signature, samples: Iterable[Inputs]) -> Iterator[list[Tensor]]:
    """Each sample, with the state as the samples before it left that.

    A state that the caller holds is taken from the samples instead, once it changes in them.
    """
    held, first, last = [tie for tie in signature.state if tie.initial is None], None, None
    for sample in samples:
        first = first or [sample[tie.input].clone() for tie in held]
        if not all(map(torch.equal, first, (sample[tie.input] for tie in held))):
            signature = replace(signature, state=signature.own_state)
        yield (inputs := signature.fed_back(sample, last))
        last = run(inputs) if signature.state else None


def play(
    run: Run,
    signature: Signature,
    given: CalibrationSet,
    spool: Spool,
    probes: int,
    *,
    settle: bool,
    stated: Container[int] = (),
) -> Stream:
    """`given` holds the samples in order. Those of the result hold their state too, and are kept
    in `spool`. A model that came quantized has its ranges already, and need not `settle`.
    The inputs at the `stated` positions have a range from the user, and so cannot outgrow it."""
    player = _Player(run, signature, spool, HORIZON * max(probes, 2))
    player.record(played(run, signature, map(given.samples, given.used)))
    count, unsettled = player.count, []
    is_ordered = player.is_one_stream()
    # Zero is no safe start for a state that lies far from it, such as a level in decibels.
    first = [spool[0][tie.input] for tie in signature.state if tie.initial is None]
    at_zero = count > 1 and not is_ordered and all(x.min() <= 0 <= x.max() for x in first)
    if settle and is_ordered:
        player.saturate(signature.state)
        if unsettled := player.settle(count):
            player.saturate(unsettled)
            unsettled = [
                tie for tie in unsettled if tie not in player.bounds and tie.input not in stated
            ]
        # No range holds a state that grows for ever, so it keeps the one that the data gives.
        player.count = count if unsettled else player.count

    steps = range(player.count)
    probed, judged = _ends(steps, max(probes, 2 * MIN_SAMPLES)), _ends(steps, player.horizon)
    # The first call has no past, and may reach far beyond the others, so it is always fitted to.
    fit = [0, *np.random.default_rng(0).permutation(steps[1:])[: MAX_FIT - 1].tolist()]
    held_out = judged if len(judged) > len(probed) else ()
    outliers = replace(given.outliers, kept=())
    data = CalibrationSet(spool.__getitem__, steps, fit, probed, held_out, given.count, outliers)
    names = {tie: signature.inputs[tie.input].name for tie in signature.state}
    saturated = {names[tie]: (-bound, bound) for tie, bound in player.bounds.items()}
    return Stream(data, saturated, tuple(map(names.__getitem__, unsettled)), at_zero)


def _ends(steps: range, count: int) -> Sequence[int]:
    """All of the steps, or else the first and the last of them."""
    return steps if len(steps) <= count else [*steps[: count // 2], *steps[-(count // 2) :]]


class _Player:
    def __init__(self, run: Run, signature: Signature, spool: Spool, horizon: int) -> None:
        self.run, self.signature, self.spool, self.horizon = run, signature, spool, horizon
        self.count = 0
        self.bounds: dict[State, float] = {}
        self._spans: dict[State, Tensor] = {}
        """The least and the greatest value of each element so far, stacked."""

    def record(self, calls: Iterable[Inputs]) -> None:
        for inputs in calls:
            self.spool.append(inputs)
            self.count += 1
            for tie in self.signature.state:
                x = inputs[tie.input].float().nan_to_num(0, 0, 0)
                low, high = self._spans.get(tie, (x, x))
                self._spans[tie] = torch.stack([low.minimum(x), high.maximum(x)])

    def is_one_stream(self) -> bool:
        """Shuffled samples are not, and neither are calls that count positions in an integer."""
        signature = self.signature
        if self.count < 2 or not all(signature.inputs[x.input].is_float for x in signature.state):
            return False
        return self._follows(self.spool[self.count - 1], self.run(self.spool[self.count - 2]))

    def _follows(self, inputs: Inputs, last: Sequence[Any]) -> bool:
        return not _differing(inputs, self.signature.fed_back(inputs, last), self.signature.state)

    def settle(self, given: int) -> list[State]:
        """Plays the `given` calls again and again, and returns the states that keep growing.

        A state has settled when each element is the same as at that place in the data half as long
        ago. That is measured against how far the element has moved, so an offset hides no drift.
        """
        inputs, spans = self.spool[self.count - 1], dict(self._spans)
        moving = free = [tie for tie in self.signature.state if tie not in self.bounds]
        for step in range(given, given + self.horizon):
            try:
                inputs = self.signature.fed_back(self.spool[step % given], self.run(inputs))
            except (IndexError, RuntimeError):
                # The state is a position, and has run past the end of what it indexes.
                self.count = given
                return []
            if not all(inputs[tie.input].isfinite().all() for tie in self.signature.state):
                break
            earlier = self.spool[step // given // 2 * given + step % given]
            changes = ((tie, (inputs[tie.input] - earlier[tie.input]).abs()) for tie in free)
            if not (moving := [tie for tie, x in changes if self._matters(tie, x)]):
                break
            self.record([inputs])
        return [
            tie
            for tie in moving
            if self._spans[tie].abs().max() > (1 + TOLERANCE) * spans[tie].abs().max()
        ]

    def _matters(self, tie: State, change: Tensor) -> bool:
        """Whether any element changed by over `TOLERANCE` of its span, and by an int16 step."""
        low, high = span = self._spans[tie]
        return bool((change > (TOLERANCE * (high - low)).clamp(span.abs().max() / INT16.max)).any())

    def saturate(self, ties: Sequence[State]) -> None:
        """Bounds each state in which a few elements go much further than is of any use, as a cell
        of an LSTM does that counts frames."""
        ends = {tie.output for tie in self.signature.state}
        seen = [i for i, spec in enumerate(self.signature.results) if spec.dtype and i not in ends]
        for tie in ties if seen else ():
            peaks = self._spans[tie].abs().amax(0)
            usual, highest = float(peaks[peaks > 0].median().nan_to_num(0)), float(peaks.max())
            if not 0 < GAP * usual < highest:
                continue
            tried = 2.0 ** np.arange(np.ceil(np.log2(usual)), np.log2(highest / 4))

            def is_harmless(bound: float, tie: State = tie) -> bool:
                return self._keeps(seen, self.bounds | {tie: bound})

            # Twice the least bound that will do leaves room for other data.
            if (place := bisect.bisect_left(tried, True, key=is_harmless)) < len(tried):
                self.bounds[tie] = 2 * float(tried[place])

    def _keeps(self, outputs: Sequence[int], bounds: dict[State, float]) -> bool:
        """Whether these outputs stay as they are in a closed loop whose state is bounded."""
        signal, noise = np.zeros((2, len(outputs)))
        wanted: Sequence[Any] = ()
        got: Sequence[Any] = ()
        steps = _ends(range(self.count), self.horizon)
        for before, step in itertools.pairwise([-2, *steps]):
            inputs = bounded = self.spool[step]
            if step == before + 1 and self._follows(inputs, wanted):
                bounded = self.signature.fed_back(inputs, got)
            wanted, got = self.run(inputs), self.run(_within(bounded, bounds))
            signal += [float(wanted[i].double().square().sum()) for i in outputs]
            noise += [float((got[i].double() - wanted[i].double()).square().sum()) for i in outputs]
            if min(map(decibels, signal, noise)) < UNCHANGED_DB:
                return False
        return True


def _differing(one: Inputs, other: Inputs, ties: Iterable[State]) -> list[State]:
    pairs = ((tie, one[tie.input], other[tie.input]) for tie in ties)
    return [tie for tie, x, y in pairs if (x - y).abs().max() > TOLERANCE * x.abs().max()]


def _within(inputs: Inputs, bounds: dict[State, float]) -> list[Tensor]:
    limits = {tie.input: bound for tie, bound in bounds.items()}
    return [x.clamp(-limits[i], limits[i]) if i in limits else x for i, x in enumerate(inputs)]
