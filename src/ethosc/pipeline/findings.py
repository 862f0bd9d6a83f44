"""What quantizing showed: the errors, who is to blame, and what was traded or spent."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ethosc import ir
from ethosc.graph.signature import Signature
from ethosc.metrics import OutputError, is_poor
from ethosc.pipeline import diagnostics
from ethosc.pipeline.evaluator import IntegerEvaluator
from ethosc.quantize.blame import blame
from ethosc.quantize.calibration.samples import CalibrationSet
from ethosc.quantize.calibration.streams import Stream
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.post_training import Quantized
from ethosc.quantize.search import Limits
from ethosc.quantize.sensitivity import Noise, estimate_noise
from ethosc.report.data import Blame, MetricFigure, Place, Promotion, Spending, WeightTrade
from ethosc.report.wording import counted


@dataclass(frozen=True)
class Findings:
    samples: int
    reference: str
    errors: tuple[OutputError, ...]
    blame: tuple[Blame, ...]
    weight_trade: WeightTrade | None
    promotion: Promotion | None
    spending: Spending | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    metric: MetricFigure | None = None


def findings(
    quantized: Quantized,
    stream: Stream,
    evaluator: IntegerEvaluator,
    config: QuantConfig,
    limits: Limits,
    *,
    is_given: bool,
) -> Findings:
    """If the file `is_given` already quantized, no layer is to blame, and noise shows nothing."""
    candidate, signature, data = quantized.candidate, evaluator.signature, stream.data
    if is_given and not data.count:
        return Findings(0, "nothing, since no data was given", (), (), None, None, None, (), ())
    score, judged = evaluator.shipped_verdict(candidate), len(data.held_out or data.probes)
    errors, poor = score.errors, is_poor(score.errors)
    losses: tuple[Blame, ...] = ()
    if not is_given:
        noise = estimate_noise(candidate, signature, data.read(data.fit), in_detail=poor)
        losses = blamed(noise, candidate, signature, wide_edges=limits.wide_edges)
    spending = _spending(quantized, evaluator)

    notes = [
        f"The state {name} saturates at {low:g} and {high:g}, which changed no output."
        for name, (low, high) in stream.saturated.items()
    ]
    if poor and not losses and not is_given:
        notes.append("No layer is blamed, since no gradient reaches the outputs.")
    warnings = [
        *diagnostics.calibration_warnings(
            candidate.statistics, data, is_stream=bool(signature.state)
        ),
        *(diagnostics.unsettled_warning(name, data) for name in stream.unsettled),
        *diagnostics.blind_spots(errors),
    ]
    if config.min_metric is None:
        can_choose = candidate.statistics is not None
        warnings += diagnostics.signal_warnings(errors, judged, losses, can_choose=can_choose)
    if spending and spending.edges:
        warnings.append(
            f"{', '.join(spending.edges)} became int16, since int8 was too coarse there, or no "
            "faster. A .tflite or a header has that type, and a float .pte does not change. "
            "--io int8 forbids it."
        )
    return Findings(
        data.count,
        _reference(candidate, signature, data),
        errors,
        losses,
        _trade(quantized),
        _promotion(quantized, spending, evaluator, config),
        spending,
        tuple(warnings),
        tuple(notes),
        None if score.metric is None else MetricFigure(score.metric, config.min_metric),
    )


def place(origin: ir.Origin | None) -> Place:
    if origin is None:
        return Place("copy", "", "")
    return Place(origin.op, origin.module, origin.source)


def blamed(
    noise: Noise, candidate: Candidate, signature: Signature, *, wide_edges: bool = True
) -> tuple[Blame, ...]:
    losses = blame(noise, candidate, signature, wide_edges=wide_edges)
    return tuple(Blame(place(loss.origin), loss.share, loss.advice) for loss in losses)


def _reference(candidate: Candidate, signature: Signature, data: CalibrationSet) -> str:
    original = "the float model" if candidate.statistics else "the quantized program"
    count, played = len(data.held_out or data.probes), len(data.used)
    if not data.count:
        return f"{original}, on the example input"
    if signature.state:
        calls = counted(played, "call")
        calls = calls if count == played else f"the first and the last {count // 2} of {calls}"
        again = ", with the samples repeated until the state settled" * (played > data.count)
        return f"{original}, in a closed loop over {calls}{again}"
    if not candidate.statistics:
        return f"{original}, on {count} of the given samples"
    if data.held_out:
        return f"{original}, on {count} samples held out from the fit"
    return f"{original}, on {counted(count, 'calibration sample')}, too few to hold any out"


def _trade(quantized: Quantized) -> WeightTrade | None:
    if not (levels := quantized.candidate.levels):
        return None
    bits = tuple((place(call.origin), round(math.log2(2 * n + 1), 1)) for call, n in levels.items())
    # Beside int16, the same weights are a larger share of the error than was allowed beside int8.
    allowed = quantized.allowance_db if quantized.loss_db <= quantized.allowance_db else 0
    return WeightTrade(round(allowed, 2), quantized.loss_db, bits)


def _spending(quantized: Quantized, evaluator: IntegerEvaluator) -> Spending | None:
    candidate, narrow = quantized.candidate, quantized.int8
    wide = [call for call in candidate.dtypes if call not in narrow.dtypes]
    if not wide and not candidate.split:
        return None
    signature, before = evaluator.signature, evaluator.tuned(narrow)
    edges = tuple(
        spec.name
        for call, spec in candidate.model.edges(signature)
        if spec in (*signature.arguments, *signature.results)
        and len({q.dtype for x in (candidate, narrow) if (q := x.storage.entering(call))}) > 1
    )
    places, split = (
        tuple(dict.fromkeys(place(x.origin) for x in each)) for each in (wide, candidate.split)
    )
    return Spending(places, split, edges, int(before.cycles), int(before.sram))


def _promotion(
    quantized: Quantized,
    spending: Spending | None,
    evaluator: IntegerEvaluator,
    config: QuantConfig,
) -> Promotion | None:
    if config.min_sqnr is None:
        return None
    reached = evaluator.verdict(quantized.candidate).lowest
    after = int(evaluator.tuned(quantized.candidate).cycles)
    places, before = (spending.places, spending.int8_cycles) if spending else ((), after)
    return Promotion(config.min_sqnr, reached, places, before, after)
