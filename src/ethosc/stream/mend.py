"""Mends the hazards that Vela can leave in a stream. It adds commands, and moves none."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ethosc.formats.payload import Payload
from ethosc.sim.stream import open_stream
from ethosc.stream.blocks import best_block, layout_of, set_block
from ethosc.stream.cost import is_chained
from ethosc.stream.geometry import Kind, geometry_of
from ethosc.stream.hazards import Cause, find_hazards, require_no_hazard
from ethosc.stream.operations import (
    DMA_WAIT,
    KERNEL_WAIT,
    REGISTER_NAMES,
    Command,
    Operation,
    Registers,
    Rewritten,
    encode,
    read,
    repacked,
)
from ethosc.stream.system import SRAM, System, system_of
from ethosc.target import Target


def made_safe(payload: Payload, target: Target, *, strict: bool = False) -> Rewritten | None:
    """The mended stream, or None if it had no hazard. Raises `HazardError` if one remains.

    It adds the waits that are missing, sets BLOCKDEP to zero wherever that was too high, and gives
    an elementwise kernel a smaller block if its operands did not fit the internal RAM.
    """
    hazards = {(hazard.offset, hazard.cause) for hazard in find_hazards(payload, strict=strict)}
    if not hazards:
        return None
    operations, system = read(payload.commands), system_of(target)
    waits = _missing_waits(operations, hazards, target)
    _mend_registers([x for x in operations if not x.is_transfer], hazards, system)
    mended = _edited(payload, operations, waits)
    require_no_hazard(mended.payload, strict=strict)
    return mended


def _missing_waits(
    operations: list[Operation], hazards: set[tuple[int, Cause]], target: Target
) -> dict[int, list[Command]]:
    """The kernels of a U85's chain run as one, so none of them can wait for the one before."""
    chained = {
        operation.offset
        for before, operation in itertools.pairwise(operations)
        if target.family == "u85" and not before.is_transfer and is_chained(before)
    }
    return {
        offset: [(DMA_WAIT, 0)] if offset in chained else [(DMA_WAIT, 0), (KERNEL_WAIT, 0)]
        for offset, cause in hazards
        if cause is Cause.WAIT
    }


def _mend_registers(
    kernels: list[Operation], hazards: set[tuple[int, Cause]], system: System
) -> None:
    is_u85, must_wait = system.hardware.family == "u85", False
    for kernel in kernels:
        has_new_block = (kernel.offset, Cause.INTERNAL_RAM) in hazards and not is_u85
        if has_new_block and (geometry := geometry_of(kernel)).kind is Kind.ELEMENTWISE:
            block = best_block(geometry, 0, SRAM, None, system)
            if layout := layout_of(geometry, block, system):
                set_block(kernel.registers, block, layout)
        if must_wait or has_new_block or (kernel.offset, Cause.BLOCKDEP) in hazards:
            kernel.registers["BLOCKDEP"] = 0
        # The next kernel's BLOCKDEP counted the old blocks, and a chain has one value for all.
        is_in_chain = is_u85 and is_chained(kernel)
        must_wait = has_new_block or (is_in_chain and not kernel.registers["BLOCKDEP"])


def _edited(
    payload: Payload, operations: list[Operation], waits: dict[int, list[Command]]
) -> Rewritten:
    """Every original command stays, since a U85's chain must set all its registers again."""
    hardware, commands = open_stream(payload.commands)
    names = REGISTER_NAMES[hardware.family]
    codes = {name: code for code, name in names.items()}
    places, state = {operation.offset: operation for operation in operations}, Registers()
    words: list[int] = []
    origins = {}
    for offset, code, value in commands:
        if code in names:
            state[names[code]] = value
        elif operation := places.get(offset):
            changes = [item for item in operation.registers.items() if state[item[0]] != item[1]]
            state.update(changes)
            words += encode([*((codes[name], x) for name, x in changes), *waits.get(offset, ())])
            origins[4 * len(words)] = offset
        words += encode([(code, value)])
    return Rewritten(replace(payload, commands=repacked(payload.commands, words)), origins)
