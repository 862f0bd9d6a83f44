"""Vela's estimates for each NPU operation, traced back to the nodes they come from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ethosc import ir
from ethosc.backend import tosa
from ethosc.backend.cost import DebugTables, constant_cycles, table_rows


@dataclass(frozen=True)
class Step:
    """One scheduled operation. In the command stream it may be several, a stripe each."""

    node: ir.Node | None
    operator: str
    cycles: int
    macs: int
    sram: int
    """Bytes in use while it runs."""
    weight_bytes: int
    constant_cycles: int
    """Spent reading weights, scales and tables from where they are stored."""
    commands: tuple[int, ...]
    """Where its operations are in the command stream."""
    corrected_cycles: int


@dataclass(frozen=True)
class Profile:
    steps: tuple[Step, ...]

    @classmethod
    def read(cls, tables: DebugTables, graph: ir.Graph, added: Sequence[int]) -> Profile:
        """`added` is what the corrected cost adds to each step."""
        commands: dict[str, list[int]] = {}
        for row in table_rows(tables, "queue"):
            commands.setdefault(row["scheduled_id"], []).append(int(row["offset"]))
        steps = []
        rows, details = table_rows(tables, "perf"), table_rows(tables, "perf_debug")
        for row, detail, more in zip(rows, details, added, strict=True):
            index = tosa.node_index(row["name"])
            steps.append(
                Step(
                    None
                    if index is None
                    else _producer(graph.nodes[index], row["operator"], detail),
                    row["operator"],
                    int(row["op_cycles"]),
                    int(row["mac_count"]),
                    int(row["staging_usage"]),
                    int(detail["weight_total_bytes"] or 0),
                    constant_cycles(row),
                    tuple(commands.get(row["id"], ())),
                    int(row["op_cycles"]) + more,
                )
            )
        return cls(tuple(steps))


def _producer(node: ir.Node, operator: str, detail: dict[str, str]) -> ir.Node:
    """Vela names an operation after what it writes, which may be a later concat or activation."""
    if (joined := node.match(ir.Concat)) and node.rank == 4 and operator != "MemoryCopy":
        offset = int(detail[f"ofm_offset_{'nhwc'[joined.op.axis]}"] or 0)
        for node in joined.inputs:
            if (offset := offset - node.shape[joined.op.axis]) < 0:
                break
        # Padding on several axes is one concatenation inside another.
        if node.match(ir.Concat):
            return _producer(node, operator, detail)
    elif node.match(ir.Pad) and operator != "MemoryCopy":
        node = node.inputs[0]
    fused = isinstance(node.op, ir.Table | ir.Clamp) and operator not in ("LUT", "Clamp")
    return node.inputs[0] if fused and node.inputs[0].inputs else node
