"""Arguments that more than one command takes."""

import math
from typing import Annotated

import typer

from ethosc.errors import InputError

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .pt2, .tflite or .onnx file, file.py:name, or a file.py that defines "
        "ModelUnderTest and ModelInputs.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Mean = Annotated[
    str | None,
    typer.Option(metavar="M[,M...]", help="Pixels of 0 to 1 become (pixel - mean) / std."),
]
Std = Annotated[
    str | None,
    typer.Option(metavar="S[,S...]", help="Like --mean: one number, or one for each channel."),
]


def numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"{flag} takes numbers separated by commas, such as 0.485,0.456,0.406, not {text!r}"
        ) from None


def finite(value: float | None) -> float | None:
    """An option's callback. No comparison with NaN fails, so it would pass any threshold."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value
