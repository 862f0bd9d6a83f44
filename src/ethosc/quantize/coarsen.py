"""Trades precision that a layer's activations cannot use for fewer bytes to read from flash.

Vela's weight encoding takes about one bit less for each halving of the levels, and doubling a step
costs four times its noise. The allowance goes where a bit saves most cycles for its noise.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.weights import MAX_LEVEL, Weights
from ethosc.quantize.candidate import Candidate, Cost, Evaluator, Trade
from ethosc.quantize.rounding import Moments, compensated_weights, measure_inputs, own_layers
from ethosc.quantize.samples import Samples
from ethosc.quantize.sensitivity import estimate_noise
from ethosc.report.accuracy import figures

LEVELS = np.array([MAX_LEVEL, 90, 63, 45, 31, 22, 15, 11, 7])
MIN_WEIGHTS = 1024
# Less than this share of the cycles is not worth any accuracy.
MIN_SAVING = 0.01
ATTEMPTS = 3
_SAMPLED_WEIGHTS = 4096


class Coarsener:
    """For candidates of one model. It remembers each layer's rounding for the next attempt."""

    def __init__(
        self, model: Model, samples: Samples, evaluator: Evaluator, *, stream: bool
    ) -> None:
        self.model, self.evaluator = model, evaluator
        # Pairs alternate, and those of the probes that fall in the gaps show whether the fit holds.
        self.unseen = [] if stream else [i for i in (1, 2, 5, 6) if i < len(samples)]
        self.fitting = [x for index, x in enumerate(samples) if index not in self.unseen]
        self._moments: dict[Call, Moments] = {}
        self._rounded = functools.cache(
            lambda call, levels: compensated_weights(Layer(call), self._moments[call], levels)
        )

    def weights(self, levels: Mapping[Call, int]) -> dict[Call, Weights]:
        missing = levels.keys() - self._moments.keys()
        self._moments |= measure_inputs(self.model, self.fitting, missing, covariance=True)
        return {call: self._rounded(call, count) for call, count in levels.items()}

    def loss(self, baseline: Candidate, candidate: Candidate) -> float:
        """In dB, of the output that loses most."""
        losses = (
            figures(self.evaluator.errors(baseline, part))
            - figures(self.evaluator.errors(candidate, part))
            for part in {None, tuple(self.unseen) or None}
        )
        return max(float(each.max()) for each in losses)


def coarsen(baseline: Candidate, coarsener: Coarsener, allowance: float, floor: float) -> Candidate:
    """No output may lose more than `allowance`, or end below `floor`."""
    model, evaluator = baseline.model, coarsener.evaluator
    layers = [
        x
        for x in own_layers(model)
        if x.weight.numel() >= MIN_WEIGHTS and x.call not in baseline.split
    ]
    if not layers or not allowance:
        return baseline
    measured = evaluator.costs(baseline)
    costs = {layer.call: measured.get(layer.call, Cost()) for layer in layers}
    savings = {
        call: _savings(Layer(call), cost)
        for call, cost in costs.items()
        if _is_flash_bound(Layer(call), cost)
    }
    cycles = sum(cost.cycles for cost in measured.values())
    if sum(saved[-1] for saved in savings.values()) <= MIN_SAVING * cycles:
        return baseline
    noise = estimate_noise(model, baseline.quants, coarsener.fitting)
    allowed = (10 ** (allowance / 10) - 1) * noise.total
    # Compensation takes back about half of what plain rounding would lose.
    best, low, high, factor = baseline, 0.0, math.inf, 2.0
    for _ in range(ATTEMPTS if allowed else 0):
        levels, saved = _allocate(savings, noise.weights, factor * allowed)
        if saved < MIN_SAVING * cycles or (best.trade and levels == best.trade.levels):
            if not best.trade and high == math.inf:
                factor *= 2
                continue
            break
        candidate = replace(baseline, weights={**baseline.weights, **coarsener.weights(levels)})
        loss = coarsener.loss(baseline, candidate)
        if loss <= allowance and figures(evaluator.errors(candidate)).min() >= floor:
            best, low = replace(candidate, trade=Trade(max(loss, 0.0), levels)), factor
            if loss > 0.6 * allowance:
                break
        else:
            high = factor
        # The loss grows about in proportion to the noise that is let in.
        factor *= min(max(0.8 * allowance / max(loss, 1e-3), 0.25), 2.5)
        if not low < factor < high:
            factor = math.sqrt(low * high) if low else high / 2
    return best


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


def _allocate(
    savings: Mapping[Call, np.ndarray], noise: Mapping[Call, float], allowed: float
) -> tuple[dict[Call, int], float]:
    """Takes the step that saves most for its noise, while any still fits."""
    saved = np.array(list(savings.values()))
    own = np.array([max(noise[call], allowed * 1e-9) for call in savings])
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
    levels = {call: int(LEVELS[step]) for call, step in zip(savings, chosen, strict=True)}
    return levels, float(saved[rows, chosen].sum())
