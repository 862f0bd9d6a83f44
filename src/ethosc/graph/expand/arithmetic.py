"""Elementwise ops, brought to the few forms that have rules for two computed operands."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.registry import expands
from ethosc.graph.expand.roots import over_own_length, over_own_root, under_root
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
    if a is b and (total := under_root(a)) is not None:
        return total
    for x, factor in (a, b), (b, a):
        if (normalized := over_own_root(x, _unexpanded(factor))) is not None:
            return normalized
    return _broadcasting(aten.mul.Tensor, a, b)


@expands(
    aten.div.Tensor, aten.div.Scalar, aten.divide.Tensor, aten.divide.Scalar,
    aten.true_divide.Tensor, aten.true_divide.Scalar,
)  # fmt: skip
def _div(op: Any, a: Any, b: Any) -> Any:
    if not isinstance(b, Call | Tensor):
        return a * (1 / b if b else math.inf)
    if (unit := over_own_length(a, _unexpanded(b))) is not None:
        return unit
    return broadcast(
        _mul(op, a, apply(aten.reciprocal.default, _unexpanded(b))),
        tuple(torch.broadcast_shapes(getattr(a, "shape", ()), b.shape)),
    )


@expands(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div_mode(op: Any, a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """Rounded division of two computed tensors stays on the CPU."""
    return NotImplemented if rounding_mode else _div(op, a, b)


@expands(aten.pow.Tensor_Scalar, aten.square.default)
def _power(op: Any, x: Any, exponent: float = 2) -> Any:
    if exponent == 2 and (total := under_root(x)) is not None:
        return total
    return x if exponent == 1 and x.is_float else NotImplemented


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
