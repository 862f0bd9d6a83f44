"""Decompression of weight streams.

A stream is a series of slices. A slice holds indices into a palette of weights, and may hold the
length of the run of zeros after each. Both are Golomb-Rice coded: a quotient in unary and a
remainder of fixed width. They travel in chunks of up to twelve quotients, and the remainders of
each chunk follow the quotients of the next.

Only finding the chunks is sequential, so Python does just that, and NumPy the rest. Vela's own
decoder is of no use here, since it ends the process on a damaged stream.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ethosc.errors import SimulationError

_NO_ZERO_RUNS, _END = 6, 7
"""Special values of the field that gives the width of a zero run's remainder."""
_NO_QUOTIENTS = 7
"""A special value of the field that gives the width of an index's remainder."""
_LANES = 12
_MAX_LEAD = 8
"""How far the indices may run ahead of the zero runs."""
_INDICES = 512


def _lane_table() -> np.ndarray:
    """The amounts that six lanes add to their quotients, indexed by their first and second bits.

    A lane has a first bit and, if that is set, a second one. The second bits are packed.
    """
    first = np.arange(64)[:, None, None] >> np.arange(6) & 1
    second = np.arange(64)[:, None] >> (first.cumsum(axis=2) - first) & first
    return (first + second).astype(np.uint8).reshape(-1, 6)


_SIX_LANES = _lane_table()


def decode(stream: bytes, count: int) -> np.ndarray:
    """The `count` weights of a stream, in the order in which the NPU consumes them."""
    scan = _Scan(stream)
    try:
        scan.slices(count)
    except IndexError:
        raise _damaged("it is cut short") from None
    indices, zero_runs = scan.indices.values(scan.words), scan.zero_runs.values(scan.words)
    if (found := len(indices) + int(zero_runs.sum())) != count:
        raise SimulationError(f"its weight stream holds {found:,} weights, not {count:,}")
    if indices.max(initial=0) >= _INDICES:
        raise _damaged("a weight has more than 9 bits")
    indices += np.repeat(_INDICES * np.array(scan.slice_palettes), scan.indices.counts)
    weights = _palette_tables(scan.palettes).take(indices)
    if not len(zero_runs):
        return weights
    preceded = _ranges(np.array(scan.first_after_zeros), np.array(scan.zero_runs.counts))
    zeros_before = np.bincount(preceded, zero_runs, len(weights))[: len(weights)].astype(np.int64)
    result = np.zeros(count, np.int16)
    result[zeros_before.cumsum() + np.arange(len(weights))] = weights
    return result


@dataclass
class _Series:
    """Where the parts of a series of Golomb-Rice numbers were found."""

    counts: list[int] = field(default_factory=list)
    """Numbers in each slice."""
    slices: list[tuple[int, int, int, int, int]] = field(default_factory=list)
    """For each slice: the remainder width, the lane count (0 if it has no quotients), the smallest
    step that continues a quotient into the next lane, the chunk count, and the count of numbers in
    the last chunk."""
    chunks: list[int] = field(default_factory=list)
    """The lanes' first bits, and above them the second bits."""
    positions: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    """With `positions`: where each run of remainders starts, in bits, and how many it has."""

    def values(self, words: np.ndarray) -> np.ndarray:
        if not self.slices:
            return np.zeros(0, np.int64)
        width, lanes, *_ = np.array(self.slices).T
        widths, lengths = np.repeat(width, self.counts), np.array(self.lengths)
        offsets = widths.cumsum() - widths
        starts = np.array(self.positions) - offsets[lengths.cumsum() - lengths]
        offsets += np.repeat(starts, lengths)
        values = words.take(offsets >> 3) >> (offsets & 7) & ((1 << widths) - 1)
        if self.chunks:
            coded = slice(None) if lanes.all() else np.repeat(lanes > 0, self.counts)
            values[coded] += self._quotients() << widths[coded]
        return values

    def _quotients(self) -> np.ndarray:
        _, lanes, going_on, chunks, in_last = np.array([s for s in self.slices if s[1]]).T
        bits = np.array(self.chunks)
        low, high, second = bits & 63, bits >> 6 & 63, bits >> _LANES
        halves = (low << 6 | second & 63, high << 6 | second >> np.bitwise_count(low) & 63)
        steps = _SIX_LANES.take(np.stack(halves, axis=1), axis=0).reshape(-1, _LANES)
        ends = steps < np.repeat(going_on.astype(np.uint8), chunks)[:, None]
        if lanes.min() < _LANES:
            ends &= np.arange(_LANES) < np.repeat(lanes, chunks)[:, None]
        # The lanes after a slice's last number are padding.
        last = chunks.cumsum() - 1
        real = ends[last].cumsum(axis=1) - ends[last] < in_last[:, None]
        steps[last] *= real
        ends[last] &= real
        return np.diff(steps.cumsum(dtype=np.int64)[ends.ravel()], prepend=0)


class _Scan:
    """One pass over a stream. Reading past its end raises IndexError."""

    def __init__(self, stream: bytes) -> None:
        self._size = len(stream)
        padded = stream + bytes(4)
        self.words: np.ndarray = np.ndarray(self._size + 1, "<u4", padded, 0, (1,)).astype("=u4")
        """The 32 bits that start at each byte."""
        self._words = self.words.data
        self._position = 0
        self.indices, self.zero_runs = _Series(), _Series()
        self.palettes: list[tuple[int, list[int]]] = []
        """For each palette: the offset for indices beyond its entries, and the entries."""
        self.slice_palettes: list[int] = []
        self.first_after_zeros: list[int] = []
        """For each slice with zero runs, which of the stream's indices its first run precedes."""

    def slices(self, most: int) -> None:
        total, entry_width = 0, 0
        palette_omits_zero = None
        while self._position < 8 * self._size:
            run_width = self._take(3)
            if run_width == _END:
                self._position += -self._position % 8
                palette_omits_zero = None
                continue
            count, width, truncated, fresh = self._take(15) + 1, *map(self._take, (3, 1, 1))
            if run_width in (4, 5) or width == 6:
                raise _damaged("a slice has an unknown coding")
            if total + count > most:
                raise SimulationError(f"its weight stream holds more than {most:,} weights")
            has_runs = run_width != _NO_ZERO_RUNS
            if fresh:
                entry_width, palette_omits_zero = self._palette(), has_runs
            elif palette_omits_zero != has_runs:
                raise _damaged("a slice has no palette")
            self.slice_palettes.append(len(self.palettes) - 1)
            if has_runs:
                # A slice with a new palette has one more run, before its first weight.
                self.first_after_zeros.append(total + 1 - fresh)
            coded = width != _NO_QUOTIENTS
            if not coded:
                entries = len(self.palettes[-1][1])
                width = (entries - 1).bit_length() if entries else entry_width
            runs = count + fresh if has_runs else 0
            self._chunks(count, width, coded, bool(truncated), runs, run_width)
            total += count
        if self._position > 8 * self._size:
            raise IndexError

    def _take(self, bits: int) -> int:
        position = self._position
        self._position += bits
        return self._words[position >> 3] >> (position & 7) & ((1 << bits) - 1)

    def _palette(self) -> int:
        offset, size, width = self._take(5), self._take(5), self._take(3) + 2
        self.palettes.append((offset, [self._take(width) for _ in range(size and size + 1)]))
        return width

    def _chunks(
        self, count: int, width: int, coded: bool, truncated: bool, runs: int, run_width: int
    ) -> None:
        """Find one slice's `count` indices and `runs` zero runs. This is the hot loop."""
        words, at, indices, zeros = self._words, self._position, self.indices, self.zero_runs
        chunks_before, run_chunks_before = len(indices.chunks), len(zeros.chunks)
        lanes = _LANES if coded or width <= 5 else 8
        if not coded and not runs:
            lanes = count  # Nothing lies between the remainders, so they are one run.
        run_lanes = _LANES if run_width < 3 else 8
        seen = runs_seen = 0
        due = runs_due = 0  # Numbers whose remainders follow the next quotients.
        while seen < count or runs_seen < runs or due or runs_due:
            lead = seen - runs_seen if runs else 0
            has_indices = seen < count and lead < _MAX_LEAD
            new = new_runs = 0
            if has_indices and coded:
                first = words[at >> 3] >> (at & 7) & 0xFFF
                at += _LANES
            if runs_seen < runs and lead >= 0:
                unary = words[at >> 3] >> (at & 7) & ((1 << run_lanes) - 1)
                at += run_lanes
                zeros.chunks.append(unary)
                new_runs = run_lanes - unary.bit_count()
                runs_seen += new_runs
                if runs_seen > runs:
                    new_runs -= runs_seen - runs
            if has_indices:
                new = lanes
                if coded:
                    length = first.bit_count()
                    second = words[at >> 3] >> (at & 7) & ((1 << length) - 1)
                    at += length
                    indices.chunks.append(second << _LANES | first)
                    if not truncated:
                        new -= second.bit_count()
                seen += new
                if seen > count:
                    new -= seen - count
            if due:
                indices.positions.append(at)
                indices.lengths.append(due)
                at += due * width
            if runs_due:
                zeros.positions.append(at)
                zeros.lengths.append(runs_due)
                at += runs_due * run_width
            due, runs_due = new, new_runs
        self._position = at

        chunks = len(indices.chunks) - chunks_before
        indices.counts.append(count)
        indices.slices.append((width, lanes * coded, 2 + truncated, chunks, indices.lengths[-1]))
        if runs:
            chunks = len(zeros.chunks) - run_chunks_before
            zeros.counts.append(runs)
            zeros.slices.append((run_width, run_lanes, 1, chunks, zeros.lengths[-1]))


def _palette_tables(palettes: list[tuple[int, list[int]]]) -> np.ndarray:
    """The weight for each palette and index. Indices past the entries count up from the offset."""
    first_codes = np.array([offset - len(entries) for offset, entries in palettes], np.int16)
    codes = first_codes[:, None] + np.arange(_INDICES, dtype=np.int16)
    for row, (_, entries) in zip(codes, palettes, strict=True):
        row[: len(entries)] = entries
    # The lowest bit is the sign.
    return np.where(codes & 1, -(codes >> 1), codes >> 1)


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """range(start, start + count) for each pair, joined."""
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def _damaged(reason: str) -> SimulationError:
    return SimulationError(f"its weight stream is damaged: {reason}")
