"""Times a command stream: a command processor feeds a queue of kernels and a queue of transfers.

The kernel at the head of its queue, the transfer at the head of the other, and the fetching of
commands all run at once, and share the port of each memory.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ethosc.formats.payload import CONSTANTS, Payload
from ethosc.sim.hardware import OPERATIONS_IN_FLIGHT
from ethosc.stream.cost import Demand, demand_of, is_chained, u85_demand
from ethosc.stream.operations import CONV, DEPTHWISE, DMA_WAIT, INTERNAL, Operation, read
from ethosc.stream.system import EXTERNAL, SRAM, System, system_of
from ethosc.target import Target

_NEGLIGIBLE = 1e-6


class Beats(NamedTuple):
    """Data beats on the two ports, as the NPU's performance counters count them."""

    sram_read: int
    sram_written: int
    external_read: int
    external_written: int


class Share(NamedTuple):
    """One operation's part of a stream's time. A transfer of constants gives its part to the kernel
    that follows it, so the parts add up to the whole."""

    offset: int
    cycles: float
    corrected_cycles: float
    constant_cycles: float
    """The time that its constants take on the external port, whether or not that is hidden."""
    waiting_cycles: float
    """The part of `cycles` that it would save if that port took no time."""


class Timing:
    def __init__(
        self, operations: Sequence[Operation], demands: list[Demand], system: System
    ) -> None:
        self._operations, self._demands, self._system = operations, demands, system
        self._overlapped, self._serial = (
            _finish_times(operations, demands, system, overlaps) for overlaps in (True, False)
        )
        self.cycles = round(max(self._overlapped, default=0))
        self.corrected_cycles = round(max(self._serial, default=0))
        """The cycles if no kernel overlaps the one before it. This is the pessimistic figure."""

    @property
    def beats(self) -> Beats:
        reads = [sum(x.reads[memory] for x in self._demands) for memory in (SRAM, EXTERNAL)]
        writes = [sum(x.writes[memory] for x in self._demands) for memory in (SRAM, EXTERNAL)]
        commands = self._operations[-1].offset + 8 if self._operations else 0
        reads[self._system.constants] += commands // self._system.beat_bytes
        return Beats(reads[SRAM], writes[SRAM], reads[EXTERNAL], writes[EXTERNAL])

    @property
    def shares(self) -> tuple[Share, ...]:
        return _shares(
            self._operations, self._demands, self._overlapped, self._serial, self._system
        )


def time_stream(
    stream: Payload | bytes, target: Target, vela_cycles: Mapping[int, float] | None = None
) -> Timing:
    """Estimates how long a payload, or its commands, takes on a target.

    The U85's arithmetic is not modelled. `vela_cycles` gives Vela's figure for its operations, by
    their offsets. Without that, a U85's cycles are only a lower bound.
    """
    commands = stream.commands if isinstance(stream, Payload) else stream
    return time_operations(read(commands), system_of(target), vela_cycles)


def time_operations(
    operations: Sequence[Operation], system: System, vela_cycles: Mapping[int, float] | None = None
) -> Timing:
    return Timing(operations, _demands(operations, system, vela_cycles or {}), system)


def _demands(
    operations: Sequence[Operation], system: System, vela_cycles: Mapping[int, float]
) -> list[Demand]:
    if system.hardware.family != "u85":
        return [demand_of(operation, system) for operation in operations]
    demands: list[Demand] = []
    chain: list[Demand] = []
    for operation in operations:
        if operation.is_transfer:
            demand = demand_of(operation, system)
            busy = vela_cycles.get(operation.offset, 0) - demand.latency
            demands.append(demand._replace(busy=max(busy, 0)))
            continue
        # A chain runs as one kernel, in the place of its last.
        chain.append(u85_demand(operation, system, vela_cycles.get(operation.offset)))
        if is_chained(operation):
            demands.append(Demand(0, 0))
            continue
        reads = sum(x.reads[SRAM] for x in chain), sum(x.reads[EXTERNAL] for x in chain)
        demands.append(chain[-1]._replace(busy=sum(x.busy for x in chain), reads=reads))
        chain = []
    return demands


@dataclass(slots=True)
class _Job:
    index: int
    idle: float
    """The cycles left before it begins to use the buses."""
    left: float
    """The cycles of work left, at full speed."""
    sram_load: float
    external_load: float
    """The share of each port that it uses at full speed."""


_NO_JOB = _Job(-1, math.inf, 0, 0, 0)


class _Queues:
    def __init__(self, count: int, system: System) -> None:
        self.now = 0.0
        self.finished = [0.0] * count
        self.kernels, self.transfers = deque[_Job](), deque[_Job]()
        self._fetch_loads = (1.0, 0.0) if system.constants == SRAM else (0.0, 1.0)

    def fetch(self, cycles: float) -> None:
        """Runs until the command processor has had so many cycles of its port."""
        while cycles > _NEGLIGIBLE:
            cycles -= self._advance(cycles)

    def run_until(self, queue: deque[_Job], length: int) -> None:
        while len(queue) > length:
            self._advance(0)

    def _advance(self, fetching: float) -> float:
        """Runs until something starts or ends. Returns how much of the fetching it has done."""
        kernel = self.kernels[0] if self.kernels else _NO_JOB
        transfer = self.transfers[0] if self.transfers else _NO_JOB
        fetch_sram, fetch_external = self._fetch_loads
        # The speed of each user, as a share of its full speed. One that is idle uses no port.
        k, t, f = 0.0 if kernel.idle else 1.0, 0.0 if transfer.idle else 1.0, float(fetching > 0)
        if k + t + f > 1:
            k, t, f = _shared(k, t, f, kernel.external_load, transfer.external_load, fetch_external)
            k, t, f = _shared(k, t, f, kernel.sram_load, transfer.sram_load, fetch_sram)
        elapsed = min(
            kernel.idle or kernel.left / k,
            transfer.idle or transfer.left / t,
            fetching / f if f else math.inf,
        )
        self.now += elapsed
        for job, speed, queue in (kernel, k, self.kernels), (transfer, t, self.transfers):
            if job is _NO_JOB:
                continue
            if job.idle:
                job.idle = job.idle - elapsed if job.idle > elapsed + _NEGLIGIBLE else 0
            elif job.left < elapsed * speed + _NEGLIGIBLE:
                self.finished[queue.popleft().index] = self.now
            else:
                job.left -= elapsed * speed
        return elapsed * f


def _shared(
    a: float, b: float, c: float, a_load: float, b_load: float, c_load: float
) -> tuple[float, float, float]:
    """The speeds of three users of a port. Each gets an equal part, or less if it needs less."""
    x, y, z = a * a_load, b * b_load, c * c_load
    if x + y + z <= 1:
        return a, b, c
    least, middle, _ = sorted((x, y, z))
    most = max(1 / 3, (1 - least) / 2, 1 - least - middle)
    return (
        most / a_load if x > most else a,
        most / b_load if y > most else b,
        most / c_load if z > most else c,
    )


def _finish_times(
    operations: Sequence[Operation], demands: Sequence[Demand], system: System, overlaps: bool
) -> list[float]:
    """Unless `overlaps`, each kernel starts on an empty pipeline, and no command runs ahead."""
    queues, is_u85 = _Queues(len(operations), system), system.hardware.family == "u85"
    pace, (sram, external) = system.cycles_per_constant_byte, system.memories
    fetched, layout = 0, (0, 0)
    for index, (operation, demand) in enumerate(zip(operations, demands, strict=True)):
        queues.fetch((operation.waits_offset + 4 - fetched) * pace)
        for code, count in operation.waits:
            queues.run_until(queues.transfers if code == DMA_WAIT else queues.kernels, count & 15)
        queues.fetch((operation.offset - operation.waits_offset) * pace)
        fetched, registers = operation.offset + 4, operation.registers
        busy, idle, reads, writes = demand
        if operation.is_transfer:
            queue, room = queues.transfers, system.hardware.transfers_in_flight - 1
        elif is_u85 and is_chained(operation):
            continue
        else:
            queue, room = queues.kernels, OPERATIONS_IN_FLIGHT - 1 if overlaps else 0
            # The pipeline also empties before the internal RAM is divided in another way.
            previous, layout = layout, (registers["IFM_IB_END"], registers["AB_START"])
            if overlaps and queue and registers["BLOCKDEP"] and layout == previous:
                idle = 0
        queues.run_until(queue, room)
        on_sram = (reads[SRAM] + writes[SRAM]) * sram.cycles_per_beat
        on_external = (reads[EXTERNAL] + writes[EXTERNAL]) * external.cycles_per_beat
        alone = max(busy, on_sram, on_external, 1)
        queue.append(_Job(index, idle, alone, on_sram / alone, on_external / alone))
    queues.run_until(queues.kernels, 0)
    queues.run_until(queues.transfers, 0)
    return queues.finished


def _shares(
    operations: Sequence[Operation],
    demands: Sequence[Demand],
    overlapped: Sequence[float],
    serial: Sequence[float],
    system: System,
) -> tuple[Share, ...]:
    shares: list[Share] = []
    # The cycles of each load that nothing has read yet, by its region, start and end.
    loads: dict[tuple[int, int, int], float] = defaultdict(float)
    now = serial_now = 0.0
    for operation, demand, end, serial_end in zip(
        operations, demands, overlapped, serial, strict=True
    ):
        external = demand.bus_cycles(system, EXTERNAL) if system.constants == EXTERNAL else 0
        if _is_load(operation) and operation is not operations[-1]:
            r = operation.registers
            loads[r["DMA0_DST_REGION"], r["DMA0_DST"], r["DMA0_DST"] + r["DMA0_LEN"]] += external
            continue
        if system.arena == EXTERNAL and not _reads_constants(operation):
            external = 0
        for load in _loads_read(operation, loads):
            external += loads.pop(load)
        if operation is operations[-1]:
            end, serial_end = max(overlapped), max(serial)
        elapsed, serial_elapsed = max(end - now, 0), max(serial_end - serial_now, 0)
        now, serial_now = now + elapsed, serial_now + serial_elapsed
        own = max(demand.busy, demand.bus_cycles(system, SRAM)) + demand.latency
        waiting = min(external, max(elapsed - own, 0))
        shares.append(Share(operation.offset, elapsed, serial_elapsed, external, waiting))
    return tuple(shares)


def _is_load(operation: Operation) -> bool:
    return operation.is_transfer and operation.registers["DMA0_SRC_REGION"] == CONSTANTS


def _reads_constants(operation: Operation) -> bool:
    return operation.code in (CONV, DEPTHWISE) and operation.registers["WEIGHT_REGION"] == CONSTANTS


def _loads_read(
    operation: Operation, loads: Collection[tuple[int, int, int]]
) -> list[tuple[int, int, int]]:
    if not loads:
        return []
    r = operation.registers
    if operation.is_transfer:
        reads = [(r["DMA0_SRC_REGION"], r["DMA0_SRC"], r["DMA0_LEN"])]
    else:
        reads = [(r["IFM_REGION"], r["IFM_BASE0"], 1), (r["IFM2_REGION"], r["IFM2_BASE0"], 1)]
        for name in ("SCALE", "WEIGHT", "WEIGHT1") if operation.code in (CONV, DEPTHWISE) else ():
            reads.append((r[name.rstrip("1") + "_REGION"], r[name + "_BASE"], r[name + "_LENGTH"]))
    has_table = bool(r["ACTIVATION"] & 0x1F)
    return [
        (region, start, end)
        for region, start, end in loads
        if (has_table and region & INTERNAL)
        or any(
            place == region and first < end and start < first + size for place, first, size in reads
        )
    ]
