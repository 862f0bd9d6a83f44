"""A slice of a concatenation is taken from its parts, so that each keeps its own range."""

from __future__ import annotations

import math
from typing import Any

from ethosc.graph.model import Call, apply, aten

# A window that is shifted again and again is a long chain of slices of concatenations.
MAX_DEPTH = 8


def cat(parts: list[Any], dim: int) -> Any:
    parts = [part for part in parts if part.numel()] or parts[:1]
    return parts[0] if len(parts) == 1 else apply(aten.cat.default, parts, dim)


def narrow(x: Any, dim: int, start: int, length: int, depth: int = MAX_DEPTH) -> Any:
    found = _from_parts(x, dim % x.ndim, start, length, depth)
    return x.narrow(dim, start, length) if found is None else found


def _from_parts(x: Any, dim: int, start: int, length: int, depth: int) -> Any:
    """None unless the slice leaves out a whole part."""
    if not isinstance(x, Call) or not x.is_float or x.quant or not depth:
        return None
    if not 0 < length < x.shape[dim]:
        return None
    if x.op is aten.cat.default:
        return _of_cat(x, dim, start, length, depth - 1)
    if x.op is aten.permute.default:
        found = _from_parts(x.args[0], x.args[1][dim], start, length, depth - 1)
        return None if found is None else found.permute(*x.args[1])
    if x.op is aten.slice.Tensor and x.args[4] == 1:
        source, axis, first = x.args[0], x.args[1] % x.ndim, x.args[2]
        found = _from_parts(source, dim, start + first * (axis == dim), length, depth - 1)
        return found if found is None or axis == dim else found.narrow(axis, first, x.shape[axis])
    if x.op is aten.reshape.default:
        return _of_reshape(x, dim, start, length, depth - 1)
    return None


def _of_cat(x: Call, dim: int, start: int, length: int, depth: int) -> Any:
    parts, axis = x.args[0], x.args[1] % x.ndim
    if any(part.dtype != x.dtype for part in parts):
        return None
    if axis != dim:
        found = [_from_parts(part, dim, start, length, depth) for part in parts]
        return None if any(part is None for part in found) else cat(found, axis)
    spans, offset = [], 0
    for part in parts:
        first, last = max(start - offset, 0), min(start + length - offset, part.shape[dim])
        offset += part.shape[dim]
        if first < last:
            spans.append((part, first, last - first))
    if len(spans) == len(parts):
        return None
    return cat([narrow(part, dim, first, count, depth) for part, first, count in spans], dim)


def _of_reshape(x: Call, dim: int, start: int, length: int, depth: int) -> Any:
    """Where the same elements are a slice of one axis before the reshape too."""
    source, outer, inner = x.args[0], math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    for axis, size in enumerate(source.shape):
        unit = math.prod(source.shape[axis + 1 :])
        aligned = not (start * inner % unit or length * inner % unit)
        if size > 1 and math.prod(source.shape[:axis]) == outer and aligned:
            found = _from_parts(source, axis, start * inner // unit, length * inner // unit, depth)
            if found is not None:
                return found.reshape(*x.shape[:dim], length, *x.shape[dim + 1 :])
    return None
