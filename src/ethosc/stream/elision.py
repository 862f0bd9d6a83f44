"""Removes the copies of a U55 or U65 stream that other addresses make needless.

Vela lets an operation write straight into a concatenation only if nothing else reads its result.
So it copies a skip connection, the inner one of two concatenations, and a tensor that is read in
two shapes. But every operand has a base and strides of its own. If all the operations that use one
side of a copy can address the other side instead, the two become one tensor.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ethosc.formats.payload import Payload
from ethosc.stream.blocks import best_block
from ethosc.stream.copies import only_copies
from ethosc.stream.cost import kernel_demand
from ethosc.stream.dataflow import (
    ALIGNMENT,
    Buffer,
    Dataflow,
    Task,
    buffer_of_accesses,
    port_access,
)
from ethosc.stream.footprint import Access, accesses_of
from ethosc.stream.geometry import BRICK, Format, geometry_of
from ethosc.stream.operations import Registers
from ethosc.stream.system import SRAM, System

_BRICKED, _FORMAT_BITS, _REGISTER_BITS = 0x40, 0xC0, 0xFFFF


class _Use(NamedTuple):
    time: int
    """The index of the task. The inputs are written at -1, and the outputs read after the last."""
    access: Access


def without_copies(flow: Dataflow, payload: Payload, system: System) -> Dataflow | None:
    """None if no copy can go. The result's tensors have yet to be placed."""
    merger = _Merger(flow, payload, system)
    # An inner concatenation can move into an outer one only with all that was moved into it.
    removed = [time for time in range(len(flow.tasks)) if merger.remove(time)]
    return merger.dataflow(set(removed)) if removed else None


class _Merger:
    def __init__(self, flow: Dataflow, payload: Payload, system: System) -> None:
        self._system, self._tasks, self._ports = system, list(flow.tasks), flow.ports
        self._uses: dict[int, list[_Use]] = {index: [] for index in range(len(flow.buffers))}
        for (is_output, index), buffer in flow.ports.items():
            slot = (payload.outputs if is_output else payload.inputs)[index]
            time = len(flow.tasks) if is_output else -1
            self._uses[buffer].append(_Use(time, port_access(slot, not is_output)))
        for time, task in enumerate(flow.tasks):
            for name, buffer in task.buffers.items():
                self._uses[buffer].append(_Use(time, task.access(name)))
        self._live = sum(map(self._bytes_in_use, self._uses.values()), np.zeros(1, np.int64))
        self._most = self._live.max()

    def remove(self, time: int) -> bool:
        """Removes the task if it is a copy, and if that saves cycles and takes no more SRAM."""
        copy = self._tasks[time]
        if copy.buffers.keys() != {"IFM", "OFM"} or not _is_copy(copy):
            return False
        ends = {name: _addresses(copy, name) for name in ("IFM", "OFM")}
        source, target = ends.values()
        if source is None or target is None or not self._hold_the_same(time, source, target):
            return False
        # Whatever wrote the source may write to the target, or the target's readers may read it.
        return self._merge(time, "IFM", "OFM") or self._merge(time, "OFM", "IFM")

    def dataflow(self, removed: set[int]) -> Dataflow:
        kept = [time for time in range(len(self._tasks)) if time not in removed]
        times = {-1: -1, len(self._tasks): len(kept), **{old: new for new, old in enumerate(kept)}}
        buffers = {
            index: _buffer([_Use(times[time], access) for time, access in uses])
            for index, uses in self._uses.items()
        }
        order = sorted(buffers, key=lambda index: buffers[index].birth)
        numbers = {index: number for number, index in enumerate(order)}
        tasks = [
            replace(task, buffers={name: numbers[x] for name, x in task.buffers.items()})
            for task in map(self._tasks.__getitem__, kept)
        ]
        ports = {key: numbers[index] for key, index in self._ports.items()}
        return Dataflow(tasks, [buffers[index] for index in order], ports, is_placed=False)

    def _hold_the_same(self, time: int, source: np.ndarray, target: np.ndarray) -> bool:
        """Whether neither side of the copy is written again while the other is still in use."""
        buffers = self._tasks[time].buffers
        if buffers["IFM"] == buffers["OFM"]:
            return False
        sources, targets = (
            _meeting([use for use in self._uses[buffers[name]] if use.time != time], where)
            for name, where in (("IFM", source), ("OFM", target))
        )

        def spoils(ours: list[_Use], theirs: list[_Use]) -> bool:
            last = max((use.time for use in theirs), default=time)
            return any(time < use.time <= last for use in ours if use.access.is_write)

        is_new = all(use.time > time for use in targets)
        return is_new and not spoils(sources, targets) and not spoils(targets, sources)

    def _merge(self, time: int, gone: str, kept: str) -> bool:
        """Moves every use of the buffer on one side of the copy to the other side."""
        copy = self._tasks[time]
        old, new = copy.buffers[gone], copy.buffers[kept]
        if old in self._ports.values():
            return False
        moved: dict[int, Task] = {}
        move = _Move(copy, gone, kept, self._system)
        uses = [use for use in self._uses[new] if use.time != time]
        for at, access in self._uses[old]:
            if at != time:
                if not (task := move(moved.get(at, self._tasks[at]), access.name)):
                    return False
                moved[at] = task
                uses.append(_Use(at, task.access(access.name)))
        lost = sum(self._cycles(task) - self._cycles(self._tasks[at]) for at, task in moved.items())
        if not moved or lost >= self._cycles(copy):
            return False
        before = self._bytes_in_use(self._uses[old]) + self._bytes_in_use(self._uses[new])
        live = self._live - before + self._bytes_in_use(uses)
        if live.max() > self._most:
            return False
        self._live, self._uses[new] = live, uses
        del self._uses[old]
        for at, task in moved.items():
            self._tasks[at] = task
        return True

    def _cycles(self, task: Task) -> float:
        assert task.geometry
        block = best_block(task.geometry, 0, SRAM, None, self._system)
        demand = kernel_demand(task.geometry, block, self._system)
        return demand.cycles(self._system) + demand.latency

    def _bytes_in_use(self, uses: list[_Use]) -> np.ndarray:
        """By one buffer, in each task from the time before the first."""
        buffer, live = _buffer(uses), np.zeros(len(self._tasks) + 2, np.int64)
        live[buffer.birth + 1 : buffer.death + 2] = buffer.ends - buffer.starts
        return live


class _Move:
    """Gives an operand that lies within one side of a copy the same place in the other side."""

    def __init__(self, copy: Task, gone: str, kept: str, system: System) -> None:
        self._copy, self._kept, self._system = copy, kept, system
        old, access = _addresses(copy, gone), copy.access(gone)
        assert old is not None
        self._start, self._places = access.start, np.full(access.end - access.start, -1)
        self._places[old - self._start] = _addresses(copy, kept)

    def __call__(self, task: Task, name: str) -> Task | None:
        """None if the operand's bytes are not all there, or no base and strides describe them."""
        access, old = task.access(name), _addresses(task, name)
        is_within = self._start <= access.start and access.end <= self._start + len(self._places)
        if old is None or not is_within or (new := self._places[old - self._start]).min() < 0:
            return None
        size, is_bricked = (
            _format(task, name).element_bytes,
            _format(self._copy, self._kept).bricked,
        )
        if not (found := _as_bricks(new, size) if is_bricked else _as_pixels(new, size)):
            return None
        registers = Registers(task.operation.registers)
        registers.update({f"{name}_{key}": value for key, value in found.items()})
        registers[name + "_PRECISION"] &= ~_FORMAT_BITS
        registers[name + "_PRECISION"] |= _BRICKED * is_bricked
        operation = replace(task.operation, registers=registers)
        geometry = geometry_of(operation)
        again = next(x for x in accesses_of(operation, geometry, self._system) if x.name == name)
        accesses = [again if x.name == name else x for x in task.accesses]
        buffers = {**task.buffers, name: self._copy.buffers[self._kept]}
        return replace(
            task, operation=operation, geometry=geometry, accesses=accesses, buffers=buffers
        )


def _buffer(uses: list[_Use]) -> Buffer:
    return buffer_of_accesses(sorted(uses, key=lambda use: use.time))


def _format(task: Task, name: str) -> Format:
    store: Format = getattr(task.geometry, name.lower())
    return store


def _is_copy(task: Task) -> bool:
    """It must not clamp either."""
    r = task.operation.registers
    if task.geometry is None or not only_copies(task.geometry, r):
        return False
    half = 1 << 8 * task.geometry.ofm.element_bytes - 1
    whole_range = -half & _REGISTER_BITS, half - 1
    return (r["ACTIVATION_MIN"], r["ACTIVATION_MAX"]) == whole_range


def _addresses(task: Task, name: str) -> np.ndarray | None:
    """Of each byte of a feature map in one tile, by row, column and place in the pixel."""
    access = task.access(name)
    if name not in ("IFM", "IFM2", "OFM") or access.bases != (name + "_BASE0",):
        return None
    parts, store = [_grid(*grid) for grid in access.grids], _format(task, name)
    brick = BRICK * store.element_bytes
    # The grid of the whole bricks has the rows, the bricks, and then all the columns of a brick.
    if store.bricked and parts[0].shape[2] >= brick:
        whole = parts[0].reshape(*parts[0].shape[:2], -1, brick).swapaxes(1, 2)
        parts[0] = whole.reshape(*whole.shape[:2], -1)
    return np.concatenate(parts, 2)


def _grid(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    steps = np.ix_(*(np.arange(size) * step for size, step in zip(shape, strides, strict=True)))
    return np.asarray(sum(steps, address))


def _meeting(uses: list[_Use], addresses: np.ndarray) -> list[_Use]:
    """Those that touch any of the addresses."""
    low, high = int(addresses.min()), int(addresses.max())
    near = [use for use in uses if use.access.start <= high and low < use.access.end]
    start = min([low, *(use.access.start for use in near)])
    marked = np.zeros(max([high + 1, *(use.access.end for use in near)]) - start, bool)
    marked[addresses - start] = True

    def meets(access: Access) -> bool:
        grids = access.grids or [(access.start, (access.end - access.start,), (1,))]
        return any(
            np.ndarray(shape, bool, marked, at - start, steps).any() for at, shape, steps in grids
        )

    return [use for use in near if meets(use.access)]


def _step(addresses: np.ndarray, axis: int, otherwise: int) -> int:
    first = addresses[tuple(slice(None) if each == axis else 0 for each in range(3))]
    return int(first[1] - first[0]) if len(first) > 1 else otherwise


def _as_pixels(addresses: np.ndarray, size: int) -> dict[str, int] | None:
    """The registers of an NHWC map with these addresses, if its rows follow one another."""
    _, width, depth = addresses.shape
    base, across = int(addresses[0, 0, 0]), _step(addresses, 1, depth)
    down = _step(addresses, 0, width * across)
    in_order = across >= depth and down >= (width - 1) * across + depth
    if not in_order or base % size or across % size or down % size:
        return None
    if not np.array_equal(addresses, _grid(base, addresses.shape, (down, across, 1))):
        return None
    return {"BASE0": base, "STRIDE_Y": down, "STRIDE_X": across, "STRIDE_C": size}


def _as_bricks(addresses: np.ndarray, size: int) -> dict[str, int] | None:
    """The same for NHCWB16, which keeps each row of 16 channels together."""
    (_, width, depth), brick = addresses.shape, BRICK * size
    base, deeper = int(addresses[0, 0, 0]), _step(addresses[..., ::brick], 2, width * brick)
    down = _step(addresses, 0, -(-depth // brick) * deeper)
    if min(down, deeper) < width * brick or any(x % ALIGNMENT for x in (base, down, deeper)):
        return None
    place, byte = np.divmod(np.arange(depth), brick)
    wanted = _grid(base, (*addresses.shape[:2], 1), (down, brick, 0)) + place * deeper + byte
    if not np.array_equal(addresses, wanted):
        return None
    return {"BASE0": base, "STRIDE_Y": down, "STRIDE_X": brick, "STRIDE_C": deeper}
