"""The way through: adapt, draw samples, quantize, compile regions, verify, package."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from ethosc.backend.vela import Vela
from ethosc.data.spool import Spool
from ethosc.export.artifact import Artifact
from ethosc.graph.camera import adapted, as_camera_gives
from ethosc.graph.fold import fold
from ethosc.graph.model import Call, Model
from ethosc.graph.saturation import Ranges, clamped, ranges_of, saturate
from ethosc.graph.signature import Signature
from ethosc.graph.structure import Structure
from ethosc.importers import Source
from ethosc.pipeline import memory, reporting
from ethosc.pipeline.evaluator import Examples, IntegerEvaluator, as_array
from ethosc.pipeline.findings import findings
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import Plan
from ethosc.pipeline.shipping import ship
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.plan import plan as plan_ranges
from ethosc.quantize.post_training import quantize
from ethosc.quantize.samples import CalibrationSet, Inputs, Samples, draw
from ethosc.report import Report
from ethosc.runtime_weights import describe, vela_for
from ethosc.tune import Tuner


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
def build(source: Source, samples: Iterable[Inputs], options: Options, notes: list[str]) -> Build:
    # Pixels come with their levels stated, which must not make a float model pass for quantized.
    calibrate = options.quant.calibrates(source.model)
    options = replace(options, quant=replace(options.quant, calibrate=calibrate))
    with vela_for(options.target) as vela, Spool() as spool:
        model, signature = adapt(source, options)
        originals = draw_samples(source, signature, samples, spool, options)
        data = originals.mapped(lambda inputs: as_camera_gives(inputs, signature))
        ranges = ranges_of(model, signature)
        probes = examples(source, signature, originals.probes, ranges)
        reserved = memory.beyond_scratch(signature, options, from_tflite=bool(source.original))
        evaluator = IntegerEvaluator(probes, signature, _tuner(vela, options, reserved))
        while True:
            quantized = quantize(
                model, signature, data, options.quant, evaluator, _sram_limit(options, reserved)
            )
            plan = evaluator.plan(quantized.candidate)
            on_cpu = {x: plan.reasons.get(x, "") for x in plan.steps if isinstance(x, Call)}
            if not (revised := source.keeping(on_cpu)):
                break
            source, (model, _) = revised, adapt(revised, options)

        shipment = ship(
            plan, source, evaluator.tuner, options, data.probes[0], bool(data.count), notes
        )
        plan = shipment.plan
        judged = (
            examples(source, signature, originals.held_out, ranges) if data.held_out else probes
        )
        is_given = source.original is not None and not calibrate
        found = findings(quantized, data, judged, evaluator, options.quant, is_given=is_given)
    if options.target.runtime_weights:
        notes.append(describe(options.target, [region.compiled for region in plan.regions]))
    report = reporting.report(shipment, options, found, notes)
    sample = [as_array(x).copy() for x in data.probes[0][: len(signature.arguments)]]
    return Build(shipment.artifact(report, sample, options), quantized.candidate, plan)


def adapt(source: Source, options: Options) -> tuple[Model, Signature]:
    """The float model as it is to be called, with its constants folded."""
    options.quant.require_applies(source.model)
    signature = source.signature.with_state(options.state).with_integers(options.io)
    model = options.quant.with_float_modules(source.model)
    model, signature = adapted(model, signature, options.input_format, options.output_layout)
    return saturate(fold(model), signature, options.quant.ranges), signature


def draw_samples(
    source: Source, signature: Signature, samples: Iterable[Inputs], spool: Spool, options: Options
) -> CalibrationSet:
    """Without samples, the model's example stands in, and the count is 0."""
    specs = plan_ranges(Structure(source.model))
    masks = [
        i for i, call in enumerate(source.model.inputs) if call in specs and specs[call].margin
    ]
    played = replace(source, signature=source.signature.with_state(options.state)).played(
        _counted(samples, options)
    )
    data = draw(played, spool, source.model, masks, stream=bool(signature.state))
    if not data.count:
        only = [source.signature.fed_back(source.example_or_noise(), None)]
        data = CalibrationSet(only, only, [], data.rest, 0)
    source.verify(data.probes)
    return data


def examples(source: Source, signature: Signature, samples: Samples, ranges: Ranges) -> Examples:
    reference = source.reference()
    results = [reference(clamped(inputs, signature.arguments, ranges)) for inputs in samples]
    given = [as_camera_gives(inputs, signature) for inputs in samples]
    return Examples(
        given, [clamped(signature.as_given_out(x), signature.results, ranges) for x in results]
    )


def _counted(samples: Iterable[Inputs], options: Options) -> Iterator[Inputs]:
    for count, inputs in enumerate(samples, 1):
        options.progress("Calibrating", count, None)
        yield inputs


def _tuner(vela: Vela, options: Options, reserved: int) -> Tuner:
    trials = itertools.count(1)
    return Tuner(
        vela,
        memory.npu_goal(options.goal, reserved),
        options.schedule,
        lambda: options.progress("Tuning", next(trials), None),
    )


def _sram_limit(options: Options, reserved: int) -> float:
    """When SRAM comes first, none is spent on precision."""
    limit = options.goal.sram_budget or options.target.sram_size or math.inf
    return 0 if options.goal.smallest else limit - reserved
