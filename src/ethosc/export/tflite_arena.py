"""Assigns each tensor an offset in TFLite Micro's arena.

Every `ethos-u` operator has its scratch at the start of the arena, and Vela has fixed each
operand's offset in it. A tensor uses that offset if it can. One that must outlive the operator,
such as state, is placed elsewhere, and the command stream copies it in or out. CPU tensors take the
lowest offset that is free for their lifetime, which may be inside a scratch that is not in use.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ethosc.errors import CompileError
from ethosc.formats import commands
from ethosc.formats.commands import DmaCopy
from ethosc.formats.payload import SCRATCH, Payload, Slot
from ethosc.formats.tflite_micro import Placed, lowest_free, overlap, padded
from ethosc.formats.tflite_schema import ALIGNMENT


@dataclass(frozen=True)
class NpuOperator:
    position: int
    payload: Payload
    inputs: Sequence[int]
    outputs: Sequence[int]

    @property
    def operands(self) -> list[tuple[int, Slot]]:
        slots = *self.payload.inputs, *self.payload.outputs
        return list(zip((*self.inputs, *self.outputs), slots, strict=True))

    @property
    def scratch(self) -> Placed:
        life = range(self.position, self.position + 1)
        return Placed(life, range(padded(self.payload.scratch_size)))


class Need(NamedTuple):
    life: range
    """The tensor's lifetime, in operator positions. -1 is before the first operator."""
    size: int


class Arena:
    def __init__(
        self,
        operators: Sequence[NpuOperator],
        needs: Mapping[int, Need],
        variables: Collection[int],
    ) -> None:
        """`variables` are the tensors that keep their values between inferences."""
        self._needs = needs
        self._placed: dict[int, Placed] = {}
        for operator in operators:
            # Vela has already made sure that one operator's operands do not conflict.
            others = list(self._placed.values())
            others += (each.scratch for each in operators if each is not operator)
            for tensor, slot in operator.operands:
                if slot.region != SCRATCH or slot.offset % ALIGNMENT:
                    raise CompileError("TFLite Micro needs every operand to lie in the scratch")
                if tensor not in variables:
                    self._put_in_place(operator, tensor, slot, others)
        taken = [*self._placed.values(), *(each.scratch for each in operators)]
        for tensor in sorted(needs.keys() - self._placed.keys(), key=lambda i: -needs[i].size):
            self._placed[tensor] = lowest_free(*needs[tensor], taken)
            taken.append(self._placed[tensor])
        self.offsets = {tensor: placed.span.start for tensor, placed in self._placed.items()}
        self.size = max(each.span.stop for each in taken)
        reached = [self._placed[tensor] for each in operators for tensor, _ in each.operands]
        self.scratch_size = max(x.span.stop for x in (*reached, *(x.scratch for x in operators)))
        """The size of the part of the arena that the NPU reads and writes."""

    def _put_in_place(
        self, operator: NpuOperator, tensor: int, slot: Slot, others: Sequence[Placed]
    ) -> None:
        life, span = self._needs[tensor].life, range(slot.offset, slot.offset + padded(slot.nbytes))
        meets = life[-1] if tensor in operator.inputs else life[0]
        is_once = [*operator.inputs, *operator.outputs].count(tensor) == 1
        is_free = not any(overlap(life, x.life) and overlap(span, x.span) for x in others)
        if meets == operator.position and is_once and is_free and tensor not in self._placed:
            self._placed[tensor] = Placed(life, span)

    def placed(self, operator: NpuOperator) -> Payload:
        """The operator's payload, with DMA copies for operands that are not at Vela's offsets."""
        payload, count = operator.payload, len(operator.inputs)
        pairs = [(slot, replace(slot, offset=self.offsets[x])) for x, slot in operator.operands]
        before, after = (
            [DmaCopy(old.offset, new.offset, padded(old.nbytes)) for old, new in side if old != new]
            for side in ([(home, slot) for slot, home in pairs[:count]], pairs[count:])
        )
        homes = tuple(home for _, home in pairs)
        return replace(
            payload,
            commands=commands.with_copies(payload.commands, before, after),
            scratch_size=self.scratch_size,
            inputs=homes[:count],
            outputs=homes[count:],
        )
