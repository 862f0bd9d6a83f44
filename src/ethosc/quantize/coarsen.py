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
from ethosc.quantize.candidate import Candidate, Cost, Evaluator, Trade, needs_mending
from ethosc.quantize.rounding import Moments, compensated_weights, measure_inputs, own_layers
from ethosc.quantize.samples import CalibrationSet
from ethosc.quantize.sensitivity import Noise, estimate_noise
from ethosc.report.accuracy import figures

LEVELS = np.array([MAX_LEVEL, 90, 63, 45, 31, 22, 15, 11, 7])
MIN_WEIGHTS = 1024
# Less than this share of the cycles is not worth any accuracy, nor another attempt.
MIN_SAVING = 0.01
ATTEMPTS = 7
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
        self._probes = len(data.probes)
        self._moments: dict[Call, Moments] = {}
        self._channels: Mapping[Call, np.ndarray] = {}
        self._rounded = functools.lru_cache(2 * len(model.calls))(self._round)

    def within(self, baseline: Candidate, allowance: Allowance) -> Candidate:
        """The fewest cycles that the allowance pays for."""
        if not allowance.loss_db or not (choices := self._choices(baseline)):
            return baseline
        if allowance.is_default and self._is_better_mended(baseline):
            return baseline
        lead = self._lowest(baseline) - allowance.ample_db if allowance.spare_db else 0
        aim = max(allowance.loss_db, min(allowance.spare_db, lead))
        allowed = (10 ** (aim / 10) - 1) * choices.noise.total
        # Compensation takes back about half of what plain rounding would lose.
        best, low, high, factor = baseline, 0.0, math.inf, 2.0
        least, most = 0.0, choices.allocate(math.inf)[1]
        for _ in range(ATTEMPTS if allowed else 0):
            levels, saved = choices.allocate(factor * allowed)
            if saved - least < choices.worthwhile:
                low, factor = factor, 3 * factor
            else:
                candidate = self._traded(baseline, levels, aim)
                assert candidate.trade
                loss = candidate.trade.loss_db
                if loss <= aim and self._keeps(candidate, allowance, loss):
                    best, low, least = candidate, factor, saved
                    if loss > 0.75 * aim:
                        break
                else:
                    high, most = factor, saved
                    loss = max(loss - self._chance(self._probes), 1.1 * aim)
                # The loss grows about in proportion to the noise that is let in.
                factor *= min(max(0.85 * aim / max(loss, 1e-3), 0.2), 3)
            if most - least < choices.worthwhile:
                break
            if not 1.2 * low < factor < high / 1.2:
                factor = math.sqrt(low * high) if 0 < low * high < math.inf else high / 3
            factor = factor if factor < math.inf else 2 * low
        return best

    def taking(self, baseline: Candidate, cycles: float) -> Candidate:
        """The finest weights with which one run of Vela comes to `cycles`, or near it."""
        if not (choices := self._choices(baseline)):
            return baseline
        candidate, wanted = baseline, 0.0
        for _ in range(3):
            if (excess := self.evaluator.estimated(candidate).cycles - cycles) <= 0:
                break
            wanted += excess + choices.worthwhile / 4
            candidate = self._traded(baseline, choices.saving(wanted), None)
        return candidate

    def _is_better_mended(self, candidate: Candidate) -> bool:
        """A model that mostly waits for flash gets int16 for nothing. If it is poor, its noise is
        then no reason to think that the weights are finer than they need be."""
        costs = self.evaluator.costs(candidate).values()
        waiting = sum(x.cycles for x in costs if x.constant_cycles > 4 * x.least_cycles)
        mostly = waiting > MOSTLY * sum(x.cycles for x in costs)
        return mostly and needs_mending(self.evaluator.errors(candidate))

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
        return compensated_weights(Layer(call), self._moments[call], np.minimum(each, MAX_LEVEL))

    def _traded(
        self, baseline: Candidate, levels: Mapping[Call, int], allowed: float | None
    ) -> Candidate:
        missing = levels.keys() - self._moments.keys()
        self._moments |= measure_inputs(self.model, self._fitting, missing, covariance=True)
        weights = {call: self._rounded(call, count) for call, count in levels.items()}
        candidate = replace(baseline, weights={**baseline.weights, **weights})
        steady = self.evaluator.steady
        loss = max(float((steady(baseline) - steady(candidate)).max()), 0.0)
        if unseen := self._unseen:
            there = float((steady(baseline, unseen) - steady(candidate, unseen)).max())
            loss = max(loss, there - self._chance(len(unseen)))
        return replace(candidate, trade=Trade(allowed or loss, loss, levels))

    def _chance(self, samples: int) -> float:
        """The standard error of a loss in dB. Any change draws each rounding error anew."""
        values = samples * min(max(call.numel(), 1) for call in self.model.results)
        return 20 / math.log(10) / math.sqrt(values)

    def _keeps(self, candidate: Candidate, allowance: Allowance, loss: float) -> bool:
        if loss > allowance.loss_db and self._lowest(candidate) < allowance.ample_db:
            return False
        return bool(figures(self.evaluator.errors(candidate)).min() >= allowance.floor_db)

    def _lowest(self, candidate: Candidate) -> float:
        """Of every output, on the samples that no rounding is fitted to."""
        unseen = self._unseen or None
        real = figures(self.evaluator.errors(candidate, unseen))
        return float(min(*real, *self.evaluator.steady(candidate, unseen)))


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
        levels = {call: int(LEVELS[step]) for call, step in zip(self.savings, chosen, strict=True)}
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
