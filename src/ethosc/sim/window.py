"""The sliding window that convolution and pooling share, and the accumulator that sums it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, MapShape, output_shape, require_modest
from ethosc.sim.registers import Registers

Pair = tuple[int, int]
"""Vertical, then horizontal."""

MAX_TAPS = 1 << 32
"""The limit on the total number of elements in all the windows of one operation."""

_OUT_OF_REACH = 1 << 40
"""Further from zero than any input."""


class Upscaling(IntEnum):
    NONE = 0
    REPEAT = 1
    ZEROS = 2


@dataclass(slots=True)
class SlidingWindow:
    kernel: Pair
    stride: Pair
    dilation: Pair
    before: Pair
    after: Pair
    upscale: Upscaling
    positions: Pair
    extent: Pair
    """The size of the input after upscaling and before padding. No register holds it."""

    @classmethod
    def decode(cls, registers: Registers) -> SlidingWindow:
        bits = registers["KERNEL_STRIDE"]
        if bits & 0x20:
            raise SimulationError("4x4 kernel decomposition is not modelled")
        if registers["IFM_UPSCALE"] > Upscaling.ZEROS:
            raise SimulationError(f"upscaling mode {registers['IFM_UPSCALE']} is not modelled")
        sy, sx = 1 + (bits >> 1 & 1) + 2 * (bits >> 9 & 7), 1 + (bits & 1) + 2 * (bits >> 6 & 7)
        dy, dx = 1 + (bits >> 4 & 1), 1 + (bits >> 3 & 1)
        # These registers count the gaps of a dilated kernel too.
        reach_y, reach_x = registers["KERNEL_HEIGHT_M1"], registers["KERNEL_WIDTH_M1"]
        top, left = registers["IFM_PAD_TOP"], registers["IFM_PAD_LEFT"]
        bottom, right = registers["IFM_PAD_BOTTOM"], registers["IFM_PAD_RIGHT"]
        rows, columns, _ = output_shape(registers)
        height = (rows - 1) * sy + reach_y + 1 - top - bottom
        width = (columns - 1) * sx + reach_x + 1 - left - right
        if height < 1 or width < 1:
            raise SimulationError("its padding leaves no room for an input")
        return cls(
            kernel=(reach_y // dy + 1, reach_x // dx + 1),
            stride=(sy, sx),
            dilation=(dy, dx),
            before=(top, left),
            after=(bottom, right),
            upscale=Upscaling(registers["IFM_UPSCALE"]),
            positions=(rows, columns),
            extent=(height, width),
        )

    @property
    def padded(self) -> bool:
        return self.before != (0, 0) or self.after != (0, 0)

    def decode_input(self, registers: Registers, depth: int) -> FeatureMap:
        require_modest(self._padded_shape(depth))
        taps = self.positions[0] * self.positions[1] * self.kernel[0] * self.kernel[1] * depth
        if taps > MAX_TAPS:
            raise SimulationError(f"its windows cover {taps:,} elements; the limit is {MAX_TAPS:,}")
        return FeatureMap.decode(registers, "IFM", (*self._stored_extent, depth))

    def slide(self, values: np.ndarray, padding: int = 0) -> np.ndarray:
        """Every window, as a view of shape (rows, columns, kernel rows, kernel columns, depth)."""
        height, width = self.extent
        depth = values.shape[2]
        if self.upscale is Upscaling.REPEAT:
            values = values.repeat(2, axis=0).repeat(2, axis=1)[:height, :width]
        elif self.upscale is Upscaling.ZEROS:
            sparse = np.zeros((height, width, depth), values.dtype)
            sparse[::2, ::2] = values
            values = sparse
        if self.padded:
            top, left = self.before
            framed = np.full(self._padded_shape(depth), padding, values.dtype)
            framed[top : top + height, left : left + width] = values
            values = framed
        (sy, sx), (dy, dx) = self.stride, self.dilation
        if self.kernel == (1, 1):
            return values[::sy, ::sx, None, None]
        row, column, channel = values.strides
        strides = (row * sy, column * sx, row * dy, column * dx, channel)
        return as_strided(values, (*self.positions, *self.kernel, depth), strides, writeable=False)

    def maximum(self, values: np.ndarray) -> np.ndarray:
        return self.slide(values, -_OUT_OF_REACH).max(axis=(2, 3))

    def total(self, values: np.ndarray) -> np.ndarray:
        windows = self.slide(values)
        return windows[:, :, 0, 0] if self.kernel == (1, 1) else windows.sum(axis=(2, 3))

    def average(self, totals: np.ndarray) -> np.ndarray:
        """Padding is not counted, and halves round away from zero."""
        height, width = self._stored_extent
        counts = self.total(np.ones((height, width, 1), np.int64))
        if not counts.all():
            raise SimulationError("one of its windows holds only padding")
        return np.sign(totals) * ((2 * np.abs(totals) + counts) // (2 * counts))

    @property
    def _stored_extent(self) -> Pair:
        height, width = self.extent
        return ((height + 1) // 2, (width + 1) // 2) if self.upscale else self.extent

    def _padded_shape(self, depth: int) -> MapShape:
        height = self.before[0] + self.extent[0] + self.after[0]
        return height, self.before[1] + self.extent[1] + self.after[1], depth

    def __str__(self) -> str:
        text = "{}x{}".format(*self.kernel)
        if self.stride != (1, 1):
            text += " stride={}x{}".format(*self.stride)
        if self.dilation != (1, 1):
            text += " dilation={}x{}".format(*self.dilation)
        if self.padded:
            text += " pad={},{},{},{}".format(*self.before, *self.after)
        return text + (f" upscale={self.upscale.name.lower()}" if self.upscale else "")


def require_no_overflow(sums: np.ndarray, bits: int) -> None:
    if sums.max() >= 1 << (bits - 1) or sums.min() < -(1 << (bits - 1)):
        raise SimulationError(f"a sum overflows its {bits}-bit accumulator")
