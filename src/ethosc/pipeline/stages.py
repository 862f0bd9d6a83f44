"""The stages of a compile, in order: adapt, draw samples, quantize, tune, verify and package."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from ethosc.backend.products import describe, vela_for
from ethosc.backend.vela import Vela
from ethosc.data.spool import Spool
from ethosc.errors import InputError
from ethosc.export.artifact import Artifact
from ethosc.graph.camera import adapted, as_camera_gives
from ethosc.graph.fold import fold
from ethosc.graph.model import Call, Model
from ethosc.graph.saturation import Ranges, saturate
from ethosc.graph.signature import Signature
from ethosc.importers import Source
from ethosc.messages import Notes
from ethosc.pipeline import diagnostics, memory, reporting
from ethosc.pipeline.baseline import Baseline
from ethosc.pipeline.evaluator import IntegerEvaluator, as_array
from ethosc.pipeline.findings import findings
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import Plan
from ethosc.pipeline.sampling import draw_samples, examples
from ethosc.pipeline.shipping import ship
from ethosc.quantize.calibration.samples import MIN_SAMPLES, Inputs
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.outputs import unknown_calls
from ethosc.quantize.post_training import quantize
from ethosc.quantize.search import Limits
from ethosc.report import Report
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
def build(source: Source, samples: Iterable[Inputs], options: Options, notes: Notes) -> Build:
    # Pixels come with their levels stated, which must not make a float model pass for quantized.
    calibrate = options.quant.calibrates(source.model)
    options = replace(options, quant=replace(options.quant, calibrate=calibrate))
    with vela_for(options.target) as vela, Spool() as given, Spool() as played:
        model, signature = adapt(source, options)
        spools, stated = (given, played), options.quant.ranges
        samples = _counted(samples, options)
        stream = draw_samples(source, model, signature, samples, spools, options.quant)
        source.verify(stream.data.read(stream.data.probes[:MIN_SAMPLES]))
        if stream.saturated:
            quant = replace(options.quant, ranges={**stated, **stream.saturated})
            model, _ = adapt(source, options := replace(options, quant=quant))
        probes, held_out = examples(source, model, signature, stream.data, stated)
        data = stream.data.mapped(lambda inputs: as_camera_gives(inputs, signature))

        reserved = memory.beyond_scratch(signature, options, from_tflite=bool(source.original))
        baseline = Baseline.of(source, options, vela)
        tuner, limits = _tuner(vela, options, reserved, baseline), _limits(options, reserved)
        evaluator = IntegerEvaluator(probes, signature, tuner, held_out, options.quant.metric)
        while True:
            quantized = quantize(model, signature, data, options.quant, evaluator, limits)
            plan = evaluator.plan(quantized.candidate)
            on_cpu = {x: plan.reasons.get(x, "") for x in plan.steps if isinstance(x, Call)}
            if not (revised := source.keeping(on_cpu)):
                break
            source, (model, _) = revised, adapt(revised, options)

        first, is_given = probes.inputs[0], source.original is not None and not calibrate
        is_start = bool(data.count) and not stream.starts_at_zero
        shipment = ship(plan, source, baseline, tuner, options, first, is_start, notes)
        stream = replace(stream, data=data)
        found = findings(quantized, stream, evaluator, options.quant, limits, is_given=is_given)
    plan = shipment.plan
    if options.target.runtime_weights:
        notes.append(describe(options.target, [region.compiled for region in plan.regions]))
    report = reporting.report(shipment, options, found, notes)
    diagnostics.require_time(report, options)
    sample = [as_array(x).copy() for x in first[: len(signature.arguments)]]
    return Build(shipment.artifact(report, sample, options), quantized.candidate, plan)


def adapt(source: Source, options: Options) -> tuple[Model, Signature]:
    """The float model as it is to be called, with its constants folded."""
    options.quant.require_applies(source.model)
    signature = source.signature.with_state(options.state).with_integers(options.io)
    model = options.quant.with_float_modules(source.model)
    model, signature = adapted(model, signature, options.input_format, options.output_layout)
    model = fold(model)
    if options.quant.calibrates(model):
        _require_known_edges(model, signature, options.quant.ranges)
    return saturate(model, signature, options.quant.ranges), signature


def _require_known_edges(model: Model, signature: Signature, ranges: Ranges) -> None:
    """What follows an operator that cannot be run has no values to calibrate on."""
    unknown = unknown_calls(model)
    for call, spec in model.edges(signature):
        if call in unknown and (spec.integer or spec.name in ranges):
            raise InputError(
                f"{spec.name} depends on an operator that cannot be run here, so it cannot be "
                "quantized. Leave it in float, or end the model before that operator"
            )


def _counted(samples: Iterable[Inputs], options: Options) -> Iterator[Inputs]:
    for count, inputs in enumerate(samples, 1):
        options.progress("Calibrating", count, None)
        yield inputs


def _tuner(vela: Vela, options: Options, reserved: int, baseline: Baseline | None) -> Tuner:
    trials, goal = itertools.count(1), memory.npu_goal(options.goal, reserved)
    if baseline:
        # The tuner gives up some cycles to save SRAM, but it must not fall behind Vela's file.
        goal = replace(goal, cycle_limits=(baseline.file.cycles, baseline.file.corrected_cycles))
    if seconds := options.quant.time_budget:
        # SRAM is spent to meet a time budget before any accuracy is.
        goal = replace(goal, cycle_limits=(int(seconds * options.target.clock_hz), sys.maxsize))
    return Tuner(
        vela,
        goal,
        options.schedule,
        lambda: options.progress("Tuning", next(trials), None),
    )


def _limits(options: Options, reserved: int) -> Limits:
    """When SRAM comes first, none is spent on precision."""
    target, firmware = options.target, options.target.firmware
    sizes = options.goal.sram_budget or target.sram_size, firmware.arena_size if firmware else None
    sram = 0 if options.goal.smallest else min(filter(None, sizes), default=math.inf) - reserved
    return Limits(
        target.clock_hz, sram, not (firmware and firmware.types) or "int16" in firmware.types
    )
