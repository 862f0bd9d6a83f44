"""Functions of two tensors, as functions of one with sums and products between them."""

from __future__ import annotations

import math
from typing import Any

import torch

from ethosc.graph.expand.registry import expanded, expands, widened
from ethosc.graph.expand.roots import unit_length
from ethosc.graph.expand.shapes import broadcast, stack
from ethosc.graph.model import Call, apply, aten


def _has_two_floats(a: Any, b: Any) -> bool:
    """If not, the call is one table, or is for the CPU."""
    varying = {id(x) for x in (a, b) if isinstance(x, Call) or x.numel() > 1}
    return len(varying) == 2 and a.dtype == b.dtype and a.dtype.is_floating_point


def _is_negative(x: Any) -> Any:
    return apply(aten._to_copy.default, apply(aten.lt.Scalar, x, 0), dtype=x.dtype)


@expands(aten.atan2.default, aten.arctan2.default)
def _atan2(op: Any, y: Any, x: Any) -> Any:
    # On the unit circle, |y| - |x| gives the angle within a quadrant, and is nowhere steep.
    if not _has_two_floats(y, x):
        return NotImplemented
    shape = tuple(torch.broadcast_shapes(y.shape, x.shape))
    sizes = widened(stack([broadcast(apply(aten.abs.default, v), shape) for v in (y, x)], 0))
    rise, run = expanded(aten.unbind.int, widened(unit_length(sizes, [0], 1e-18)), 0)
    from_upright = apply(aten.asin.default, widened(rise - run) * 0.5**0.5) - math.pi / 4
    upper = widened(widened(from_upright) * apply(aten.sign.default, x)) + math.pi / 2
    # Along the axis, the angle is 0 to the right and pi to the left.
    side = apply(aten.sign.default, apply(aten.sign.default, y) * 2 + _is_negative(x))
    return widened(upper) * side


@expands(aten.pow.Tensor_Tensor)
def _pow(op: Any, base: Any, exponent: Any) -> Any:
    """Where PyTorch gives NaN, for a negative base, it gives the real part."""
    if not _has_two_floats(base, exponent):
        return NotImplemented
    size = apply(
        aten.clamp_min.default, apply(aten.abs.default, base), torch.finfo(base.dtype).tiny
    )
    power = apply(aten.exp.default, widened(widened(apply(aten.log.default, size)) * exponent))
    if not isinstance(base, Call) and bool((base >= 0).all()):
        return power
    turn = widened(apply(aten.cos.default, exponent * math.pi) - 1)
    return widened(power) * widened(widened(turn * _is_negative(base)) + 1)


@expands(aten.logaddexp.default, aten.logaddexp2.default)
def _logaddexp(op: Any, a: Any, b: Any) -> Any:
    if not _has_two_floats(a, b):
        return NotImplemented
    gap = apply(aten.abs.default, widened(expanded(aten.sub.Tensor, a, b)))
    excess = apply(op, apply(aten.neg.default, gap), torch.zeros((), dtype=a.dtype))
    return widened(expanded(aten.max.other, a, b)) + widened(excess)


@expands(aten.xlogy.Tensor, aten.special_xlog1py.default)
def _times_logarithm(op: Any, a: Any, b: Any) -> Any:
    if not _has_two_floats(a, b):
        return NotImplemented
    logarithm = apply(op, torch.ones((), dtype=a.dtype), b)
    return widened(apply(aten.nan_to_num.default, logarithm, 0.0, 88.0, -88.0)) * a


@expands(aten.copysign.Tensor)
def _copysign(op: Any, a: Any, b: Any) -> Any:
    if not _has_two_floats(a, b):
        return NotImplemented
    return apply(aten.abs.default, a) * apply(op, torch.ones((), dtype=a.dtype), b)


@expands(aten.ldexp.Tensor)
def _ldexp(op: Any, a: Any, b: Any) -> Any:
    return widened(apply(aten.exp2.default, b)) * a if _has_two_floats(a, b) else NotImplemented


@expands(aten.heaviside.default)
def _heaviside(op: Any, x: Any, at_zero: Any) -> Any:
    if not _has_two_floats(x, at_zero):
        return NotImplemented
    step = apply(op, x, torch.zeros((), dtype=x.dtype))
    return expanded(aten.where.self, apply(aten.eq.Scalar, x, 0), at_zero, step)
