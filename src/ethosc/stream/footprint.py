"""The memory that a U55 or U65 operation reads and writes, and the waits that follow from it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ethosc.sim.hardware import OPERATIONS_IN_FLIGHT, TABLE_BYTES
from ethosc.sim.u55.pooling import U55PoolingMode
from ethosc.stream.geometry import BRICK, Format, Geometry, Kind, ceil_div, signed_stride
from ethosc.stream.operations import DMA_WAIT, INTERNAL, KERNEL_WAIT, Command, Operation, Registers
from ethosc.stream.system import System

WEIGHT_STREAMS = ("SCALE", "WEIGHT", "SCALE1", "WEIGHT1")
"""In the order in which Vela stores them. The last two are for a second core."""

_GLOBAL_SCALE = 0x100
_USES_TABLE, _TABLE_SLOT_BYTES = 0x10, 256


class Grid(NamedTuple):
    """Bytes at regular strides, which may be negative. The last stride is one."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Access(NamedTuple):
    name: str
    """IFM, IFM2, OFM, one of `WEIGHT_STREAMS`, DMA0_SRC, DMA0_DST or TABLE."""
    region: int
    start: int
    end: int
    is_write: bool
    bases: tuple[str, ...]
    """The registers that hold its addresses."""
    grids: tuple[Grid, ...] = ()
    """Its exact bytes, if those may be fewer than all from `start` to `end`."""

    @property
    def region_register(self) -> str:
        return self.name.removesuffix("1") + "_REGION"

    def meets(self, other: Access) -> bool:
        return self.region == other.region and self.start < other.end and other.start < self.end

    def moved(self, region: int, shift: int) -> Access:
        """Without its exact bytes."""
        return Access(self.name, region, self.start + shift, self.end + shift, self.is_write, ())


def accesses_of(operation: Operation, geometry: Geometry | None, system: System) -> list[Access]:
    """`geometry` is None for a transfer."""
    r = operation.registers
    if geometry is None:
        return [
            Access(name, INTERNAL if (bits := r[name + "_REGION"]) & INTERNAL else bits & 7,
                   r[name], r[name] + r["DMA0_LEN"], name == "DMA0_DST", (name,))
            for name in ("DMA0_SRC", "DMA0_DST")
        ]  # fmt: skip
    y, x, depth = geometry.y, geometry.x, geometry.depth
    stored = ceil_div(y.extent, y.upscale), ceil_div(x.extent, x.upscale), geometry.input_depth
    shape = y.outputs, x.outputs, depth
    found = [
        _feature_map(r, "IFM", geometry.ifm, stored),
        _feature_map(r, "OFM", geometry.ofm, shape),
    ]
    if geometry.ifm2:
        rows, columns, channels = (
            1 if geometry.broadcast >> i & 1 else n for i, n in enumerate(shape)
        )
        found.append(_feature_map(r, "IFM2", geometry.ifm2, (rows, columns, channels)))
    cores = min(system.cores, depth) if r["PARALLEL_MODE"] else 1
    for name in WEIGHT_STREAMS[: 2 * cores]:
        if geometry.has_weights or (name.startswith("SCALE") and _has_channel_scales(geometry, r)):
            region, start = r[name.removesuffix("1") + "_REGION"] & 7, r[name + "_BASE"]
            end = start + r[name + "_LENGTH"]
            found.append(Access(name, region, start, end, False, (name + "_BASE",)))
    return found + list(_table(geometry, r, system))


def _has_channel_scales(geometry: Geometry, registers: Registers) -> bool:
    if geometry.kind is Kind.ELEMENTWISE or registers["OFM_PRECISION"] & _GLOBAL_SCALE:
        return False
    is_average = geometry.mode == U55PoolingMode.AVERAGE_POOL
    return geometry.kind is Kind.CHANNEL_SUM or (is_average and not is_padded(geometry))


def is_padded(geometry: Geometry) -> bool:
    return any(axis.before or axis.after for axis in (geometry.y, geometry.x))


def _table(geometry: Geometry, registers: Registers, system: System) -> Iterator[Access]:
    start = system.hardware.shram_size - TABLE_BYTES
    if not system.has_table_ram:
        # Vela takes every kernel on such a chip to overwrite the tables.
        yield Access("TABLE", INTERNAL, start, start + TABLE_BYTES, True, ())
    elif registers["ACTIVATION"] & _USES_TABLE:
        start += (registers["ACTIVATION"] & 7) * _TABLE_SLOT_BYTES
        size = {1: _TABLE_SLOT_BYTES, 2: TABLE_BYTES, 4: 4 * _TABLE_SLOT_BYTES}
        yield Access("TABLE", INTERNAL, start, start + size[geometry.ofm.element_bytes], False, ())


def _feature_map(r: Registers, name: str, store: Format, shape: tuple[int, int, int]) -> Access:
    """A map lies in up to four tiles, so that a rolling buffer can wrap around."""
    (height, width, depth), size = shape, store.element_bytes
    row = signed_stride(r[name + "_STRIDE_Y"])
    left = min(width, r[name + "_WIDTH0_M1"] + 1)
    grids, bases = [], []
    for side, columns in enumerate((left, width - left)):
        upper = min(height, r[f"{name}_HEIGHT{side}_M1"] + 1)
        for tile, rows in ((side, upper), (side + 2, height - upper)) if columns else ():
            if not rows:
                continue
            bases.append(f"{name}_BASE{tile}")
            address = r[bases[-1]]
            if not store.bricked:
                grids.append(
                    Grid(address, (rows, columns, depth * size), (row, store.pixel_stride, 1))
                )
                continue
            brick, (whole, rest) = signed_stride(r[name + "_STRIDE_C"]), divmod(depth, BRICK)
            if whole:
                grids.append(Grid(address, (rows, whole, columns * BRICK * size), (row, brick, 1)))
            if rest:
                strides = row, BRICK * size, 1
                grids.append(Grid(address + whole * brick, (rows, columns, rest * size), strides))
    reaches = [[(n - 1) * s for n, s in zip(x.shape, x.strides, strict=True)] for x in grids]
    pairs = list(zip(grids, reaches, strict=True))
    start = min(grid.address + sum(x for x in reach if x < 0) for grid, reach in pairs)
    end = max(grid.address + sum(x for x in reach if x > 0) for grid, reach in pairs) + 1
    return Access(name, store.region, start, end, name == "OFM", tuple(bases), tuple(grids))


def conflict(ours: Iterable[Access], theirs: list[Access]) -> bool:
    return any((a.is_write or b.is_write) and a.meets(b) for a in ours for b in theirs)


class Synchronizer:
    """Gives each operation of a new stream, in order, the waits that its footprint needs."""

    def __init__(self, system: System) -> None:
        self._transfers = deque[list[Access]](maxlen=system.hardware.transfers_in_flight)
        self._kernels = deque[list[Access]](maxlen=OPERATIONS_IN_FLIGHT)

    def add(self, operation: Operation, accesses: list[Access]) -> None:
        """It sets the operation's waits. It may lower a kernel's BLOCKDEP, and never raises it."""
        waits = _wait(DMA_WAIT, self._transfers, accesses)
        if operation.is_transfer:
            operation.waits = waits + _wait(KERNEL_WAIT, self._kernels, accesses)
            self._transfers.append(accesses)
            return
        # BLOCKDEP holds back the reading of feature maps, but not of weights and scales.
        weights = [access for access in accesses if access.name in WEIGHT_STREAMS]
        operation.waits = waits + _wait(KERNEL_WAIT, self._kernels, weights)
        output = next(access for access in accesses if access.name == "OFM")
        if self._kernels and any(not x.is_write and x.meets(output) for x in self._kernels[-1]):
            operation.registers["BLOCKDEP"] = 0
        self._kernels.append(accesses)


def _wait(code: int, running: deque[list[Access]], accesses: list[Access]) -> tuple[Command, ...]:
    """A wait leaves the newest so many operations running."""
    for newer in range(len(running)):
        if conflict(accesses, running[-1 - newer]):
            while len(running) > newer:
                running.popleft()
            return ((code, newer),)
    return ()
