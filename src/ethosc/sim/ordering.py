"""Finds races with DMA: transfers run beside other operations unless the stream waits.

The NPU keeps a queue of each kind. A command returns once its work is queued, and a wait returns
once all but the newest so many of a queue are done. Races between two operations that are not
transfers are a matter of block dependencies, which `stream.hazards` checks. Those cover only
feature maps, so weights that one operation writes for another need a wait too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.hardware import OPERATIONS_IN_FLIGHT, Hardware
from ethosc.sim.memory import Block, ByteRange
from ethosc.sim.operation import Footprint, Operation

_Job = list[tuple[Operation, Footprint]]
"""One place in a queue: an operation, or a chain of them."""


def require_no_race(operations: Sequence[Operation], hardware: Hardware) -> None:
    """Every footprint must be known to lie inside its region."""
    for operation, text in races(operations, hardware):
        raise SimulationError(f"{operation.place}: {text}")


def races(operations: Sequence[Operation], hardware: Hardware) -> Iterator[tuple[Operation, str]]:
    """Each operation that needs another wait before it, with the reason."""
    transfers: deque[_Job] = deque(maxlen=hardware.transfers_in_flight)
    others: deque[_Job] = deque(maxlen=OPERATIONS_IN_FLIGHT)
    job: _Job = []
    for operation in operations:
        _drain(transfers, operation.waits.transfers)
        _drain(others, operation.waits.operations)
        footprint = operation.work.footprint()
        if operation.is_transfer:
            _drain(transfers, hardware.transfers_in_flight - 1)
            yield from _races(operation, footprint, [*transfers, *others, job])
            transfers.append([(operation, footprint)])
        else:
            yield from _races(operation, footprint, transfers)
            if footprint.prefetched:
                yield from _races(operation, Footprint([*footprint.prefetched], []), others)
            job.append((operation, footprint))
            if not footprint.chained:
                others.append(job)
                job = []


def _drain(queue: deque[_Job], remaining: int | None) -> None:
    while remaining is not None and len(queue) > remaining:
        queue.popleft()


def _races(
    operation: Operation, footprint: Footprint, running: Iterable[_Job]
) -> Iterator[tuple[Operation, str]]:
    for earlier, theirs in chain.from_iterable(running):
        for ours_does, theirs_does, where in _conflicts(footprint, theirs):
            text = (
                f"it {ours_does} {where}, which {earlier.place} {theirs_does}, "
                f"with no wait between them\n  {operation.work}\n  {earlier.work}"
            )
            yield operation, text


def _conflicts(ours: Footprint, theirs: Footprint) -> Iterator[tuple[str, str, ByteRange]]:
    for ours_does, blocks, theirs_does, others in (
        ("reads", ours.reads, "writes", theirs.writes),
        ("writes", ours.writes, "reads", theirs.reads),
        ("writes", ours.writes, "writes", theirs.writes),
    ):
        if (where := shared_byte(blocks, others)) is not None:
            yield ours_does, theirs_does, where


def shared_byte(ours: Sequence[Block], theirs: Sequence[Block]) -> ByteRange | None:
    """A byte that is in both, if there is one."""
    found = (_first_shared(a, b) for a in ours for b in theirs if a.region == b.region)
    return next((where for where in found if where is not None), None)


def _first_shared(a: Block, b: Block) -> ByteRange | None:
    """Strided blocks may interleave, so ranges that overlap are compared byte by byte."""
    starts, ends = zip(*((s.address, s.end) for s in (a.span(), b.span())), strict=True)
    if max(starts) >= min(ends):
        return None
    base = min(starts)
    marks = np.zeros((2, max(ends) - base), bool)
    for mark, block in zip(marks, (a, b), strict=True):
        shape, strides = (*block.shape, block.dtype.itemsize), (*block.strides, 1)
        np.ndarray(shape, bool, mark, block.address - base, strides)[...] = True
    shared = marks[0] & marks[1]
    return ByteRange(a.region, base + int(shared.argmax()), 1) if shared.any() else None
