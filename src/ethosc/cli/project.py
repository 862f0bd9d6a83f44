"""`ethosc project`: firmware for a compiled model, as a CMake project."""

from __future__ import annotations

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ethosc.cli import terminal
from ethosc.errors import InputError
from ethosc.formats.files import read_bounded
from ethosc.report.plain import columns, plain
from ethosc.report.wording import size

if TYPE_CHECKING:
    from ethosc.deploy.project import Project


class Runtime(StrEnum):
    DRIVER = "driver"
    TFLITE_MICRO = "tflite-micro"


def project(
    compiled: Annotated[Path, typer.Argument(metavar="FILE", help="A compiled .tflite or .pte.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The project's folder.")
    ],
    runtime: Annotated[
        Runtime | None,
        typer.Option(
            case_sensitive=False,
            help="The default is driver, unless operators stay on the CPU.",
        ),
    ] = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The prefix of the model's C names.")
    ] = "model",
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The class names, one per line.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files even if they were edited.")
    ] = False,
) -> None:
    """Write firmware that runs a compiled model, tests itself, and serves validate --port."""
    from ethosc.deploy import folder
    from ethosc.deploy.model import FirmwareModel
    from ethosc.deploy.project import generate

    model = FirmwareModel.read(compiled)
    made = generate(model, runtime and runtime.value, name, _read_labels(labels) if labels else ())
    folder.write(output, made.files, force=force)
    lines = _summary(made, output)
    if model.family == "u85":
        lines.append("\nThe Corstone-300 has no Ethos-U85, so port validate/board.h to your board.")
    if made.warning:
        lines.append(f"\nwarning: {plain(made.warning)}")
    terminal.show("\n".join(lines))


def _read_labels(path: Path) -> list[str]:
    from ethosc.text import decoded

    text = decoded(read_bounded(path))
    if not text or not text.strip():
        raise InputError(f"{path} is not a text file with one label on each line")
    return [line.strip() for line in text.rstrip().splitlines()]


def _summary(made: Project, folder: Path) -> list[str]:
    header = made.header
    sizes = {
        "model": len(header.data),
        "arena": header.sizes["ARENA_SIZE"],
        "fast memory": header.sizes["FAST_SCRATCH_SIZE"],
        "state": sum(len(state.initial) for state in header.states),
    }
    libraries = ["ETHOSU"] if made.runtime == Runtime.DRIVER else ["ETHOSU", "TFLM"]
    settings = " ".join(f"-D{x}_INCLUDE_DIR=DIR -D{x}_LIBRARY=FILE" for x in libraries)
    source, build = (plain(shlex.quote(str(path))) for path in (folder, folder / "build"))
    return [
        f"Wrote {plain(str(folder))}, which runs the model on {header.runtime}",
        *columns([[what, size(count)] for what, count in sizes.items() if count]),
        "\nTo build it for the Corstone-300, with the libraries from your SDK:",
        f"  cmake -S {source} -B {build} {settings}",
        f"  cmake --build {build}",
    ]
