"""What the `vela` command makes of a .tflite, timed as ethosc's own streams are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ethosc import ir
from ethosc.backend.profile import DebugTables, Profile, Step, u85_kernel_cycles
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela
from ethosc.errors import SimulationError, VelaError
from ethosc.formats.payload import Payload
from ethosc.formats.tflite_graphs import Graphs
from ethosc.formats.tflite_schema import OPERATOR_NAME
from ethosc.stream import Rewritten, made_safe, time_stream
from ethosc.stream.hazards import HazardError
from ethosc.stream.operations import Operation, read
from ethosc.target import Target


@dataclass(frozen=True)
class VelaFile:
    content: bytes
    steps: tuple[Step, ...]
    cycles: int
    corrected_cycles: int


def compile_file(vela: Vela, tflite: bytes, schedule: Schedule) -> VelaFile:
    """With its hazards mended. Raises `VelaError` if Vela fails, or a hazard cannot be mended."""
    content, tables = vela.compile_tflite(tflite, schedule)
    main, target = Graphs(content).main, vela.target
    steps, cycles, corrected, mended = list[Step](), 0, 0, {}
    for operator in (x for x in main.operators if x.name == OPERATOR_NAME):
        commands = bytes(main.tensors[operator.inputs[0]].data)
        operations = read(commands)
        own = _take_stream(tables, operations)
        given = u85_kernel_cycles(own, operations) if target.family == "u85" else None
        profile = Profile.read(own, _named_node, operations)
        if change := _made_safe(commands, target):
            commands = mended[operator.inputs[0]] = change.payload.commands
            profile, given = profile.moved(change.origins), given and change.moved(given)
        timing = time_stream(commands, target, given)
        steps += (step for step in profile.timed(timing).steps if step.commands)
        cycles, corrected = cycles + timing.cycles, corrected + timing.corrected_cycles
    return VelaFile(_with_streams(content, mended), tuple(steps), cycles, corrected)


def _made_safe(commands: bytes, target: Target) -> Rewritten | None:
    try:
        return made_safe(Payload(commands, b"", 0, (), ()), target)
    except HazardError as error:
        raise VelaError(str(error)) from None
    except SimulationError:
        # A file that the simulator cannot decode sets the bar, but it never ships.
        return None


def _with_streams(content: bytes, streams: Mapping[int, bytes]) -> bytes:
    """`streams` has other commands for some tensors of the main graph."""
    if not streams:
        return content
    from ethosc.formats import tflite_model  # This needs the `tflite` extra.

    model = tflite_model.unpack(content)
    for index, commands in streams.items():
        tensor = model.subgraphs[0].tensors[index]
        model.buffers[tensor.buffer].data = np.frombuffer(commands, np.uint8)
        tensor.shape = [len(commands)]
    return tflite_model.pack(model)


def _take_stream(tables: DebugTables, operations: Sequence[Operation]) -> DebugTables:
    """The tables with only this stream's rows of the queue, which are removed from `tables`."""
    header, rows = tables.get("queue", (["offset", "cmdstream_id"], []))
    offset, stream = header.index("offset"), header.index("cmdstream_id")
    starts, streams = {str(x.offset) for x in operations}, dict[str, list[list[str]]]()
    for row in rows:
        streams.setdefault(row[stream], []).append(row)
    # The streams are not numbered in the order of the file's operators.
    chosen = max(
        streams.values(),
        key=lambda own: sum(1 if x[offset] in starts else -1 for x in own),
        default=[],
    )
    tables["queue"] = (
        header,
        [row for row in rows if not chosen or row[stream] != chosen[0][stream]],
    )
    return tables | {"queue": (header, chosen)}


def _named_node(name: str, operator: str, detail: dict[str, str]) -> ir.Node:
    """There is no IR, so this only carries the name of the tensor that the step writes."""
    return ir.Input((), ir.INT8)().attribute(ir.Origin(name, operator))
