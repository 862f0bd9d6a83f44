"""The corrected cost: Vela's estimate, with three things that it leaves out.

An operation that Vela schedules takes at least as long as its scattered writes, as starting its
kernels, and as fetching its commands and constants. docs/performance.md says how little the
constants rest on. This reads only Vela's output, so it costs any compiler's program alike.
"""

from __future__ import annotations

import bisect
import configparser
import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ethosc.sim.registers import Opcode, register_names
from ethosc.sim.stream import open_stream
from ethosc.target import Target

CYCLES_PER_SCATTERED_WRITE = 4.5
CYCLES_PER_KERNEL = 100

DebugTables = dict[str, tuple[list[str], list[list[str]]]]
"""Vela's debug database: the header and the rows of each table."""

_BUS_BYTES = {"u55": 8, "u65": 16, "u85": 16}
_KERNELS = {Opcode.CONV, Opcode.DEPTHWISE, Opcode.POOL, Opcode.ELEMENTWISE, Opcode.RESIZE}
_OUTPUT_REGISTERS = {
    code: name for code, name in register_names({}, {}).items() if name.startswith("OFM_")
}
_BRICKED, _NOT_IN_MEMORY = 0x40, 0x8000
# By the U85's transpose field: which of height, width and depth each axis in memory is.
_ORDERS = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}


class KernelStart(NamedTuple):
    offset: int
    scattered_writes: int


def table_rows(tables: DebugTables, name: str) -> list[dict[str, str]]:
    header, data = tables.get(name, ([], []))
    return [dict(zip(header, row, strict=False)) for row in data]


def constant_cycles(row: dict[str, str]) -> int:
    """What a row of the `perf` table spends on the memory that holds the constants."""
    return sum(int(row.get(f"{name}_ac") or 0) for name in ("OffChipFlash", "OnChipFlash", "Dram"))


def added_cycles(commands: bytes, tables: DebugTables, target: Target) -> list[int]:
    """For each row of the `perf` table, the cycles beyond Vela's."""
    queue = sorted((int(row["offset"]), row["scheduled_id"]) for row in table_rows(tables, "queue"))
    ends = [offset for offset, _ in queue]
    writes, starts, fetched = Counter[str](), Counter[str](), Counter[str]()
    previous = 0
    for kernel in kernels(commands) if queue else ():
        # A row of the queue has the offset of the last kernel of its stripe.
        owner = queue[min(bisect.bisect_left(ends, kernel.offset), len(queue) - 1)][1]
        writes[owner] += kernel.scattered_writes
        starts[owner] += 1
        fetched[owner] += kernel.offset - previous
        previous = kernel.offset
    rate = fetch_rate(target)

    def added(row: dict[str, str]) -> int:
        least = max(
            CYCLES_PER_SCATTERED_WRITE * writes[row["id"]],
            CYCLES_PER_KERNEL * starts[row["id"]],
            constant_cycles(row) + fetched[row["id"]] / rate,
        )
        return max(round(least) - int(row["op_cycles"]), 0)

    return [added(row) for row in table_rows(tables, "perf")]


def kernels(commands: bytes) -> Iterator[KernelStart]:
    """Those that write to memory. A U85 runs a chain as one with its last kernel."""
    hardware, stream = open_stream(commands)
    is_u85, output = hardware.family == "u85", Counter[str]()
    for offset, code, value in stream:
        if name := _OUTPUT_REGISTERS.get(code):
            output[name] = value
        elif code in _KERNELS and not (is_u85 and output["OFM_PRECISION"] & _NOT_IN_MEMORY):
            order = _ORDERS[output["OFM_PRECISION"] >> 11 & 7 if is_u85 else 0]
            yield KernelStart(offset, _scattered_writes(output, order))


def _scattered_writes(output: Counter[str], order: tuple[int, int, int]) -> int:
    """The pixels of an NHWC output that do not adjoin the next one in memory."""
    if output["OFM_PRECISION"] & _BRICKED:
        return 0
    shape = [output[f"OFM_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH")]
    height, width, depth = (shape[axis] for axis in order)
    pixel = depth << (output["OFM_PRECISION"] >> 1 & 3)
    if width > 1 and output["OFM_STRIDE_X"] != pixel:
        return height * width
    return height if output["OFM_STRIDE_Y"] != width * pixel else 0


@functools.cache
def fetch_rate(target: Target, area: str = "const") -> float:
    """Bytes a cycle from the memory of the "arena", the "cache", or the constants and commands."""
    ini = configparser.ConfigParser(interpolation=None)
    ini.read_string(target.ini)
    system, mode = (ini[name] for name in ini.sections())
    memory = system[f"{mode[f'{area}_mem_area']}_port"]
    return _BUS_BYTES[target.family] * float(system[f"{memory}_clock_scale"])
