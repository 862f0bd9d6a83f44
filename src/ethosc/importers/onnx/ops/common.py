"""Steps that many converters take. Each works on calls and on constants, and checks its shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.model import aten
from ethosc.importers.builder import MAX_ELEMENTS, call
from ethosc.importers.onnx.values import UnsupportedNodeError


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(f"there is no axis {axis}")
    return axis % rank


def require_small(shape: Iterable[int]) -> None:
    """Before anything of that size is made on the way to a result."""
    if (count := math.prod(shape)) > MAX_ELEMENTS:
        raise UnsupportedNodeError(f"it needs {count:,} elements; the limit is {MAX_ELEMENTS:,}")


def reshape(x: Any, *shape: int) -> Any:
    return call(aten.reshape.default, x, list(shape))


def permute(x: Any, *order: int) -> Any:
    if sorted(axis_of(axis, x.ndim) for axis in order) != list(range(x.ndim)):
        raise ValueError(f"{order} is no order of {x.ndim} axes")
    return call(aten.permute.default, x, list(order))


def move(x: Any, source: int, target: int) -> Any:
    order = list(range(x.ndim))
    order.insert(axis_of(target, x.ndim), order.pop(axis_of(source, x.ndim)))
    return permute(x, *order)


def narrow(x: Any, axis: int, start: int, length: int) -> Any:
    if not 0 <= start <= start + length <= x.shape[axis]:
        raise IndexError(f"axis {axis} has no elements {start} to {start + length}")
    return call(aten.narrow.default, x, axis, start, length)


def take(x: Any, axis: int, indices: Tensor) -> Any:
    """Constant indices, of which negative ones count from the end."""
    size, count = x.shape[axis], len(indices)
    if count and not -size <= int(indices.min()) <= int(indices.max()) < size:
        raise IndexError(f"an index is beyond the {size} elements of axis {axis}")
    indices = indices.long() % max(size, 1)
    if bool((indices.diff() == 1).all()):
        return narrow(x, axis, int(indices[0]) if count else 0, count)
    return call(aten.index_select.default, x, axis, indices)


def pad(x: Any, before: Sequence[int], after: Sequence[int], value: float = 0) -> Any:
    """Of the last axes."""
    widths = [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair]
    return call(aten.constant_pad_nd.default, x, widths, value) if any(widths) else x


def cast(x: Any, dtype: torch.dtype) -> Any:
    return call(aten._to_copy.default, x, dtype=dtype)


def is_float(x: Any) -> bool:
    return x.dtype.is_floating_point


def operand(x: Any, other: Any) -> Any:
    """A constant of one element as a number, which is how PyTorch's own graphs have it."""
    return x.item() if isinstance(x, Tensor) and x.numel() == 1 and x.ndim <= other.ndim else x


def add(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(a, Tensor) and hasattr(b, "ndim") else (a, b)
    return call(aten.add.Tensor, a, operand(b, a))


def sub(a: Any, b: Any) -> Any:
    return call(aten.sub.Tensor, a, operand(b, a))


def mul(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(a, Tensor) and hasattr(b, "ndim") else (a, b)
    return call(aten.mul.Tensor, a, operand(b, a))


def div(a: Any, b: Any) -> Any:
    if not is_float(a):
        return call(aten.div.Tensor_mode, a, operand(b, a), rounding_mode="trunc")
    return call(aten.div.Tensor, a, operand(b, a))


def along(vector: Any, axis: int, rank: int) -> Any:
    """Laid out to broadcast along one axis."""
    return reshape(vector, -1, *[1] * (rank - 1 - axis_of(axis, rank)))
