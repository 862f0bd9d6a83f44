"""The operations that compute a product by convolution, in the memory that Vela left for it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ethosc.formats.payload import CONSTANTS
from ethosc.sim.hardware import CONFIGURATIONS, TABLE_BYTES
from ethosc.sim.kernels import round_up
from ethosc.sim.memory import SHRAM, ByteRange
from ethosc.sim.scaling import Rounding
from ethosc.sim.transfer import Transfer
from ethosc.stream.runtime_weights.generator import Generator, scale_record
from ethosc.stream.runtime_weights.operations import LookUp, MapView, Scaling, Stage, WeightedSum
from ethosc.stream.runtime_weights.product import Product
from ethosc.stream.runtime_weights.weight_stream import (
    CODES,
    FIRST_WEIGHT,
    MAX_WEIGHTS,
    TAIL,
    WeightStream,
    taps_for,
)
from ethosc.target import Target

# A wider block of outputs leaves room for so few pixels that reading the weights sets the pace.
MAX_COLUMNS = 64
_ALIGNMENT = 16
_ZEROS = 256
_UNSCALED = Scaling(1, 0, Rounding.NATURAL, -(2**15), 2**15 - 1)
_INT8, _UINT8, _INT16 = map(np.dtype, ("int8", "uint8", "int16"))


@dataclass
class Constants:
    """The constants of a payload, to which more can be added."""

    data: bytes
    places: dict[bytes, ByteRange]

    def add(self, data: bytes) -> ByteRange:
        if data not in self.places:
            self.data += bytes(-len(self.data) % _ALIGNMENT)
            length = round_up(len(data), _ALIGNMENT)
            self.places[data] = ByteRange(CONSTANTS, len(self.data), length)
            self.data += data.ljust(length, b"\0")
        return self.places[data]


@dataclass(frozen=True)
class Round:
    """As much of a product as has its weights in memory at once."""

    heads: range
    columns: range
    streams: tuple[WeightStream, ...]
    """One head's, for each core. Cores take columns in turn."""
    needs_blank: bool
    """Otherwise the round before has left the same padding in the same places."""

    @property
    def pitch(self) -> int:
        """The bytes that one head takes."""
        return sum(stream.size for stream in self.streams)


def plan_rounds(product: Product, target: Target) -> list[Round]:
    """Empty if not even a few columns of one head fit."""
    heads, columns, depth = product.right.shape
    taps, micro_block = len(taps_for(product.right.zero_point)), 4 if target.macs == 32 else 8

    def streams(count: int) -> tuple[WeightStream, ...]:
        shares = (len(range(core, count, target.cores)) for core in range(target.cores))
        return tuple(WeightStream(share, depth, taps, micro_block) for share in shares if share)

    def heads_that_fit(count: int) -> int:
        room = product.spare.length // sum(stream.size for stream in streams(count))
        return room if streams(count)[0].count <= MAX_WEIGHTS else 0

    widths = range(MAX_COLUMNS, 0, -micro_block * target.cores)
    width = next((x for x in widths if heads_that_fit(min(x, columns))), 0)
    rounds: list[Round] = []
    for chunk in _pieces(columns, width) if width else ():
        for group in _pieces(heads, heads_that_fit(len(chunk))):
            layout = streams(len(chunk))
            rounds.append(Round(group, chunk, layout, not rounds or rounds[-1].streams != layout))
    return rounds


@dataclass(frozen=True)
class ProductWriter:
    product: Product
    target: Target
    generator: Generator
    constants: Constants

    def stages(self, rounds: list[Round]) -> Iterator[Stage]:
        table = self.constants.add(CODES)
        for part in rounds:
            if part is rounds[0] or not self.target.limits.table_memory:
                yield [Transfer(table, code_table_slot(self.target))]
            if part.needs_blank:
                yield from self._blank(part)
            yield list(self._weights(part))
            yield list(self._headers(part))
            yield list(self._convolutions(part))

    def _spare(self, offset: int, length: int) -> ByteRange:
        return ByteRange(self.product.spare.region, self.product.spare.address + offset, length)

    def _places(self, part: Round) -> list[tuple[WeightStream, int]]:
        """The first head's streams, with their offsets in the spare memory."""
        offsets = itertools.accumulate((stream.size for stream in part.streams), initial=0)
        return list(zip(part.streams, offsets, strict=False))

    def _blank(self, part: Round) -> Iterator[Stage]:
        """Streams of zeros. They grow by doubling, since constants are slow to read."""
        if any(stream.is_padded for stream in part.streams):
            zeros = self.constants.add(bytes(min(_ZEROS, part.pitch)))
            yield [Transfer(zeros, self._spare(0, zeros.length))]
            yield from self._repeated(zeros.length, part.pitch)
        tail = self.constants.add(TAIL)
        places = self._places(part)
        yield [Transfer(tail, self._spare(at + x.count, tail.length)) for x, at in places]
        yield from self._repeated(part.pitch, part.pitch * len(part.heads))

    def _repeated(self, done: int, total: int) -> Iterator[Stage]:
        while length := min(done, total - done):
            yield [Transfer(self._spare(0, length), self._spare(done, length))]
            done += length

    def _weights(self, part: Round) -> Iterator[LookUp]:
        """Each operation codes and reorders along two axes. The others are looped over."""
        right, spare, cores = self.product.right, self.product.spare, self.target.cores
        head_step, column_step = right.strides
        for core, (stream, offset) in enumerate(self._places(part)):
            origin = right.address + part.heads[0] * head_step + part.columns[core] * column_step
            for index, tap in enumerate(taps_for(right.zero_point)):
                for tile in stream.tiles(index):
                    source = origin + tile.column * cores * column_step + tile.channel
                    target = spare.address + offset + FIRST_WEIGHT + tile.position
                    axes = [(len(part.heads), head_step, part.pitch)] + [
                        (x.length, x.column * cores * column_step + x.channel, x.position)
                        for x in tile.axes
                    ]
                    *looped, height, width = sorted(axes, key=lambda axis: axis[0])
                    shape = height[0], width[0], tile.depth
                    for read, written in _offsets(looped):
                        steps, places = (height[1], width[1]), (height[2], width[2])
                        yield LookUp(
                            MapView(
                                right.region, source + read, shape, steps, _INT8, tap.zero_point
                            ),
                            MapView(spare.region, target + written, shape, places, _INT8),
                            tap.low,
                            tap.high,
                        )

    def _headers(self, part: Round) -> Iterator[WeightedSum]:
        """A convolution moves each stream's first weight into the header, and adds the rest."""
        cores, add = self.target.cores, self.constants.add
        for stream, offset in self._places(part):
            gains, biases = stream.header()
            region, address, _ = self._spare(offset, 0)
            pixels, strides = (1, len(part.heads)), (part.pitch * len(part.heads), part.pitch)
            records = [scale_record(int(bias), 1, 0) for bias in biases]
            yield WeightedSum(
                MapView(region, address + FIRST_WEIGHT, (*pixels, 1), strides, _UINT8),
                MapView(region, address, (*pixels, len(gains)), strides, _INT16),
                [add(self.generator.constant_weights(gains[i::cores])) for i in range(cores)],
                [add(b"".join(records[i::cores])) for i in range(cores)],
                _UNSCALED,
            )

    def _convolutions(self, part: Round) -> Iterator[WeightedSum]:
        """The kernel has a row for each tap, and each of those rows reads the same memory."""
        left, result, scaling = self.product.left, self.product.result, self.product.scaling
        (_, rows, depth), first = left.shape, part.streams[0]
        records = scale_record(0, scaling.multiplier, scaling.shift) * first.columns
        start = result.address + part.columns[0] * result.dtype.itemsize
        for index, head in enumerate(part.heads):
            source = replace(
                left,
                address=left.address + head * left.strides[0],
                shape=(first.taps, rows, depth),
                strides=(0, left.strides[1]),
            )
            target = replace(
                result, address=start + head * result.strides[0], shape=(1, rows, len(part.columns))
            )
            weights = [self._spare(index * part.pitch + at, x.size) for x, at in self._places(part)]
            scales = [self.constants.add(records)] * len(weights)
            yield WeightedSum(source, target, weights, scales, scaling)


def code_table_slot(target: Target) -> ByteRange:
    return ByteRange(SHRAM, CONFIGURATIONS[target.name].shram_size - TABLE_BYTES, len(CODES))


def _pieces(total: int, size: int) -> list[range]:
    return [range(start, min(start + size, total)) for start in range(0, total, size)]


def _offsets(axes: list[tuple[int, int, int]]) -> list[tuple[int, int]]:
    """Of every element, in the source and in the target. An axis is a length and two strides."""
    offsets = [(0, 0)]
    for length, read, written in axes:
        offsets = [(a + i * read, b + i * written) for a, b in offsets for i in range(length)]
    return offsets
