"""Finds the norms and magnitudes that a model writes out with a square root."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ethosc.graph.model import Call, apply, aten, is_dynamic
from ethosc.graph.squares import squared

# A constant this small only keeps a length from zero, so it matters little how it is applied.
MAX_GUARD = 1e-6


def unit_length(x: Any, dims: list[int], eps: float) -> Any:
    """x over its Euclidean norm, as one op, so that rows of any size keep their precision."""
    count = math.prod(x.shape[dim] for dim in dims)
    if count == 1:
        length = apply(aten.clamp_min.default, apply(aten.abs.default, x), eps)
        return apply(aten.div.Tensor, x, length)
    return _rms_norm(x, dims, eps**2 / count, count**-0.5)


def _rms_norm(x: Any, dims: list[int], eps: float, gain: float) -> Any:
    dims = sorted(dim % x.ndim for dim in dims)
    order = [*(dim for dim in range(x.ndim) if dim not in dims), *dims]
    sizes = [x.shape[dim] for dim in dims]
    if (source := _centred_from(x, dims)) is not None:
        result = apply(aten.layer_norm.default, source.permute(*order), sizes, None, None, eps)
    else:
        result = apply(aten.rms_norm.default, x.permute(*order), sizes, None, eps)
    return (result if gain == 1 else result * gain).permute(*map(order.index, range(x.ndim)))


def _centred_from(x: Any, dims: list[int]) -> Any:
    """If x is y - mean(y), y. A layer norm that is written out is the RMS norm of that."""
    if not _is(x, aten.sub.Tensor) or x.kwargs.get("alpha", 1) != 1:
        return None
    source, mean = x.args
    if not _is(mean, aten.mean.dim) or mean.args[0] is not source or not mean.args[2]:
        return None
    return source if sorted(dim % x.ndim for dim in mean.args[1] or ()) == dims else None


def _is(x: Any, op: Any, *rest: Any) -> bool:
    """Whether x is an unrounded call of `op`, whose later arguments start with `rest`."""
    found = isinstance(x, Call) and x.op is op and not x.quant
    return found and x.args[1 : 1 + len(rest)] == rest


def _rooted(x: Any) -> Any:
    return x.args[0] if _is(x, aten.sqrt.default) or _is(x, aten.pow.Tensor_Scalar, 0.5) else None


def under_root(x: Any) -> Any:
    """The sum of squares that x is the root of, if it is one: the power of a magnitude."""
    total = _rooted(x)
    adds = _is(total, aten.add.Tensor) and total.kwargs.get("alpha", 1) > 0
    parts = total.args if adds else total.args[:1] if _is(total, aten.sum.dim_IntList) else ()
    return total if parts and all(map(squared, parts)) else None


def over_own_root(x: Any, factor: Any) -> Any:
    """Finds an RMS norm that is written out, as x * rsqrt(mean(x ** 2) + eps) or the like."""
    if not isinstance(x, Call):
        return None
    eps = 0.0
    if _is(factor, aten.rsqrt.default) or _is(factor, aten.pow.Tensor_Scalar, -0.5):
        total = factor.args[0]
    elif _is(factor, aten.reciprocal.default):
        if (unit := over_own_length(x, factor.args[0])) is not None:
            return unit
        length, guard = _unguarded(factor.args[0], MAX_GUARD)
        total, eps = _rooted(length), guard**2
    else:
        return None
    if _is(total, aten.add.Tensor) and isinstance(total.args[1], int | float):
        total, guard = total.args[0], total.args[1] * total.kwargs.get("alpha", 1)
    else:
        total, guard = _unguarded(total, MAX_GUARD**2)
    eps += guard
    if not (_is(total, aten.mean.dim) or _is(total, aten.sum.dim_IntList)) or guard < 0:
        return None
    squares, dims, keepdim = total.args
    if not keepdim or total.dtype != x.dtype or squares.quant or squared(squares) != x:
        return None
    count = x.numel() // max(total.numel(), 1)
    if count <= 1:
        return None
    terms = 1 if total.op is aten.mean.dim else count
    return _rms_norm(x, dims or list(range(x.ndim)), eps / terms, terms**-0.5)


def over_own_length(x: Any, length: Any) -> Any:
    """Finds x / norm(x), as `F.normalize` exports it, or with another guard against zero."""
    if not is_dynamic(length) or not is_dynamic(x) or length.quant:
        return None
    norm, eps = _unguarded(length, MAX_GUARD)
    if norm.op is not aten.linalg_vector_norm.default or norm.args[0] is not x:
        return None
    _, order, dims, keepdim = norm.args
    if order != 2 or not keepdim:
        return None
    return unit_length(x, dims or list(range(x.ndim)), eps or 1e-15)


def _unguarded(x: Any, most: float) -> tuple[Any, float]:
    """If x is a tensor kept from zero by a constant of at most `most`, those two. Else x and 0."""
    if _is(x, aten.clamp_min.default) or _is(x, aten.maximum.default):
        operands = x.args
    elif _is(x, aten.clamp.default) and x.args[2] is None:
        operands = x.args[:2]
    elif _is(x, aten.add.Tensor) and x.kwargs.get("alpha", 1) == 1:
        operands = x.args
    else:
        return x, 0.0
    inner, guard = operands if is_dynamic(operands[0]) else operands[::-1]
    if isinstance(guard, Tensor) and guard.numel() == 1:
        guard = guard.item()
    # A file holds the constant in float32, which may round it up.
    is_small = isinstance(guard, int | float) and 0 <= guard <= 1.001 * most
    return (inner, guard) if is_small and inner.shape == x.shape else (x, 0.0)
