"""Products along an axis, and products and distances between vectors."""

from __future__ import annotations

import math
from typing import Any

import torch

from ethosc.graph.expand.parts import cat
from ethosc.graph.expand.registry import expanded, expands, widened
from ethosc.graph.model import Call, apply, aten, describe

# Beyond so many differences between pairs of points, a product of matrices finds the distances.
MAX_DIFFERENCES = 1 << 15


@expands(aten.prod.default, aten.prod.dim_int)
def _prod(op: Any, x: Call, dim: int | None = None, keepdim: bool = False, **kwargs: Any) -> Any:
    """Of floats. Halves are multiplied together until one element is left."""
    result = describe(op, (x,) if dim is None else (x, dim, keepdim), kwargs)
    if not x.is_float or result.dtype != x.dtype or not x.numel():
        return NotImplemented
    x, dim = (x.reshape(-1), 0) if dim is None or not x.ndim else (x, dim)
    while (size := x.shape[dim]) > 1:
        half = size // 2
        pairs = widened(x).narrow(dim, 0, half) * widened(x).narrow(dim, half, half)
        x = cat([pairs, x.narrow(dim, 2 * half, size % 2)], dim)
    return x.reshape(*result.shape)


@expands(aten.cumprod.default)
def _cumprod(op: Any, x: Call, dim: int, *, dtype: Any = None) -> Any:
    """Floats only."""
    # Each step doubles the number of elements that every product holds.
    if not x.is_float or dtype not in (None, x.dtype):
        return NotImplemented
    size, reach = x.shape[dim] if x.ndim else 1, 1
    while reach < size:
        x = widened(x)
        later = x.narrow(dim, reach, size - reach) * x.narrow(dim, 0, size - reach)
        x, reach = cat([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x


@expands(aten.linalg_vecdot.default, aten.vdot.default)
def _vecdot(op: Any, a: Any, b: Any, *, dim: int = -1) -> Any:
    if not a.dtype.is_floating_point:
        return NotImplemented
    return apply(aten.sum.dim_IntList, widened(expanded(aten.mul.Tensor, a, b)), [dim])


@expands(aten.linalg_cross.default)
def _cross(op: Any, a: Any, b: Any, *, dim: int = -1) -> Any:
    def term(first: int, second: int) -> Any:
        left, right = (
            apply(aten.roll.default, x, [n], [dim]) for x, n in ((a, first), (b, second))
        )
        return widened(left * right)

    return term(-1, 1) - term(1, -1)


@expands(aten.bilinear.default)
def _bilinear(op: Any, a: Any, b: Any, weight: Any, bias: Any) -> Any:
    outputs, first, second = weight.shape
    rows = expanded(aten.linear.default, a, weight.transpose(1, 2).reshape(-1, first), None)
    rows = widened(rows).reshape(*a.shape[:-1], outputs, second)
    result = _vecdot(op, rows, b.reshape(*b.shape[:-1], 1, second))
    return result if bias is None else widened(result) + bias


def _distance(a: Any, b: Any, order: float, dims: list[int]) -> Any:
    difference = widened(expanded(aten.sub.Tensor, a, b))
    return expanded(aten.linalg_vector_norm.default, difference, order, dims, False)


@expands(aten.cdist.default, aten._cdist_forward.default, aten._euclidean_dist.default)
def _cdist(op: Any, a: Any, b: Any, order: float = 2, mode: int | None = None) -> Any:
    """Between large sets of points, a Euclidean distance under 1% of their size is rough."""
    if not a.numel() or not b.numel():
        return NotImplemented
    rows, columns = (expanded(aten.unsqueeze.default, x, dim) for x, dim in ((a, -2), (b, -3)))
    count = math.prod(torch.broadcast_shapes(rows.shape, columns.shape))
    if order != 2 or mode == 2 or count <= MAX_DIFFERENCES:
        return _distance(rows, columns, order, [-1])
    if fixed := [x for x in (a, b) if not isinstance(x, Call)]:
        centre = fixed[0].mean(-2, keepdim=True)
        a, b = (widened(x - centre) for x in (a, b))
    lengths = (apply(aten.sum.dim_IntList, widened(x * x), [-1], True) for x in (a, b))
    products = widened(expanded(aten.matmul.default, a, b.transpose(-1, -2)))
    total = widened(expanded(aten.sub.Tensor, widened(next(lengths)), products, alpha=2))
    total = total + widened(next(lengths)).transpose(-1, -2)
    return apply(aten.sqrt.default, apply(aten.clamp_min.default, total, 0))


@expands(aten.pdist.default, aten._pdist_forward.default)
def _pdist(op: Any, x: Call, order: float) -> Any:
    if x.shape[0] < 2 or not x.numel():
        return NotImplemented
    pairs = torch.triu_indices(x.shape[0], x.shape[0], 1)
    a, b = (apply(aten.index_select.default, x, 0, side) for side in pairs)
    return _distance(a, b, order, [-1])


@expands(aten.dist.default)
def _dist(op: Any, a: Any, b: Any, order: float) -> Any:
    return _distance(a, b, order, list(range(max(a.ndim, b.ndim))))
