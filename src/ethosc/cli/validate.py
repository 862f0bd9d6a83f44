"""`ethosc validate`: a compiled file against the float model, with thresholds for CI."""

from pathlib import Path
from typing import Annotated

import typer

import ethosc
from ethosc.cli import terminal
from ethosc.cli.arguments import (
    InputShape,
    InputValue,
    Json,
    Mean,
    ModelArgument,
    Std,
    example_inputs,
    finite,
    numbers,
)
from ethosc.errors import CompileError, InputError
from ethosc.report import Validation


def validate(
    model: ModelArgument,
    compiled: Annotated[
        Path, typer.Argument(metavar="OUT", help="The .pte or .tflite compiled from MODEL.")
    ],
    data: Annotated[
        Path,
        typer.Option(
            "--data", metavar="DATA", help="Inputs: a .npy, .npz, .pt, .wav, .csv, image or folder."
        ),
    ],
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A .npy, .csv or .txt with each sample's class, or each file's."
        ),
    ] = None,
    mean: Mean = None,
    std: Std = None,
    input_shape: InputShape = None,
    input_value: InputValue = None,
    min_sqnr: Annotated[
        float | None,
        typer.Option(
            metavar="DB", callback=finite, help="Fail if any output, or part of one, is below this."
        ),
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            min=0,
            max=1,
            callback=finite,
            help="Fail if any output's top-1 agreement is below this.",
        ),
    ] = None,
    stream: Annotated[
        bool, typer.Option("--stream", help="Feed each --state output back to its input.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure a compiled model against the model that it came from."""
    means, stds = numbers("--mean", mean), numbers("--std", std)
    with terminal.working() as progress:
        validation = ethosc.validate(
            model,
            compiled,
            data,
            labels=labels,
            mean=means,
            std=stds,
            example_inputs=example_inputs(model, input_shape, input_value),
            stream=stream,
            progress=progress,
        )
    if as_json:
        terminal.show_json(validation.to_dict())
    else:
        terminal.show(str(validation))
    require_thresholds(validation, min_sqnr, min_agreement)


def require_thresholds(
    validation: Validation, min_sqnr: float | None, min_agreement: float | None
) -> None:
    """A threshold that applies to no output is refused, since it could never fail."""
    agreements = (error.agreement for error in validation.errors if error.agreement is not None)
    misses = []
    for flag, threshold, figure, worst in (
        ("--min-sqnr", min_sqnr, "SQNR", validation.worst_sqnr_db),
        ("--min-agreement", min_agreement, "agreement", min(agreements, default=None)),
    ):
        if threshold is None:
            continue
        if worst is None:
            raise InputError(f"{flag} does not apply: no output of this model has an {figure}")
        if worst < threshold:
            misses.append(f"the lowest {figure}, {worst:.4g}, is below {flag} {threshold:g}")
    if misses:
        raise CompileError("; ".join(misses))
