"""Fits a plan to its memory limit, verifies it, packages it and compares it with Vela's file."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ethosc.errors import CompileError
from ethosc.export.artifact import Artifact
from ethosc.export.files import Files
from ethosc.formats import tflite_reader
from ethosc.formats.tflite_graphs import Graphs
from ethosc.graph.model import Call
from ethosc.importers import Source
from ethosc.messages import Notes
from ethosc.pipeline import diagnostics, memory
from ethosc.pipeline.baseline import ARENA_ALLOWANCE, Baseline
from ethosc.pipeline.memory import Memory
from ethosc.pipeline.options import Options
from ethosc.pipeline.packaging import package
from ethosc.pipeline.regions import CompiledRegion, Plan, prepared
from ethosc.pipeline.verify import region_inputs, verify
from ethosc.report import Report
from ethosc.stream import time_stream
from ethosc.target.runtimes import Runtime
from ethosc.tune import Tuner


@dataclass(frozen=True)
class Shipment:
    plan: Plan
    files: Files
    memory: Memory
    copy_cycles: tuple[int, int] = (0, 0)
    """Cycles for the copies that a .tflite adds to keep state: the estimate and the corrected one.
    """
    stand_in: Baseline | None = None
    """Vela's file, if it takes the place of ethosc's .tflite."""
    advantages: tuple[str, ...] = ()
    """The ways in which `stand_in` is better than ethosc's file."""

    @property
    def cycles(self) -> tuple[int, int]:
        compiled = [region.compiled for region in self.plan.regions]
        return (
            sum(x.cycles for x in compiled) + self.copy_cycles[0],
            sum(x.corrected_cycles for x in compiled) + self.copy_cycles[1],
        )

    def artifact(self, report: Report, sample: Sequence[np.ndarray], options: Options) -> Artifact:
        is_in_sram = options.counts_arena and not options.target.dedicated_sram
        budget = options.goal.sram_budget if is_in_sram else None
        velas = self.stand_in.file.content if self.stand_in else None
        return Artifact(self.files, report, sample, budget, velas)


def ship(
    plan: Plan,
    source: Source,
    baseline: Baseline | None,
    tuner: Tuner,
    options: Options,
    first: Sequence[Tensor],
    is_start: bool,
    notes: Notes,
) -> Shipment:
    """Makes the files to ship. `first` holds the inputs of the first sample.

    With `is_start`, that sample also gives the initial value of any state that the caller holds.
    """
    test_inputs = region_inputs(plan, plan.signature.fed_back(first, None))

    def packaged(plan: Plan) -> Shipment:
        program = package(plan, options.target, test_inputs, first if is_start else None)
        files = Files(program, source.original)
        return Shipment(plan, files, memory.measure(files, options))

    shipment = packaged(plan)
    if baseline and not _is_comparable(baseline, shipment.files):
        baseline = None
    while (excess := _excess(shipment.memory, baseline, options)) > 0:
        smaller = packaged(_retuned(shipment.plan, tuner, excess))
        if _excess(smaller.memory, baseline, options) >= excess:
            break
        shipment = smaller
    if options.verify:
        checked = verify(shipment.plan, test_inputs, tuner, options.progress, notes)
        shipment = shipment if checked.steps == shipment.plan.steps else packaged(checked)
    if shipment.memory.runtime is Runtime.TFLITE_MICRO and plan.regions:
        shipment = replace(shipment, copy_cycles=_copy_cycles(shipment.files, options))
    if baseline:
        ours = Graphs(shipment.files.tflite)
        advantages = tuple(baseline.advantages(ours, shipment.memory, shipment.cycles, options))
        if advantages and baseline.is_exact(source, source.example_or_noise()):
            return replace(shipment, stand_in=baseline, advantages=advantages)
    diagnostics.require_on_npu(shipment.plan, options)
    diagnostics.require_fits(shipment.plan, shipment.memory, options)
    return shipment


def _is_comparable(baseline: Baseline, files: Files) -> bool:
    try:
        return baseline.stands_for(Graphs(files.tflite))
    except CompileError:
        return False


def _excess(needed: Memory, baseline: Baseline | None, options: Options) -> float:
    """The bytes by which `needed` exceeds its limit.

    If the user gave an SRAM budget, that is the only limit. Otherwise the limits are the board's
    SRAM and the arena of Vela's file.
    """
    if budget := options.goal.sram_budget:
        return needed.sram - budget
    over_board = needed.sram - (options.target.sram_size or math.inf)
    if not baseline:
        return over_board
    return max(over_board, needed.arena - baseline.memory.arena - ARENA_ALLOWANCE)


def _retuned(plan: Plan, tuner: Tuner, excess: float) -> Plan:
    """Tunes the largest regions again, aiming to lower the peak SRAM by `excess` bytes."""
    limit = max((region.compiled.sram for region in plan.regions), default=0) - int(excess)
    tuner = copy.copy(tuner)
    tuner.goal = replace(tuner.goal, sram_limit=max(limit, 1))

    def tuned(region: CompiledRegion) -> CompiledRegion:
        if region.compiled.sram <= limit:
            return region
        trial = tuner.tune(prepared(region.region.graph))
        return replace(region, trial=trial) if trial.kept == region.trial.kept else region

    return replace(plan, steps=tuple(x if isinstance(x, Call) else tuned(x) for x in plan.steps))


def _copy_cycles(files: Files, options: Options) -> tuple[int, int]:
    calls = tflite_reader.read(files.tflite).npu_calls
    written = [call.payload.commands for call in calls if not call.is_initial]
    compiled = [delegate.payload.commands for delegate in files.program.regions]
    if written == compiled:
        return 0, 0
    after, before = ([time_stream(x, options.target) for x in side] for side in (written, compiled))
    return (
        max(sum(x.cycles for x in after) - sum(x.cycles for x in before), 0),
        max(sum(x.corrected_cycles for x in after) - sum(x.corrected_cycles for x in before), 0),
    )
