"""The registers that commands set. They keep their values from one operation to the next."""

from __future__ import annotations

from enum import IntEnum
from typing import NoReturn

from ethosc.errors import SimulationError
from ethosc.sim.memory import ByteRange
from ethosc.sim.stream import HAS_PAYLOAD


class Opcode(IntEnum):
    """The commands that set no register."""

    STOP = 0x00
    IRQ = 0x01
    CONV = 0x02
    DEPTHWISE = 0x03
    POOL = 0x05
    ELEMENTWISE = 0x06
    RESIZE = 0x07
    DMA_START = 0x10
    DMA_WAIT = 0x11
    KERNEL_WAIT = 0x12
    PMU_MASK = 0x13


# Each run of names takes consecutive codes from its key; a dash skips a code.
_SHORT = {
    0x100: "IFM_PAD_TOP IFM_PAD_LEFT IFM_PAD_RIGHT IFM_PAD_BOTTOM IFM_DEPTH_M1 IFM_PRECISION",
    0x107: "IFM_UPSCALE - IFM_ZERO_POINT IFM_WIDTH0_M1 IFM_HEIGHT0_M1 IFM_HEIGHT1_M1",
    0x10F: "IFM_REGION - OFM_WIDTH_M1 OFM_HEIGHT_M1 OFM_DEPTH_M1 OFM_PRECISION",
    0x115: "OFM_BLK_WIDTH_M1 OFM_BLK_HEIGHT_M1 OFM_BLK_DEPTH_M1 OFM_ZERO_POINT",
    0x11A: "OFM_WIDTH0_M1 OFM_HEIGHT0_M1 OFM_HEIGHT1_M1 - - OFM_REGION",
    0x120: "KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1 KERNEL_STRIDE - ACC_FORMAT",
    0x125: "ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION",
    0x12F: "BLOCKDEP DMA0_SRC_REGION DMA0_DST_REGION DMA0_SIZE0 DMA0_SIZE1",
    0x180: "IFM2_BROADCAST - - - - IFM2_PRECISION - - - IFM2_ZERO_POINT",
    0x18A: "IFM2_WIDTH0_M1 IFM2_HEIGHT0_M1 IFM2_HEIGHT1_M1 - - IFM2_REGION",
}
_LONG = {
    0x00: "IFM_BASE0 IFM_BASE1 IFM_BASE2 IFM_BASE3 IFM_STRIDE_X IFM_STRIDE_Y IFM_STRIDE_C",
    0x10: "OFM_BASE0 OFM_BASE1 OFM_BASE2 OFM_BASE3 OFM_STRIDE_X OFM_STRIDE_Y OFM_STRIDE_C",
    0x20: "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH OFM_SCALE",
    0x30: "DMA0_SRC DMA0_DST DMA0_LEN",
    0x80: "IFM2_BASE0 IFM2_BASE1 IFM2_BASE2 IFM2_BASE3 IFM2_STRIDE_X IFM2_STRIDE_Y IFM2_STRIDE_C",
    0x90: "WEIGHT1_BASE WEIGHT1_LENGTH",
}


def register_names(short: dict[int, str], long: dict[int, str]) -> dict[int, str]:
    """Maps command codes to register names: those common to all chips, plus `short` and `long`.

    The commands for `long` registers have a payload.
    """
    return {
        code: name
        for flag, runs in ((0, _SHORT), (0, short), (HAS_PAYLOAD, _LONG), (HAS_PAYLOAD, long))
        for first, names in runs.items()
        for code, name in enumerate(names.split(), flag | first)
        if name != "-"
    }


class Registers(dict[str, int]):
    """Values by name. Many are stale, so an operation must read only those that it uses."""

    def __missing__(self, name: str) -> NoReturn:
        raise SimulationError(f"it needs the register {name}, which no command has set")

    def level(self, name: str, *, signed: bool) -> int:
        """A 16-bit register that holds an element of a feature map."""
        value = self[name]
        return value - 0x10000 if signed and value & 0x8000 else value

    def stride(self, name: str) -> int:
        value = self[name] & 0xFFFFFFFF
        return value - (1 << 32) if value >> 31 else value

    def scale(self, name: str) -> tuple[int, int]:
        """An unsigned 32-bit multiplier and a right shift."""
        value = self[name]
        return value & 0xFFFFFFFF, value >> 32 & 63

    def span(self, name: str, stream: int = 0) -> ByteRange:
        """Where one of the WEIGHT or SCALE streams is."""
        prefix = f"{name}{stream or ''}"
        length = self[f"{prefix}_LENGTH"] & 0xFFFFFFFF
        return ByteRange(
            self[f"{name}_REGION"] & 7, self[f"{prefix}_BASE"] if length else 0, length
        )
