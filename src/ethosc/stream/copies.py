"""Makes plain copies with a 1x1 max pool, which the output unit runs twice as fast as others."""

from __future__ import annotations

from dataclasses import replace

from ethosc.sim.u55.elementwise import U55Function
from ethosc.sim.u55.pooling import U55PoolingMode
from ethosc.stream.blocks import best_block, layout_of, set_block
from ethosc.stream.cost import kernel_demand
from ethosc.stream.footprint import accesses_of, conflict
from ethosc.stream.geometry import Axis, Geometry, Kind, geometry_of
from ethosc.stream.operations import POOL, Operation, Registers
from ethosc.stream.system import SRAM, System

_SIGNED, _GLOBAL_SCALE, _OPERAND_SCALING, _SCALAR = 1, 0x100, 0x300, 0x80
_WINDOW_REGISTERS = (
    "KERNEL_HEIGHT_M1", "KERNEL_WIDTH_M1", "KERNEL_STRIDE", "IFM_PAD_TOP", "IFM_PAD_LEFT",
    "IFM_PAD_BOTTOM", "IFM_PAD_RIGHT", "ACC_FORMAT",
)  # fmt: skip


def fastest_copy(kernel: Operation, system: System) -> Operation:
    """The kernel itself, unless it only copies and a max pool would gain more than a restart."""
    geometry = geometry_of(kernel)
    if not only_copies(geometry, kernel.registers) or _is_max_pool(geometry):
        return kernel
    registers = Registers(kernel.registers)
    registers.update(dict.fromkeys(_WINDOW_REGISTERS, 0), OFM_SCALE=1)
    registers["IFM_DEPTH_M1"] = registers["OFM_DEPTH_M1"]
    registers["IFM_PRECISION"] &= ~_OPERAND_SCALING
    registers["OFM_PRECISION"] |= _GLOBAL_SCALE
    pool = replace(kernel, code=POOL, parameter=int(U55PoolingMode.MAX_POOL), registers=registers)
    shapes = geometry, geometry_of(pool)
    blocks = [best_block(shape, 0, SRAM, None, system) for shape in shapes]
    before, after = (kernel_demand(*each, system) for each in zip(shapes, blocks, strict=True))
    source, target, *_ = accesses_of(kernel, geometry, system)
    layout = layout_of(shapes[1], blocks[1], system)
    # Vela works in place only with elementwise kernels.
    if not layout or conflict([source], [target]):
        return kernel
    set_block(registers, blocks[1], layout)
    return pool if after.cycles(system) + after.latency < before.cycles(system) else kernel


def only_copies(geometry: Geometry, r: Registers) -> bool:
    """Whether it pools one element, or is a maximum with the least value of its type."""
    size = geometry.ifm.element_bytes
    is_plain = (
        size == geometry.ofm.element_bytes < 4
        and (geometry.y, geometry.x) == (Axis(geometry.y.outputs), Axis(geometry.x.outputs))
        and r["IFM_PRECISION"] & _SIGNED == r["OFM_PRECISION"] & _SIGNED
        and r["IFM_ZERO_POINT"] == r["OFM_ZERO_POINT"]
        and not r["ACTIVATION"]
    )
    if not is_plain:
        return False
    if _is_max_pool(geometry):
        return True
    if geometry.kind is Kind.POOLING and geometry.mode == U55PoolingMode.AVERAGE_POOL:
        shift, multiplier = divmod(r["OFM_SCALE"], 1 << 32)
        return bool(r["OFM_PRECISION"] & _GLOBAL_SCALE) and multiplier == 1 << (shift & 63)
    least = -(1 << 8 * size - 1) & 0xFFFF if r["IFM_PRECISION"] & _SIGNED else 0
    return (
        geometry.kind is Kind.ELEMENTWISE
        and geometry.mode == U55Function.MAX
        and bool(r["IFM2_BROADCAST"] & _SCALAR)
        and r["IFM2_PRECISION"] & _SIGNED == r["IFM_PRECISION"] & _SIGNED
        and (r["IFM2_SCALAR"], r["IFM2_ZERO_POINT"]) == (least, r["IFM_ZERO_POINT"])
    )


def _is_max_pool(geometry: Geometry) -> bool:
    return geometry.kind is Kind.POOLING and geometry.mode == U55PoolingMode.MAX_POOL
