"""Where the tensors that the NPU reads and writes lie in TFLite Micro's arena.

Every `ethos-u` operator has its scratch at the arena's start, and Vela has fixed where in it each
operand is. A tensor lies right there if it can. One that must outlast the operator's work, as state
does, lies above all scratch, and the operator's command stream copies it in or out.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ethosc.errors import CompileError
from ethosc.formats import commands
from ethosc.formats.commands import DmaCopy
from ethosc.formats.payload import SCRATCH, Payload, Slot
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


class Arena:
    def __init__(
        self,
        operators: Sequence[NpuOperator],
        lives: Mapping[int, range],
        variables: Collection[int],
    ) -> None:
        """`lives` has the positions at which each tensor is live: -1 is before the first operator.
        `variables` last from call to call."""
        self.offsets: dict[int, int] = {}
        self.size = padded(max((each.payload.scratch_size for each in operators), default=0))
        in_place: list[tuple[int, range, range]] = []
        for operator in operators:
            for tensor, slot in operator.operands:
                if slot.region != SCRATCH or slot.offset % ALIGNMENT:
                    raise CompileError("TFLite Micro needs every operand to lie in the scratch")
                if tensor in self.offsets:
                    continue
                life, span = lives[tensor], range(slot.offset, slot.offset + padded(slot.nbytes))
                # Within one operator, Vela has seen to it that an input is spent before its bytes
                # are an output's.
                ends = life[-1] if tensor in operator.inputs else life[0]
                clashes = (
                    tensor in variables
                    or ends != operator.position
                    or [*operator.inputs, *operator.outputs].count(tensor) > 1
                    or any(x.position in life for x in operators if x is not operator)
                    or any(
                        _overlap(life, other_life) and _overlap(span, other_span)
                        for position, other_life, other_span in in_place
                        if position != operator.position
                    )
                )
                if clashes:
                    self.set_apart(tensor, slot.nbytes)
                else:
                    self.offsets[tensor] = slot.offset
                    in_place.append((operator.position, life, span))

    def set_apart(self, tensor: int, size: int) -> None:
        self.offsets[tensor] = self.size
        self.size += padded(size)

    def placed(self, operator: NpuOperator) -> Payload:
        """The payload that reads and writes its operands where they lie."""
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
            scratch_size=self.size,
            inputs=homes[:count],
            outputs=homes[count:],
        )


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
