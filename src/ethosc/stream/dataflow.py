"""Lifts a U55 or U65 stream into tasks, and finds its tensors by the last writer of each byte."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ethosc.formats.payload import CONSTANTS, Payload, Slot
from ethosc.stream.copies import fastest_copy
from ethosc.stream.footprint import WEIGHT_STREAMS, Access, accesses_of
from ethosc.stream.geometry import Geometry, Kind, geometry_of
from ethosc.stream.operations import INTERNAL, Operation, Registers, read
from ethosc.stream.system import System

ALIGNMENT = 16
"""Of bricks, weight streams and transfers."""

_UNWRITTEN = -1


class NotLiftable(Exception):
    """The stream does something that rescheduling could break."""


@dataclass(slots=True)
class Task:
    """An operation of the original stream. Transfers that only buffer weights are not tasks."""

    operation: Operation
    """It reads its weights from the constants, even if the original stream buffers them."""
    geometry: Geometry | None
    """None for a transfer."""
    accesses: list[Access]
    buffers: dict[str, int] = field(default_factory=dict)
    """For the name of each access to the SRAM, the index of its buffer."""
    weights: tuple[Access, ...] = ()
    """Its streams of weights and scales, if it has weights and all are among the constants."""
    shares_weights: bool = False

    def access(self, name: str) -> Access:
        return next(access for access in self.accesses if access.name == name)


@dataclass
class Buffer:
    """Bytes of SRAM that must move together: a tensor, its parts, and any result made in place."""

    birth: int
    """The first task that it is live in. The inputs are born before the first, at -1."""
    starts: np.ndarray
    ends: np.ndarray
    """With `starts`, its live addresses in each task from its birth on."""
    is_port: bool
    """It holds an input or an output."""

    @property
    def death(self) -> int:
        return self.birth + len(self.starts) - 1


@dataclass
class Dataflow:
    tasks: list[Task]
    buffers: list[Buffer]
    ports: dict[tuple[bool, int], int]
    """The buffer of each input and output in SRAM, by whether it is an output and its index."""
    is_placed: bool = True
    """Whether the buffers keep clear of one another at their present addresses."""


def lift(payload: Payload, system: System) -> Dataflow:
    tracker = _Tracker(payload, system)
    ports = {
        (False, index): tracker.write(port_access(slot, True), -1)
        for index, slot in enumerate(payload.inputs)
    }
    tasks, touched = [], []
    for time, operation in enumerate(read(payload.commands)):
        operation = operation if operation.is_transfer else fastest_copy(operation, system)
        geometry = None if operation.is_transfer else geometry_of(operation)
        accesses = accesses_of(operation, geometry, system)
        operation.registers = _used_registers(operation.registers, geometry, accesses)
        task = tracker.unbuffered(Task(operation, geometry, accesses))
        tasks.append(task)
        touched.append(tracker.run(task, time))
    for index, slot in enumerate(payload.outputs):
        ports[True, index] = tracker.read(port_access(slot, False), len(tasks))

    # A load that nothing reads any more has buffered weights.
    kept = [
        time
        for time, names in enumerate(touched)
        if names.get("DMA0_DST") not in tracker.loads or names["DMA0_DST"] in tracker.were_read
    ]
    times = {-1: -1, len(tasks): len(kept), **{old: new for new, old in enumerate(kept)}}
    groups: dict[int, list[tuple[int, Access]]] = {}
    for index, (time, access) in enumerate(tracker.accesses):
        if time in times and access.region == system.sram_region:
            groups.setdefault(tracker.root(index), []).append((times[time], access))
    numbers = {root: number for number, root in enumerate(groups)}

    def buffer_of(index: int) -> int | None:
        return numbers.get(tracker.root(index))

    users = Counter(task.access("WEIGHT").start for task in tasks if task.weights)
    for time in kept:
        task, found = tasks[time], ((x, buffer_of(at)) for x, at in touched[time].items())
        task.buffers = {name: buffer for name, buffer in found if buffer is not None}
        task.shares_weights = bool(task.weights) and users[task.access("WEIGHT").start] > 1
    return Dataflow(
        [tasks[time] for time in kept],
        list(map(buffer_of_accesses, groups.values())),
        {key: buffer for key, at in ports.items() if (buffer := buffer_of(at)) is not None},
    )


class _Tracker:
    """Follows the writer of every byte, and joins each read with the writes that it reads."""

    def __init__(self, payload: Payload, system: System) -> None:
        self.accesses: list[tuple[int, Access]] = []
        self.loads: dict[int, int] = {}
        """For each write by a transfer of constants, from its address to the constants'."""
        self.were_read: set[int] = set()
        self._parents: list[int] = []
        size = max(payload.scratch_size, payload.fast_scratch_size or 0)
        self._region = system.sram_region
        self._writers = np.full(size + ALIGNMENT, _UNWRITTEN, np.int32)

    def run(self, task: Task, time: int) -> dict[str, int]:
        """Returns the index of each of its accesses to the SRAM."""
        local = [access for access in task.accesses if access.region == self._region]
        found = {x.name: self.read(x, time) for x in local if not x.is_write}
        for written in (access for access in local if access.is_write):
            found[written.name] = index = self.write(written, time)
            for other in local:
                if not other.is_write and other.meets(written):
                    self._join(index, found[other.name])
            if task.geometry is None and (source := task.access("DMA0_SRC")).region == CONSTANTS:
                self.loads[index] = source.start - written.start
        return found

    def unbuffered(self, task: Task) -> Task:
        """Points its weights and scales back at the constants that they are copies of."""
        streams = [access for access in task.accesses if access.name in WEIGHT_STREAMS]
        sources = [self._source_of(access) for access in streams]
        if task.geometry and task.geometry.has_weights and all(sources):
            task.weights = tuple(filter(None, sources))
            task.accesses = [x for x in task.accesses if x not in streams] + list(task.weights)
            for access in task.weights:
                task.operation.registers[access.region_register] = CONSTANTS
                task.operation.registers[access.bases[0]] = access.start
        return task

    def _source_of(self, access: Access) -> Access | None:
        if access.region != self._region:
            return access if access.region == CONSTANTS else None
        writer, *others = self._writers_of(access)
        if others or writer not in self.loads:
            return None
        return access.moved(CONSTANTS, self.loads[writer])._replace(bases=access.bases)

    def write(self, access: Access, time: int) -> int:
        index = self._add(access, time)
        for view in self._views(access):
            view[...] = index
        return index

    def read(self, access: Access, time: int) -> int:
        index, writers = self._add(access, time), self._writers_of(access)
        # The length of a transfer is rounded up, so it alone may read bytes that hold nothing.
        if _UNWRITTEN in writers and access.name != "DMA0_SRC":
            raise NotLiftable("it reads memory that an earlier run has left")
        for writer in writers - {_UNWRITTEN}:
            self.were_read.add(writer)
            self._join(index, writer)
        return index

    def root(self, index: int) -> int:
        while (parent := self._parents[index]) != index:
            self._parents[index], index = self._parents[parent], parent
        return index

    def _join(self, a: int, b: int) -> None:
        self._parents[self.root(a)] = self.root(b)

    def _add(self, access: Access, time: int) -> int:
        self.accesses.append((time, access))
        self._parents.append(len(self._parents))
        return self._parents[-1]

    def _writers_of(self, access: Access) -> set[int]:
        found: set[int] = set()
        for view in self._views(access):
            flat = view.ravel()
            found.update(flat[:1].tolist(), np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist())
        return found

    def _views(self, access: Access) -> Iterator[np.ndarray]:
        if access.region != self._region:
            return
        if not 0 <= access.start < access.end <= len(self._writers):
            raise NotLiftable("it reaches outside its scratch")
        if not access.grids:
            yield self._writers[access.start : access.end]
        for address, shape, strides in access.grids:
            yield np.ndarray(shape, np.int32, self._writers, 4 * address, [4 * x for x in strides])


def port_access(slot: Slot, is_input: bool) -> Access:
    return Access("PORT", slot.region, slot.offset, slot.offset + slot.nbytes, is_input, ())


def buffer_of_accesses(accesses: Sequence[tuple[int, Access]]) -> Buffer:
    """A byte is live between a write and a read, so a buffer may grow and shrink as it lives."""
    birth, count = accesses[0][0], accesses[-1][0] - accesses[0][0] + 1
    far = 1 << 40
    # The starts, and the negated ends, of the reads and of the writes in each task.
    reads, writes = np.full((2, 2, count), far)
    for time, access in accesses:
        column = (writes if access.is_write else reads)[:, time - birth]
        column[0], column[1] = min(column[0], access.start), min(column[1], -access.end)
    written = np.minimum.accumulate(writes, axis=1)
    still_read = np.minimum.accumulate(reads[:, ::-1], axis=1)[:, ::-1]
    live = np.maximum(written, still_read)
    live[:, live.sum(0) >= 0] = far
    bounds = np.minimum(live, np.minimum(reads, writes)) // ALIGNMENT * ALIGNMENT
    # Between two parts that never live at once, it keeps what it had.
    bounds = bounds[:, np.maximum.accumulate(np.arange(count) * (bounds[0] < far))]
    return Buffer(birth, bounds[0], -bounds[1], any(x.name == "PORT" for _, x in accesses))


def _used_registers(
    registers: Registers, geometry: Geometry | None, accesses: list[Access]
) -> Registers:
    """Without the stale addresses of other operations, which would be set again for nothing."""
    if geometry is None:
        if any(registers[x + "_REGION"] >> 9 for x in ("DMA0_SRC", "DMA0_DST")):
            raise NotLiftable("it has a strided transfer")
        if accesses[0].region == INTERNAL:
            raise NotLiftable("it reads the internal RAM")
        return registers
    names = {access.name for access in accesses}
    unused = [name for name in ("WEIGHT", "SCALE") if name not in names]
    unused += [f"{name}1_BASE" for name in ("WEIGHT", "SCALE") if name + "1" not in names]
    if geometry.kind is Kind.ELEMENTWISE:
        unused += ["IFM_PAD", "KERNEL"] + ([] if geometry.ifm2 else ["IFM2_BASE", "IFM2_REGION"])
    else:
        unused += ["IFM2"]
    return Registers(item for item in registers.items() if not item[0].startswith(tuple(unused)))
