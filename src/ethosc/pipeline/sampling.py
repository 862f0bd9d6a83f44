"""From the user's samples to what the quantizer fits to, and to the original's results for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ethosc.data.spool import Spool
from ethosc.graph.camera import as_camera_gives
from ethosc.graph.model import Model
from ethosc.graph.saturation import Ranges, clamped, ranges_of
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
    """The samples are as the original takes them. `model` is what `stages.adapt` made of it.

    Without samples, the model's example stands in, and the count is 0.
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

    return play(run, signature, data, spools[1], runs, settle=config.calibrates(model))


def examples(
    source: Source, model: Model, signature: Signature, data: CalibrationSet, stated: Ranges
) -> tuple[Examples, Examples | None]:
    """The probes and the held-out samples.

    The original saturates at the ranges that the user has `stated`. Where ethosc has saturated a
    state, the original goes on as it is, and only that state is compared within its range.
    """
    ranges, positions = ranges_of(model, signature), sorted({*data.probes, *data.held_out})
    inputs = {at: as_camera_gives(data.samples(at), signature) for at in positions}
    reference = _reference(source, model, signature, stated)
    # The original keeps its own state, so it must be taken through every call.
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
        # Nothing can saturate the original's own state, so ethosc's reading of it stands in.
        return lambda x: model.run(as_camera_gives(x, signature))
    original = source.reference()
    return lambda x: signature.as_given_out(original(clamped(x, signature.arguments, stated)))
