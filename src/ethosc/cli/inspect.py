"""`ethosc inspect`: what a compiled model takes, returns and needs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ethosc.report.plain import columns, plain
from ethosc.report.wording import exact_size

if TYPE_CHECKING:
    from ethosc.formats.metadata import StateTie
    from ethosc.formats.program import Endpoint, NpuCall, Program


def inspect(
    model: Annotated[Path, typer.Argument(help="A .pte, or a .tflite from ethosc or Vela.")],
    commands: Annotated[
        bool, typer.Option("--commands", help="List the NPU's operations.")
    ] = False,
) -> None:
    """Show a compiled model's inputs, outputs and memory needs."""
    from ethosc.runtime import read_program

    typer.echo("\n".join(_describe(model, read_program(model), commands)))


def _describe(path: Path, program: Program, commands: bool) -> Iterator[str]:
    runtime = "ExecuTorch" if program.container == ".pte" else "TFLite Micro"
    yield f"{plain(str(path))}: a model for {runtime}"
    for title, endpoints in (("Inputs", program.inputs), ("Outputs", program.outputs)):
        yield f"\n{title}"
        yield from columns([_endpoint(endpoint, program) for endpoint in endpoints])
    if program.metadata and program.metadata.state:
        yield "\nState"
        yield from columns([_state(tie, program) for tie in program.metadata.state])
    rows = [["operators", ", ".join(program.cpu_operators) or "none"]]
    if program.container == ".pte":
        rows.append(["planned memory", exact_size(sum(program.arena_sizes))])
    yield "\nCPU"
    yield from columns(rows)
    calls = program.npu_calls
    for number, call in enumerate(calls, 1):
        yield "\nNPU" + (f", delegate {number} of {len(calls)}" if len(calls) > 1 else "")
        yield from _npu(call, commands)


def _state(tie: StateTie, program: Program) -> list[str]:
    if tie.initial is not None and program.container == ".pte":
        return [tie.input, f"{exact_size(len(tie.initial))}, which the program keeps"]
    return [tie.input, f"takes {tie.output} from the previous call"]


def _endpoint(endpoint: Endpoint, program: Program) -> list[str]:
    tensor, port = endpoint.tensor, endpoint.port
    layout = port.layout
    if layout != "contiguous":
        layout += f", stored as {list(port.stored_shape)}"
    levels = ""
    pixels = program.metadata.pixels if program.metadata else None
    if pixels and endpoint in program.inputs and program.takes_pixels(endpoint):
        mean, std = (",".join(f"{value:g}" for value in values) for values in pixels)
        levels = f"pixels, which the NPU normalizes with mean {mean} and std {std}"
    elif port.scale is not None:
        levels = f"{port.dtype} with scale {port.scale:.9g}, zero point {port.zero_point}"
    return [port.name, f"{tensor.dtype}{list(tensor.shape)}", layout, levels]


def _npu(call: NpuCall, commands: bool) -> Iterator[str]:
    from ethosc import sim

    payload = call.payload
    fast = payload.fast_scratch_size
    if fast is None:
        fast = sim.Simulator(payload).fast_scratch_size
    rows = [["target", sim.chip_name(payload)]]
    if call.metadata is not None:
        rows += [
            ["system", call.metadata.system_config],
            ["memory mode", call.metadata.memory_mode],
        ]
    rows += [
        ["commands", exact_size(len(payload.commands))],
        ["constants", exact_size(len(payload.weights))],
        ["scratch", exact_size(payload.scratch_size)],
        ["fast scratch", "not recorded" if fast is None else exact_size(fast)],
    ]
    yield from columns(rows)
    if commands:
        yield ""
        yield from sim.listing(payload)
