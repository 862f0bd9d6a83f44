"""Cutting a signal, which is a row of channels for each moment, into an input's frames."""

from dataclasses import dataclass

import numpy as np

from ethosc.graph.signature import TensorSpec
from ethosc.ir import Shape


@dataclass(frozen=True)
class Framing:
    shape: Shape
    length: int
    channels: int
    channels_first: bool = False

    def cut(self, signal: np.ndarray) -> np.ndarray:
        """A stack of frames that follow one another and do not overlap."""
        count = len(signal) // self.length
        stack = signal[: count * self.length].reshape(count, self.length, self.channels)
        return (stack.swapaxes(1, 2) if self.channels_first else stack).reshape(count, *self.shape)


def row_shape(spec: TensorSpec, batched: bool) -> Shape:
    return spec.shape[1:] if batched else spec.shape


def layout(row: Shape, channels: int) -> Framing | None:
    """None unless just one axis can be time, and any other is the channels."""
    sizes = [size for size in row if size > 1]
    if channels == 1 and len(sizes) <= 1:
        return Framing(row, max(sizes, default=1), 1)
    if sizes == [channels]:
        return Framing(row, 1, channels)
    if len(sizes) == 2 and sizes.count(channels) == 1:
        first = sizes[0] == channels
        return Framing(row, sizes[first], channels, first)
    return None
