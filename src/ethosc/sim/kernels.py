"""Decoded convolution weights, and the convolution that applies them to an input."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap
from ethosc.sim.memory import Memory
from ethosc.sim.window import SlidingWindow

SUB_KERNEL = 8
"""The most rows or columns of input that one pass over a kernel spans."""
_BATCH_ELEMENTS = 1 << 21
"""The number of elements of the unfolded (im2col) input that are in memory at a time."""


class Traversal(Enum):
    DEPTH_FIRST = auto()
    PART_KERNEL_FIRST = auto()
    DEPTHWISE = auto()

    @classmethod
    def decode(cls, kernel_stride: int, *, depthwise: bool) -> Traversal:
        if depthwise:
            return cls.DEPTHWISE
        return cls.PART_KERNEL_FIRST if kernel_stride & 4 else cls.DEPTH_FIRST


@dataclass(frozen=True, slots=True)
class Kernel:
    values: np.ndarray
    """Of shape (rows, columns, inputs, outputs). Depthwise kernels have one input."""
    gain: int
    """The largest sum of magnitudes of one output channel's weights."""

    @classmethod
    def of(cls, values: np.ndarray) -> Kernel:
        return cls(values, int(np.abs(values).sum(axis=(0, 1, 2), dtype=np.int64).max()))

    def convolve(
        self, source: FeatureMap, window: SlidingWindow, memory: Memory, *, depthwise: bool
    ) -> np.ndarray:
        # Floats let NumPy use BLAS, and are exact while every partial sum fits in the significand.
        dtype = np.float32 if self.gain * source.peak <= 1 << 24 else np.float64
        windows = window.slide(source.read(memory, dtype))
        values: np.ndarray = self.values.astype(dtype)
        if depthwise:
            return np.einsum("yxijc,ijc->yxc", windows, values[:, :, 0]).astype(np.int64)
        return _multiply(windows, values)


class WeightOrder(Protocol):
    """The parameters that determine a kernel's layout in the weight streams. It is hashable."""

    def unpack(self, streams: tuple[bytes, ...]) -> np.ndarray:
        """The values of the `Kernel`."""


class KernelCache:
    """Caches kernels by their encoded bytes, so that an overwritten weight buffer is noticed."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[tuple[bytes, ...], WeightOrder], Kernel] = {}
        self._earlier = dict(self._kernels)

    def start_run(self) -> None:
        """Forgets what the last run did not use. Weights that the NPU writes differ every time."""
        self._earlier, self._kernels = self._kernels, {}

    def get(self, streams: tuple[bytes, ...], order: WeightOrder) -> Kernel:
        if (key := (streams, order)) not in self._kernels:
            self._kernels[key] = self._earlier.get(key) or Kernel.of(order.unpack(streams))
        return self._kernels[key]


def require_empty_padding(stream: np.ndarray, unpacked: np.ndarray) -> None:
    if np.count_nonzero(stream) != np.count_nonzero(unpacked):
        raise SimulationError("its weight stream has weights where only padding belongs")


def runs(total: int, size: int) -> list[tuple[int, int]]:
    """Splits `total` into pieces of `size`. Gives (count, size) for full pieces and the rest."""
    whole, rest = divmod(total, size)
    return [run for run in ((whole, size), (1, rest)) if all(run)]


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _multiply(windows: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    rows, columns = windows.shape[:2]
    matrix = kernel.reshape(-1, kernel.shape[-1])
    taps, channels = matrix.shape
    sums = np.empty((rows, columns, channels), np.int64)
    width = max(1, _BATCH_ELEMENTS // taps)
    height = max(1, width // columns)
    for y in range(0, rows, height):
        for x in range(0, columns, width):
            batch = windows[y : y + height, x : x + width]
            products = batch.reshape(-1, taps) @ matrix
            sums[y : y + height, x : x + width] = products.reshape(*batch.shape[:2], channels)
    return sums
