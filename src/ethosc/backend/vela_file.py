"""What the `vela` command makes of a .tflite, timed as ethosc's own streams are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ethosc import ir
from ethosc.backend.profile import DebugTables, Profile, Step, u85_kernel_cycles
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela
from ethosc.formats.tflite_graphs import Graphs
from ethosc.formats.tflite_schema import OPERATOR_NAME
from ethosc.stream.operations import Operation, read
from ethosc.stream.system import system_of
from ethosc.stream.timing import time_operations


@dataclass(frozen=True)
class VelaFile:
    content: bytes
    steps: tuple[Step, ...]
    cycles: int
    corrected_cycles: int


def compile_file(vela: Vela, tflite: bytes, schedule: Schedule) -> VelaFile:
    """Raises `VelaError` if Vela refuses the file, or crashes on it."""
    content, tables = vela.compile_tflite(tflite, schedule)
    main, target = Graphs(content).main, vela.target
    steps, cycles, corrected = list[Step](), 0, 0
    for operator in (x for x in main.operators if x.name == OPERATOR_NAME):
        operations = read(main.tensors[operator.inputs[0]].data)
        own = _take_stream(tables, operations)
        given = u85_kernel_cycles(own, operations) if target.family == "u85" else None
        timing = time_operations(operations, system_of(target), given)
        profile = Profile.read(own, _named_node, operations).timed(timing)
        steps += (step for step in profile.steps if step.commands)
        cycles, corrected = cycles + timing.cycles, corrected + timing.corrected_cycles
    return VelaFile(content, tuple(steps), cycles, corrected)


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
