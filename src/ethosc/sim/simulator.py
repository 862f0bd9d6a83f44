"""Running a payload: place the inputs, execute each operation, collect the outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ethosc.errors import InputError, SimulationError
from ethosc.formats.payload import FAST_SCRATCH, INPUTS, OUTPUTS, SCRATCH, Payload, Slot
from ethosc.sim.decoder import decode
from ethosc.sim.kernels import KernelCache, round_up
from ethosc.sim.memory import SHRAM, ByteRange, Memory, Region, UndefinedRead
from ethosc.sim.operation import Machine, Operation
from ethosc.sim.ordering import require_no_race

Observer = Callable[[Operation, np.ndarray], None]

_TENSOR_ALIGNMENT = 16


class Simulator:
    """Runs one payload any number of times. It decodes everything once."""

    def __init__(self, payload: Payload) -> None:
        for slot in (*payload.inputs, *payload.outputs):
            if slot.element_size not in (1, 2, 4, 8):
                raise SimulationError(f"elements of {slot.element_size} bytes are not modelled")
        self.payload = payload
        self._hardware, self.operations = decode(payload.commands)
        self._kernels = KernelCache()
        self._is_ordered = False
        recorded = payload.fast_scratch_size
        self.fast_scratch_size = self._fast_scratch_used() if recorded is None else recorded
        """The size that the payload records, or else the extent that the commands write."""

    def run(
        self, inputs: Sequence[np.ndarray], observe: Observer | None = None
    ) -> list[np.ndarray]:
        """Run on integer arrays, which are copied as flat bytes, and return signed integers.

        `observe` is called after each operation except DMA, with its output as an array of
        height x width x channels.
        """
        with self._memory() as memory:
            self._place(inputs, memory)
            self._execute(memory, observe)
            return [_collect(i, slot, memory) for i, slot in enumerate(self.payload.outputs)]

    def run_in(self, scratch: Region, finished: Sequence[Slot]) -> None:
        """Run on a scratch that holds the inputs, and outlives the call. Afterwards, each of the
        `finished` outputs must be fully written."""
        before = scratch.copy()
        with self._memory(scratch) as memory:
            try:
                self._execute(memory, None)
            except UndefinedRead:
                # Vela may copy undefined bytes that it overwrites later. Run with two different
                # fills, and mark the bytes that differ as undefined.
                first, second = (self._run_filled(before.copy(), byte) for byte in (0x55, 0xAA))
                scratch.data[:], scratch.unwritten[:] = first, first != second
            for slot in finished:
                _collect(self.payload.outputs.index(slot), slot, memory)

    def _run_filled(self, scratch: Region, byte: int) -> np.ndarray:
        with self._memory(scratch) as memory:
            memory.fill_undefined(byte)
            self._execute(memory, None)
        return scratch.data

    @contextlib.contextmanager
    def _memory(self, scratch: Region | None = None) -> Iterator[Memory]:
        sizes = {
            SCRATCH: self.payload.scratch_size,
            FAST_SCRATCH: self.fast_scratch_size,
            SHRAM: self._hardware.shram_size,
            INPUTS: self._extent(INPUTS),
            OUTPUTS: self._extent(OUTPUTS),
        }
        try:
            yield Memory(self.payload.weights, sizes, scratch)
        except MemoryError:
            raise SimulationError("there is not enough memory to simulate this model") from None

    def _execute(self, memory: Memory, observe: Observer | None) -> None:
        self._kernels.start_run()
        machine = Machine(memory, self._kernels)
        for operation in self.operations:
            written = _execute(operation, machine)
            if observe is not None and written is not None:
                observe(operation, written)
        if not self._is_ordered:
            require_no_race(self.operations, self._hardware)
            self._is_ordered = True

    def _place(self, inputs: Sequence[np.ndarray], memory: Memory) -> None:
        slots = self.payload.inputs
        if len(inputs) != len(slots):
            raise InputError(f"the command stream takes {len(slots)} inputs, not {len(inputs)}")
        for index, (array, slot) in enumerate(zip(inputs, slots, strict=True)):
            fits = array.itemsize == slot.element_size and array.size == slot.elements
            if array.dtype.kind not in "iub" or not fits:
                raise InputError(
                    f"input {index} must be {slot.elements:,} integers of "
                    f"{8 * slot.element_size} bits, not {array.dtype}{list(array.shape)}"
                )
            data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
            try:
                memory.write_bytes(_span(slot), data)
            except SimulationError as error:
                raise SimulationError(f"input {index}: {error}") from None

    def _fast_scratch_used(self) -> int:
        blocks = (b for operation in self.operations for b in operation.work.footprint().writes)
        return max((b.span().end for b in blocks if b.region == FAST_SCRATCH), default=0)

    def _extent(self, region: int) -> int:
        """The size of a region that holds only inputs or outputs. No payload records it."""
        slots = (*self.payload.inputs, *self.payload.outputs)
        end = max((slot.offset + slot.nbytes for slot in slots if slot.region == region), default=0)
        return round_up(end, _TENSOR_ALIGNMENT)


def _execute(operation: Operation, machine: Machine) -> np.ndarray | None:
    try:
        return operation.work.execute(machine)
    except SimulationError as error:
        raise type(error)(f"{operation.place}: {error}\n  {operation.work}") from None


def _span(slot: Slot) -> ByteRange:
    return ByteRange(slot.region, slot.offset, slot.nbytes)


def _collect(index: int, slot: Slot, memory: Memory) -> np.ndarray:
    try:
        data = memory.read_bytes(_span(slot))
    except SimulationError as error:
        raise SimulationError(f"output {index}: {error}") from None
    return np.frombuffer(data, f"<i{slot.element_size}").reshape(slot.shape).copy()
