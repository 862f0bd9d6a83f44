"""Quantizes a float model. Each refinement is kept only where it measures better."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ethosc.graph.model import Call, Model
from ethosc.graph.structure import Structure
from ethosc.ir import INT8, INT16, DType
from ethosc.quantize.candidate import Candidate, Evaluator
from ethosc.quantize.coarsen import Trade, coarsen
from ethosc.quantize.equalize import equalize
from ethosc.quantize.plan import range_owners
from ethosc.quantize.precision import ranges_around, setting_for
from ethosc.quantize.promote import promote
from ethosc.quantize.rounding import Rounder, measure_inputs
from ethosc.quantize.statistics import Statistics

Samples = Sequence[Sequence[Tensor]]
# With fewer samples than this, none can be held out to judge what was fitted to the rest.
MIN_FITTING_SAMPLES = 2


@dataclass(frozen=True)
class QuantConfig:
    precision: DType = INT8
    by_module: Mapping[str | type, DType] | None = None
    io: DType | None = None
    min_sqnr: float | None = None
    weight_loss: float = 0.0


@dataclass(frozen=True)
class Quantized:
    candidate: Candidate
    exact: Candidate
    """With the weights not yet rounded."""
    calibration: Statistics
    unpromoted: Candidate
    promoted: Sequence[Call]
    trade: Trade | None


def quantize(
    model: Model,
    kept: Samples,
    rest: Iterable[Sequence[Tensor]],
    config: QuantConfig,
    evaluator: Evaluator,
) -> Quantized:
    """Choices are measured on the `kept` samples. The `rest` are streamed, and only set ranges."""
    calibration, clip = _choose_ranges(model, kept, config, evaluator)
    calibration.observe(rest)
    model, dtypes = calibration.structure.model, _dtypes(calibration.structure, config)
    rounded = Rounder(model, measure_inputs(model, kept))({})

    def exact(wide: Collection[Call] = ()) -> Candidate:
        return Candidate(model, calibration.quants(dtypes | dict.fromkeys(wide, INT16), clip=clip))

    def build(wide: Collection[Call] = ()) -> Candidate:
        return exact(wide).carried(*rounded)

    promoted: list[Call] = []
    if config.min_sqnr is not None:
        fixed = _edges(calibration.structure) if config.io is INT8 else ()
        promoted = promote(exact(), build, fixed, kept, evaluator, config.min_sqnr)
    floor = -math.inf if config.min_sqnr is None else config.min_sqnr
    baseline, plain = build(promoted), exact(promoted)
    if evaluator.errors(plain).min() >= floor and _better(
        evaluator.errors(plain), evaluator.errors(baseline)
    ):
        baseline = plain
    trade = trade_weights(plain, baseline, kept, evaluator, config.weight_loss, floor)
    return Quantized(
        trade.candidate if trade else baseline, plain, calibration, build(), promoted, trade
    )


def trade_weights(
    exact: Candidate,
    baseline: Candidate,
    kept: Samples,
    evaluator: Evaluator,
    allowance: float,
    floor: float,
) -> Trade | None:
    if not allowance or len(kept) < MIN_FITTING_SAMPLES:
        return None
    return coarsen(
        exact,
        baseline,
        [x for i, x in enumerate(kept) if not is_held_out(i)],
        evaluator,
        allowance,
        floor,
    )


def is_held_out(index: int) -> bool:
    """Pairs alternate, so that data which itself alternates still reaches both sides."""
    return index % 4 in (1, 2) and index < 8


def _better(errors: np.ndarray, others: np.ndarray) -> bool:
    return bool(np.sum(10 ** (-errors / 10)) < np.sum(10 ** (-others / 10)))


def _choose_ranges(
    model: Model, kept: Samples, config: QuantConfig, evaluator: Evaluator
) -> tuple[Statistics, bool]:
    """Whether to equalize, and then whether ranges may clip. One sample is too few to say."""

    def calibrated(variant: Model) -> Statistics:
        calibration = Statistics(Structure(variant))
        calibration.observe(kept)
        return calibration

    def errors(calibration: Statistics, clip: bool) -> np.ndarray:
        quants = calibration.quants(_dtypes(calibration.structure, config), clip=clip)
        return evaluator.errors(Candidate(calibration.structure.model, quants))

    best = calibrated(model)
    if len(kept) < MIN_FITTING_SAMPLES:
        return best, False
    figures = errors(best, True)
    if (evened := equalize(model, kept)) is not model:
        other = calibrated(evened)
        if _better(other_figures := errors(other, True), figures):
            best, figures = other, other_figures
    return best, _better(figures, errors(best, False))


def _edges(structure: Structure) -> set[Call]:
    owner = range_owners(structure)
    return {owner[x] for x in (*structure.model.inputs, *structure.model.results) if x in owner}


def _dtypes(structure: Structure, config: QuantConfig) -> dict[Call, DType]:
    def is_wide(call: Call) -> bool:
        return setting_for(call, config.by_module or {}, config.precision) is INT16

    dtypes = dict.fromkeys(ranges_around(structure, is_wide), INT16)
    return dtypes | (dict.fromkeys(_edges(structure), config.io) if config.io else {})
