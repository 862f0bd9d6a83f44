"""Plain DMA: a copy of bytes, mostly of weights to SRAM and of tables to the NPU's internal RAM."""

from __future__ import annotations

from dataclasses import dataclass

from ethosc.sim.memory import SHRAM, ByteRange
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers


@dataclass(slots=True)
class Transfer:
    source: ByteRange
    target: ByteRange

    @classmethod
    def decode(cls, registers: Registers) -> Transfer:
        return cls(_end(registers, "DMA0_SRC"), _end(registers, "DMA0_DST"))

    def execute(self, machine: Machine) -> None:
        machine.memory.copy(self.source, self.target)

    def footprint(self) -> Footprint:
        return Footprint([self.source.block()], [self.target.block()])

    def __str__(self) -> str:
        return f"dma {self.source.length} bytes: {self.source} -> {self.target}"


def _end(registers: Registers, name: str) -> ByteRange:
    bits = registers[f"{name}_REGION"]
    return ByteRange(SHRAM if bits & 0x100 else bits & 7, registers[name], registers["DMA0_LEN"])
