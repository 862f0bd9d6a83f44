"""What quantizing showed: the errors, who is to blame, and what was traded or spent."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ethosc import ir
from ethosc.graph.signature import Signature
from ethosc.graph.weights import MAX_LEVEL
from ethosc.metrics import OutputError, figures, is_poor
from ethosc.pipeline import diagnostics
from ethosc.pipeline.evaluator import Examples, IntegerEvaluator
from ethosc.quantize.blame import blame
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.post_training import Quantized
from ethosc.quantize.samples import CalibrationSet, Samples
from ethosc.quantize.sensitivity import PASSES, estimate_noise
from ethosc.report.data import Blame, Place, Promotion, Spending, WeightTrade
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


def findings(
    quantized: Quantized,
    data: CalibrationSet,
    judged: Examples,
    evaluator: IntegerEvaluator,
    config: QuantConfig,
    *,
    is_given: bool,
) -> Findings:
    """If the file `is_given` already quantized, no layer is to blame, and noise shows nothing."""
    candidate, signature = quantized.candidate, evaluator.signature
    if is_given and not data.count:
        return Findings(0, "nothing, since no data was given", (), (), None, None, None, (), ())
    errors = evaluator.shipped_errors(candidate, judged)
    # Only a poor output needs the slower estimate, by how it varies.
    poor = is_poor(errors)
    losses = (
        ()
        if is_given
        else blamed(candidate, signature, data.fit, centred=poor, passes=PASSES if poor else 2)
    )
    spending, notes = _spending(quantized, evaluator), []
    if spending and spending.edges:
        notes.append(
            f"{', '.join(spending.edges)} became int16, since int8 lost too much there. A .tflite "
            "or a header has that type, and a float .pte does not change. --io int8 forbids it."
        )
    if poor and not losses and not is_given:
        notes.append("No layer is blamed, since no gradient reaches the outputs.")
    warnings = (
        *diagnostics.calibration_warnings(candidate.statistics, data),
        *diagnostics.signal_warnings(errors, len(judged.inputs), losses),
    )
    return Findings(
        data.count,
        _reference(candidate, signature, data, len(judged.inputs)),
        tuple(errors),
        losses,
        _trade(quantized),
        _promotion(quantized, spending, evaluator, config),
        spending,
        warnings,
        tuple(notes),
    )


def place(origin: ir.Origin | None) -> Place:
    if origin is None:
        return Place("copy", "", "")
    return Place(origin.op, origin.module, origin.source)


def blamed(
    candidate: Candidate,
    signature: Signature,
    samples: Samples,
    *,
    centred: bool = False,
    passes: int = PASSES,
) -> tuple[Blame, ...]:
    noise = estimate_noise(
        candidate.model, candidate.quants, samples, centred=centred, passes=passes
    )
    losses = blame(noise, candidate, signature)
    return tuple(Blame(place(loss.origin), loss.share, loss.advice) for loss in losses)


def _reference(candidate: Candidate, signature: Signature, data: CalibrationSet, count: int) -> str:
    original = "the float model" if candidate.statistics else "the quantized program"
    if not data.count:
        return f"{original}, on the example input"
    if signature.state:
        return f"{original}, in a closed loop over the first {counted(count, 'sample')}"
    if not candidate.statistics:
        return f"{original}, on {count} of the given samples"
    if data.held_out:
        return f"{original}, on {count} samples held out from the fit"
    return f"{original}, on {counted(count, 'calibration sample')}, too few to hold any out"


def _trade(quantized: Quantized) -> WeightTrade | None:
    if (trade := quantized.candidate.trade) is None:
        return None
    coarser = ((call, n) for call, n in trade.levels.items() if n < MAX_LEVEL)
    bits = tuple((place(call.origin), round(math.log2(2 * n + 1), 1)) for call, n in coarser)
    return WeightTrade(round(trade.allowed_db, 2), trade.loss_db, bits)


def _spending(quantized: Quantized, evaluator: IntegerEvaluator) -> Spending | None:
    candidate, narrow = quantized.candidate, quantized.narrow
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
    reached = float(figures(evaluator.errors(quantized.candidate)).min())
    after = int(evaluator.tuned(quantized.candidate).cycles)
    places, before = (spending.places, spending.int8_cycles) if spending else ((), after)
    return Promotion(config.min_sqnr, reached, places, before, after)
