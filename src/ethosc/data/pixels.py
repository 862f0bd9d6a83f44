"""Where an input keeps its colour channels, and how pixels are normalised for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec

Numbers = float | Sequence[float]


def channel_axes(shape: tuple[int, ...]) -> list[int]:
    """The axes of a batch of images that could be its channels: 1 for NCHW, 3 for NHWC."""
    if len(shape) != 4:
        return []
    usual = [axis for axis in (1, 3) if shape[axis] in (1, 3)]
    return usual or [axis for axis in (1, 3) if shape[axis] == 4]


@dataclass(frozen=True)
class Normalisation:
    """(pixel - mean) / std, for pixels from 0 to 1."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, mean: Numbers | None, std: Numbers | None) -> Self | None:
        if mean is None and std is None:
            return None
        result = cls(_numbers("mean", mean, 0), _numbers("std", std, 1))
        if (result.std <= 0).any():
            raise InputError(f"std must be positive, not {std}")
        if (result.mean > 1).any():
            raise InputError(
                f"mean is {mean}, but it applies to pixels from 0 to 1. Divide mean and std by 255."
            )
        return result

    def apply(self, pixels: np.ndarray, spec: TensorSpec) -> np.ndarray:
        return (pixels - _spread("mean", self.mean, spec)) / _spread("std", self.std, spec)


def _numbers(name: str, value: Numbers | None, default: float) -> np.ndarray:
    try:
        array = np.asarray(default if value is None else value, np.float32).ravel()
    except (TypeError, ValueError):
        array = np.empty(0, np.float32)
    if array.size == 0 or not np.isfinite(array).all():
        raise InputError(f"{name} must be a number, or one number per channel, not {value!r}")
    return array


def _spread(name: str, values: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """`values`, shaped to run along the input's channels."""
    if values.size == 1:
        return values
    axes = [axis for axis in (1, 3) if len(spec.shape) == 4 and spec.shape[axis] == values.size]
    if len(axes) != 1:
        problem = "could be NCHW or NHWC" if axes else "does not have that many channels"
        raise InputError(
            f"{name} has {values.size} values, but input {spec.name}, of shape {spec.shape}, "
            f"{problem}. Give one value, or normalise the data yourself."
        )
    return values.reshape(-1, 1, 1) if axes == [1] else values
