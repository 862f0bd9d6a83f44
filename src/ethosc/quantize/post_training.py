"""Quantizes a model: proposes candidates, and lets the evaluator decide between them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ethosc.graph.model import Model
from ethosc.graph.signature import Signature
from ethosc.ir import INT16
from ethosc.quantize.candidate import Candidate, Evaluator
from ethosc.quantize.coarsen import Allowance, Coarsener
from ethosc.quantize.config import AMPLE_DB, DEFAULT_WEIGHT_LOSS_DB, SPARE_LOSS_DB, QuantConfig
from ethosc.quantize.promote import Promoter
from ethosc.quantize.ranges import affordable_headroom
from ethosc.quantize.refinements import (
    LAST_REFINEMENTS,
    RANGE_REFINEMENTS,
    WEIGHT_REFINEMENTS,
    Fit,
    refine,
)
from ethosc.quantize.rounding import nearest_weights
from ethosc.quantize.samples import CalibrationSet
from ethosc.quantize.spend import spend
from ethosc.quantize.target_sqnr import reach


@dataclass(frozen=True)
class Quantized:
    candidate: Candidate
    narrow: Candidate
    """What it would be with no cycles spent on precision."""


def quantize(
    model: Model,
    signature: Signature,
    data: CalibrationSet,
    config: QuantConfig,
    evaluator: Evaluator,
    sram_limit: float,
) -> Quantized:
    """Automatic precision takes no more SRAM than `sram_limit`, or than int8 if that is more."""
    calibrates, fit = (
        config.calibrates(model),
        Fit(data.fit, data.probes, config, signature, evaluator),
    )
    if calibrates:
        candidate = refine(fit.calibrated(model), RANGE_REFINEMENTS, fit)
        assert candidate.statistics
        headroom = None
        if config.precision is None or data.held_out:
            headroom = affordable_headroom(evaluator.steady(candidate).min())
        statistics = candidate.statistics.extended(data.rest(), headroom=headroom)
        candidate = replace(candidate, statistics=statistics)
        candidate = refine(candidate, WEIGHT_REFINEMENTS, fit)
    else:
        candidate = Candidate(model, nearest_weights(model))

    coarsener = Coarsener(candidate.model, data, evaluator, stream=bool(signature.state))
    allowance, last = _allowance(config, model, data), LAST_REFINEMENTS if calibrates else ()

    def finish(candidate: Candidate) -> Candidate:
        return refine(coarsener.within(candidate, allowance), last, fit)

    def shorten(wide: Candidate, cycles: float) -> Candidate:
        return refine(coarsener.taking(wide, cycles, narrow), last, fit)

    narrow = final = finish(candidate)
    promoter = Promoter(candidate, signature, config, data.fit, evaluator)
    if calibrates and config.precision is None:
        may_shorten = config.weight_loss is None
        final = spend(promoter, narrow, finish, shorten if may_shorten else None, sram_limit)
    if config.min_sqnr is not None:
        final = reach(promoter, final, finish, config.min_sqnr)
    return Quantized(final, narrow)


def _allowance(config: QuantConfig, model: Model, data: CalibrationSet) -> Allowance:
    floor = -math.inf if config.min_sqnr is None else config.min_sqnr
    if len(data.fit) < 2:
        # None is left to show whether the fit holds.
        return Allowance(0)
    if config.weight_loss is not None or not config.calibrates(model):
        return Allowance(config.weight_loss or 0, floor)
    # Whoever asks for int16 wants all the precision that it gives.
    asked = config.precision is INT16 or INT16 in config.by_module.values()
    spare = 0 if asked else SPARE_LOSS_DB
    return Allowance(DEFAULT_WEIGHT_LOSS_DB, floor, spare, AMPLE_DB, is_default=True)
