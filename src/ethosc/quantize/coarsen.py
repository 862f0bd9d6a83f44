"""Trades precision that a layer's activations cannot use for fewer bytes to read from flash.

Vela's weight encoding takes about one bit less for each halving of the levels, and doubling a step
costs four times its noise. The allowance goes where a bit saves most cycles for its noise.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call
from ethosc.graph.weights import MAX_LEVEL
from ethosc.quantize.candidate import Candidate, Cost, Evaluator
from ethosc.quantize.rounding import Rounder, measure_inputs, own_layers
from ethosc.quantize.sensitivity import estimate_noise

LEVELS = np.array([MAX_LEVEL, 90, 63, 45, 31, 22, 15, 11, 7])
MIN_WEIGHTS = 1024
# Less than this share of the cycles is not worth any accuracy.
MIN_SAVING = 0.01
ATTEMPTS = 3
_SAMPLED_WEIGHTS = 4096


@dataclass(frozen=True)
class Trade:
    candidate: Candidate
    loss_db: float
    levels: Mapping[Call, int]


def coarsen(
    exact: Candidate,
    baseline: Candidate,
    fitting: Sequence[Sequence[Tensor]],
    evaluator: Evaluator,
    allowance: float,
    floor: float,
) -> Trade | None:
    """`exact` is `baseline` before its weights were rounded. No output may end below `floor`."""
    if not any(layer.weight.numel() >= MIN_WEIGHTS for layer in own_layers(exact.model)):
        return None
    twins = dict(zip(exact.model.calls, baseline.model.calls, strict=True))
    measured = evaluator.costs(baseline)
    costs = {
        layer.call: measured.get(twins[layer.call], Cost()) for layer in own_layers(exact.model)
    }
    savings = {
        call: _savings(Layer(call), cost)
        for call, cost in costs.items()
        if _is_flash_bound(Layer(call), cost)
    }
    cycles = sum(cost.cycles for cost in measured.values())
    if sum(saved[-1] for saved in savings.values()) <= MIN_SAVING * cycles:
        return None
    noise = estimate_noise(exact.model, exact.quants, fitting)
    moments = measure_inputs(exact.model, fitting, savings)
    rounder = Rounder(exact.model, moments)
    allowed = (10 ** (allowance / 10) - 1) * noise.total
    # Compensation takes back about half of what plain rounding would lose.
    best, low, high, factor = None, 0.0, math.inf, 2.0
    for _ in range(ATTEMPTS if allowed else 0):
        levels, saved = _allocate(savings, noise.weights, factor * allowed)
        if saved < MIN_SAVING * cycles or (best and levels == best.levels):
            if not best and high == math.inf:
                factor *= 2
                continue
            break
        candidate = exact.carried(*rounder(levels))
        measures = evaluator.errors, evaluator.unseen_errors
        loss = max(float((measure(baseline) - measure(candidate)).max()) for measure in measures)
        if loss <= allowance and evaluator.errors(candidate).min() >= floor:
            best, low = Trade(candidate, max(loss, 0.0), levels), factor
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
    large = layer.weight.numel() >= MIN_WEIGHTS and layer.weight[0].numel() >= 32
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
