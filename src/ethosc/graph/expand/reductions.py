"""The many spellings of reductions."""

from __future__ import annotations

from typing import Any

import torch

from ethosc.graph.expand.registry import expands
from ethosc.graph.model import Call, apply, aten

_EXTREMES = {
    aten.max: (aten.amax.default, aten.argmax.default),
    aten.min: (aten.amin.default, aten.argmin.default),
}


@expands(aten.mean.default, aten.sum.default)
def _over_everything(op: Any, x: Call, **kwargs: Any) -> Any:
    over_dims = aten.mean.dim if op is aten.mean.default else aten.sum.dim_IntList
    return apply(over_dims, x, list(range(x.ndim)), **kwargs)


@expands(aten.max.default, aten.min.default)
def _extreme(op: Any, x: Call) -> Any:
    return apply(_EXTREMES[op.overloadpacket][0], x, list(range(x.ndim)))


@expands(aten.max.dim, aten.min.dim)
def _extreme_with_index(op: Any, x: Call, dim: int, keepdim: bool) -> Any:
    value, index = _EXTREMES[op.overloadpacket]
    return apply(value, x, [dim], keepdim), apply(index, x, dim, keepdim)


@expands(aten.aminmax.default)
def _both_extremes(op: Any, x: Call, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = [] if dim is None else [dim]
    return apply(aten.amin.default, x, dims, keepdim), apply(aten.amax.default, x, dims, keepdim)


@expands(
    aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims
)
def _any_or_all(op: Any, x: Call, dim: Any = None, keepdim: bool = False) -> Any:
    mask = x if x.dtype == torch.bool else apply(aten.ne.Scalar, x, 0)
    extreme = aten.amax.default if op.overloadpacket is aten.any else aten.amin.default
    return apply(extreme, mask, [dim] if isinstance(dim, int) else dim or [], keepdim)


def _spread(op: Any, x: Call, *args: Any, correction: Any = None, keepdim: bool = False) -> Any:
    """The arguments of `var.correction`, from those of any overload of var or std."""
    if op is op.overloadpacket.default:
        return None, {"correction": int(args[0]), "keepdim": False}
    if op is op.overloadpacket.dim:
        return args[0], {"correction": int(args[1]), "keepdim": args[2]}
    return args[0], {"correction": 1 if correction is None else correction, "keepdim": keepdim}


@expands(aten.var.default, aten.var.dim, aten.std.default, aten.std.dim)
def _variance(op: Any, x: Call, *args: Any) -> Any:
    dims, options = _spread(op, x, *args)
    return apply(op.overloadpacket.correction, x, dims, **options)


@expands(
    aten.var_mean.default, aten.var_mean.dim, aten.var_mean.correction,
    aten.std_mean.default, aten.std_mean.dim, aten.std_mean.correction,
)  # fmt: skip
def _variance_and_mean(op: Any, x: Call, *args: Any, **kwargs: Any) -> Any:
    dims, options = _spread(op, x, *args, **kwargs)
    spread = aten.var if op.overloadpacket is aten.var_mean else aten.std
    mean = apply(aten.mean.dim, x, dims, options["keepdim"])
    return apply(spread.correction, x, dims, **options), mean


@expands(aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def _norm(op: Any, x: Call, order: Any, dims: Any = None, keepdim: bool = False) -> Any:
    return _vector_norm(op, x, 2 if order is None else order, dims or None, keepdim)


@expands(aten.linalg_vector_norm.default)
def _vector_norm(op: Any, x: Call, order: float, dims: Any, keepdim: bool, **_: Any) -> Any:
    if order == 2:
        return apply(aten.linalg_vector_norm.default, x, 2, dims, keepdim)
    dims, size = dims or list(range(x.ndim)), apply(aten.abs.default, x)
    if abs(order) == torch.inf:
        return apply(aten.amax.default if order > 0 else aten.amin.default, size, dims, keepdim)
    if order == 0:
        size = apply(aten.sign.default, size)
    if order in (0, 1):
        return apply(aten.sum.dim_IntList, size, dims, keepdim)
    total = apply(aten.sum.dim_IntList, apply(aten.pow.Tensor_Scalar, size, order), dims, keepdim)
    return apply(aten.pow.Tensor_Scalar, total, 1 / order)
