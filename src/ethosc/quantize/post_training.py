"""Post-training quantization: calibrates, applies the methods that measure better, and searches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from ethosc.errors import CompileError
from ethosc.graph.model import Model
from ethosc.graph.signature import Signature
from ethosc.ir import INT8, INT16
from ethosc.metrics import GAP
from ethosc.quantize import moves
from ethosc.quantize.blame import blame
from ethosc.quantize.calibration.histogram import affordable_headroom
from ethosc.quantize.calibration.samples import MIN_SAMPLES, CalibrationSet, Samples
from ethosc.quantize.calibration.statistics import Statistics
from ethosc.quantize.candidate import Candidate, Evaluator
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.methods.bias_correction import correct_for_inputs, correct_for_weights
from ethosc.quantize.methods.equalization import equalize
from ethosc.quantize.methods.rotation import rotate
from ethosc.quantize.methods.rounding import nearest_weights
from ethosc.quantize.objective import MARGIN_DB
from ethosc.quantize.search import MIN_SAVING, Limits, Search, meets_goal
from ethosc.quantize.sensitivity import Noise, estimate_noise


@dataclass(frozen=True)
class Quantized:
    candidate: Candidate
    int8: Candidate
    """What it would be with no cycles spent on precision."""
    allowance_db: float
    loss_db: float
    """What its coarser weights were allowed to cost, and what they do."""


def quantize(
    model: Model,
    signature: Signature,
    data: CalibrationSet,
    config: QuantConfig,
    evaluator: Evaluator,
    limits: Limits,
) -> Quantized:
    """Raises `CompileError` if no candidate meets `min_sqnr` and `min_metric`."""
    fit, probes, calibrates = data.read(data.fit), data.read(data.probes), config.calibrates(model)
    if calibrates:
        base = _calibrated(model, signature, data, fit, config, evaluator)
    else:
        base = Candidate(model, nearest_weights(model))
    finished: dict[Hashable, Candidate] = {}

    def finish(candidate: Candidate) -> Candidate:
        if calibrates and candidate.key not in finished:
            roomy = _with_headroom(candidate, evaluator)
            corrected = correct_for_inputs(roomy, probes, evaluator)
            finished[candidate.key] = _better(evaluator, roomy, corrected)
        return finished.get(candidate.key, candidate)

    # Two of every four probes are kept from GPTQ, to show whether its fit holds on other samples.
    unfitted = [i for i in range(min(len(probes), 2 * MIN_SAMPLES)) if i % 4 in (1, 2)]
    unfitted = [] if signature.state else unfitted
    hessian = [x for i, x in enumerate(fit) if i not in unfitted]
    subsets = [each for each in (range(len(probes)), unfitted) if each]
    in_detail = config.precision is None and calibrates and bool(evaluator.score(base).shortfall())
    noise = functools.cache(lambda: estimate_noise(base, signature, fit, in_detail=in_detail))
    found, cycles = _moves(base, signature, config, evaluator, limits, noise, len(fit))
    build = moves.Builder(base, found, noise() if found else Noise(), hessian, fit)
    kinds = bool(data.outliers.kept), bool(signature.state)
    search = Search(found, cycles, build, finish, evaluator, config, limits, subsets, *kinds)
    taken = search.result()
    candidate = search.shipped(taken)
    _require_goal(candidate, signature, fit, config, evaluator, limits)
    return Quantized(candidate, search.int8, search.allowance, search.loss(taken))


def _better(evaluator: Evaluator, candidate: Candidate, other: Candidate) -> Candidate:
    is_new = other.key != candidate.key
    return (
        other
        if is_new and evaluator.score(candidate).db <= evaluator.score(other).db
        else candidate
    )


def _with_headroom(candidate: Candidate, evaluator: Evaluator) -> Candidate:
    """With the headroom that suits the candidate, now that its types are chosen."""
    if not (candidate.statistics and (headroom := candidate.headroom)):
        return candidate
    seen = candidate.statistics.histograms
    wide = (call for call, quant in candidate.quants.items() if quant.dtype is INT16)
    if _affordable(candidate, evaluator) < 1 and any(seen[x].has_rare_peaks(GAP) for x in wide):
        # Beside a massive activation, even int16 may have no levels to spare.
        tight = replace(candidate, headroom={**headroom, INT16: 0})
        if evaluator.score(tight).db > evaluator.score(candidate).db + MARGIN_DB:
            candidate = tight
    # Once int16 has removed most of the noise, a clipped value would stand out from what is left.
    share = max(_affordable(candidate, evaluator), headroom[INT8])
    return replace(candidate, headroom={**candidate.headroom, INT8: share})


def _affordable(candidate: Candidate, evaluator: Evaluator) -> float:
    return affordable_headroom(min(evaluator.score(candidate).steady.values(), default=0))


def _calibrated(
    model: Model,
    signature: Signature,
    data: CalibrationSet,
    fit: Samples,
    config: QuantConfig,
    evaluator: Evaluator,
) -> Candidate:
    """With every method that costs no cycles, if the outputs measure better with it."""

    def observed(model: Model) -> Candidate:
        statistics = Statistics(model, fit, signature.state)
        dtypes = config.dtypes(statistics.structure, signature)
        return Candidate(model, nearest_weights(model), statistics, dtypes, clip=len(fit) > 1)

    best = observed(model)
    # One sample is too few to say which channels are small.
    for method in (rotate, equalize) if len(fit) > 1 else (rotate,):
        if changed := method(best.model, fit):
            best = _better(evaluator, best, observed(changed))
    best = _better(evaluator, best, replace(best, clip=False))
    if config.precision is None or data.held_out:
        best = replace(best, headroom={INT8: _affordable(best, evaluator), INT16: 1})
    assert best.statistics
    best = replace(best, statistics=best.statistics.extended(data.rest()))
    # This is judged with only the weights rounded. In integers, a new bias changes how every later
    # value rounds, and on a few samples that noise can hide the gain.
    probes = range(len(data.probes))
    both = correct_for_weights(best, fit), best
    return max(both, key=lambda each: evaluator.unrounded(each, probes).db)


def _moves(
    base: Candidate,
    signature: Signature,
    config: QuantConfig,
    evaluator: Evaluator,
    limits: Limits,
    noise: Callable[[], Noise],
    samples: int,
) -> tuple[Sequence[moves.Move], float]:
    """All that the options allow, ranked, and the cycles that their prices are part of."""
    is_float = base.statistics is not None
    # With one sample, none is left to show whether GPTQ's fit holds.
    trades = samples > 1 and (is_float if config.weight_loss is None else config.weight_loss > 0)
    widens = is_float and config.searches
    if not widens and not (trades and moves.has_large_layers(base)):
        return [], 0
    costs, found = evaluator.costs(base), list[moves.Move]()
    cycles = sum(cost.cycles for cost in costs.values())
    savings = moves.level_savings(base, costs) if trades else {}
    if sum(saved.max() for saved in savings.values()) > MIN_SAVING * cycles:
        found += moves.level_moves(savings, noise())
    if widens:
        wide = moves.int16_moves(base, signature, config, noise(), costs)
        found += (move for move in wide if limits.wide_edges or not move.is_edge)
        found += moves.split_moves(base, noise(), costs)
    return moves.ranked(found), cycles


def _require_goal(
    candidate: Candidate,
    signature: Signature,
    samples: Samples,
    config: QuantConfig,
    evaluator: Evaluator,
    limits: Limits,
) -> None:
    if not config.has_goal:
        return
    if unknown := [x.name for x in evaluator.verdict(candidate).errors if not x.is_measured]:
        raise CompileError(
            f"no accuracy can be promised for {', '.join(unknown)}, since an operator before it "
            "cannot be run here"
        )
    if meets_goal(score := evaluator.verdict(candidate), config):
        return
    if config.min_sqnr is not None and score.lowest < config.min_sqnr:
        goal, best = f"{config.min_sqnr:g} dB", f"the worst output has {score.lowest:.1f} dB"
    else:
        goal, best = f"a metric of {config.min_metric:g}", f"it is {score.metric:.4g}"
    means = "within the time budget"
    if config.time_budget is None:
        means = "with int16 and two-part weights wherever the options and the SRAM allow them"
    message = f"{goal} cannot be reached: {means}, {best}."
    noise = estimate_noise(candidate, signature, samples, in_detail=False)
    if loss := next(blame(noise, candidate, signature, wide_edges=limits.wide_edges), None):
        advice = "" if "--min-sqnr" in loss.advice else f", and {loss.advice}"
        message += f" Of what is left, {loss.origin} loses most{advice}."
    raise CompileError(message)
