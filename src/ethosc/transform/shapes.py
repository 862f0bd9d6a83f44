"""Arithmetic on shapes that several rewrites share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from ethosc.ir import Shape

Key = TypeVar("Key", bound=Hashable)
FEW_SLICES = 8
"""Positions that lie in at most this many runs are best copied with a slice for each run."""


def count_runs(positions: np.ndarray) -> int:
    """How many runs of consecutive numbers they form."""
    return 1 + int(np.count_nonzero(np.diff(positions) != 1))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def divisors(n: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*low, *(n // d for d in low)})


def nearest_divisor(n: int, wanted: float) -> int:
    return min(divisors(n), key=lambda d: abs(math.log(d / wanted)))


def grid(pixels: int) -> tuple[int, int]:
    """Rows and columns for so many pixels, leaving the fewest 2x2 blocks part empty."""

    def cost(rows: int) -> tuple[int, int]:
        columns = pixels // rows
        return ceil_div(rows, 2) * ceil_div(columns, 2), max(rows, columns)

    rows = min(divisors(pixels), key=cost)
    return rows, pixels // rows


def four_axes(shape: Shape) -> Shape:
    """With leading ones, as Vela has it."""
    return (1,) * (4 - len(shape)) + shape


def merge_runs(shape: Shape, keys: Sequence[Key]) -> list[tuple[int, Key]]:
    """Merges neighbouring axes that have the same key, and drops axes of size 1."""
    axes = [(size, key) for size, key in zip(shape, keys, strict=True) if size > 1]
    runs = itertools.groupby(axes, key=lambda axis: axis[1])
    return [(math.prod(size for size, _ in run), key) for key, run in runs]


def merge_transpose(shape: Shape, perm: Sequence[int]) -> tuple[Shape, tuple[int, ...]]:
    """The same transpose over the fewest axes."""
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    order = [kept.index(axis) for axis in perm if axis in kept]
    heads = [a for i, a in enumerate(order) if i == 0 or a != order[i - 1] + 1]
    starts = sorted(heads)
    bounds = itertools.pairwise([*starts, len(kept)])
    sizes = tuple(math.prod(shape[axis] for axis in kept[a:b]) for a, b in bounds)
    return sizes, tuple(starts.index(head) for head in heads)


def split_transpose(shape: Shape, perm: Sequence[int], finer: Shape) -> tuple[int, ...] | None:
    """The same transpose as an order of the axes of `finer`, if they divide those of `shape`."""
    sizes, order = merge_transpose(shape, perm)
    pending, groups = list(range(1, len(finer))), []
    for size in sizes:
        group: list[int] = []
        while pending and math.prod(finer[axis] for axis in group) < size:
            group.append(pending.pop(0))
        if math.prod(finer[axis] for axis in group) != size:
            return None
        groups.append(group)
    return 0, *(axis for index in order for axis in groups[index]), *pending


def regroup(part: Shape, whole: Shape, target: Shape) -> Shape | None:
    """What a shape that broadcasts to `whole` becomes when `whole` is reshaped to `target`."""
    runs = merge_runs(whole, [size > 1 for size in part])[::-1]
    result, left, present = [], 1, False
    for size in target:
        if left == 1 and size > 1:
            left, present = runs.pop()
        if left % size:
            return None
        left //= size
        result.append(size if present else 1)
    return tuple(result)


def axis_after(shape: Shape, outer: int) -> int | None:
    """The first axis of more than one element that has `outer` elements outside it."""
    for axis, size in enumerate(shape):
        if math.prod(shape[:axis]) == outer and (size > 1 or axis == len(shape) - 1):
            return axis
    return None
