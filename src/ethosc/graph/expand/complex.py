"""Complex tensors as pairs of real ones.

A complex call stays in the graph as it was written, and carries its `Pair`. What reads the pair
does not read the call, so that is only ever computed, on the CPU, if something needs it whole.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.registry import Function, expanded
from ethosc.graph.expand.shapes import broadcast, stack
from ethosc.graph.model import Call, Pair, apply, aten, leaves, map_leaves
from ethosc.graph.traits import overloads

COMPLEX: dict[Any, Callable[..., Any]] = {}


def on_pairs(*ops: Any) -> Callable[[Function], Function]:
    """As `expands`, for calls that take or make a complex tensor. It returns one as a `Pair`."""

    def register(function: Function) -> Function:
        COMPLEX.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def is_complex(x: Any) -> bool:
    if isinstance(x, Call | Tensor):
        return x.dtype is not None and x.dtype.is_complex
    return isinstance(x, complex)


def pair_of(x: Any) -> Pair:
    """A real tensor or number has the number 0 for its imaginary part."""
    if not is_complex(x):
        return Pair(x, 0)
    if isinstance(x, Tensor):
        return Pair(*torch.view_as_real(x.resolve_conj()).unbind(-1))
    if not isinstance(x, Call):
        return Pair(x.real, x.imag)
    return x.pair or _from_last_axis(None, apply(aten.view_as_real.default, x))


def _is_zero(x: Any) -> bool:
    return not isinstance(x, Call) and not torch.as_tensor(x).any()


def _is_wide(x: Any) -> bool:
    while isinstance(x, Call) and not x.wide and x.op in _VIEWS:
        x = x.args[0]
    return isinstance(x, Call) and x.wide


def _like(result: Any, *operands: Any) -> Any:
    """What is computed from a spectrum has as wide a range."""
    is_new = isinstance(result, Call) and all(result is not x for x in operands)
    needs = is_new and result.scope is None and any(map(_is_wide, operands))
    return replace(result, wide=True) if needs else result


def _times(a: Any, b: Any) -> Any:
    if any(not isinstance(x, Call | Tensor) and x == 0 for x in (a, b)):
        return 0
    a, b = (b, a) if isinstance(b, Call) else (a, b)
    return _like(expanded(aten.mul.Tensor, a, b), a, b) if isinstance(a, Call) else a * b


def _plus(a: Any, b: Any, sign: float = 1) -> Any:
    if not isinstance(b, Call):
        return a if _is_zero(b) else _like(a + b * sign, a)
    if _is_zero(a):
        return b if sign == 1 else _times(b, sign)
    first = a if isinstance(a, Call | Tensor) else torch.tensor(a, dtype=b.dtype)
    return _like(expanded(aten.add.Tensor, first, b, alpha=sign), a, b)


def _power(z: Pair) -> Any:
    squares = [part * part for part in z if not _is_zero(part)]
    return sum(squares[1:], squares[0]) if squares else z.real * 0


def filled(z: Pair, like: Tensor) -> Pair:
    """With both parts tensors of the result's shape."""
    parts = (
        x if isinstance(x, Call) else torch.as_tensor(x, dtype=like.dtype.to_real()) for x in z
    )
    return Pair(*(broadcast(x, tuple(like.shape)) for x in parts))


_VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor)


@on_pairs(
    aten.alias, aten.alias_copy, aten.clone, aten.contiguous, aten.detach, aten.resolve_conj,
    aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.reshape,
    aten.flatten.using_ints, aten.unflatten.int, aten.squeeze, aten.squeeze_copy, aten.unsqueeze,
    aten.unsqueeze_copy, aten.permute, aten.permute_copy, aten.transpose.int,
    aten.transpose_copy.int, aten.t, aten.expand, aten.expand_copy, aten.slice.Tensor,
    aten.slice_copy.Tensor, aten.narrow.default, aten.select.int, aten.select_copy.int,
    aten.cat.default, aten.stack.default, aten.flip.default, aten.roll.default, aten.repeat.default,
    aten.index.Tensor, aten.index_select.default, aten.slice_scatter.default,
    aten.select_scatter.default, aten.copy.default, aten.neg.default, aten.sum.default,
    aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.split.Tensor, aten.chunk,
    aten.split_with_sizes.default, aten.unbind.int, aten.pad.default, aten.constant_pad_nd.default,
    aten.where.self,
)  # fmt: skip
def _each_part(op: Any, *args: Any, **kwargs: Any) -> Any:
    # These ops treat the real and the imaginary part alike.
    if op is aten.resolve_conj.default:
        return pair_of(args[0])
    pads = op in (aten.pad.default, aten.constant_pad_nd.default)
    floats = [x for x in leaves(args) if getattr(x, "dtype", torch.bool).is_floating_point]
    if floats or kwargs.get("dtype") or (pads and args[-1]):
        return NotImplemented
    pairs = {id(x): pair_of(x) for x in leaves(args) if is_complex(x)}

    def on(index: int) -> Any:
        given = map_leaves(lambda x: pairs[id(x)][index] if id(x) in pairs else x, args)
        return map_leaves(lambda x: _like(x, *leaves(given)), expanded(op, *given, **kwargs))

    real, imag = on(0), on(1)
    return list(map(Pair, real, imag)) if isinstance(real, list | tuple) else Pair(real, imag)


@on_pairs(aten.complex.default)
def _from_parts(op: Any, real: Any, imag: Any) -> Any:
    """As a pair of real tensors. A complex output is computed on the CPU."""
    return Pair(real, imag)


@on_pairs(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def _from_last_axis(op: Any, x: Any) -> Any:
    return Pair(*expanded(aten.unbind.int, x, -1))


@on_pairs(aten.view_as_real.default, aten.view_as_real_copy.default)
def _to_last_axis(op: Any, z: Call) -> Any:
    return _like(stack(list(z.pair), -1), *z.pair) if z.pair else NotImplemented


@on_pairs(aten.real.default, aten.imag.default)
def _one_part(op: Any, z: Call) -> Any:
    return pair_of(z)[op is aten.imag.default]


@on_pairs(aten.to.dtype, aten._to_copy.default)
def _cast(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0] if args else kwargs.get("dtype") or x.dtype
    if not dtype.is_complex or not (is_complex(x) or x.is_float):
        return NotImplemented
    real = dtype.to_real()
    return Pair(
        *(
            expanded(aten.to.dtype, part, real) if isinstance(part, Call | Tensor) else part
            for part in pair_of(x)
        )
    )


@on_pairs(
    aten.conj.default, aten._conj.default, aten.conj_physical.default, aten._conj_physical.default
)
def _conjugate(op: Any, z: Call) -> Any:
    real, imag = pair_of(z)
    return Pair(real, _like(apply(aten.neg.default, imag), imag))


@on_pairs(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)
def _add(op: Any, a: Any, b: Any, alpha: float = 1) -> Any:
    if is_complex(alpha):
        return NotImplemented
    sign = alpha if op.overloadpacket is aten.add else -alpha
    return Pair(*(_plus(x, y, sign) for x, y in zip(pair_of(a), pair_of(b), strict=True)))


def _product(a: Pair, b: Pair, times: Callable[[Any, Any], Any] = _times) -> Pair:
    return Pair(
        _plus(times(a.real, b.real), times(a.imag, b.imag), -1),
        _plus(times(a.real, b.imag), times(a.imag, b.real)),
    )


@on_pairs(aten.mul.Tensor, aten.mul.Scalar)
def _mul(op: Any, a: Any, b: Any) -> Any:
    first, second = pair_of(a), pair_of(b)
    for z, other in (first, second), (second, first):
        negated = isinstance(other.imag, Call) and other.imag.op is aten.neg.default
        if negated and other.real is z.real and other.imag.args[0] is z.imag:
            return Pair(_power(z), 0)
    return _product(first, second)


@on_pairs(aten.div.Tensor, aten.div.Scalar)
def _div(op: Any, a: Any, b: Any) -> Any:
    if not isinstance(b, Call):
        return _mul(op, a, 1 / b) if torch.as_tensor(b).all() else NotImplemented
    numerator, divisor = pair_of(a), b
    if is_complex(b):
        numerator, divisor = _product(numerator, _conjugate(op, b)), _power(pair_of(b))
    return _product(numerator, Pair(apply(aten.reciprocal.default, divisor), 0))


@on_pairs(aten.matmul.default, aten.mm.default, aten.bmm.default)
def _matmul(op: Any, a: Any, b: Any) -> Any:
    def times(x: Any, y: Any) -> Any:
        return _like(expanded(aten.matmul.default, x, y), x, y)

    return _product(pair_of(a), pair_of(b), times)


@on_pairs(aten.pow.Tensor_Scalar, aten.square.default)
def _square(op: Any, z: Any, exponent: Any = 2) -> Any:
    return _mul(op, z, z) if exponent == 2 else NotImplemented


@on_pairs(aten.abs.default, aten.absolute.default)
def _magnitude(op: Any, z: Call) -> Any:
    parts = pair_of(z)
    return _like(apply(aten.sqrt.default, _power(parts)), *parts)


@on_pairs(aten.angle.default)
def _angle(op: Any, z: Call) -> Any:
    return expanded(aten.atan2.default, *pair_of(z)[::-1])


@on_pairs(aten.polar.default)
def _polar(op: Any, size: Any, angle: Any) -> Any:
    return Pair(*(_times(size, apply(f, angle)) for f in (aten.cos.default, aten.sin.default)))


@on_pairs(aten.exp.default)
def _exp(op: Any, z: Call) -> Any:
    real, imag = pair_of(z)
    return _polar(op, apply(aten.exp.default, real), imag)
