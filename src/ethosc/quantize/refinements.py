"""Changes that cost no cycles. Each proposes a candidate, which is kept if it measures better."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ethosc.graph.layers import Layer
from ethosc.graph.model import Model
from ethosc.graph.signature import Signature
from ethosc.metrics import figures
from ethosc.quantize.candidate import Candidate, Evaluator, noise_of
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.drift import without_drift
from ethosc.quantize.equalize import equalize
from ethosc.quantize.rotate import rotate
from ethosc.quantize.rounding import (
    measure_inputs,
    nearest_weights,
    own_layers,
    with_corrected_bias,
)
from ethosc.quantize.samples import Samples
from ethosc.quantize.statistics import Statistics


@dataclass(frozen=True)
class Fit:
    """What a refinement may draw on."""

    samples: Samples
    probes: Samples
    """Those that the evaluator measures on."""
    config: QuantConfig
    signature: Signature
    evaluator: Evaluator

    def calibrated(self, model: Model) -> Candidate:
        statistics = Statistics(model, self.samples)
        dtypes = self.config.dtypes(statistics.structure, self.signature)
        return Candidate(model, nearest_weights(model), statistics, dtypes, len(self.samples) > 1)


Refinement = Callable[[Candidate, Fit], Candidate | None]


def refine(candidate: Candidate, refinements: Sequence[Refinement], fit: Fit) -> Candidate:
    evaluator = fit.evaluator
    for refinement in refinements:
        if (other := refinement(candidate, fit)) and other.key != candidate.key:
            before, after = (
                noise_of(figures(evaluator.errors(x)), evaluator.steady(x))
                for x in (candidate, other)
            )
            candidate = other if after <= before else candidate
    return candidate


def rotate_streams(candidate: Candidate, fit: Fit) -> Candidate | None:
    rotated = rotate(candidate.model, fit.samples)
    return fit.calibrated(rotated) if rotated else None


def equalize_channels(candidate: Candidate, fit: Fit) -> Candidate | None:
    """One sample is too few to say which channels are small."""
    evened = equalize(candidate.model, fit.samples) if len(fit.samples) > 1 else None
    return fit.calibrated(evened) if evened else None


def clip_nothing(candidate: Candidate, fit: Fit) -> Candidate:
    return replace(candidate, clip=False)


def correct_biases(candidate: Candidate, fit: Fit) -> Candidate:
    calls = [x.call for x in own_layers(candidate.model) if x.call in candidate.weights]
    moments = measure_inputs(candidate.model, fit.samples, calls, covariance=False)
    corrected = {x: with_corrected_bias(Layer(x), candidate.weights[x], moments[x]) for x in calls}
    return replace(candidate, weights={**candidate.weights, **corrected})


def correct_drift(candidate: Candidate, fit: Fit) -> Candidate | None:
    return without_drift(candidate, fit.probes, fit.evaluator)


# These decide which tensors there are and how their ranges are chosen, so they come before the
# rest of the data is read.
RANGE_REFINEMENTS: tuple[Refinement, ...] = (rotate_streams, equalize_channels, clip_nothing)
WEIGHT_REFINEMENTS: tuple[Refinement, ...] = (correct_biases,)
# These hold only for the very ranges and weights that they were fitted to.
LAST_REFINEMENTS: tuple[Refinement, ...] = (correct_drift,)
