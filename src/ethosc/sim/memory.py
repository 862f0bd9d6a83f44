"""The NPU's address space: regions of bytes that remember which have been written."""

from __future__ import annotations

from types import EllipsisType
from typing import NamedTuple

import numpy as np

from ethosc.errors import SimulationError
from ethosc.formats.payload import CONSTANTS, FAST_SCRATCH, INPUTS, OUTPUTS, SCRATCH

SHRAM = 0x100
"""The NPU's internal RAM, of which only the lookup tables are modelled."""

MAX_REGION_BYTES = 512 << 20

_NAMES = {
    CONSTANTS: "constants",
    SCRATCH: "scratch",
    FAST_SCRATCH: "fast",
    INPUTS: "inputs",
    OUTPUTS: "outputs",
    SHRAM: "shram",
}


def region_name(region: int) -> str:
    return _NAMES.get(region, f"region{region}")


class UndefinedRead(SimulationError):
    """An operation reads a byte that nothing has written."""


class ByteRange(NamedTuple):
    """Consecutive bytes."""

    region: int
    address: int
    length: int

    @property
    def end(self) -> int:
        return self.address + self.length

    def block(self) -> Block:
        return Block(self.region, self.address, (self.length,), (1,), np.dtype(np.uint8))

    def __str__(self) -> str:
        return f"{region_name(self.region)}+{self.address:#x}"


class Block(NamedTuple):
    """Elements at regular byte strides, which may be zero or negative."""

    region: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def span(self) -> ByteRange:
        low, high = self.address, self.address + self.dtype.itemsize
        for count, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return ByteRange(self.region, low, high - low)


class Region(NamedTuple):
    """A region's bytes, and a mask with a 1 for each byte that has not been written."""

    data: np.ndarray
    unwritten: np.ndarray

    @classmethod
    def undefined(cls, size: int) -> Region:
        return cls(np.zeros(size, np.uint8), np.ones(size, np.uint8))

    def copy(self) -> Region:
        return Region(self.data.copy(), self.unwritten.copy())

    def part(self, start: int, length: int) -> Region:
        return Region(self.data[start : start + length], self.unwritten[start : start + length])


class Memory:
    def __init__(
        self, constants: bytes, sizes: dict[int, int], scratch: Region | None = None
    ) -> None:
        """`sizes` gives the regions that can be written. They start undefined, unless `scratch`
        supplies the contents of the scratch region."""
        self._data = {CONSTANTS: np.frombuffer(constants, np.uint8)}
        self._unwritten: dict[int, np.ndarray] = {}
        for region, size in sizes.items():
            if not 0 <= size <= MAX_REGION_BYTES:
                raise SimulationError(
                    f"the {region_name(region)} region has {size:,} bytes; "
                    f"the simulator's limit is {MAX_REGION_BYTES >> 20} MiB"
                )
            given = scratch if region == SCRATCH else None
            self._data[region], self._unwritten[region] = given or Region.undefined(size)

    def read(self, block: Block) -> np.ndarray:
        """A view of the block, valid until the next write."""
        values = self._view(self._data, block)
        if block.region != CONSTANTS:
            unwritten = self._view(self._unwritten, block)
            if np.count_nonzero(unwritten):
                first = np.argwhere(unwritten)[0]
                where = ByteRange(block.region, block.address + int(first @ block.strides), 1)
                raise UndefinedRead(f"it reads {where}, which holds no written value")
        return values

    def write(
        self, block: Block, values: np.ndarray, part: tuple[np.ndarray, ...] | EllipsisType = ...
    ) -> None:
        """`part` is an index into the block."""
        self._require_writable(block.region)
        self._view(self._data, block)[part] = values
        self._view(self._unwritten, block)[part] = 0

    def read_bytes(self, span: ByteRange) -> bytes:
        self._require_inside(span)
        return self.read(span.block()).tobytes()

    def write_bytes(self, span: ByteRange, data: bytes) -> None:
        self.write(span.block(), np.frombuffer(data, np.uint8))

    def copy(self, source: ByteRange, target: ByteRange) -> None:
        """Unwritten bytes may be copied, since DMA lengths are rounded up. They stay unwritten."""
        self._require_inside(source)
        self._require_inside(target)
        self._require_writable(target.region)
        origin, destination = source.block(), target.block()
        self._view(self._data, destination)[...] = self._view(self._data, origin)
        unwritten = 0 if source.region == CONSTANTS else self._view(self._unwritten, origin)
        self._view(self._unwritten, destination)[...] = unwritten

    def fill_undefined(self, byte: int) -> None:
        """Fills unwritten memory with `byte`, to mimic a device. Lookup tables stay undefined."""
        for region in self._unwritten.keys() - {SHRAM}:
            self._data[region][self._unwritten[region] > 0] = byte
            self._unwritten[region].fill(0)

    def forget(self, region: int) -> None:
        self._unwritten[region].fill(1)

    def _view(self, regions: dict[int, np.ndarray], block: Block) -> np.ndarray:
        region, address, shape, strides, dtype = block
        try:
            # NumPy checks the bounds, much faster than Python can, unless the buffer is empty.
            if regions[region].size:
                return np.ndarray(shape, dtype, regions[region], address, strides)
        except (KeyError, ValueError, TypeError, OverflowError):
            pass
        raise self._outside(block.span())

    def _require_inside(self, span: ByteRange) -> None:
        if span.end > len(self._data.get(span.region, ())):
            raise self._outside(span)

    def _require_writable(self, region: int) -> None:
        if region == CONSTANTS:
            raise SimulationError("it writes to the constants, which are read-only")

    def _outside(self, span: ByteRange) -> SimulationError:
        size = len(self._data.get(span.region, ()))
        return SimulationError(
            f"it accesses {span.length:,} bytes at {span}, outside that region's {size:,} bytes"
        )
