"""An uncompressed weight stream, in which each weight has a byte at a fixed place.

A slice's header has 36 bits. So the stream has two slices, of one weight and of all the rest:
after those 80 bits, weight i is byte 9 + i. Only the first weight lies elsewhere, at bit 36.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ethosc.sim.kernels import round_up

LARGEST = 127
"""The magnitude that one byte can hold."""
MAX_WEIGHTS = 1 << 15
FIRST_WEIGHT = 9
"""The byte at which the first weight would be, if it followed the rule."""
CODES = bytes(2 * min(abs(weight), LARGEST) + (weight < 0) for weight in range(-128, 128))
"""The byte for each weight, as a lookup table."""
TAIL = bytes(FIRST_WEIGHT) + b"\xff" * 7
"""The last 16 bytes of a stream of zeros."""

_HEADER_BITS, _HEADER_BYTES = 36, 10
_GROUP, _BLOCK = 8, 32
"""Of input channels."""


class Tap(NamedTuple):
    """One term of a weight that may not fit a byte: clamp(level - zero_point, low, high)."""

    zero_point: int
    low: int
    high: int


def taps_for(zero_point: int) -> list[Tap]:
    """Terms whose sum is level - zero_point, for every int8 level.

    That difference passes `LARGEST` on one side only, and each further tap takes what is left.
    """
    step, reach = (LARGEST, 127 - zero_point) if zero_point < 0 else (-LARGEST, 128 + zero_point)
    rest = (
        Tap(zero_point + index * step, min(step, 0), max(step, 0))
        for index in range(1, -(-reach // LARGEST))
    )
    return [Tap(zero_point, -LARGEST, LARGEST), *rest]


class Axis(NamedTuple):
    """Evenly spaced elements: what one step adds to each index."""

    length: int
    position: int
    column: int = 0
    channel: int = 0


class Tile(NamedTuple):
    """Weights that lie at even steps both in the matrix and in the stream."""

    position: int
    column: int
    channel: int
    axes: tuple[Axis, ...]
    depth: int
    """So many channels are adjacent in both."""


@dataclass(frozen=True)
class WeightStream:
    """For one core and one block of outputs. The order is depth-first, outermost first:

    block of 32 inputs, micro-block of outputs, tap, group of 8 inputs, output, input.
    """

    columns: int
    depth: int
    taps: int
    micro_block: int

    @property
    def count(self) -> int:
        """Of weights, with the padding."""
        return round_up(self.columns, self.micro_block) * round_up(self.depth, _BLOCK) * self.taps

    @property
    def size(self) -> int:
        return self.count + len(TAIL)

    @property
    def is_padded(self) -> bool:
        return self.count > self.columns * self.depth * self.taps

    def header(self) -> tuple[np.ndarray, np.ndarray]:
        """The first ten bytes are the int16 words `gains * code of the first weight + biases`."""
        both = _slice_header(1) | _slice_header(self.count - 1) << _HEADER_BITS + 8
        gains, biases = (
            np.frombuffer(bits.to_bytes(_HEADER_BYTES, "little"), "<i2")
            for bits in (1 << _HEADER_BITS, both)
        )
        return gains, biases

    def tiles(self, tap: int) -> Iterator[Tile]:
        """Together they hold each of the tap's weights once."""
        micro = self.micro_block
        group_step = micro * _GROUP
        tap_step = micro * _BLOCK
        micro_step = tap_step * self.taps
        block_step = micro_step * -(-self.columns // micro)
        outputs, inputs = _boxes(self.columns, (micro, 1)), _boxes(self.depth, (_BLOCK, _GROUP, 1))
        for (column, (micros, columns)), (channel, (blocks, groups, depth)) in itertools.product(
            outputs, inputs
        ):
            position = tap * tap_step + column // micro * micro_step
            position += channel // _BLOCK * block_step + channel % _BLOCK // _GROUP * group_step
            axes = (
                Axis(blocks, block_step, channel=_BLOCK),
                Axis(micros, micro_step, column=micro),
                Axis(groups, group_step, channel=_GROUP),
                Axis(columns, _GROUP, column=1),
            )
            yield Tile(position, column, channel, axes, depth)


def _boxes(total: int, units: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """range(total) in nested units, cut into whole boxes: the start of each, and its shape."""
    whole = [outer // inner for outer, inner in itertools.pairwise(units)]
    start = 0
    for level, unit in enumerate(units):
        if count := (total - start) // unit:
            yield start, (*[1] * level, count, *whole[level:])
            start += count * unit


def _slice_header(count: int) -> int:
    fields = (
        (3, 6),  # no runs of zeros
        (15, count - 1),
        (3, 7),  # uncompressed
        (1, 0),  # no truncation
        (1, 1),  # a new palette,
        (5, 0),  # with no offset
        (5, 0),  # and no entries,
        (3, 8 - 2),  # for weights of 8 bits
    )
    bits = 0
    for width, value in reversed(fields):
        bits = bits << width | value
    return bits
