"""Fixed linear maps along an axis: resizing, adaptive pooling and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ethosc import ir
from ethosc.graph.model import aten
from ethosc.graph.qparams import QParams
from ethosc.graph.weights import Weights
from ethosc.ir import INT8, INT16
from ethosc.lower.arithmetic import add, convert, scaling, total
from ethosc.lower.registry import Context, lowers
from ethosc.lower.value import Unsupported, Value
from ethosc.transform.repeats import samples

MAX_MATRIX = 1 << 22
MAX_PERIOD = 32
RUNNING_BLOCK = 128
# Steps this much larger than a result's own add about 3 dB to the noise that its input brings.
MAX_COARSER = 1.75
# The chip's own resize counts positions in so many parts of a pixel at most. It may be off by as
# much as weights of 7 bits are.
FINEST_UNIT, MAX_DRIFT = 2048, 1 / 128


@dataclass(frozen=True)
class Band:
    """output[i] = sum over k of taps[i, k] * input[starts[i] + k]"""

    starts: np.ndarray
    taps: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        return self.starts[:, None] + np.arange(self.taps.shape[1])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Beyond its ends, x repeats its edges."""
        return (x[np.clip(self.positions, 0, len(x) - 1)] * self.taps).sum(1)

    def denominator(self) -> int | None:
        """The least number that makes all the taps whole, if they then add up to an int8."""
        parts = np.arange(1, INT8.max / np.abs(self.taps).sum(1).max())
        scaled = np.multiply.outer(parts, np.unique(self.taps))
        whole = parts[np.abs(scaled - np.rint(scaled)).max(1) < 1e-9]
        return int(whole[0]) if len(whole) else None

    def reach(self) -> tuple[int, int]:
        """The first input that is read, and one more than the last."""
        used = self.positions[self.taps != 0]
        return int(used.min()), int(used.max()) + 1


@lowers(
    aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d,
    aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d,
)  # fmt: skip
def nearest(ctx: Context, x: Value, *args: Any) -> Value:
    """Any size."""
    space, chosen = x.shape[2:], {}
    # A factor under 1 must leave something of the other axes.
    least = [n if count < n else 1 for n, count in zip(space, ctx.shape[2:], strict=True)]
    for axis, length in enumerate(space, 2):
        # Resizing works out positions in the type of its input, so float32 is kept if it is exact.
        line = torch.arange(length, dtype=torch.float32 if length <= 2**24 else torch.float64)
        line = line.reshape(ir.resized((1,) * x.rank, axis, length))
        positions = ctx.op(line.expand(ir.resized((1, 1, *least), axis, length)), *args)
        chosen[axis] = positions.movedim(axis, -1)[(0,) * (x.rank - 1)].long().numpy()
    # What shrinks the tensor goes first.
    for axis in sorted(chosen, key=lambda axis: (ctx.shape[axis] / x.shape[axis], -axis)):
        x = x.moved(ir.take, axis, chosen[axis])
    return x


@lowers(
    aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d,
    aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa,
    aten.adaptive_avg_pool1d.default, aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default, aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool3d.default,
)  # fmt: skip
def resize(ctx: Context, x: Value, *args: Any) -> Value:
    """Any size and either corner rule. Interpolation weights have 7 bits."""
    rank = next(n for n in (1, 2, 3) if f"{n}d" in ctx.op.__name__)
    space, bands = x.shape[-rank:], {}
    for index, length in enumerate(space):
        axis = x.rank - rank + index

        def along(lines: np.ndarray, index: int = index) -> np.ndarray:
            # The weights along the other axes add up to one, so they leave a constant as it is.
            shape = ir.resized((1,) * rank, index, -1)
            probes = torch.from_numpy(lines).reshape(1, len(lines), *shape)
            results = ctx.op(probes.expand(1, -1, *space).contiguous(), *args)[0]
            return (
                results.movedim(1 + index, 1)
                .reshape(len(lines), results.shape[1 + index], -1)[..., 0]
                .numpy()
            )

        band = _probe(along, length, ctx.shape[axis])
        line = np.arange(length) ** 2.0
        if len(band.starts) != length or not np.allclose(band(line), line):
            bands[axis] = _periodic(band, length)
    if interpolated := _interpolate(ctx, x, bands):
        return interpolated
    for axis, band in bands.items():
        start, stop = band.reach()
        x = x.moved(ir.take, axis, np.clip(np.arange(start, stop), 0, x.shape[axis] - 1))
    order = sorted(bands, key=lambda axis: (ctx.shape[axis] / x.shape[axis], -axis))
    for axis in order:
        reach = x.quant.peak * x.quant.scale * np.abs(bands[axis].taps).sum(1).max()
        between = QParams.covering(-reach, reach, INT16)
        if x.dtype is INT8 and (parts := bands[axis].denominator()):
            # Whole weights leave nothing to round, so the two axes may later be done as one.
            between = QParams(x.quant.scale / parts, 0, INT16)
        x = _apply(x, axis, bands[axis], ctx.out if axis == order[-1] else between)
    return x


def _interpolate(ctx: Context, x: Value, bands: dict[int, Band]) -> Value | None:
    """By the chip's own resize, if it fits. That cannot rescale, so both sides share one range."""
    if x.rank != 4 or set(bands) != {2, 3} or not x.dtype is ctx.out.dtype is INT8:
        return None
    rows, columns = (_linear_sampling(bands[axis], x.shape[axis]) for axis in (2, 3))
    pixels = x.move_axis(1, 3)
    if not rows or not columns or not samples(pixels.shape, rows, columns, ctx.limits):
        return None
    op: ir.Resize = ir.Interpolate(rows.count // x.shape[2], columns.count // x.shape[3])
    if op.samplings(pixels.shape) != (rows, columns):
        op = ir.ResizeAny(rows, columns, bilinear=True)
    if ctx.out.low <= x.quant.low + ctx.out.scale and ctx.out.high >= x.quant.high - ctx.out.scale:
        pixels = convert(pixels, ctx.out)
    elif x.quant.scale > MAX_COARSER * ctx.out.scale:
        return None
    return pixels.moved(op).move_axis(3, 1)


def _linear_sampling(band: Band, inputs: int) -> ir.Sampling | None:
    """If it interpolates between neighbours, with the pixels' centres or corners aligned."""
    count, check = len(band.starts), np.random.default_rng(0).random(inputs)
    centres = (np.arange(count) + 0.5) * inputs / count - 0.5
    for places in (centres, np.linspace(0, inputs - 1, count)) if count > 1 else ():
        if not np.allclose(band(check), np.interp(places, np.arange(inputs), check)):
            continue
        # Its sums are divided by a shift, so the unit is a power of two.
        for unit in (1 << bits for bits in range(1, FINEST_UNIT.bit_length())):
            step = round((places[1] - places[0]) * unit)
            offset = round(places.mean() * unit - step * (count - 1) / 2)
            sampling = ir.Sampling(count, step, offset, unit)
            drift = np.abs(sampling.places / unit - places).max()
            if drift < (MAX_DRIFT if unit == FINEST_UNIT else 1e-9):
                return sampling
    return None


def _probe(function: Callable[[np.ndarray], np.ndarray], inputs: int, outputs: int) -> Band:
    """Finds a map's weights with combs whose teeth are too far apart to share an output."""
    ratio = inputs / outputs
    width = min(6 * math.ceil(ratio) + 7, inputs)
    centres = np.rint((np.arange(outputs) + 0.5) * ratio - 0.5).astype(int)
    starts = np.clip(centres - width // 2, 0, inputs - width)
    combs = np.arange(inputs) % width == np.arange(width)[:, None]
    check = np.random.default_rng(0).random(inputs)
    *responses, expected = function(np.vstack([combs, check]))
    teeth = (starts[:, None] + np.arange(width)) % width
    taps = np.take_along_axis(np.transpose(responses), teeth, 1)
    band = Band(starts, np.where(np.abs(taps) < 1e-9, 0, taps))
    if not np.allclose(band(check), expected):
        raise Unsupported("its weights reach further than a resize's should")
    return band


def _periodic(band: Band, inputs: int) -> Band:
    """The same map with one pattern throughout, if that holds once the edges are repeated."""
    repeats = math.gcd(len(band.starts), inputs)
    period, step = len(band.starts) // repeats, inputs // repeats
    if period > MAX_PERIOD or repeats < 3:
        return band
    turn, phase = np.divmod(np.arange(len(band.starts)), period)
    middle = repeats // 2 * period + phase
    regular = Band(band.starts[middle] + (turn - repeats // 2) * step, band.taps[middle])
    check = np.random.default_rng(0).random(inputs)
    return regular if np.allclose(regular(check), band(check)) else band


def _apply(x: Value, axis: int, band: Band, out: QParams) -> Value:
    """x starts at the first input that the band reads."""
    parts_of_one = band.denominator()
    levels = (
        np.rint(band.taps * parts_of_one) if parts_of_one else Weights.nearest(band.taps).levels
    )
    # Whatever the rounding did to single weights, a constant must come through unchanged.
    steps = band.taps.sum(1) / levels.sum(1)
    positions, count = band.positions - band.reach()[0], len(levels)
    pieces = math.ceil(math.sqrt(count * x.shape[axis] / MAX_MATRIX))
    size = math.ceil(count / pieces / 96) * 96 if pieces > 1 else count
    parts = []
    for first in range(0, count, size):
        block = slice(first, first + size)
        rows, taps = np.nonzero(levels[block])
        columns = positions[block][rows, taps]
        matrix = np.zeros((len(levels[block]), np.ptp(columns) + 1), np.int8)
        matrix[rows, columns - columns.min()] = levels[block][rows, taps]
        source = x.moved(ir.narrow, axis, columns.min(), matrix.shape[1])
        parts.append(_resample(source, axis, matrix, steps[block], out).node)
    return Value(ir.concat(parts, axis), out)


def _resample(x: Value, axis: int, matrix: np.ndarray, steps: Any, out: QParams) -> Value:
    peak = np.abs(matrix, dtype=np.int64).sum(1) * x.quant.peak
    # Ratios that differ only by the error of a division become equal, and one near 1 becomes 1.
    ratios = (steps * x.quant.scale / out.scale + np.zeros(len(matrix))).astype(np.float32)
    unit = QParams(1.0, out.zero_point, out.dtype)
    requant = scaling(ratios, peak, unit, ir.conv_multiplier_bits(x.dtype))
    return Value(ir.Resample(axis, matrix, x.quant.zero_point, requant)(x.node), out)


@lowers(aten.cumsum.default)
def cumsum(ctx: Context, x: Value, dim: int, **_: Any) -> Value:
    if not x.rank or ctx.dtype is None or not ctx.dtype.is_floating_point:
        raise Unsupported("only running sums of floats run on the NPU")
    return _running_sum(x, dim % x.rank, ctx.out, inclusive=True)


def _running_sum(x: Value, axis: int, out: QParams, *, inclusive: bool) -> Value:
    """A long axis is summed within blocks, and then over the blocks' totals."""
    length = x.shape[axis]
    if length <= 4 * RUNNING_BLOCK:
        return _resample(x, axis, np.tri(length, k=0 if inclusive else -1, dtype=np.int8), 1.0, out)
    # A stretch of the sum is a difference of two results, so twice their range holds it.
    between = QParams(2 * out.wide.scale, 0, INT16)
    padded = x.moved(ir.pad, axis, 0, -length % RUNNING_BLOCK, x.quant.zero_point)
    blocks = padded.reshape(*ir.resized(x.shape, axis, -1, RUNNING_BLOCK))
    within = _running_sum(blocks, axis + 1, between, inclusive=inclusive)
    before = _running_sum(total(blocks, [axis + 1], between)[0], axis, between, inclusive=False)
    result = add(within, before, out).reshape(*padded.shape)
    return convert(result.moved(ir.narrow, axis, 0, length), out)
