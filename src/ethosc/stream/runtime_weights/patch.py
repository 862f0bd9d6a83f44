"""Puts convolutions in the place of the operations that Vela made of matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ethosc.formats.payload import Payload
from ethosc.sim import Operation
from ethosc.sim.decoder import decode
from ethosc.sim.hardware import TABLE_BYTES
from ethosc.sim.memory import SHRAM, ByteRange
from ethosc.sim.stream import split_commands
from ethosc.sim.transfer import Transfer
from ethosc.stream.operations import (
    DMA_WAIT,
    KERNEL_WAIT,
    Rewritten,
    lay_out,
    read,
    read_commands,
    rewritten,
)
from ethosc.stream.operations import Operation as StreamOperation
from ethosc.stream.runtime_weights.generator import Generator
from ethosc.stream.runtime_weights.operations import Stage
from ethosc.stream.runtime_weights.product import read_product
from ethosc.stream.runtime_weights.program import (
    Constants,
    ProductWriter,
    code_table_slot,
    plan_rounds,
)
from ethosc.stream.system import system_of
from ethosc.stream.timing import time_operations
from ethosc.target import Target

_BARRIER = ((DMA_WAIT, 0), (KERNEL_WAIT, 0))


class Patcher:
    """For the U55 and U65."""

    def __init__(self, target: Target) -> None:
        self.target, self._generator = target, Generator(target.name)

    def patch(
        self, payload: Payload, products: Sequence[Sequence[int]]
    ) -> tuple[Rewritten | None, list[bool]]:
        """`products` has the offsets of each one's operations. Also says which were replaced."""
        operations, decoded = read(payload.commands), decode(payload.commands)[1]
        places = {x.offset: index for index, x in enumerate(operations) if not x.is_transfer}
        constants, changes, replaced = Constants(payload.weights, {}), {}, []
        for offsets in products:
            kernels = [places[offset] for offset in offsets if offset in places]
            start, stop = kernels[0], kernels[-1] + 1
            plain, reloads = operations[start:stop], self._reloads(decoded, stop)
            if faster := self._faster(plain, decoded[start:stop], reloads, constants):
                changes[start, stop] = faster
            elif reloads and not self.target.limits.table_memory:
                changes[start, stop] = plain + self._operations(reloads, plain[-1].offset)
            replaced.append(bool(faster))
        for (start, stop), new in sorted(changes.items(), reverse=True):
            after = [replace(x, waits=_BARRIER) for x in operations[stop : stop + 1]]
            operations[start : stop + 1] = new + after
        changed = replace(payload, weights=constants.data)
        return rewritten(changed, operations) if changes else None, replaced

    def _faster(
        self,
        plain: Sequence[StreamOperation],
        decoded: Sequence[Operation],
        reloads: Sequence[Stage],
        constants: Constants,
    ) -> list[StreamOperation] | None:
        """Other operations for a product, if there are faster ones. It adds their constants."""
        product = read_product(decoded)
        if not product or not (rounds := plan_rounds(product, self.target)):
            return None
        more = Constants(constants.data, dict(constants.places))
        writer = ProductWriter(product, self.target, self._generator, more)
        new = self._operations([*writer.stages(rounds), *reloads], plain[-1].offset)
        before, after = (
            time_operations(lay_out(x)[1], system_of(self.target)) for x in (plain, new)
        )
        if after.cycles >= before.cycles or after.corrected_cycles >= before.corrected_cycles:
            return None
        constants.data, constants.places = more.data, more.places
        return new

    def _operations(self, stages: Sequence[Stage], origin: int) -> list[StreamOperation]:
        """The NPU is idle before each stage. The generator's own waits know neither of the
        commands around these, nor that an earlier operation may write a later one's weights."""
        words = self._generator.commands([operation for stage in stages for operation in stage])
        starts = (index == 0 for stage in stages for index in range(len(stage)))
        return [
            replace(operation, waits=_BARRIER if next(starts) else (), offset=origin)
            for operation in read_commands(split_commands(words), self.target.family)
        ]

    def _reloads(self, operations: Sequence[Operation], stop: int) -> list[Stage]:
        """Transfers that restore the tables which Vela takes to be there after a product.

        Where tables have no RAM of their own, even Vela's own product overwrites them all.
        """
        slot = code_table_slot(self.target)
        extent = slot.length if self.target.limits.table_memory else TABLE_BYTES
        stage: Stage = [
            Transfer(source, target)
            for address in range(slot.address, slot.address + extent, slot.length)
            if _is_read(target := slot._replace(address=address), operations[stop:])
            and (source := _loaded_from(target, operations[:stop]))
        ]
        return [stage] if stage else []


def _covers(span: ByteRange, slot: ByteRange) -> bool:
    return span.region == SHRAM and span.address <= slot.address < span.end


def _is_read(slot: ByteRange, later: Sequence[Operation]) -> bool:
    """Whether an operation uses the table before a transfer replaces it."""
    for operation in later:
        footprint = operation.work.footprint()
        blocks = footprint.writes if operation.is_transfer else footprint.reads
        if any(block.region == SHRAM and _covers(block.span(), slot) for block in blocks):
            return not operation.is_transfer
    return False


def _loaded_from(slot: ByteRange, earlier: Sequence[Operation]) -> ByteRange | None:
    for operation in reversed(earlier):
        if isinstance(work := operation.work, Transfer) and _covers(work.target, slot):
            address = work.source.address + slot.address - work.target.address
            return ByteRange(work.source.region, address, slot.length)
    return None
