"""`ethosc run`: one inference of a compiled model in the simulator."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ethosc.errors import InputError
from ethosc.report.plain import columns, plain

if TYPE_CHECKING:
    import numpy as np

_SHOWN = 10


def run(
    model: Annotated[Path, typer.Argument(help="A compiled .pte or .tflite.")],
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--input",
            "-i",
            help="A .npy for each input, in order, or one .npz with all of them. "
            "Floats are quantized; integers of the stored type are passed through.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .npz for the outputs, or a .npy for a single output."
        ),
    ] = None,
) -> None:
    """Run a compiled model in the simulator."""
    from ethosc.formats import arrays
    from ethosc.runtime import LoadedModel

    loaded = LoadedModel(model)
    input_names = [endpoint.port.name for endpoint in loaded.inputs]
    names = [endpoint.port.name for endpoint in loaded.outputs]
    if output is not None:
        arrays.require_holds(output, len(names))
    given = [array for path in inputs or [] for array in arrays.read_inputs(path, input_names)]
    if input_names and not given:
        raise InputError(
            f"give the model's inputs with --input: {', '.join(map(repr, input_names))}"
        )
    results = loaded.run(given)
    if output is not None:
        arrays.write(output, names, results)
    for line in columns([_summary(*each) for each in zip(names, results, strict=True)]):
        typer.echo(line)
    if output is not None:
        typer.echo(f"Wrote {plain(str(output))}")


def _summary(name: str, array: np.ndarray) -> list[str]:
    first = array.ravel()[:_SHOWN].tolist()
    values = " ".join(f"{x:.4g}" if isinstance(x, float | complex) else str(x) for x in first)
    more = " ..." if array.size > _SHOWN else ""
    return [name, f"{array.dtype}{list(array.shape)}", values + more]
