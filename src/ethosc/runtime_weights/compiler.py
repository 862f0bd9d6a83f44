"""A Vela whose products are patched as they come, so that the tuner weighs them as they ship."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace

from ethosc import ir
from ethosc.backend.profile import Profile, Step
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Compiled, Vela
from ethosc.formats.payload import CONSTANTS
from ethosc.runtime_weights.estimate import Estimator
from ethosc.runtime_weights.generator import Generator
from ethosc.runtime_weights.operations import Stage
from ethosc.runtime_weights.product import read_product
from ethosc.runtime_weights.program import Constants, ProductWriter, code_table_slot, plan_rounds
from ethosc.runtime_weights.splice import Patch, size_of, splice, staged_commands
from ethosc.sim import Operation
from ethosc.sim.decoder import decode
from ethosc.sim.hardware import TABLE_BYTES
from ethosc.sim.memory import SHRAM, ByteRange
from ethosc.sim.transfer import Transfer
from ethosc.target import Target

PRODUCT, PATCHED_PRODUCT = "MatMul", "MatMul with run-time weights"
"""The operators of a profile's steps."""


class RuntimeWeightsVela(Vela):
    """For the U55 and U65."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._generator = Generator(target.name)
        self._estimator = Estimator(self, self._generator)

    def compile(
        self,
        graph: ir.Graph,
        schedule: Schedule | None = None,
        *,
        profile: bool = False,
        data: bytes | None = None,
    ) -> Compiled:
        has_product = any(node.match(ir.MatMul) for node in graph.nodes)
        compiled = super().compile(graph, schedule, profile=profile or has_product, data=data)
        return self._patched(compiled) if has_product else compiled

    def _patched(self, compiled: Compiled) -> Compiled:
        payload, before = compiled.payload, compiled.profile.steps
        operations, constants = decode(payload.commands)[1], Constants(payload.weights, {})
        offsets = [operation.offset for operation in operations]
        ends = sorted(offset for step in before for offset in step.commands)
        steps, patches = list(before), []
        for index, step in enumerate(before):
            for end in step.commands if step.operator == PRODUCT else ():
                previous = max((x for x in ends if x < end), default=-1)
                start, stop = (bisect.bisect_right(offsets, x) for x in (previous, end))
                steps[index], patch = self._replace(step, operations, start, stop, constants)
                patches += [patch] if patch else []
        if not patches:
            return compiled
        commands, moved = splice(payload.commands, patches)
        changes = list(zip(steps, before, strict=True))
        return replace(
            compiled,
            payload=replace(payload, commands=commands, weights=constants.data),
            cycles=compiled.cycles + sum(new.cycles - old.cycles for new, old in changes),
            corrected_cycles=compiled.corrected_cycles
            + sum(new.corrected_cycles - old.corrected_cycles for new, old in changes),
            profile=Profile(
                tuple(replace(x, commands=tuple(moved[at] for at in x.commands)) for x in steps)
            ),
        )

    def _replace(
        self, step: Step, operations: list[Operation], start: int, stop: int, constants: Constants
    ) -> tuple[Step, Patch | None]:
        """The step is `operations[start:stop]`. It stays as it is, unless that is slower."""
        # Transfers for the next operation come first, and no longer run beside this one.
        waiting = 0.0
        while isinstance(work := operations[start].work, Transfer):
            waiting += self._estimator.traffic(work.source.region, work.source.length)
            start += 1
        end, reloads = operations[stop - 1].offset, self._reloads(operations, stop)
        product = read_product(operations[start:stop]) if len(step.commands) == 1 else None
        if product and (rounds := plan_rounds(product, self.target)):
            more = Constants(constants.data, dict(constants.places))
            writer = ProductWriter(product, self.target, self._generator, more)
            stages = [*writer.stages(rounds), *reloads]
            commands = staged_commands(stages, self._generator)
            cycles, corrected = (x + round(waiting) for x in self._estimator.cycles(stages))
            fetching = waiting + self._estimator.traffic(CONSTANTS, size_of(commands))
            if (corrected := max(corrected, round(fetching))) < step.corrected_cycles:
                constants.data, constants.places = more.data, more.places
                step = replace(
                    step, operator=PATCHED_PRODUCT, cycles=cycles, corrected_cycles=corrected
                )
                return step, Patch(operations[start - 1].offset if start else -1, end, commands)
        if reloads and not self.target.limits.table_memory:
            return step, Patch(end, end, staged_commands(reloads, self._generator))
        return step, None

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


def vela_for(target: Target) -> Vela:
    patches = target.runtime_weights and target.family != "u85"
    return RuntimeWeightsVela(target) if patches else Vela(target)


def describe(target: Target, compiled: Sequence[Compiled]) -> str:
    """What the option did, for the report."""
    if target.family == "u85":
        return "Run-time weights change nothing on the U85, which has a matrix product of its own."
    operators = [step.operator for each in compiled for step in each.profile.steps]
    if not (count := operators.count(PATCHED_PRODUCT)):
        return (
            "Run-time weights changed nothing: the model has no product of two computed int8 "
            "tensors that they make faster."
        )
    return (
        f"Experimental: {count} matrix product{'s use' if count > 1 else ' uses'} weights that the "
        "NPU writes as it runs. No chip or FVP has run such a program, and a fault could hang the "
        "NPU. Run the self-test on the board first."
    )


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
