"""Draws calibration data from the user's samples, and runs the original for reference outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ethosc.data.spool import Spool
from ethosc.graph.camera import as_camera_gives
from ethosc.graph.model import Model
from ethosc.graph.saturation import Ranges, Saturation, clamped, ranges_of
from ethosc.graph.signature import Signature
from ethosc.graph.structure import Structure
from ethosc.importers import Source
from ethosc.pipeline.evaluator import Examples
from ethosc.quantize.calibration.samples import (
    MAX_FIT,
    CalibrationSet,
    Inputs,
    affordable_runs,
    draw,
)
from ethosc.quantize.calibration.streams import Stream, play
from ethosc.quantize.config import QuantConfig
from ethosc.quantize.plan import plan


def draw_samples(
    source: Source,
    model: Model,
    signature: Signature,
    samples: Iterable[Inputs],
    spools: tuple[Spool, Spool],
    config: QuantConfig,
) -> Stream:
    """Splits the samples into those that calibrate and those that measure accuracy.

    `samples` are in the original model's input format, and `model` comes from `stages.adapt`.
    Without samples, the model's example input or noise is used, and the reported count is 0.
    """
    specs = plan(Structure(source.model))
    masks = {i for i, x in enumerate(source.model.inputs) if x in specs and specs[x].margin}
    held = {tie.input for tie in signature.state}
    stated = {i for i, spec in enumerate(signature.inputs) if spec.name in config.ranges}
    # A metric often counts rare things, such as detections, so it gets more samples.
    runs = max(affordable_runs(model), MAX_FIT if config.metric else 0)
    data = draw(samples, spools[0], masks | held | stated, runs)
    if not data.count:
        only = source.signature.fed_back(source.example_or_noise(), None)
        return Stream(replace(data, samples=lambda _: only, fit=[0], probes=[0]), {}, ())
    if not signature.state:
        return Stream(data, {}, ())

    def run(inputs: Inputs) -> list[Any]:
        return model.run(as_camera_gives(inputs, signature))

    bounded = {i for i, x in enumerate(model.inputs) if isinstance(x.group, Saturation)}
    return play(
        run, signature, data, spools[1], runs, settle=config.calibrates(model), stated=bounded
    )


def examples(
    source: Source, model: Model, signature: Signature, data: CalibrationSet, stated: Ranges
) -> tuple[Examples, Examples | None]:
    """The probes and the held-out samples, each with the original model's outputs.

    The original's inputs and outputs are clamped to the ranges that the user has `stated`. If
    ethosc itself chose to saturate a state, the original runs unclamped, and that state's value is
    clamped only for the comparison.
    """
    ranges, positions = ranges_of(model, signature), sorted({*data.probes, *data.held_out})
    inputs = {at: as_camera_gives(data.samples(at), signature) for at in positions}
    reference = _reference(source, model, signature, stated)
    # An original that keeps its own state must run on every sample in order, even unused ones.
    calls = range(positions[-1] + 1) if signature.own_state else positions
    results = ((at, reference(data.samples(at))) for at in calls)
    wanted = {at: clamped(x, signature.results, ranges) for at, x in results if at in inputs}

    def jumps(before: int, at: int) -> dict[int, torch.Tensor]:
        is_gap = signature.own_state and at != before + 1
        left = model.run(inputs[before]) if is_gap else wanted[before]
        given = clamped(inputs[at], signature.inputs, ranges)
        ties = (
            x
            for x in signature.state
            if x.output < len(left) and given[x.input].dtype != torch.bool
        )
        return {tie.input: given[tie.input] - left[tie.output] for tie in ties}

    def at(chosen: Sequence[int]) -> Examples:
        found = Examples([inputs[i] for i in chosen], [wanted[i] for i in chosen])
        if not signature.state:
            return found
        between = {i: jumps(chosen[i - 1], chosen[i]) for i in range(1, len(chosen))}
        return replace(found, steps=chosen, jumps=between)

    return at(data.probes), at(data.held_out) if data.held_out else None


def _reference(
    source: Source, model: Model, signature: Signature, stated: Ranges
) -> Callable[[Inputs], list[Any]]:
    ends = [
        x
        for tie in signature.own_state
        for x in (signature.inputs[tie.input], signature.outputs[tie.output])
    ]
    if any(spec.name in stated for spec in ends):
        # The original's internal state cannot be clamped, so the imported model is the reference.
        return lambda x: model.run(as_camera_gives(x, signature))
    original = source.reference()
    return lambda x: signature.as_given_out(original(clamped(x, signature.arguments, stated)))
