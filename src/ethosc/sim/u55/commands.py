"""The registers and the operations that each command code stands for."""

from __future__ import annotations

from ethosc.errors import SimulationError
from ethosc.sim.hardware import Hardware
from ethosc.sim.operation import Work
from ethosc.sim.registers import Opcode, Registers, register_names
from ethosc.sim.transfer import Transfer
from ethosc.sim.u55.convolution import U55Convolution
from ethosc.sim.u55.elementwise import U55Elementwise
from ethosc.sim.u55.pooling import U55Pooling

REGISTER_NAMES = register_names(
    short={
        0x10D: "IFM_IB_END",
        0x123: "PARALLEL_MODE",
        0x12D: "AB_START",
        0x181: "IFM2_SCALAR",
        0x18D: "IFM2_IB_START",
    },
    long={
        0x25: "OPA_SCALE OPB_SCALE",
        0x33: "DMA0_SKIP0 DMA0_SKIP1",
        0x92: "SCALE1_BASE SCALE1_LENGTH",
    },
)


def decode_work(code: int, parameter: int, registers: Registers, hardware: Hardware) -> Work:
    match code:
        case Opcode.CONV | Opcode.DEPTHWISE:
            return U55Convolution.decode(registers, hardware, depthwise=code == Opcode.DEPTHWISE)
        case Opcode.POOL:
            return U55Pooling.decode(registers, hardware, parameter)
        case Opcode.ELEMENTWISE:
            return U55Elementwise.decode(registers, hardware, parameter)
        case Opcode.DMA_START:
            if (registers["DMA0_SRC_REGION"] | registers["DMA0_DST_REGION"]) >> 9:
                raise SimulationError("strided DMA is not modelled")
            return Transfer.decode(registers)
    raise SimulationError(f"the command {code:#06x} is not modelled")
