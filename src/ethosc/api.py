"""`ethosc.compile`: a model and its data in, a checked program out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ethosc import torch_private
from ethosc.backend.schedule import Schedule
from ethosc.data.pixels import Normalisation
from ethosc.errors import InputError
from ethosc.graph.signature import InputFormat
from ethosc.importers import import_model
from ethosc.messages import Notes
from ethosc.metrics import Metric
from ethosc.pipeline import diagnostics
from ethosc.pipeline.feeding import prepared, reader_for
from ethosc.pipeline.options import (
    PRECISIONS,
    Options,
    Progress,
    choice,
    named_ranges,
    number,
)
from ethosc.pipeline.result import Result
from ethosc.pipeline.stages import build
from ethosc.pipeline.units import byte_count, seconds
from ethosc.quantize.config import QuantConfig
from ethosc.target import resolve
from ethosc.target.runtimes import Runtime
from ethosc.tune import Goal

_RUNTIMES = {str(runtime): runtime for runtime in Runtime}
_LAYOUTS = {name: name for name in ("model", "nchw", "nhwc")}
_RESIZES = {name: name for name in ("crop", "letterbox", "stretch")}
_PIXEL_TYPES = {name: name for name in ("uint8", "int8")}
_MAX_SAMPLE_RATE = 1_000_000


@torch_private.without_autocast()
def compile(
    model: Any,
    calibration: Any = None,
    target: str | None = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    config: str | os.PathLike[str] | None = None,
    io: str = "float",
    *,
    board: str | None = None,
    example_inputs: Any = None,
    optimise: str = "performance",
    sram_budget: int | str | None = None,
    precision: str | Mapping[str | type, str] = "auto",
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
    time_budget: float | str | None = None,
    weight_loss: float | None = None,
    exact: bool = True,
    ranges: Mapping[str, Sequence[float]] | None = None,
    input_layout: str = "model",
    output_layout: str = "model",
    split_outputs: bool = False,
    end_at: str | Sequence[str] | None = None,
    pixels: bool | str = False,
    bgr: bool = False,
    resize: str | None = None,
    sample_rate: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    state: Mapping[str | int, str | int] | None = None,
    runtime: str | Sequence[str] | None = None,
    require_npu: bool = False,
    reschedule: bool = True,
    runtime_weights: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Compiles a PyTorch, .tflite or ONNX model. docs/api.md describes every argument.

    Raises `ethosc.Error` if the input is bad, or the model cannot meet what was asked.
    """
    by_module = dict(precision) if isinstance(precision, Mapping) else {"": precision}
    if not all(isinstance(key, str | type) for key in by_module):
        raise InputError("precision's keys must be module paths, class names or classes")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (stage, done, total), not {progress!r}")
    if (metric is not None or min_metric is not None) and not callable(metric):
        raise InputError(f"metric must be a function of (wanted, got), not {metric!r}")
    if state is not None and not isinstance(state, Mapping):
        raise InputError(f"state must map inputs to outputs, such as {{'h': 1}}, not {state!r}")
    options = Options(
        replace(
            resolve(target, system_config, memory_mode, config, board),
            runtime_weights=bool(runtime_weights),
        ),
        Goal(
            choice("optimise", optimise, {"performance": False, "size": True}),
            byte_count("the SRAM budget", sram_budget),
        ),
        Schedule(reschedule=bool(reschedule)),
        io=choice("io", io, {"float": None, **PRECISIONS}),
        quant=QuantConfig(
            choice("precision", by_module.pop("", "auto"), {"auto": None, **PRECISIONS}),
            {
                key: choice("a module's precision", value, {**PRECISIONS, "float": None})
                for key, value in by_module.items()
            },
            number("min_sqnr", min_sqnr),
            number("weight_loss", weight_loss, least=0),
            ranges=named_ranges(ranges),
            time_budget=seconds("time_budget", time_budget),
            metric=metric,
            min_metric=number("min_metric", min_metric),
        ),
        input_format=_input_format(input_layout, pixels, bgr, resize, sample_rate, mean, std),
        output_layout=choice("output_layout", output_layout, _LAYOUTS),
        split_outputs=bool(split_outputs),
        state=state or {},
        runtimes=tuple(choice("runtime", x, _RUNTIMES) for x in _names("runtime", runtime)),
        require_npu=require_npu,
        verify=verify,
        progress=progress or Options.progress,
    )
    if (mean is not None or std is not None) and calibration is None and not pixels:
        raise InputError("mean and std apply to calibration data or pixels; neither was given")
    notes: Notes = []
    data = reader_for(calibration, options.input_format, notes)
    # weight_loss changes the weights, so the outputs cannot match the original bit for bit.
    exact = exact and not options.quant.weight_loss
    source = import_model(model, example_inputs, data, notes, _names("end_at", end_at), exact)
    with prepared(source, data, options, notes) as (source, samples, options):
        artifact = build(source, samples, options, notes).artifact
    diagnostics.warn(artifact.report, stacklevel=3)
    return Result(artifact)


def _input_format(
    layout: str, pixels: bool | str, bgr: bool, resize: str | None, rate: Any, mean: Any, std: Any
) -> InputFormat:
    if rate is not None and (isinstance(rate, bool) or rate not in range(1, _MAX_SAMPLE_RATE + 1)):
        raise InputError(f"sample_rate must be a whole number of Hz, such as 16000, not {rate!r}")
    given = Normalisation.of(0 if pixels and mean is None else mean, std)
    figures = (given.mean, given.std) if given else None
    return InputFormat(
        choice("input_layout", layout, _LAYOUTS),
        figures if pixels else None,
        choice("pixels", pixels, _PIXEL_TYPES) if isinstance(pixels, str) else "uint8",
        bool(bgr),
        None if resize is None else choice("resize", resize, _RESIZES),
        None if rate is None else int(rate),
        None if pixels else figures,
    )


def _names(argument: str, names: Any) -> Sequence[str]:
    names = [names] if isinstance(names, str) else names or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} must be a list of names, not {names!r}")
    return names
