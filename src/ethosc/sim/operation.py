"""The interface that all operations share, and the machine state that they act on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ethosc.sim.kernels import KernelCache
from ethosc.sim.memory import Block, Memory


@dataclass(slots=True)
class Machine:
    memory: Memory
    kernels: KernelCache
    chain_buffers: dict[int, np.ndarray] = field(default_factory=dict)
    """Results that a U85 passes along a chain of operations, without writing them to memory."""
    accumulators: np.ndarray | None = None
    """Sums that a U85 operation left for the next one."""


class Footprint(NamedTuple):
    """The memory that an operation may touch, whatever its data."""

    reads: list[Block]
    writes: list[Block]
    chained: bool = False
    """Whether the operation is chained to the next one, so that the two run together."""
    prefetched: Sequence[Block] = ()
    """The weights and scales among `reads`. The NPU fetches them regardless of BLOCKDEP."""


class Work(Protocol):
    """The registers that one operation uses, decoded. `str()` describes it on one line."""

    def execute(self, machine: Machine) -> np.ndarray | None:
        """Change the machine, and return the feature map made, if there is one."""

    def footprint(self) -> Footprint: ...


class Waits(NamedTuple):
    """How many earlier DMA transfers and other operations may still run. None means no limit."""

    transfers: int | None = None
    operations: int | None = None


@dataclass(frozen=True, slots=True)
class Operation:
    """One convolution, pooling, elementwise, resize or DMA operation of a command stream."""

    index: int
    """Its place among the stream's operations, from 0. DMA transfers count."""
    offset: int
    """The byte offset of its NPU_OP command from the first command, after the driver's header.

    Vela's debug database has a `queue` row for each stripe that it schedules, with the offset of
    that stripe's last NPU_OP command. Transposes and matrix products take several operations a
    stripe, so an operation belongs to the first row whose offset is not less than its own.
    """
    work: Work
    is_transfer: bool
    waits: Waits
    """What the stream waits for between the previous operation and this one."""

    @property
    def place(self) -> str:
        return f"operation {self.index} at {self.offset:#x}"

    def __str__(self) -> str:
        return f"{self.place}: {self.work}"
