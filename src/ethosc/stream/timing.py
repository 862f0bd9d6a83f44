"""Times a command stream: a command processor feeds a queue of kernels and a queue of transfers.

The kernel at the head of its queue, the transfer at the head of the other, and the fetching of
commands all run at once, and share the port of each memory.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ethosc.formats.payload import CONSTANTS, Payload
from ethosc.sim.hardware import OPERATIONS_IN_FLIGHT
from ethosc.stream.cost import Demand, demand_of, is_chained, u85_demand
from ethosc.stream.operations import DMA_WAIT, Operation, read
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


@dataclass(frozen=True)
class Timing:
    cycles: int
    corrected_cycles: int
    """The cycles if no kernel overlaps the one before it. This is the pessimistic figure."""
    beats: Beats
    shares: tuple[Share, ...]


def time_stream(
    stream: Payload | bytes, target: Target, vela_cycles: Mapping[int, float] | None = None
) -> Timing:
    """Estimates how long a payload, or its commands, takes on a target.

    The U85's arithmetic is not modelled. `vela_cycles` gives Vela's figure for each of its kernels,
    by the kernel's offset. Without that, a U85's cycles are only a lower bound.
    """
    commands = stream.commands if isinstance(stream, Payload) else stream
    return time_operations(read(commands), system_of(target), vela_cycles)


def time_operations(
    operations: Sequence[Operation], system: System, vela_cycles: Mapping[int, float] | None = None
) -> Timing:
    demands = _demands(operations, system, vela_cycles or {})
    overlapped, serial = (_finish_times(operations, demands, system, x) for x in (True, False))
    reads, writes = (
        [sum(getattr(demand, side)[memory] for demand in demands) for memory in (SRAM, EXTERNAL)]
        for side in ("reads", "writes")
    )
    reads[system.constants] += (operations[-1].offset + 8) // system.beat_bytes if operations else 0
    return Timing(
        round(max(overlapped, default=0)),
        round(max(serial, default=0)),
        Beats(reads[SRAM], writes[SRAM], reads[EXTERNAL], writes[EXTERNAL]),
        _shares(operations, demands, overlapped, serial, system),
    )


def _demands(
    operations: Sequence[Operation], system: System, vela_cycles: Mapping[int, float]
) -> list[Demand]:
    if system.hardware.family != "u85":
        return [demand_of(operation, system) for operation in operations]
    demands: list[Demand] = []
    chain: list[Demand] = []
    for operation in operations:
        if operation.is_transfer:
            demands.append(demand_of(operation, system))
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
    loads: tuple[float, float]
    """The share of each port that it uses at full speed."""


class _Queues:
    def __init__(self, count: int) -> None:
        self.now = 0.0
        self.finished = [0.0] * (count + 1)
        """The time for each operation. The last place is for the fetching of commands."""
        self.kernels, self.transfers, self.fetches = deque[_Job](), deque[_Job](), deque[_Job]()

    def run_until(self, queue: deque[_Job], length: int) -> None:
        while len(queue) > length:
            active = [each for each in (self.kernels, self.transfers, self.fetches) if each]
            heads = [each[0] for each in active]
            speeds = _speeds(heads)
            elapsed = min([job.idle or job.left / x for job, x in zip(heads, speeds, strict=True)])
            self.now += elapsed
            for each, job, speed in zip(active, heads, speeds, strict=True):
                if job.idle:
                    job.idle = job.idle - elapsed if job.idle > elapsed + _NEGLIGIBLE else 0
                    continue
                job.left -= elapsed * speed
                if job.left < _NEGLIGIBLE:
                    self.finished[each.popleft().index] = self.now


def _speeds(jobs: list[_Job]) -> list[float]:
    """A port that is asked for too much gives its users equal parts, or less if they need less."""
    speeds = [1.0] * len(jobs)
    for port in (EXTERNAL, SRAM) if len(jobs) > 1 else ():
        asked = [0 if x.idle else x.loads[port] * v for x, v in zip(jobs, speeds, strict=True)]
        if sum(asked) > 1:
            room, users = 1.0, len(jobs)
            for load in sorted(asked):
                if load * users > room:
                    break
                room, users = room - load, users - 1
            most = room / max(users, 1)
            speeds = [v * most / x if x > most else v for x, v in zip(asked, speeds, strict=True)]
    return speeds


def _finish_times(
    operations: Sequence[Operation], demands: Sequence[Demand], system: System, overlaps: bool
) -> list[float]:
    """Unless `overlaps`, each kernel starts on an empty pipeline, and no command runs ahead."""
    queues, is_u85 = _Queues(len(operations)), system.hardware.family == "u85"
    pace = system.cycles_per_constant_byte
    loads = (1.0, 0.0) if system.constants == SRAM else (0.0, 1.0)

    def fetch(size: int) -> None:
        queues.fetches.append(_Job(-1, 0, size * pace, loads))
        queues.run_until(queues.fetches, 0)

    fetched, layout = 0, (0, 0)
    for index, (operation, demand) in enumerate(zip(operations, demands, strict=True)):
        fetch(operation.waits_offset + 4 - fetched)
        for code, count in operation.waits:
            queues.run_until(queues.transfers if code == DMA_WAIT else queues.kernels, count & 15)
        if operation.waits:
            fetch(operation.offset - operation.waits_offset)
        fetched, registers, idle = operation.offset + 4, operation.registers, demand.latency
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
        alone = demand.cycles(system)
        shares = (
            demand.bus_cycles(system, SRAM) / alone,
            demand.bus_cycles(system, EXTERNAL) / alone,
        )
        queue.append(_Job(index, idle, alone, shares))
    queues.run_until(queues.kernels, 0)
    queues.run_until(queues.transfers, 0)
    return queues.finished[:-1]


def _shares(
    operations: Sequence[Operation],
    demands: Sequence[Demand],
    overlapped: Sequence[float],
    serial: Sequence[float],
    system: System,
) -> tuple[Share, ...]:
    shares: list[Share] = []
    loads: list[tuple[Operation, float]] = []
    now = serial_now = 0.0
    for operation, demand, end, serial_end in zip(
        operations, demands, overlapped, serial, strict=True
    ):
        external = demand.bus_cycles(system, EXTERNAL) if system.constants == EXTERNAL else 0
        if _is_load(operation) and operation is not operations[-1]:
            loads.append((operation, external))
            continue
        if system.arena == EXTERNAL and not _reads_constants(operation):
            external = 0
        external += sum(cycles for load, cycles in loads if _uses(operation, load))
        loads = [entry for entry in loads if not _uses(operation, entry[0])]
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
    return "WEIGHT_REGION" in operation.registers and not operation.registers["WEIGHT_REGION"]


def _uses(operation: Operation, load: Operation) -> bool:
    """Whether an operation reads what a transfer of constants wrote."""
    r, region = operation.registers, load.registers["DMA0_DST_REGION"]
    if region & 0x100:
        return bool(r["ACTIVATION"] & 0x1F)
    start = load.registers["DMA0_DST"]
    end = start + load.registers["DMA0_LEN"]
    return any(
        r[name + "_REGION"] == region and start <= r[name + base] < end
        for name, base in (("WEIGHT", "_BASE"), ("IFM", "_BASE0"), ("IFM2", "_BASE0"))
    )
