"""Quantizes a model: proposes candidates, and lets the evaluator decide between them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ethosc.graph.model import Model
from ethosc.graph.signature import Signature
from ethosc.quantize.candidate import Candidate, Evaluator
from ethosc.quantize.coarsen import Coarsener, coarsen
from ethosc.quantize.config import DEFAULT_WEIGHT_LOSS_DB, QuantConfig
from ethosc.quantize.promote import Promoter
from ethosc.quantize.refinements import RANGE_REFINEMENTS, WEIGHT_REFINEMENTS, Fit, refine
from ethosc.quantize.rounding import nearest_weights
from ethosc.quantize.samples import CalibrationSet
from ethosc.quantize.spend import spend
from ethosc.quantize.target_sqnr import reach


@dataclass(frozen=True)
class Quantized:
    candidate: Candidate
    narrow: Candidate
    """What it would be with no cycles spent on precision."""
    weight_loss: float


def quantize(
    model: Model,
    signature: Signature,
    data: CalibrationSet,
    config: QuantConfig,
    evaluator: Evaluator,
    sram_limit: float,
) -> Quantized:
    """Automatic precision takes no more SRAM than `sram_limit`, or than int8 if that is more."""
    calibrates = config.calibrates(model)
    default = DEFAULT_WEIGHT_LOSS_DB if calibrates else 0.0
    allowance = default if config.weight_loss is None else config.weight_loss
    floor = -math.inf if config.min_sqnr is None else config.min_sqnr

    if calibrates:
        fit = Fit(data.fit, config, signature)
        candidate = refine(fit.calibrated(model), RANGE_REFINEMENTS, fit, evaluator)
        assert candidate.statistics
        headroom = config.precision is None or bool(data.held_out)
        statistics = candidate.statistics.extended(data.rest(), headroom=headroom)
        candidate = replace(candidate, statistics=statistics)
        candidate = refine(candidate, WEIGHT_REFINEMENTS, fit, evaluator)
    else:
        candidate = Candidate(model, nearest_weights(model))

    coarsener = Coarsener(candidate.model, data.fit, evaluator, stream=bool(signature.state))

    def finish(each: Candidate) -> Candidate:
        # With one sample, none is left to show whether the fit holds.
        return coarsen(each, coarsener, allowance if len(data.fit) > 1 else 0, floor)

    if not calibrates or (config.precision and config.min_sqnr is None):
        return Quantized(final := finish(candidate), final, allowance)
    promoter = Promoter(candidate, signature, config, data.fit, evaluator)
    narrow = final = finish(candidate)
    if config.precision is None:
        final = spend(promoter, narrow, finish, sram_limit)
    if config.min_sqnr is not None:
        final = reach(promoter, final, finish, config.min_sqnr)
    return Quantized(final, narrow, allowance)
