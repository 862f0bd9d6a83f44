"""The bias, multiplier and shift of each output channel, read from memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.hardware import Hardware
from ethosc.sim.memory import ByteRange, Memory
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import Rounding, scale

_RECORD = np.dtype([("bias", "<u4"), ("bias_top", "i1"), ("multiplier", "<u4"), ("shift", "u1")])


def active_cores(registers: Registers, hardware: Hardware) -> int:
    return 2 if hardware.weight_decoders == 2 and registers["PARALLEL_MODE"] else 1


def core_streams(registers: Registers, hardware: Hardware, name: str) -> list[ByteRange]:
    """The WEIGHT or SCALE stream of each core that has work. Channels alternate between cores."""
    count = min(active_cores(registers, hardware), registers["OFM_DEPTH_M1"] + 1)
    return [registers.span(name, core) for core in range(count)]


@dataclass(slots=True)
class ChannelScales:
    streams: list[ByteRange]

    @classmethod
    def decode(cls, registers: Registers, hardware: Hardware) -> ChannelScales:
        return cls(core_streams(registers, hardware, "SCALE"))

    def apply(self, memory: Memory, sums: np.ndarray, rounding: Rounding) -> np.ndarray:
        records: np.ndarray = np.empty(sums.shape[-1], _RECORD)
        for core, span in enumerate(self.streams):
            share = records[core :: len(self.streams)]
            if span.length < share.nbytes:
                raise SimulationError(f"its scale stream of {span.length} bytes is too short")
            share[:] = np.frombuffer(memory.read_bytes(span), _RECORD, len(share))
        bias = records["bias_top"].astype(np.int64) << 32 | records["bias"]
        shift = records["shift"].astype(np.int64) & 63
        return scale(sums + bias, records["multiplier"].astype(np.int64), shift, rounding)

    def __str__(self) -> str:
        return str(self.streams[0])
