"""Cuts a kernel into stripes of rows or slices of channels, as Vela does."""

from __future__ import annotations

from ethosc.sim.u55.pooling import U55PoolingMode
from ethosc.stream.dataflow import Task
from ethosc.stream.footprint import Access, is_padded
from ethosc.stream.geometry import BRICK, Axis, Geometry, Kind, signed_stride
from ethosc.stream.operations import Registers

_MAPS = ("IFM", "IFM2", "OFM")


def can_stripe(task: Task) -> bool:
    geometry, registers = task.geometry, task.operation.registers
    if geometry is None or geometry.y.outputs < 2:
        return False
    # A padded average divides in another way than an unpadded stripe of it would.
    is_average = geometry.kind is Kind.POOLING and geometry.mode == U55PoolingMode.AVERAGE_POOL
    if (is_average and is_padded(geometry)) or max(
        geometry.y.before, geometry.y.after
    ) >= geometry.y.reach:
        return False
    maps = [access for access in task.accesses if access.name in _MAPS]
    return all(
        len(x.bases) == 1 and signed_stride(registers[x.name + "_STRIDE_Y"]) >= 0 for x in maps
    )


def stripes(geometry: Geometry, height: int) -> list[range]:
    """The output rows of each stripe, from the top down."""
    total = geometry.y.outputs
    return [range(first, min(first + height, total)) for first in range(0, total, height)]


def stripe_geometry(geometry: Geometry, rows: range) -> Geometry:
    y = geometry.y
    top = rows.start * y.stride - y.before
    bottom = top + (len(rows) - 1) * y.stride + y.reach
    axis = Axis(len(rows), y.reach, y.stride, y.dilation, max(-top, 0), max(bottom - y.extent, 0))
    return geometry._replace(y=axis)


def stripe_access(access: Access, geometry: Geometry, registers: Registers, rows: range) -> Access:
    """The part of an access that a stripe makes. `geometry` is the whole kernel's."""
    if access.name not in _MAPS:
        return access
    start, end, total = _stored_rows(access.name, geometry, rows)
    stride = registers[access.name + "_STRIDE_Y"]
    return access._replace(
        start=access.start + start * stride, end=access.end - (total - end) * stride
    )


def cut_stripe(registers: Registers, geometry: Geometry, rows: range) -> None:
    registers["OFM_HEIGHT_M1"] = len(rows) - 1
    for name in _MAPS if geometry.ifm2 else ("IFM", "OFM"):
        start, end, _ = _stored_rows(name, geometry, rows)
        registers[name + "_BASE0"] += start * registers[name + "_STRIDE_Y"]
        registers[name + "_HEIGHT0_M1"] = registers[name + "_HEIGHT1_M1"] = end - start - 1
    if geometry.kind is not Kind.ELEMENTWISE:
        y = stripe_geometry(geometry, rows).y
        registers["IFM_PAD_TOP"], registers["IFM_PAD_BOTTOM"] = y.before, y.after


def _stored_rows(name: str, geometry: Geometry, rows: range) -> tuple[int, int, int]:
    """The start and the end of a stripe's rows in a map, and the rows of the whole map."""
    if name == "IFM":
        return *geometry.y.inputs(rows.start, len(rows)), geometry.y.extent
    if name == "IFM2" and geometry.broadcast & 1:
        return 0, 1, 1
    return rows.start, rows.stop, geometry.y.outputs


def slice_geometry(geometry: Geometry, count: int) -> Geometry:
    return geometry._replace(
        depth=count, input_depth=geometry.input_depth if geometry.mixes_channels else count
    )


def cut_slice(registers: Registers, task: Task, channels: range) -> None:
    """Of a convolution, full or depthwise. The slice must start at a brick."""
    assert task.geometry
    maps = [("OFM", task.geometry.ofm)]
    if task.geometry.kind is Kind.DEPTHWISE:
        maps.append(("IFM", task.geometry.ifm))
    for name, store in maps:
        registers[name + "_DEPTH_M1"] = len(channels) - 1
        step = registers[name + "_STRIDE_C"] if store.bricked else BRICK * store.element_bytes
        for base in task.access(name).bases:
            registers[base] += channels.start // BRICK * step
