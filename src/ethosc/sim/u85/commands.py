"""The registers and the operations that each command code stands for."""

from __future__ import annotations

from ethosc.errors import SimulationError
from ethosc.sim.hardware import Hardware
from ethosc.sim.operation import Work
from ethosc.sim.registers import Opcode, Registers, register_names
from ethosc.sim.stream import HAS_PAYLOAD
from ethosc.sim.u85.convolution import MatrixProduct, U85Convolution
from ethosc.sim.u85.dma import decode_transfer
from ethosc.sim.u85.elementwise import U85Elementwise
from ethosc.sim.u85.pooling import U85Pooling
from ethosc.sim.u85.resize import U85Resize

_BRANCH = HAS_PAYLOAD | 0x100

REGISTER_NAMES = register_names(
    short={
        0x108: "IFM_BROADCAST",
        0x12A: "RESIZE_X_SCALE_N_M1 RESIZE_Y_SCALE_N_M1 RESIZE_X_OFFSET RESIZE_Y_OFFSET",
        0x12E: "WEIGHT_FORMAT",
        0x134: "DMA0_IDX_REGION",
    },
    long={
        0x25: "IFM_SCALE IFM2_SCALE OP_SCALAR",
        0x33: "DMA0_SRC_STRIDE0 DMA0_SRC_STRIDE1 DMA0_DST_STRIDE0 DMA0_DST_STRIDE1",
        0x37: "DMA0_IDX DMA0_IDX_MAX DMA0_IDX_SKIP1",
        0x92: "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH RESIZE_X RESIZE_Y",
    },
)


def decode_work(code: int, parameter: int, registers: Registers, hardware: Hardware) -> Work:
    match code:
        case Opcode.CONV if parameter & 1:
            return MatrixProduct.decode(registers)
        case Opcode.CONV | Opcode.DEPTHWISE:
            return U85Convolution.decode(registers, hardware, depthwise=code == Opcode.DEPTHWISE)
        case Opcode.POOL:
            return U85Pooling.decode(registers, parameter)
        case Opcode.ELEMENTWISE:
            return U85Elementwise.decode(registers, parameter)
        case Opcode.RESIZE:
            return U85Resize.decode(registers, parameter)
        case Opcode.DMA_START:
            return decode_transfer(registers)
    name = "a branch" if code == _BRANCH else f"the command {code:#06x}"
    raise SimulationError(f"{name} is not modelled")
