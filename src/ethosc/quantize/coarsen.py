"""Trades precision that a layer's activations cannot use for fewer bytes to read from flash.

Vela's weight encoding takes about one bit less for each halving of the levels, and doubling a step
costs four times its noise. The allowance goes where a bit saves most cycles for its noise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.weights import MAX_LEVEL, Weights
from ethosc.metrics import POOR_DB, figures, quality
from ethosc.quantize.candidate import Candidate, Cost, Evaluator, Trade, needs_mending
from ethosc.quantize.rounding import (
    Moments,
    compensated_weights,
    measure_inputs,
    own_layers,
    with_corrected_bias,
)
from ethosc.quantize.samples import CalibrationSet
from ethosc.quantize.sensitivity import Noise, estimate_noise

LEVELS = np.array([MAX_LEVEL, 90, 63, 45, 31, 22, 15, 11, 7])
MIN_WEIGHTS = 1024
# Less than this share of the cycles is not worth any accuracy, nor another attempt.
MIN_SAVING = 0.01
ATTEMPTS = 6
# So many results of the search are measured in integers. Chance may excuse this much of a loss.
CHECKS, MAX_CHANCE_DB = 4, 0.5
# A bar is aimed at from this far above, since it is measured on a few samples.
MARGIN_DB = 3.0
MAX_UNSEEN = 8
MOSTLY = 0.85
# A few gradients may miss a channel that matters, so each counts for this much of the mean too.
SHRINKAGE = 0.5
_SAMPLED_WEIGHTS = 4096


@dataclass(frozen=True)
class Allowance:
    loss_db: float
    """What any output may lose."""
    floor_db: float = -math.inf
    """Where none may end below."""
    spare_db: float = 0.0
    """What each may lose instead, while all stay above `ample_db`."""
    ample_db: float = math.inf
    is_default: bool = False


class Coarsener:
    """For candidates of one model. It remembers each layer's rounding for the next attempt."""

    def __init__(
        self, model: Model, data: CalibrationSet, evaluator: Evaluator, *, stream: bool
    ) -> None:
        self.model, self.evaluator = model, evaluator
        # Pairs alternate, and those of the probes that fall in the gaps show whether the fit holds.
        gaps = (i for i in range(min(len(data.probes), 2 * MAX_UNSEEN)) if i % 4 in (1, 2))
        self._unseen = () if stream else tuple(gaps)
        self._fitting = [x for index, x in enumerate(data.fit) if index not in self._unseen]
        self._all, self._probes = data.fit, len(data.probes)
        self._means: dict[Call, Moments] = {}
        self._moments: dict[Call, Moments] = {}
        self._channels: Mapping[Call, np.ndarray] = {}
        self._rounded = functools.lru_cache(2 * len(model.calls))(self._round)

    def within(self, baseline: Candidate, allowance: Allowance) -> Candidate:
        """The fewest cycles that the allowance pays for."""
        if not allowance.loss_db or not (choices := self._choices(baseline)):
            return baseline
        if allowance.is_default and self._is_better_mended(baseline):
            return baseline
        aim = max(allowance.loss_db, min(allowance.spare_db, self._lead(baseline, allowance)))
        share = 1.0
        for _ in range(CHECKS):
            if not (candidate := self._search(baseline, choices, aim, share)):
                break
            # The estimate leaves out how the two kinds of error act on each other.
            before, after = map(self.evaluator.steady, (baseline, candidate))
            loss = float((before - after).max()) - min(self._chance(), MAX_CHANCE_DB)
            if loss <= aim and self._keeps(candidate, allowance, loss):
                return candidate
            share *= min(max(aim / loss, 0.3), 0.7) if loss > aim else 0.7
        return baseline

    def _search(
        self, baseline: Candidate, choices: _Choices, allowed: float, share: float
    ) -> Candidate | None:
        """The most saving whose estimated loss is within that share of the allowance."""
        aim, best = share * allowed, None
        noise = (10 ** (aim / 10) - 1) * choices.noise.total
        # Compensation takes back about half of what plain rounding would lose.
        low, high, factor = 0.0, math.inf, 2.0
        least, most = 0.0, choices.allocate(math.inf)[1]
        for _ in range(ATTEMPTS if noise else 0):
            levels, saved = choices.allocate(factor * noise)
            if saved - least < choices.worthwhile:
                low, factor = factor, 3 * factor
            else:
                candidate = self._traded(baseline, levels, allowed)
                assert candidate.trade
                if (loss := candidate.trade.loss_db) <= aim:
                    best, low, least = candidate, factor, saved
                    if loss > 0.85 * aim:
                        break
                else:
                    high, most = factor, saved
                # The loss grows about in proportion to the noise that is let in.
                factor *= min(max(0.92 * aim / max(loss, 1e-3), 0.1), 4)
            if most - least < choices.worthwhile:
                break
            if not 1.1 * low < factor < high / 1.1:
                factor = math.sqrt(low * high) if 0 < low * high < math.inf else high / 3
            factor = factor if factor < math.inf else 2 * low
        return best

    def taking(self, baseline: Candidate, cycles: float, coarsest: Candidate) -> Candidate:
        """The finest weights with which one run of Vela comes to `cycles`, or near it. None has
        fewer levels than in `coarsest`."""
        if not (choices := self._choices(baseline)) or not coarsest.trade:
            return baseline
        fewest = coarsest.trade.levels
        savings = {
            call: np.where(fewest.get(call, MAX_LEVEL) <= LEVELS, saved, 0)
            for call, saved in choices.savings.items()
        }
        choices = replace(choices, savings=savings)
        candidate, wanted = baseline, 0.0
        for _ in range(3):
            if (excess := self.evaluator.estimated(candidate).cycles - cycles) <= 0:
                break
            wanted += excess + choices.worthwhile / 4
            candidate = self._traded(baseline, choices.saving(wanted), 0.0)
        return candidate

    def _is_better_mended(self, candidate: Candidate) -> bool:
        """A model that mostly waits for flash gets int16 for nothing. If it is poor, its noise is
        then no reason to think that the weights are finer than they need be."""
        costs = self.evaluator.costs(candidate).values()
        waiting = sum(x.cycles for x in costs if x.constant_cycles > 4 * x.least_cycles)
        mostly = waiting > MOSTLY * sum(x.cycles for x in costs)
        return mostly and needs_mending(self.evaluator.with_logits(candidate))

    def _choices(self, baseline: Candidate) -> _Choices | None:
        layers = [
            x
            for x in own_layers(self.model)
            if x.weight.numel() >= MIN_WEIGHTS and x.call not in baseline.split
        ]
        measured = self.evaluator.costs(baseline) if layers else {}
        costs = ((layer, measured.get(layer.call, Cost())) for layer in layers)
        savings = {x.call: _savings(x, cost) for x, cost in costs if _is_flash_bound(x, cost)}
        worthwhile = MIN_SAVING * sum(cost.cycles for cost in measured.values())
        if sum(saved[-1] for saved in savings.values()) <= worthwhile:
            return None
        noise = estimate_noise(self.model, baseline.quants, self._fitting)
        self._channels = {**noise.channels, **self._channels}
        return _Choices(savings, noise, worthwhile)

    def _round(self, call: Call, levels: int) -> Weights:
        """Each output channel's step is set so that all add the same noise to the outputs."""
        noise = self._channels.get(call, np.zeros(1))
        noise = noise + (SHRINKAGE * noise.mean() or 1)
        each = levels * np.sqrt(noise / np.exp(np.log(noise).mean()))
        weights = compensated_weights(Layer(call), self._moments[call], np.minimum(each, MAX_LEVEL))
        # As in the baseline, or the held-out samples would favour that.
        return with_corrected_bias(Layer(call), weights, self._means[call])

    def _traded(self, baseline: Candidate, levels: Mapping[Call, int], allowed: float) -> Candidate:
        missing = levels.keys() - self._moments.keys()
        self._moments |= measure_inputs(self.model, self._fitting, missing, covariance=True)
        self._means |= measure_inputs(self.model, self._all, missing, covariance=False)
        weights = {call: self._rounded(call, count) for call, count in levels.items()}
        candidate = replace(baseline, weights={**baseline.weights, **weights})
        loss = max(self._loss(baseline, candidate, x) for x in {None, self._unseen or None})
        return replace(candidate, trade=Trade(allowed, loss, levels))

    def _loss(
        self, baseline: Candidate, candidate: Candidate, chosen: tuple[int, ...] | None
    ) -> float:
        """From the noise that the weights add in float. In integers, any change draws every other
        rounding error anew, which on a few samples hides so small a loss."""
        evaluator = self.evaluator
        before, after = (
            10 ** (-evaluator.unrounded(x, chosen) / 10) for x in (baseline, candidate)
        )
        added = (after - before) / 10 ** (-evaluator.steady(baseline, chosen) / 10)
        return 10 * math.log10(1 + max(float(added.max()), 0))

    def _chance(self) -> float:
        """The standard error of a loss that is measured in integers, in dB."""
        values = self._probes * min(max(call.numel(), 1) for call in self.model.results)
        return 20 / math.log(10) / math.sqrt(values)

    def _keeps(self, candidate: Candidate, allowance: Allowance, loss: float) -> bool:
        assert candidate.trade
        spares = max(loss, candidate.trade.loss_db) > allowance.loss_db
        if spares and self._lead(candidate, allowance) < -MARGIN_DB / 2:
            return False
        return bool(figures(self.evaluator.errors(candidate)).min() >= allowance.floor_db)

    def _lead(self, candidate: Candidate, allowance: Allowance) -> float:
        """How far all outputs are above ample, and above poor beside how they vary, on the samples
        that no rounding is fitted to."""
        if not allowance.spare_db:
            return -math.inf
        errors = self.evaluator.errors(candidate, self._unseen or None)
        others = quality([replace(error, columns=()) for error in errors])
        # A probability may look exact only because no sample is near a decision.
        logits = self.evaluator.steady(candidate).min() - (allowance.ample_db + POOR_DB) / 2
        plain = figures(errors).min() - allowance.ample_db
        return float(min(plain, others.min() - POOR_DB, logits)) - MARGIN_DB


@dataclass(frozen=True)
class _Choices:
    savings: Mapping[Call, np.ndarray]
    """The cycles that each layer saves at each of `LEVELS`."""
    noise: Noise
    worthwhile: float
    """The least saving that is."""

    def allocate(self, allowed: float) -> tuple[dict[Call, int], float]:
        """Takes the step that saves most for its noise, while any still fits in `allowed`."""
        saved = np.array(list(self.savings.values()))
        least = 1e-9 * self.noise.total or 1e-30
        own = np.array([max(self.noise.weights[call], least) for call in self.savings])
        added = own[:, None] * ((MAX_LEVEL / LEVELS) ** 2 - 1)
        rows, chosen = np.arange(len(saved)), np.zeros(len(saved), int)
        while True:
            gain, price = (x - x[rows, chosen][:, None] for x in (saved, added))
            fits = (gain > 0) & (price > 0) & (price <= allowed - added[rows, chosen].sum())
            if not fits.any():
                break
            worth = np.where(fits, gain / np.where(fits, price, 1), 0)
            row, step = np.unravel_index(worth.argmax(), worth.shape)
            chosen[row] = step
        steps = zip(self.savings, chosen, strict=True)
        levels = {call: int(LEVELS[step]) for call, step in steps if step}
        return levels, float(saved[rows, chosen].sum())

    def saving(self, cycles: float) -> dict[Call, int]:
        """The least noisy levels that save so many cycles, or else all that can be saved."""
        for share in np.logspace(-3, 5, 54):
            levels, saved = self.allocate(share * self.noise.total)
            if saved >= cycles:
                break
        return levels


def _is_flash_bound(layer: Layer, cost: Cost) -> bool:
    # A shorter row costs more for its bias and scale than for its weights.
    large = layer.weight[0].numel() >= 32
    return large and cost.constant_cycles > max(cost.least_cycles, cost.cycles / 2)


def _savings(layer: Layer, cost: Cost) -> np.ndarray:
    """The cycles saved at each of `LEVELS`. Vela takes a Rice code or plain bits, if shorter."""
    rows = layer.weight.flatten(1).float()
    unit = (rows / rows.abs().amax(1, keepdim=True)).nan_to_num(0).flatten().numpy()
    unit = unit[:: max(len(unit) // _SAMPLED_WEIGHTS, 1) | 1]
    codes = 2 * np.rint(np.abs(unit) * LEVELS[:, None]).astype(int)
    rice = np.min([(codes >> k).mean(1) + 1 + k for k in range(6)], 0)
    bits = np.minimum(rice, np.ceil(np.log2(2 * LEVELS + 1)))
    scale_bits = 80 / rows.shape[1]
    saved = cost.constant_cycles * (bits[0] - bits) / (bits[0] + scale_bits)
    return np.minimum(saved, max(cost.cycles - cost.least_cycles, 0))
