"""The steps that make a model more precise, each with the noise that it removes and its price."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call
from ethosc.graph.signature import Signature
from ethosc.graph.traits import Trait
from ethosc.graph.weights import MAX_LEVEL, Weights
from ethosc.ir import INT8, INT16
from ethosc.quantize.calibration.samples import Samples
from ethosc.quantize.candidate import Candidate, Cost
from ethosc.quantize.config import QuantConfig, ranges_around, setting_for
from ethosc.quantize.methods.bias_correction import with_corrected_bias
from ethosc.quantize.methods.gptq import Moments, compensated_weights, measure_inputs
from ethosc.quantize.methods.rounding import own_layers, split_weights
from ethosc.quantize.outputs import calls_before, unknown_calls
from ethosc.quantize.sensitivity import Noise

# The steps to each side of zero that a layer's weights may have. Each has half a bit less.
LEVELS = (2 ** np.arange(7, 2.9, -0.5)).astype(int) - 1
# An operation that moves or rescales a tensor takes about this long for each element.
CYCLES_PER_ELEMENT = 0.25
# Each output channel has a bias and a scale of this many bits, beside its weights.
SCALE_BITS = 80
MIN_WEIGHTS = 1024


class Kind(enum.Enum):
    LEVELS = "a layer's weights get more levels"
    INT16 = "tensors become int16"
    SPLIT = "a layer's weights get a second part"


@dataclass(frozen=True, eq=False)
class Move:
    kind: Kind
    calls: tuple[Call, ...]
    """They change together, as the two ends of a state do, or layers that share their weights."""
    noise: float
    cycles: float
    levels: tuple[int, int] = (MAX_LEVEL, MAX_LEVEL)
    """Those of the weights, before the move and after it."""
    is_edge: bool = False
    """The caller sees the tensor, so firmware would have to change."""


def ranked(moves: Iterable[Move]) -> list[Move]:
    """The most noise for a cycle comes first."""
    return sorted(moves, key=lambda move: -move.noise / move.cycles)


def level_savings(base: Candidate, costs: Mapping[Call, Cost]) -> dict[Call, np.ndarray]:
    """For each layer that waits for flash, the cycles that it saves at each of `LEVELS`.

    The error of a layer before an operator that cannot be run is never seen, so it is left alone.
    """
    unseen, found = calls_before(unknown_calls(base.model)), {}
    for layer in _coarsenable(base):
        cost = costs.get(layer.call, Cost())
        if (
            cost.constant_cycles > max(cost.least_cycles, cost.cycles / 2)
            and layer.call not in unseen
        ):
            bits = _bits(layer)
            saved = cost.constant_cycles * (1 - bits / bits[0])
            found[layer.call] = np.minimum(saved, max(cost.cycles - cost.least_cycles, 0))
    return found


def has_large_layers(base: Candidate) -> bool:
    return bool(_coarsenable(base))


def _coarsenable(base: Candidate) -> list[Layer]:
    """In a short row, the bias and the scale take more of the flash than fewer levels can save."""
    large = (x for x in own_layers(base.model) if x.weight.numel() >= MIN_WEIGHTS)
    return [x for x in large if 8 * x.weight[0].numel() > 3 * SCALE_BITS]


def _bits(layer: Layer) -> np.ndarray:
    """For each weight, at each of `LEVELS`. Vela takes a Rice code, or plain bits if shorter."""
    rows = layer.weight.flatten(1).float()
    unit = (rows / rows.abs().amax(1, keepdim=True)).nan_to_num(0).flatten().numpy()
    unit = unit[:: len(unit) // (4 * MIN_WEIGHTS) | 1]
    codes = 2 * np.rint(np.abs(unit) * LEVELS[:, None]).astype(int)
    rice = np.min([(codes >> k).mean(1) + 1 + k for k in range(6)], 0)
    return np.minimum(rice, np.ceil(np.log2(2 * LEVELS + 1))) + SCALE_BITS / rows.shape[1]


def level_moves(savings: Mapping[Call, np.ndarray], noise: Noise) -> Iterator[Move]:
    """From each layer's fewest levels that save anything, up to all of int8's.

    Halving a step takes away three quarters of its noise. The steps of one layer are merged until
    each is a worse buy than the one before, so that they rank in order.
    """
    for call, saved in savings.items():
        added = float(np.sum(noise.channels.get(call, 0))) * (MAX_LEVEL / LEVELS) ** 2
        at = int(saved.argmax())
        while at:
            worth = (added[at] - added[:at]) / (saved[at] - saved[:at]).clip(1e-9)
            to = int(worth.argmax())
            levels = int(LEVELS[at]), int(LEVELS[to])
            price = max(saved[at] - saved[to], 1)
            yield Move(Kind.LEVELS, (call,), added[at] - added[to], price, levels)
            at = to


def int16_moves(
    base: Candidate,
    signature: Signature,
    config: QuantConfig,
    noise: Noise,
    costs: Mapping[Call, Cost],
) -> Iterator[Move]:
    """One for each range of int8, except those that the user has set to int8."""
    assert base.statistics
    model, owner = base.model, base.statistics.owners
    sharers: dict[Call, list[Call]] = {}
    for call, own in owner.items():
        sharers.setdefault(own, []).append(call)
    seen = [*model.inputs[: len(signature.arguments)], *model.outputs[: len(signature.results)]]
    edges = {owner.get(x) for x in seen if isinstance(x, Call)}
    pinned = ranges_around(
        base.storage.structure, lambda call: setting_for(call, config.by_module, None) is INT8
    )
    keys: dict[Call, Hashable] = {call: call.group or call for call in base.quants}
    for tie in signature.state:
        ends = [owner.get(x) for x in (model.inputs[tie.input], model.outputs[tie.output])]
        tied = [keys[x] for x in ends if x in keys]
        keys = {call: tied[0] if key in tied else key for call, key in keys.items()}
    groups: dict[Hashable, list[Call]] = {}
    for call, quant in base.quants.items():
        if quant.dtype is INT8 and not (call.quant or call in base.dtypes or call in pinned):
            groups.setdefault(keys[call], []).append(call)

    def price(stored: Sequence[Call]) -> float:
        """A layer takes twice the arithmetic, unless it waits for its weights all the same."""
        cycles = CYCLES_PER_ELEMENT * stored[-1].numel()
        for user in dict.fromkeys(x for call in stored for x in model.users[call]):
            cost = costs.get(user, Cost())
            if not user.has(Trait.WEIGHTED):
                cycles += cost.cycles / 2
            elif cost.constant_cycles > cost.cycles / 2:
                cycles += max(2 * cost.least_cycles - cost.cycles, 0)
            else:
                cycles += cost.cycles
        return max(cycles, 1)

    for calls in groups.values():
        removed = sum(noise.rounding[x] + noise.clipping[x] for x in calls)
        cycles = sum(price(sharers.get(x, [x])) for x in calls)
        yield Move(Kind.INT16, tuple(calls), removed, cycles, is_edge=not edges.isdisjoint(calls))


def split_moves(base: Candidate, noise: Noise, costs: Mapping[Call, Cost]) -> Iterator[Move]:
    """A second part takes as long as the first, and must be added to it."""
    sharing: dict[Weights, list[Call]] = {}
    for call, weights in base.weights.items():
        if call in costs:
            sharing.setdefault(weights, []).append(call)
    for calls in sharing.values():
        cycles = sum(costs[x].cycles + CYCLES_PER_ELEMENT * x.numel() for x in calls)
        yield Move(Kind.SPLIT, tuple(calls), sum(noise.weights[x] for x in calls), max(cycles, 1))


class Builder:
    """Makes the candidate for a set of moves, and remembers each layer's rounding for the next.

    With no move taken, every layer that has level moves is at its coarsest.
    """

    def __init__(
        self, base: Candidate, moves: Iterable[Move], noise: Noise, fit: Samples, means: Samples
    ) -> None:
        """GPTQ is fitted to `fit`, and biases to `means`, as they were in `base`."""
        self.base, self._noise, self._fit, self._means = base, noise, fit, means
        self.weight_noise = sum(noise.weights.values())
        """The estimated noise of the weights with all of int8's levels."""
        self._coarsest: dict[Call, int] = {}
        for move in moves:
            if move.kind is Kind.LEVELS:
                (call,) = move.calls
                self._coarsest[call] = min(move.levels[0], self._coarsest.get(call, MAX_LEVEL))
        self._rounded = functools.lru_cache(4 * len(self._coarsest))(self._round)
        self._split = functools.cache(lambda call: split_weights(Layer(call)))

    def __call__(self, *taken: Iterable[Move]) -> Candidate:
        levels, dtypes = dict(self._coarsest), dict(self.base.dtypes)
        split: dict[Call, Weights] = {}
        for move in itertools.chain(*taken):
            first = move.calls[0]
            if move.kind is Kind.INT16:
                dtypes |= dict.fromkeys(move.calls, INT16)
            elif move.kind is Kind.SPLIT:
                split |= dict.fromkeys(move.calls, self._split(first))
            else:
                levels[first] = max(levels[first], move.levels[1])
        levels = {call: n for call, n in levels.items() if n < MAX_LEVEL and call not in split}
        coarse = {call: self._rounded(call, count) for call, count in levels.items()}
        weights = {**self.base.weights, **coarse, **split}
        return replace(self.base, weights=weights, dtypes=dtypes, levels=levels)

    @functools.cached_property
    def _moments(self) -> tuple[dict[Call, Moments], dict[Call, Moments]]:
        model, calls = self.base.model, self._coarsest.keys()
        return (
            measure_inputs(model, self._fit, calls, covariance=True),
            measure_inputs(model, self._means, calls, covariance=False),
        )

    def _round(self, call: Call, levels: int) -> Weights:
        """Each output channel's step is set so that all add the same noise to the outputs."""
        noise, (hessians, means) = self._noise.channels.get(call, np.zeros(1)), self._moments
        # A few gradients may miss a channel that matters, so each counts for half the mean too.
        noise = noise + (noise.mean() / 2 or 1)
        each = levels * np.sqrt(noise / np.exp(np.log(noise).mean()))
        weights = compensated_weights(Layer(call), hessians[call], np.minimum(each, MAX_LEVEL))
        return with_corrected_bias(Layer(call), weights, means[call].mean)
