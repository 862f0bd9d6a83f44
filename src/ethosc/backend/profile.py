"""The time and memory of each operation that Vela schedules, traced back to its node."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ethosc import ir
from ethosc.backend import tosa
from ethosc.stream.operations import INTERNAL, Operation
from ethosc.stream.timing import Share, Timing

DebugTables = dict[str, tuple[list[str], list[list[str]]]]
"""Vela's debug database: the header and the rows of each table."""
NodeOf = Callable[[str, str, dict[str, str]], ir.Node | None]
"""Finds a step's node from its name, its operator and its row of details."""


@dataclass(frozen=True)
class Step:
    """One scheduled operation. In the command stream it may be many, such as a stripe each."""

    node: ir.Node | None
    operator: str
    macs: int
    sram: int
    """Bytes in use while it runs."""
    weight_bytes: int
    commands: tuple[int, ...]
    """The offsets of its operations in the command stream."""
    cycles: int = 0
    corrected_cycles: int = 0
    constant_cycles: int = 0
    """How long its weights, scales and tables take to come from flash or DRAM."""
    waiting_cycles: int = 0
    """The part of `cycles` in which it only waits for them."""


@dataclass(frozen=True)
class Profile:
    steps: tuple[Step, ...]

    @classmethod
    def read(cls, tables: DebugTables, node_of: NodeOf, operations: Sequence[Operation]) -> Profile:
        """The steps have no cycles until they are `timed`."""
        owned = _operations_by_row(tables, operations)
        # Only the U55 and U65 have this register.
        is_u85 = not any("AB_START" in operation.registers for operation in operations)
        steps = []
        for row, detail in zip(_rows(tables, "perf"), _rows(tables, "perf_debug"), strict=True):
            operator = row["operator"]
            steps.append(
                Step(
                    node_of(row["name"], operator, detail),
                    operator,
                    int(row["mac_count"]),
                    int(row["staging_usage"]),
                    int(detail["weight_total_bytes"] or 0),
                    tuple(operation.offset for operation in owned[row["id"]]),
                    constant_cycles=_u85_constant_cycles(row, detail) if is_u85 else 0,
                )
            )
        return cls(tuple(steps))

    def timed(self, timing: Timing) -> Profile:
        """The steps' cycles add up to the stream's."""
        shares = {share.offset: share for share in timing.shares}
        steps, total, corrected_total = [], 0.0, 0.0
        for step in self.steps:
            own: list[Share] = [shares[offset] for offset in step.commands if offset in shares]
            before, corrected_before = round(total), round(corrected_total)
            total += sum(share.cycles for share in own)
            corrected_total += sum(share.corrected_cycles for share in own)
            steps.append(
                replace(
                    step,
                    cycles=round(total) - before,
                    corrected_cycles=round(corrected_total) - corrected_before,
                    constant_cycles=max(
                        step.constant_cycles, round(sum(share.constant_cycles for share in own))
                    ),
                    waiting_cycles=int(sum(share.waiting_cycles for share in own)),
                )
            )
        return Profile(tuple(steps))

    def with_sram(self, in_use: Mapping[int, int]) -> Profile:
        """`in_use` gives the bytes of SRAM by the offsets of operations."""
        return Profile(
            tuple(
                replace(step, sram=max((in_use.get(x, 0) for x in step.commands), default=0))
                for step in self.steps
            )
        )

    def moved(self, origins: Mapping[int, int]) -> Profile:
        """For a rewritten stream, given where each of its operations comes from."""
        made = defaultdict[int, list[int]](list)
        for new, old in origins.items():
            made[old].append(new)
        return Profile(
            tuple(
                replace(step, commands=tuple(new for old in step.commands for new in made[old]))
                for step in self.steps
            )
        )


def u85_kernel_cycles(tables: DebugTables, operations: Sequence[Operation]) -> dict[int, float]:
    """Vela's figure for each kernel alone, and for each transfer of weights, by their offsets."""
    owned, cycles = _operations_by_row(tables, operations), dict[int, float]()
    for row, detail in zip(_rows(tables, "perf"), _rows(tables, "perf_debug"), strict=True):
        own, total = owned[row["id"]], int(row["op_cycles"])
        if detail["weight_buffering"]:
            # Vela's total includes its guess at the wait for those weights, which is left out.
            traffic = (text for name, text in detail.items() if name.endswith("FeatureMap_ac"))
            total = max(int(x or 0) for x in (detail["est_op_cycles_without_buffering"], *traffic))
            loads = (
                x for x in own if x.is_transfer and not x.registers["DMA0_DST_REGION"] & INTERNAL
            )
            lengths = {x.offset: x.registers["DMA0_LEN"] for x in loads}
            cycles |= _divided(int(detail["weight_transfer_cycles"] or 0), lengths)
        sizes = {x.offset: _output_size(x) for x in own if not x.is_transfer}
        cycles |= _divided(total, sizes or {x.offset: x.registers["DMA0_LEN"] for x in own})
    return cycles


def _u85_constant_cycles(row: dict[str, str], detail: dict[str, str]) -> int:
    """By Vela's costs, a U85 reads weights well below the full speed of its port."""
    if detail["weight_buffering"]:
        return int(detail["weight_transfer_cycles"] or 0)
    if not int(detail["weight_total_bytes"] or 0):
        return 0
    port = sum(int(text or 0) for name, text in row.items() if name.endswith("_ac"))
    return max(port - int(detail.get("DramFeatureMap_ac") or 0), 0)


def _divided(total: int, sizes: Mapping[int, int]) -> dict[int, float]:
    each = total / max(sum(sizes.values()), 1)
    return {offset: each * size for offset, size in sizes.items()}


def _output_size(kernel: Operation) -> int:
    r = kernel.registers
    return (r["OFM_HEIGHT_M1"] + 1) * (r["OFM_WIDTH_M1"] + 1) * (r["OFM_DEPTH_M1"] + 1)


def _rows(tables: DebugTables, name: str) -> list[dict[str, str]]:
    header, data = tables.get(name, ([], []))
    return [dict(zip(header, row, strict=False)) for row in data]


def _operations_by_row(
    tables: DebugTables, operations: Sequence[Operation]
) -> dict[str, list[Operation]]:
    """A row of Vela's queue table has the offset of the last operation of a stripe."""
    queue = sorted((int(row["offset"]), row["scheduled_id"]) for row in _rows(tables, "queue"))
    ends = [offset for offset, _ in queue]
    owned = defaultdict[str, list[Operation]](list)
    for operation in operations if queue else ():
        index = min(bisect.bisect_left(ends, operation.offset), len(queue) - 1)
        owned[queue[index][1]].append(operation)
    return owned


def node_in(graph: ir.Graph, name: str, operator: str, detail: dict[str, str]) -> ir.Node | None:
    index = tosa.node_index(name)
    return None if index is None else _producer(graph.nodes[index], operator, detail)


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
