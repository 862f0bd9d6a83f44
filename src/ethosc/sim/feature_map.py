"""Feature maps: height x width x channels of integers, in up to four tiles of memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from ethosc.errors import SimulationError
from ethosc.sim.memory import Block, Memory, region_name
from ethosc.sim.registers import Registers

MapShape = tuple[int, int, int]
Place = tuple[slice, slice, slice]

MAX_ELEMENTS = 1 << 26

_BRICK = 16
"""Channels that the NHCWB16 format keeps together."""
_DTYPES = {
    (size, signed): np.dtype(f"<{'i' if signed else 'u'}{1 << size}")
    for size, signed in ((0, 0), (0, 1), (1, 0), (1, 1), (2, 1), (3, 1))
}
LIMITS = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in _DTYPES.values()}


def element_type(registers: Registers, name: str, widest: int = 4) -> np.dtype:
    bits = registers[f"{name}_PRECISION"]
    size = bits >> (1 if name == "OFM" else 2) & 3
    if (dtype := _DTYPES.get((size, bits & 1))) is None or dtype.itemsize > widest:
        raise SimulationError(f"{name}_PRECISION {bits:#x} is not modelled")
    return dtype


def zero_point(registers: Registers, name: str, dtype: np.dtype) -> int:
    value = registers.level(f"{name}_ZERO_POINT", signed=dtype.kind == "i")
    if value and dtype.itemsize >= 4 and name != "OFM":
        raise SimulationError("a zero point on a 32-bit input is not modelled")
    return value


def output_shape(registers: Registers) -> MapShape:
    return (
        registers["OFM_HEIGHT_M1"] + 1,
        registers["OFM_WIDTH_M1"] + 1,
        registers["OFM_DEPTH_M1"] + 1,
    )


def require_modest(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise SimulationError(
            f"a feature map of shape {shape} is over the limit of {MAX_ELEMENTS:,} elements"
        )


@dataclass(slots=True)
class FeatureMap:
    shape: MapShape
    dtype: np.dtype
    zero_point: int
    bricked: bool
    pieces: list[tuple[Place, Block]]
    """Each part of the map, with the memory that holds it."""

    @classmethod
    def decode(
        cls, registers: Registers, name: str, shape: MapShape, widest: int = 4
    ) -> FeatureMap:
        """`name` is the prefix of the map's registers: IFM, IFM2 or OFM.

        Elements of more than `widest` bytes are refused.
        """
        require_modest(shape)
        dtype = element_type(registers, name, widest)
        bricked = bool(registers[f"{name}_PRECISION"] & 0x40)
        region = registers[f"{name}_REGION"] & 7
        size = dtype.itemsize
        row_stride = registers.stride(f"{name}_STRIDE_Y")
        if bricked:
            strides = (row_stride, _BRICK * size, registers.stride(f"{name}_STRIDE_C"), size)
        else:
            strides = (row_stride, registers.stride(f"{name}_STRIDE_X"), 0, size)
        pieces = []
        for base, rows, columns in _tiles(registers, name, shape):
            area = (rows.stop - rows.start, columns.stop - columns.start)
            for first, groups, depth in _channel_groups(shape[2], bricked):
                address = base + first // _BRICK * strides[2]
                block = Block(region, address, (*area, groups, depth), strides, dtype)
                pieces.append(((rows, columns, slice(first, first + groups * depth)), block))
        return cls(shape, dtype, zero_point(registers, name, dtype), bricked, pieces)

    @property
    def blocks(self) -> list[Block]:
        return [block for _, block in self.pieces]

    @property
    def peak(self) -> int:
        """A bound on the magnitude of what `read` returns."""
        low, high = LIMITS[self.dtype]
        return max(high - self.zero_point, self.zero_point - low)

    def read(self, memory: Memory, dtype: DTypeLike = np.int64) -> np.ndarray:
        """The elements, with the zero point subtracted."""
        values = np.empty(self.shape, dtype)
        for place, block in self.pieces:
            values[place].reshape(block.shape)[...] = memory.read(block)
        if self.zero_point:
            values -= self.zero_point
        return values

    def write(self, memory: Memory, values: np.ndarray) -> None:
        for place, block in self.pieces:
            memory.write(block, values[place].reshape(block.shape))

    def __str__(self) -> str:
        first = self.pieces[0][1]
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        text += f" {region_name(first.region)}+{first.address:#x}"
        text += " nhcwb16" if self.bricked else ""
        return text + (f" zp={self.zero_point}" if self.zero_point else "")


@dataclass(slots=True)
class Scalar:
    """An operand held in a register, with its zero point subtracted."""

    value: int

    @property
    def blocks(self) -> list[Block]:
        return []

    def read(self, memory: Memory) -> np.ndarray:
        return np.full((1, 1, 1), self.value, np.int64)

    def __str__(self) -> str:
        return str(self.value)


def _tiles(registers: Registers, name: str, shape: MapShape) -> Iterator[tuple[int, slice, slice]]:
    """The base address, rows and columns of each tile in use. Rolling buffers wrap by tiles."""
    height, width, _ = shape
    middle = min(width, registers[f"{name}_WIDTH0_M1"] + 1)
    for side, columns in enumerate((slice(0, middle), slice(middle, width))):
        if columns.start < columns.stop:
            upper = min(height, registers[f"{name}_HEIGHT{side}_M1"] + 1)
            yield registers[f"{name}_BASE{side}"], slice(0, upper), columns
            if upper < height:
                yield registers[f"{name}_BASE{side + 2}"], slice(upper, height), columns


def _channel_groups(depth: int, bricked: bool) -> list[tuple[int, int, int]]:
    """Splits channels into full bricks and a remainder, as (first channel, groups, group size)."""
    if not bricked or depth <= _BRICK:
        return [(0, 1, depth)]
    bricks, rest = divmod(depth, _BRICK)
    return [(0, bricks, _BRICK)] + ([(depth - rest, 1, rest)] if rest else [])
