"""`ethosc validate`: compares a compiled file with the float model, with thresholds for CI."""

import contextlib
import dataclasses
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
from ethosc.cli.paths import model_file, require_existing
from ethosc.errors import CompileError, InputError
from ethosc.report import Validation
from ethosc.report.plain import plain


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
            metavar="FILE", help="A .npy, .csv or .txt with the class of each sample or file."
        ),
    ] = None,
    mean: Mean = None,
    std: Std = None,
    input_shape: InputShape = None,
    input_value: InputValue = None,
    min_sqnr: Annotated[
        float | None,
        typer.Option(
            metavar="DB",
            callback=finite,
            help="Fail if the SQNR of any output, or of a part of one, is below this.",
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
    port: Annotated[
        str | None,
        typer.Option(
            "--port",
            metavar="PORT",
            help="Run on a board with the firmware of 'ethosc project': a serial port such as "
            "/dev/ttyACM0, or socket://HOST:PORT.",
        ),
    ] = None,
    baud: Annotated[
        int, typer.Option(metavar="RATE", min=1, help="The speed of the serial port.")
    ] = 115_200,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0.1,
            max=86_400,
            callback=finite,
            help="Fail if the board is silent, or its NPU is stalled, for this long.",
        ),
    ] = 5.0,
    as_json: Json = False,
) -> None:
    """Measure a compiled model against the model that it came from."""
    means, stds = numbers("--mean", mean), numbers("--std", std)
    example = example_inputs(model, input_shape, input_value)
    require_existing(model_file(model), compiled, data, labels)
    with terminal.working() as progress, contextlib.ExitStack() as stack:
        board = None
        if port is not None:
            from ethosc.deploy.board import connect

            # A wrong port or a wrong firmware is found before torch is loaded.
            board = stack.enter_context(connect(compiled, port, baud, timeout, progress))
        validation = ethosc.validate(
            model,
            board or compiled,
            data,
            labels=labels,
            mean=means,
            std=stds,
            example_inputs=example,
            stream=stream,
            progress=progress,
        )
    document, text = validation.to_dict(), str(validation)
    measured = board.measurement() if board else None
    if measured:
        validation = dataclasses.replace(validation, ran=f"the board at {plain(measured.port)}")
        document = validation.to_dict() | {"board": measured.to_dict()}
        text = f"{validation}\n\n{measured}"
    if as_json:
        terminal.show_json(document)
    else:
        terminal.show(text)
    if measured:
        measured.require_match()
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
