"""Arguments that more than one command takes."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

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
    typer.Option(
        metavar="M[,M...]", help="Normalize pixels (0 to 1) or audio as (x - mean) / std."
    ),
]
Std = Annotated[
    str | None,
    typer.Option(
        metavar="S[,S...]", help="The std for --mean. Each takes one value, or one per channel."
    ),
]
InputShape = Annotated[
    list[str] | None,
    typer.Option(metavar="[NAME=]1,3,48,192", help="Fix an ONNX input's shape. May be repeated."),
]
InputValue = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=NUMBER", help="Make an ONNX input a constant. May be repeated."),
]


class OptionalValues(TyperCommand):
    """Lets --pixels be given without a value, which Typer does not support."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled = []
        for word, following in zip(args, [*args[1:], ""], strict=False):
            is_alone = word == "--pixels" and not re.fullmatch(r"(?i)u?int\d+", following)
            spelled.append("--pixels=uint8" if is_alone else word)
        return super().parse_args(ctx, spelled)


def example_inputs(model: str, shapes: list[str] | None, values: list[str] | None) -> Any:
    """Converts --input-shape and --input-value to the `example_inputs` of `ethosc.compile`."""
    if not shapes and not values:
        return None
    if not model.lower().endswith(".onnx" if values else (".onnx", ".tflite")):
        raise InputError(
            "--input-shape is for .onnx and .tflite files, and --input-value for .onnx"
        )
    given: dict[str, Any] = {}
    for text in shapes or []:
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"[0-9]{1,10}([,x][0-9]{1,10})*", sizes):
            raise InputError(f"--input-shape takes sizes, such as x=1,3,48,192, not {text!r}")
        given[name] = tuple(map(int, re.split("[,x]", sizes)))
    for text in values or []:
        name, _, value = text.rpartition("=")
        if not name or not re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]*)?", value):
            raise InputError(f"--input-value takes NAME=NUMBER, such as sr=16000, not {text!r}")
        given[name] = float(value) if "." in value else int(value)
    if len(given) < len(shapes or []) + len(values or []) or ("" in given and len(given) > 1):
        raise InputError("with several --input-shape or --input-value, each needs its own NAME=")
    return given.get("", given)


def numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except (ValueError, ArithmeticError):
        raise InputError(
            f"{flag} takes numbers separated by commas, such as 0.5,0.4,0.4 or 1/255, not {text!r}"
        ) from None


def finite(value: float | None) -> float | None:
    """Rejects NaN and infinity in an option. A threshold of NaN would never fail."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value
