"""The three kinds of operation that a product by convolution takes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ethosc.sim.memory import ByteRange
from ethosc.sim.scaling import Rounding
from ethosc.sim.transfer import Transfer


@dataclass(frozen=True)
class MapView:
    """Height x width x adjacent channels, in memory."""

    region: int
    address: int
    shape: tuple[int, int, int]
    strides: tuple[int, int]
    """Of the height and the width, in bytes."""
    dtype: np.dtype
    zero_point: int = 0


@dataclass(frozen=True)
class Scaling:
    """From a sum to a stored level."""

    multiplier: int
    shift: int
    rounding: Rounding
    low: int
    high: int


@dataclass(frozen=True)
class LookUp:
    """Clamps, and then applies the table in the first slot."""

    source: MapView
    target: MapView
    low: int
    high: int


@dataclass(frozen=True)
class WeightedSum:
    """A convolution whose kernel is as high as its source, with all outputs in one block."""

    source: MapView
    target: MapView
    weights: list[ByteRange]
    scales: list[ByteRange]
    """Like the weights, for each core."""
    scaling: Scaling


Stage = list[Transfer | LookUp | WeightedSum]
"""Operations that do not depend on each other. All of a stage ends before the next begins."""
