"""The way through: adapt, quantize, compile regions, verify, package."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ethosc.backend.vela import Vela
from ethosc.errors import InputError
from ethosc.export.artifact import Artifact
from ethosc.graph.camera import as_camera_gives, take_images
from ethosc.graph.fold import fold
from ethosc.graph.model import Model
from ethosc.graph.signature import Signature
from ethosc.importers import Source
from ethosc.pipeline import diagnostics, reporting
from ethosc.pipeline.evaluator import MAX_SAMPLES, IntegerEvaluator
from ethosc.pipeline.options import Options
from ethosc.pipeline.packaging import package
from ethosc.pipeline.regions import Plan, compile_regions
from ethosc.pipeline.verify import region_inputs, verify
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.post_training import QuantConfig, quantize, trade_weights
from ethosc.quantize.precision import unmatched
from ethosc.report import Report
from ethosc.tune import Tuner

# So many samples are held in memory to measure choices on. The rest only stream past.
KEPT_SAMPLES = 32
DEFAULT_WEIGHT_LOSS_DB = 0.5


@dataclass(frozen=True)
class Build:
    """The artifact, with the graphs that it was made from."""

    artifact: Artifact
    candidate: Candidate
    plan: Plan

    @property
    def report(self) -> Report:
        return self.artifact.report


@torch.no_grad()
def build(
    source: Source, samples: Iterable[Sequence[Tensor]], options: Options, notes: list[str]
) -> Build:
    with Vela(options.target) as vela:
        trials = itertools.count(1)
        tuner = Tuner(
            vela, options.goal, options.schedule,
            lambda: options.progress("Tuning", next(trials), None),
        )  # fmt: skip
        model, signature = adapt(source, options)
        calibrate = options.calibrate and not source.model.is_quantized
        _check_config(source.model, options, calibrate)
        stream = _counted(samples, options)
        given = list(itertools.islice(stream, KEPT_SAMPLES))
        originals = given or [source.example_or_noise()]
        source.verify(originals[0])
        kept = [as_camera_gives(x, signature) for x in originals]
        references = list(map(source.reference(), originals[:MAX_SAMPLES]))
        evaluator = IntegerEvaluator(kept[:MAX_SAMPLES], references, signature, tuner)
        if calibrate:
            loss = DEFAULT_WEIGHT_LOSS_DB if options.weight_loss is None else options.weight_loss
            config = QuantConfig(
                options.precision, options.by_module, options.io, options.min_sqnr, loss
            )
            rest = (as_camera_gives(x, signature) for x in stream)
            quantized = quantize(model, kept, rest, config, evaluator)
            candidate = quantized.candidate
            findings = reporting.of_calibration(
                quantized, kept, evaluator, config, has_data=bool(given)
            )
        else:
            candidate = Candidate(model, {call: call.quant for call in model.calls if call.quant})
            trade = trade_weights(
                candidate, candidate, kept, evaluator, options.weight_loss or 0, -np.inf
            )
            findings = reporting.of_quantized_program(candidate, kept, trade, options, len(given))
            candidate = trade.candidate if trade else candidate
        plan = compile_regions(candidate.storage, signature, tuner, options.require_npu)
        diagnostics.require_budget(plan, options.goal)
        test_inputs = region_inputs(plan, kept[0])
        if options.verify:
            plan = verify(plan, test_inputs, tuner, options.progress, notes)
        errors = evaluator.measure(plan, evaluator.outputs(candidate, plan), range(len(references)))
    program = package(plan, options.target, test_inputs)
    report = reporting.report(plan, program.regions, options, findings, errors, notes)
    return Build(Artifact(program, report), candidate, plan)


def adapt(source: Source, options: Options) -> tuple[Model, Signature]:
    """The float model as it is to be called, with its constants folded."""
    signature = source.signature.with_state(options.state)
    signature = signature.with_camera(options.nhwc, options.pixels).with_integers(options.io)
    return fold(take_images(source.model, signature)), signature


def _counted(samples: Iterable[Sequence[Tensor]], options: Options) -> Iterator[Sequence[Tensor]]:
    for count, inputs in enumerate(samples, 1):
        options.progress("Calibrating", count, None)
        yield inputs


def _check_config(model: Model, options: Options, calibrate: bool) -> None:
    if missing := unmatched(options.by_module, model.calls):
        raise InputError(f"the model has no module named, or of the type, {', '.join(missing)}")
    asked = options.min_sqnr is not None or options.by_module or options.precision.bits > 8
    if asked and not calibrate:
        raise InputError(
            "the model is already quantized, so its precision cannot be chosen here; "
            "give the float model, or choose it in the quantizer"
        )
