"""The accumulators of convolution and pooling: what they start from, and where their sums go."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, output_shape, require_modest
from ethosc.sim.memory import Block
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.u85.output import U85Output
from ethosc.sim.u85.scales import ScaleRecords, ScaleRegister, output_scale
from ethosc.sim.u85.storage import map_in_memory
from ethosc.sim.window import require_no_overflow

_BITS = {0: 32, 1: 48}
_FROM_ZERO, _FROM_KEPT, _FROM_IFM2 = range(3)
_NO_OUTPUT = 0x40


@dataclass(slots=True)
class Accumulators:
    bits: int
    continues: bool
    """Whether they start from the sums that the previous operation left."""
    preload: FeatureMap | None
    drain: tuple[ScaleRegister | ScaleRecords, U85Output] | None
    """None if the sums are left for the next operation."""

    @classmethod
    def decode(cls, registers: Registers) -> Accumulators:
        word, shape = registers["ACC_FORMAT"], output_shape(registers)
        bits, start = _BITS.get(word & 3), word >> 4 & 3
        if bits is None or start > _FROM_IFM2:
            raise SimulationError(f"accumulator format {word:#x} is not modelled")
        require_modest(shape)
        preload = drain = None
        if start == _FROM_IFM2:
            preload = map_in_memory(registers, "IFM2", shape, widest=8)
        if word & _NO_OUTPUT:
            block = [registers[f"OFM_BLK_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH")]
            if any(size > room for size, room in zip(shape, block, strict=True)):
                raise SimulationError("it keeps more sums than one block's accumulators hold")
        else:
            drain = output_scale(registers, wide=bits == 48), U85Output.decode(registers)
        return cls(bits, start == _FROM_KEPT, preload, drain)

    @property
    def start_from_zero(self) -> bool:
        return not self.continues and self.preload is None

    def footprint(self, reads: list[Block]) -> Footprint:
        reads = reads + (self.preload.blocks if self.preload else [])
        if self.drain is None:
            return Footprint(reads, [])
        scale, output = self.drain
        return output.footprint(reads + scale.blocks)

    def finish(
        self, machine: Machine, sums: np.ndarray, *, small: bool = False
    ) -> np.ndarray | None:
        """Accumulates `sums`, then stores or keeps them. `small` sums cannot overflow alone."""
        if self.preload:
            sums = sums + self.preload.read(machine.memory)
        elif self.continues:
            if machine.accumulators is None or machine.accumulators.shape != sums.shape:
                raise SimulationError("it continues sums that the previous operation did not leave")
            sums = sums + machine.accumulators
        if not (small and self.start_from_zero):
            require_no_overflow(sums, self.bits)
        if self.drain is None:
            machine.accumulators = sums
            return None
        scale, output = self.drain
        return output.store(machine, scale.apply(machine.memory, sums))

    def describe(self, name: str, *inputs: FeatureMap) -> str:
        sources = [*map(str, inputs), *(["accumulators"] if self.continues else [])]
        sources += [f"sums {self.preload}"] if self.preload else []
        if self.drain is None:
            return f"{name}: {', '.join(sources)} -> accumulators"
        scale, output = self.drain
        return f"{name} scale={scale}: {', '.join(sources)} -> {output}"
