"""`ethosc.compile`: a model and its data in, a checked program out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ethosc import torch_private
from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.importers import import_model
from ethosc.pipeline import diagnostics
from ethosc.pipeline.feeding import samples_for
from ethosc.pipeline.options import (
    PRECISIONS,
    Options,
    Progress,
    byte_count,
    choice,
    named_ranges,
    number,
)
from ethosc.pipeline.result import Result
from ethosc.pipeline.stages import build
from ethosc.quantize.config import QuantConfig
from ethosc.target import resolve
from ethosc.tune import Goal

_IS_NHWC = {"model": False, "nchw": False, "nhwc": True}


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
    weight_loss: float | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    input_layout: str = "model",
    output_layout: str = "model",
    pixels: bool = False,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    state: Mapping[str | int, str | int] | None = None,
    require_npu: bool = False,
    runtime_weights: bool = False,
    verify: bool = True,
    progress: Progress | None = None,
) -> Result:
    """Compiles a float or PT2E-quantized model. docs/api.md describes every argument.

    Raises `ethosc.Error` if the input is bad, or the model cannot meet what was asked.
    """
    by_module = dict(precision) if isinstance(precision, Mapping) else {"": precision}
    if not all(isinstance(key, str | type) for key in by_module):
        raise InputError("precision's keys must be module paths, class names or classes")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function of (stage, done, total), not {progress!r}")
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
        ),
        nhwc=choice("input_layout", input_layout, _IS_NHWC),
        nhwc_outputs=choice("output_layout", output_layout, _IS_NHWC),
        pixels=(_numbers(mean, 0.0), _numbers(std, 1.0)) if pixels else None,
        state=state or {},
        require_npu=require_npu,
        verify=verify,
        progress=progress or Options.progress,
    )
    if (mean is not None or std is not None) and calibration is None and not pixels:
        raise InputError("mean and std are for calibration images or pixels, and there are none")
    if pixels and mean is None and std is None:
        mean = 0.0
    notes: list[str] = []
    data = SampleReader(calibration, notes, mean=mean, std=std)
    source = import_model(model, example_inputs, data, notes)
    samples = (sample.inputs for sample in samples_for(source, data, options.state))
    artifact = build(source, samples, options, notes).artifact
    diagnostics.warn(artifact.report, stacklevel=3)
    return Result(artifact)


def _numbers(values: float | Sequence[float] | None, default: float) -> tuple[float, ...]:
    try:
        return tuple(np.ravel(default if values is None else values).astype(float).tolist())
    except (TypeError, ValueError):
        raise InputError(f"mean and std must be numbers, not {values!r}") from None
