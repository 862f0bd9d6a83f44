"""What a kernel does, apart from its addresses and its scales. Equal kernels compare equal."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from ethosc.sim.u55.elementwise import U55Function
from ethosc.sim.u55.pooling import U55PoolingMode
from ethosc.stream.operations import CONV, DEPTHWISE, POOL, RESIZE, Operation, Registers

Block = tuple[int, int, int]
"""The rows, columns and channels of output that a kernel works on at a time."""

BRICK = 16
"""The channels that the NHCWB16 format keeps together."""
SUB_KERNEL = 8
"""A window with more rows or columns than this is applied in parts."""
BLOCK_REGISTERS = ("OFM_BLK_HEIGHT_M1", "OFM_BLK_WIDTH_M1", "OFM_BLK_DEPTH_M1")

_UNARY = (U55Function.LRELU, U55Function.ABS, U55Function.CLZ)
_SCALAR = 0x80


class Kind(Enum):
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise"
    POOLING = "pooling"
    CHANNEL_SUM = "channel sum"
    ELEMENTWISE = "elementwise"

    __hash__ = object.__hash__  # Enum's own is slow, and geometries are keys of caches.


class Axis(NamedTuple):
    """How a window slides along the rows or the columns."""

    outputs: int
    reach: int = 1
    """The extent of the window, with the gaps of its dilation."""
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    upscale: int = 1

    @property
    def taps(self) -> int:
        return ceil_div(self.reach, self.dilation)

    @property
    def extent(self) -> int:
        """The size of the input after upscaling, without its padding."""
        return (self.outputs - 1) * self.stride + self.reach - self.before - self.after

    def inputs(self, first: int, count: int) -> tuple[int, int]:
        """The start and the end of the stored input that so many outputs from `first` read."""
        low = first * self.stride - self.before
        high = min(low + (count - 1) * self.stride + self.reach, self.extent)
        return max(low, 0) // self.upscale, ceil_div(high, self.upscale)


class Format(NamedTuple):
    """How a feature map is stored."""

    region: int
    element_bytes: int
    bricked: bool
    pixel_stride: int


class Geometry(NamedTuple):
    kind: Kind
    mode: int
    """The parameter of its command: which elementwise function, or which kind of pooling."""
    y: Axis
    x: Axis
    depth: int
    input_depth: int
    part_kernel: bool
    """A convolution that takes several taps at a time from fewer channels."""
    wide_accumulators: bool
    has_table: bool
    ifm: Format
    ofm: Format
    ifm2: Format | None = None
    """None unless there is a second operand in memory."""
    broadcast: int = 0
    """Bits 0 to 2 say that the second operand has one row, one column and one channel."""

    @property
    def mixes_channels(self) -> bool:
        return self.kind is Kind.CONVOLUTION or self.kind is Kind.CHANNEL_SUM

    @property
    def has_weights(self) -> bool:
        return self.kind is Kind.CONVOLUTION or self.kind is Kind.DEPTHWISE

    @property
    def input_block_depth(self) -> int:
        """The channels that a kernel which mixes them reads at a time."""
        return 16 if self.part_kernel or self.ifm.element_bytes == 2 else 32


def geometry_of(operation: Operation) -> Geometry:
    """For a U85 kernel, the mode and the second operand are not meaningful."""
    r, code, mode = operation.registers, operation.code, operation.parameter
    rows, columns, depth = r["OFM_HEIGHT_M1"] + 1, r["OFM_WIDTH_M1"] + 1, r["OFM_DEPTH_M1"] + 1
    ifm, ofm, has_table = _format(r, "IFM"), _format(r, "OFM"), bool(r["ACTIVATION"] & 0x1F)
    if code not in (CONV, DEPTHWISE, POOL):
        broadcast = r["IFM2_BROADCAST"]
        is_binary = code != RESIZE and mode not in _UNARY and not broadcast & _SCALAR
        return Geometry(
            Kind.ELEMENTWISE, mode, Axis(rows), Axis(columns), depth, depth, False, False,
            has_table, ifm, ofm, *((_format(r, "IFM2"), broadcast & 7) if is_binary else ()),
        )  # fmt: skip
    if code == POOL:
        kind = Kind.CHANNEL_SUM if mode == U55PoolingMode.REDUCE_SUM else Kind.POOLING
    else:
        kind = Kind.CONVOLUTION if code == CONV else Kind.DEPTHWISE
    bits, upscale = r["KERNEL_STRIDE"], 2 if r["IFM_UPSCALE"] else 1
    y = Axis(
        rows, r["KERNEL_HEIGHT_M1"] + 1, 1 + (bits >> 1 & 1) + (bits >> 8 & 14),
        1 + (bits >> 4 & 1), r["IFM_PAD_TOP"], r["IFM_PAD_BOTTOM"], upscale,
    )  # fmt: skip
    x = Axis(
        columns, r["KERNEL_WIDTH_M1"] + 1, 1 + (bits & 1) + (bits >> 5 & 14),
        1 + (bits >> 3 & 1), r["IFM_PAD_LEFT"], r["IFM_PAD_RIGHT"], upscale,
    )  # fmt: skip
    mixes = kind is Kind.CONVOLUTION or kind is Kind.CHANNEL_SUM
    return Geometry(
        kind, mode, y, x, depth, r["IFM_DEPTH_M1"] + 1 if mixes else depth,
        code == CONV and bool(bits & 4), r["ACC_FORMAT"] & 3 == 1, has_table, ifm, ofm,
    )  # fmt: skip


def block_of(registers: Registers) -> Block:
    height, width, depth = BLOCK_REGISTERS
    return registers[height] + 1, registers[width] + 1, registers[depth] + 1


def _format(registers: Registers, name: str) -> Format:
    precision = registers[name + "_PRECISION"]
    bricked = bool(precision & 0x40)
    return Format(
        registers[name + "_REGION"] & 7,
        1 << (precision >> (1 if name == "OFM" else 2) & 3),
        bricked,
        0 if bricked else signed_stride(registers[name + "_STRIDE_X"]),
    )


def signed_stride(value: int) -> int:
    return (value & 0x7FFFFFFF) - (value & 0x80000000)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pieces(total: int, size: int) -> list[tuple[int, int]]:
    """Cuts `total` into parts of at most `size`. Gives each length, with how many parts have it."""
    count, rest = divmod(total, size)
    return [(size, count)] * (count > 0) + [(rest, 1)] * (rest > 0)
