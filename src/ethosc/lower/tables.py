"""Lowers any pointwise function of one tensor to a look-up table."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ethosc import ir
from ethosc.graph.qparams import QParams
from ethosc.ir import INT8, INT16, INT32, DType, Node, Requant
from ethosc.lower.arithmetic import add, convert, multiply, scaling
from ethosc.lower.value import Value

_SEGMENT = 128
_ZOOMS = (16, 128)
# Both are in int16 steps. An error above the tolerance calls for a second table, and a rise of more
# than _LEAST_JUMP between neighbouring inputs may be treated as a discontinuity.
_TOLERANCE = {INT8: 128, INT16: 32}
_LEAST_JUMP = 64
_MAX_JUMPS = 4
# An op on int16 rounds its intermediate values to its input's scale. So a result that spans fewer
# steps than this, such as that of sign(), is rescaled to the output's finer scale.
_FEW_LEVELS = 256


def levels(dtype: DType) -> np.ndarray:
    return np.arange(dtype.min, dtype.max + 1)


def tabulate(x: Value, results: np.ndarray, out: QParams, *, exactly: bool = False) -> Value:
    """Applies to x the function whose real values at `levels(x.dtype)` are `results`.

    A function that only scales and clips needs no table and no rounding. It keeps x's stored
    integers and changes only their scale, unless `exactly` demands the quantization `out`.
    """
    results = _defined(results)
    if scaled := _as_scaled(x, results):
        if not exactly and scaled.dtype is out.dtype:
            step = scaled.quant.scale
            peak = np.abs(results).max() / step
            if x.dtype is INT16 and peak < _FEW_LEVELS and out.scale < step:
                return Value(ir.Rescale(0, scaling(step, peak, out))(scaled.node), out)
            return scaled
        if x.dtype is not INT8 or out.dtype is not INT8 or scaled.node is x.node:
            return _converted(scaled, x.node, out)
    if out.dtype is INT16 and (squared := _as_square(x, results, out)):
        return squared
    if x.dtype is INT8:
        return Value(ir.Table(out.quantize(results))(x.node), out)
    slope = (results[-1] - results[0]) / (len(results) - 1)
    line = results[0] + slope * np.arange(len(results))
    if np.isfinite(slope) and slope and np.abs(results - line).max() < out.scale / 2:
        steps = Value(x.node, QParams(abs(slope), 0, INT16))
        return add(np.asarray(results[-INT16.min]), steps, out, np.sign(slope))
    wanted = out.wide.quantize(np.clip(results, out.low, out.high)).astype(np.int64)
    rises = np.diff(wanted)
    nearby = np.abs(np.convolve(rises, [1, 1, 0, 1, 1], "same"))
    jumps = np.flatnonzero(np.abs(rises) > 4 * nearby + _LEAST_JUMP)
    if 0 < len(jumps) <= _MAX_JUMPS:
        return _with_jumps(x, wanted, jumps, out)
    return convert(Value(_interpolate(x.node, wanted, out.dtype), out.wide), out)


def _with_jumps(x: Value, wanted: np.ndarray, jumps: np.ndarray, out: QParams) -> Value:
    """Lowers a function that has discontinuities.

    Interpolating across a jump would give values that the function never takes. So the table holds
    the function without its jumps, and each jump is added by an exact comparison.
    """
    heights = np.diff(wanted)[jumps]
    smooth = wanted - sum(
        h * (np.arange(len(wanted)) > at) for h, at in zip(heights, jumps, strict=True)
    )
    reach = (np.abs(smooth).max() + np.abs(heights).sum()) * out.wide.scale
    quant = QParams.covering(-reach, reach, INT16)
    result = Value(_interpolate(x.node, quant.quantize(smooth * out.wide.scale), out.dtype), quant)
    for height, at in zip(heights, jumps, strict=True):
        past = ir.Add((1, -1), (0, 0), Requant.unit(INT16))(
            x.node, ir.scalar(at + INT16.min, x.node)
        )
        step = ir.Rescale(0, Requant.of(4096, 0, INT16))(ir.Clamp(0, 1)(past))
        gain = height * out.wide.scale / 4096
        result = add(
            result, Value(step, QParams(1.0, 0, INT16)), out if at == jumps[-1] else quant, gain
        )
    return result


def _defined(results: np.ndarray) -> np.ndarray:
    """Replaces each NaN, where the function is undefined, with the nearest defined result."""
    known = np.flatnonzero(~np.isnan(results))
    if len(known) in (0, len(results)):
        return np.nan_to_num(results, nan=0.0, posinf=1e30, neginf=-1e30)
    nearest = np.rint(np.interp(np.arange(len(results)), known, np.arange(len(known))))
    return _defined(results[known[nearest.astype(int)]])


def _as_scaled(x: Value, results: np.ndarray) -> Value | None:
    steps = levels(x.dtype) - x.quant.zero_point
    inside = (results > results[0]) & (results < results[-1]) & (steps != 0)
    last = int(np.argmax(results == results[-1]))
    scale = np.median(results[inside] / steps[inside]) if inside.any() else 0
    if not inside.any() and steps[last]:
        scale = results[last] / steps[last]
    if not 0 < scale < 1e30:
        return None
    low, high = x.dtype.saturate(np.rint(results[[0, -1]] / scale) + x.quant.zero_point).tolist()
    expected = np.clip(steps, low - x.quant.zero_point, high - x.quant.zero_point)
    if low > high or np.any(np.abs(results / scale - expected) > np.where(inside, 0.02, 0.5)):
        return None
    if high - low < 32 and np.abs(results / scale - expected).max() > 0.02:
        return None
    unchanged = math.isclose(scale, x.quant.scale, rel_tol=1e-6)
    quant = x.quant if unchanged else QParams(float(scale), x.quant.zero_point, x.dtype)
    whole = (low, high) == (x.dtype.min, x.dtype.max)
    return Value(x.node if whole else ir.Clamp(low, high)(x.node), quant)


def _as_square(x: Value, results: np.ndarray, out: QParams) -> Value | None:
    """Lowers a square as a multiply, which is exact and faster than an int16 table."""
    squares = (levels(x.dtype) - x.quant.zero_point) ** 2.0
    gain = results.max() / squares.max()
    if not gain > 0 or not np.allclose(results, gain * squares, rtol=1e-5, atol=0):
        return None
    root = Value(x.node, QParams(math.sqrt(gain), x.quant.zero_point, x.dtype))
    return multiply(root, root, out)


def _converted(scaled: Value, source: Node, out: QParams) -> Value:
    """Rescales first and clamps after, which is one operation on the NPU."""
    if scaled.node is source:
        return convert(scaled, out)
    low, high = out.quantize(scaled.quant.dequantize([scaled.node.op.low, scaled.node.op.high]))
    return Value(ir.Clamp(int(low), int(high))(convert(Value(source, scaled.quant), out).node), out)


def _knots(samples: np.ndarray) -> ir.Table:
    """An int16 table through 513 samples. A rise too steep for one segment is spread over two."""
    knots = np.clip(np.rint(samples), INT16.min, INT16.max)
    while len(steep := np.flatnonzero(np.abs(np.diff(knots)) > INT16.max)):
        i = steep[0]
        knots[i + 1] = knots[i] + math.copysign(INT16.max, knots[i + 1] - knots[i])
    return ir.Table(knots.astype(np.int16))


def _interpolate(x: Node, wanted: np.ndarray, result: DType) -> Node:
    """Approximates `wanted` with an interpolated int16 table.

    If needed, a second table corrects the first near zero, where roots and logarithms bend sharply.
    """
    grid = levels(INT16).astype(np.int16)
    table = _knots(np.append(wanted[::_SEGMENT], wanted[-1]))
    missing = wanted - table.evaluate(grid)
    best, least = None, np.abs(missing).max() / 2
    for zoom in _ZOOMS if least > _TOLERANCE[result] / 2 else ():
        closer = ir.Rescale(0, Requant.of(zoom, 0, INT16))
        patch = _knots(missing[np.arange(-256, 257) * (_SEGMENT // zoom) - INT16.min])
        error = np.abs(missing - patch.evaluate(closer.evaluate(grid))).max()
        if error < least:
            best, least = patch(closer(x)), error
    return ir.Add((1, 1), (0, 0), Requant.unit(INT16))(table(x), best) if best else table(x)


def exponential(x: Node, step: float) -> Value:
    """exp(level * step), for int16 levels that are at most zero."""
    quant = QParams(1 / INT16.max, 0, INT16)
    samples = np.exp(np.minimum(np.arange(-256, 257), 0) * _SEGMENT * step) / quant.scale
    return Value(_knots(samples)(x), quant)


def small_float(x: Value, least: int, most: int) -> tuple[Node, np.ndarray]:
    """Encodes an int32 between `least` and `most` as a float in an int16: exponent, then mantissa.

    A table on this code has the same number of knots in every octave. The second result gives the
    int32 value of each of the 65,536 codes, and of one more for the table's last knot.
    """
    lowest = least.bit_length() - 1
    bits = min(16 - (most.bit_length() - lowest - 1).bit_length(), 13)
    zeros = ir.LeadingZeros()(x.node)

    def less(amount: int, dtype: DType) -> Node:
        return ir.Add((1, -1), (0, 0), Requant.unit(dtype))(zeros, ir.scalar(amount, zeros))

    normalized = ir.ShiftLeft()(x.node, less(1, INT32))
    leading = ir.Rescale(0, Requant.of(2.0 ** (bits - 30), 0, INT16))(normalized)
    # This puts 2**lowest at the first knot: the leading bits start at one octave themselves.
    exponent = less(30 - lowest - (1 << (15 - bits)), INT16)
    gains, step = ir.add_gains(1, -(1 << bits), INT16)
    code = ir.Add(gains, (0, 0), Requant.of(step, 0, INT16))(leading, exponent)
    octave, fraction = np.divmod(np.arange(2**16 + 1) / (1 << bits), 1)
    steps = 2.0 ** (octave + lowest) * (1 + fraction)
    return code, np.where(steps < 1, 0, steps)


def of_total(
    x: Value, least: int, most: int, function: Callable[[np.ndarray], np.ndarray], out: QParams
) -> Value:
    """Applies a smooth function to an int32 between `least` and `most`, precisely at any size."""
    code, steps = small_float(x, least, most)
    with np.errstate(all="ignore"):
        results = _defined(function(steps[::_SEGMENT] * x.quant.scale))
    table = _knots(np.clip(results, out.low, out.high) / out.wide.scale)
    return convert(Value(table(code), out.wide), out)


def without_gap(results: np.ndarray, steps: np.ndarray, out: QParams) -> np.ndarray:
    """Smooths the table of a `small_float` over its unused codes, those for values from 0 to 1.

    No int32 lies between 0 and 1, so the table needs no jump there.
    """
    results, gap = np.clip(_defined(results), out.low, out.high), np.count_nonzero(steps == 0)
    results[:gap] = np.linspace(results[0], results[gap], gap, endpoint=False)
    return results
