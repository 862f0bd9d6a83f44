"""Elementwise ops, brought to the few forms that have rules for two computed operands."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.registry import expands
from ethosc.graph.expand.shapes import broadcast
from ethosc.graph.model import Call, apply, aten, describe, is_dynamic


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
    return broadcast(apply(op, *map(_unexpanded, args), **kwargs), tuple(shape))


@expands(aten.add.Tensor, aten.add.Scalar)
def _add(op: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    return _broadcasting(aten.add.Tensor, a, b, alpha=alpha)


@expands(aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor, aten.subtract.Scalar)
def _sub(op: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    return _broadcasting(aten.sub.Tensor, a, b, alpha=alpha)


@expands(aten.rsub.Tensor)
def _rsub(op: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    return _sub(op, b, a, alpha)


@expands(aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor, aten.multiply.Scalar)
def _mul(op: Any, a: Any, b: Any) -> Any:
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
    dims = sorted(dim % x.ndim for dim in dims)
    order = [*(dim for dim in range(x.ndim) if dim not in dims), *dims]
    sizes = [x.shape[dim] for dim in dims]
    count = math.prod(sizes)
    if count == 1:
        length = apply(aten.clamp_min.default, apply(aten.abs.default, x), eps)
        return apply(aten.div.Tensor, x, length)
    scaled = apply(aten.rms_norm.default, x.permute(*order), sizes, None, eps**2 / count)
    return (scaled * count**-0.5).permute(*map(order.index, range(x.ndim)))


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
