"""Where a feature map is kept: in memory, or in a buffer between the operations of a chain."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, MapShape, element_type, require_modest, zero_point
from ethosc.sim.memory import Block
from ethosc.sim.operation import Machine
from ethosc.sim.registers import Registers


class StorageMode(IntEnum):
    TILES = 0
    CHAINED = 2
    NONE = 3

    @classmethod
    def decode(cls, registers: Registers, name: str) -> StorageMode:
        if (code := registers[f"{name}_PRECISION"] >> 14) == 1:
            raise SimulationError("3x1 tiles are not modelled")
        return cls(code)


def require_in_memory(registers: Registers, name: str) -> None:
    if StorageMode.decode(registers, name) is not StorageMode.TILES:
        raise SimulationError(f"its {name} must be in memory")


def map_in_memory(registers: Registers, name: str, shape: MapShape, widest: int = 4) -> FeatureMap:
    require_in_memory(registers, name)
    return FeatureMap.decode(registers, name, shape, widest)


@dataclass(slots=True)
class ChainBuffer:
    number: int
    shape: MapShape
    dtype: np.dtype
    zero_point: int

    @classmethod
    def decode(cls, registers: Registers, name: str, shape: MapShape) -> ChainBuffer:
        require_modest(shape)
        dtype = element_type(registers, name)
        return cls(
            registers[f"{name}_REGION"] & 7, shape, dtype, zero_point(registers, name, dtype)
        )

    @property
    def blocks(self) -> list[Block]:
        return []

    def read(self, machine: Machine) -> np.ndarray:
        """The elements, with the zero point subtracted."""
        values = machine.chain_buffers.get(self.number)
        if values is None:
            raise SimulationError(f"it reads chain{self.number}, which its chain has not written")
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            held = f"{values.dtype}{list(values.shape)}"
            raise SimulationError(f"it reads chain{self.number}, which holds {held}")
        return values.astype(np.int64) - self.zero_point

    def __str__(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape))}] chain{self.number}"
        return text + (f" zp={self.zero_point}" if self.zero_point else "")
