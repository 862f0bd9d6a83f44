"""Where an input keeps its colour channels, and how `mean` and `std` apply to its data."""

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
    """(value - mean) / std. Pixels run from 0 to 1 before it, and sounds from -1 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Numbers | None, std: Numbers | None) -> Self | None:
        if mean is None and std is None:
            return None
        result = cls(_numbers("mean", mean, 0), _numbers("std", std, 1))
        if min(result.std) <= 0:
            raise InputError(f"std must be positive, not {std}")
        return result

    def require_for_pixels(self) -> None:
        """Other toolkits give both figures for bytes, which here would divide by 255 twice."""
        for name, values in ("mean", self.mean), ("std", self.std):
            if max(values) > 1:
                raise InputError(
                    f"{name} is {max(values):g}, but it applies to pixels from 0 to 1. Divide mean "
                    "and std by 255: a model that takes 0 to 1 needs mean 0 and std 1, and one "
                    "that takes 0 to 255 needs mean 0 and std 1/255. If the data is not pixels, "
                    "normalise it yourself."
                )

    def apply(self, values: np.ndarray, spec: TensorSpec) -> np.ndarray:
        return (values - _spread("mean", self.mean, spec)) / _spread("std", self.std, spec)


def _numbers(name: str, value: Numbers | None, default: float) -> tuple[float, ...]:
    try:
        array = np.asarray(default if value is None else value, float).ravel()
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.size == 0 or not np.isfinite(array).all():
        raise InputError(f"{name} must be a number, or one number per channel, not {value!r}")
    return tuple(array.tolist())


def _spread(name: str, numbers: tuple[float, ...], spec: TensorSpec) -> np.ndarray:
    """`numbers`, shaped to run along the input's channels."""
    values, rank = np.array(numbers, np.float32), len(spec.shape)
    if values.size == 1:
        return values
    possible = (1, 3) if rank == 4 else range(rank > 1, rank)
    axes = [axis for axis in possible if spec.shape[axis] == values.size]
    if len(axes) != 1:
        problem = "has two axes of that size" if axes else "does not have that many channels"
        raise InputError(
            f"{name} has {values.size} values, but input {spec.name}, of shape {spec.shape}, "
            f"{problem}. Give one value, or normalise the data yourself."
        )
    return values.reshape(-1, *[1] * (rank - 1 - axes[0]))
