"""Elementwise ops, brought to the few forms that have rules for two computed operands."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.registry import expands
from ethosc.graph.expand.shapes import broadcast
from ethosc.graph.model import Call, apply, aten, describe, is_dynamic
from ethosc.graph.squares import squared


def affine(x: Call, scale: Any, shift: Any) -> Call:
    """x * scale + shift as one call. Either constant may be None."""
    if scale is None:
        return x if shift is None else x + shift
    if shift is None or is_dynamic(scale) or is_dynamic(shift):
        return affine(x * scale, None, shift)
    return apply(aten.addcmul.default, shift, x, scale)


def _unexpanded(x: Any) -> Any:
    while isinstance(x, Call) and x.op is aten.expand.default:
        x = x.args[0]
    return x


def _broadcasting(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The NPU broadcasts for free, so an operand need not be expanded first."""
    shape = torch.broadcast_shapes(*(x.shape for x in args if isinstance(x, Call | Tensor)))
    result = apply(op, *map(_unexpanded, args), **kwargs)
    if isinstance(result, Call) and result.is_float:
        counts = [x for x in result.inputs if x.dtype in (torch.int32, torch.int64)]
        floats = {id(x): apply(aten._to_copy.default, x, dtype=result.dtype) for x in counts}
        if floats:
            result = apply(op, *(floats.get(id(x), x) for x in result.args), **kwargs)
    return broadcast(result, tuple(shape))


@expands(aten.add.Tensor, aten.add.Scalar)
def _add(op: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    # A decoder's every layer adds `arange(1)` to the position, and all can read the same input.
    for x, other in (a, b), (b, a):
        is_index = isinstance(x, Call) and x.dtype == torch.int64 and x.numel() == 1
        is_zero = isinstance(other, Tensor) and other.numel() == 1 and not other.any()
        if is_index and is_zero and other.dtype == x.dtype and alpha == 1:
            return x.reshape(*[1] * max(x.ndim, other.ndim))
    return _broadcasting(aten.add.Tensor, a, b, alpha=alpha)


@expands(aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor, aten.subtract.Scalar)
def _sub(op: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    return _broadcasting(aten.sub.Tensor, a, b, alpha=alpha)


@expands(aten.rsub.Tensor)
def _rsub(op: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    return _sub(op, b, a, alpha)


@expands(aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor, aten.multiply.Scalar)
def _mul(op: Any, a: Any, b: Any) -> Any:
    if a is b and (total := _under_root(a)) is not None:
        return total
    for x, factor in (a, b), (b, a):
        if (normalized := _over_own_root(x, _unexpanded(factor))) is not None:
            return normalized
    return _broadcasting(aten.mul.Tensor, a, b)


@expands(
    aten.div.Tensor, aten.div.Scalar, aten.divide.Tensor, aten.divide.Scalar,
    aten.true_divide.Tensor, aten.true_divide.Scalar,
)  # fmt: skip
def _div(op: Any, a: Any, b: Any) -> Any:
    if not isinstance(b, Call | Tensor):
        return a * (1 / b if b else math.inf)
    if (unit := _unit_length(a, _unexpanded(b))) is not None:
        return unit
    return broadcast(
        _mul(op, a, apply(aten.reciprocal.default, _unexpanded(b))),
        tuple(torch.broadcast_shapes(getattr(a, "shape", ()), b.shape)),
    )


@expands(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div_mode(op: Any, a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """Rounded division of two computed tensors stays on the CPU."""
    return NotImplemented if rounding_mode else _div(op, a, b)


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
    result = apply(aten.rms_norm.default, x.permute(*order), [x.shape[d] for d in dims], None, eps)
    return (result if gain == 1 else result * gain).permute(*map(order.index, range(x.ndim)))


def _is(x: Any, op: Any, *rest: Any) -> bool:
    """Whether x is an unrounded call of `op`, whose later arguments start with `rest`."""
    found = isinstance(x, Call) and x.op is op and not x.quant
    return found and x.args[1 : 1 + len(rest)] == rest


def _rooted(x: Any) -> Any:
    return x.args[0] if _is(x, aten.sqrt.default) or _is(x, aten.pow.Tensor_Scalar, 0.5) else None


def _under_root(x: Any) -> Any:
    """The sum of squares that x is the root of, if it is one: the power of a magnitude."""
    total = _rooted(x)
    adds = _is(total, aten.add.Tensor) and total.kwargs.get("alpha", 1) > 0
    parts = total.args if adds else total.args[:1] if _is(total, aten.sum.dim_IntList) else ()
    return total if parts and all(map(squared, parts)) else None


def _over_own_root(x: Any, factor: Any) -> Any:
    """Finds an RMS norm that is written out, as x * rsqrt(mean(x ** 2) + eps) or the like."""
    if not isinstance(x, Call):
        return None
    if _is(factor, aten.rsqrt.default) or _is(factor, aten.pow.Tensor_Scalar, -0.5):
        total = factor.args[0]
    else:
        total = _rooted(factor.args[0]) if _is(factor, aten.reciprocal.default) else None
    eps = 0.0
    if _is(total, aten.add.Tensor) and isinstance(total.args[1], int | float):
        total, eps = total.args[0], total.args[1] * total.kwargs.get("alpha", 1)
    if not (_is(total, aten.mean.dim) or _is(total, aten.sum.dim_IntList)) or eps < 0:
        return None
    squares, dims, keepdim = total.args
    if not keepdim or total.dtype != x.dtype or squares.quant or squared(squares) != x:
        return None
    count = x.numel() // max(total.numel(), 1)
    if count <= 1:
        return None
    terms = 1 if total.op is aten.mean.dim else count
    return _rms_norm(x, dims or list(range(x.ndim)), eps / terms, terms**-0.5)


@expands(aten.pow.Tensor_Scalar, aten.square.default)
def _power(op: Any, x: Any, exponent: float = 2) -> Any:
    if exponent == 2 and (total := _under_root(x)) is not None:
        return total
    return x if exponent == 1 and x.is_float else NotImplemented


def _unit_length(x: Any, norm: Any) -> Any:
    """Finds what `F.normalize` exports as."""
    eps = 1e-15
    if not is_dynamic(norm) or not is_dynamic(x) or norm.quant:
        return None
    if norm.op is aten.clamp_min.default and norm.args[1] <= 1e-6:
        norm, eps = norm.args
    if norm.op is not aten.linalg_vector_norm.default or norm.args[0] is not x:
        return None
    _, order, dims, keepdim = norm.args
    return unit_length(x, dims or list(range(x.ndim)), eps) if order == 2 and keepdim else None


@expands(aten.addcmul.default)
def _addcmul(op: Any, base: Any, a: Any, b: Any, *, value: float = 1) -> Any:
    if not is_dynamic(a):
        a, b = b, a
    if is_dynamic(base) or is_dynamic(b) or not is_dynamic(a):
        return _add(op, base, _mul(op, a, b), value)
    return affine(a, b if value == 1 else b * value, base)


@expands(aten.addcdiv.default)
def _addcdiv(op: Any, base: Any, a: Any, b: Any, *, value: float = 1) -> Any:
    return _add(op, base, _div(op, a, b), value)


@expands(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(op: Any, a: Any, b: Any, weight: Any) -> Any:
    return a + _sub(op, b, a) * weight


@expands(aten.hypot.default)
def _hypot(op: Any, a: Any, b: Any) -> Any:
    return apply(aten.sqrt.default, a * a + b * b)


@expands(aten.glu.default)
def _glu(op: Any, x: Call, dim: int) -> Any:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * apply(aten.sigmoid.default, x.narrow(dim, half, half))


@expands(aten.prelu.default)
def _prelu(op: Any, x: Any, slopes: Any) -> Any:
    if isinstance(slopes, Tensor) and bool((slopes == slopes.flatten()[0]).all()):
        return apply(aten.leaky_relu.default, x, float(slopes.flatten()[0]))
    return NotImplemented


@expands(
    aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar,
)  # fmt: skip
def _where(op: Any, mask: Any, a: Any, b: Any) -> Any:
    dtype = describe(op, (mask, a, b), {}).dtype
    a, b = (x if isinstance(x, Call | Tensor) else torch.tensor(x, dtype=dtype) for x in (a, b))
    return _broadcasting(aten.where.self, mask, a, b)


@expands(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(op: Any, x: Any, mask: Any, value: Any) -> Any:
    fill = value if isinstance(value, Call) else torch.as_tensor(value).to(x.dtype)
    return _where(aten.where.self, mask, fill, x)


@expands(aten.clamp.Tensor, aten.clip.Tensor, aten.clamp_min.Tensor)
def _clamp_between(op: Any, x: Any, low: Any, high: Any = None) -> Any:
    x = x if low is None else apply(aten.maximum.default, x, low)
    return x if high is None else apply(aten.minimum.default, x, high)


@expands(aten.clamp_max.Tensor, aten.min.other, aten.fmin.default)
def _minimum(op: Any, a: Any, b: Any) -> Any:
    return _broadcasting(aten.minimum.default, a, b)


@expands(aten.max.other, aten.fmax.default)
def _maximum(op: Any, a: Any, b: Any) -> Any:
    return _broadcasting(aten.maximum.default, a, b)


@expands(aten.clip.default)
def _clip(op: Any, x: Any, low: Any, high: Any) -> Any:
    return apply(aten.clamp.default, x, low, high)


@expands(
    aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other, aten._to_copy.default,
    aten.type_as.default,
)  # fmt: skip
def _cast(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Between floats, from or to bool, and between int32 and int64."""
    dtype = describe(op, (x, *args), kwargs).dtype
    return x if dtype == x.dtype else apply(aten._to_copy.default, x, dtype=dtype)
