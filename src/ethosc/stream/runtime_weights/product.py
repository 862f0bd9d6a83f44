"""Reads a matrix product back from the operations that Vela made of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ethosc.sim import Operation
from ethosc.sim.feature_map import FeatureMap, Scalar
from ethosc.sim.memory import ByteRange
from ethosc.sim.scaling import GlobalScale
from ethosc.sim.u55.elementwise import U55Elementwise, U55Function
from ethosc.sim.u55.pooling import U55Pooling, U55PoolingMode
from ethosc.stream.runtime_weights.operations import MapView, Scaling


@dataclass(frozen=True)
class Product:
    left: MapView
    """Heads x rows x depth."""
    right: MapView
    """Heads x columns x depth."""
    result: MapView
    """Heads x rows x columns."""
    scaling: Scaling
    spare: ByteRange
    """Where Vela kept the int32 terms of one column."""


def read_product(operations: Sequence[Operation]) -> Product | None:
    """None unless they are a MUL and a REDUCE_SUM for each of two or more adjacent columns."""
    pairs = zip(operations[::2], operations[1::2], strict=False)
    columns = [column for pair in pairs if (column := _column(*pair))]
    count = len(columns)
    if count < 2 or 2 * count != len(operations):
        return None
    first = columns[0]
    right, result = first.right, first.result
    pitch = columns[1].right.address - right.address
    for index, column in enumerate(columns):
        if column != replace(
            first,
            right=replace(right, address=right.address + index * pitch),
            result=replace(result, address=result.address + index * result.dtype.itemsize),
        ):
            return None
    heads, rows, depth = first.left.shape
    return replace(
        first,
        right=replace(right, shape=(heads, count, depth), strides=(right.strides[0], pitch)),
        result=replace(result, shape=(heads, rows, count)),
    )


def _column(first: Operation, second: Operation) -> Product | None:
    multiply, add = first.work, second.work
    if not (isinstance(multiply, U55Elementwise) and multiply.mode is U55Function.MUL):
        return None
    if not (isinstance(add, U55Pooling) and add.mode is U55PoolingMode.REDUCE_SUM):
        return None
    left, right, terms, result = map(_view, (*multiply.operands, add.input, add.output.map))
    if not (left and right and terms and result and isinstance(add.scale, GlobalScale)):
        return None
    heads, _, depth = left.shape
    spare = add.input.blocks[0].span()
    is_plain = (
        left.dtype == right.dtype == np.int8
        and right.shape == (heads, 1, depth)
        and terms == _view(multiply.output.map)
        and spare.address % 16 == 0
        and multiply.scale.multiplier == 1 << multiply.scale.shift
        and result.dtype in (np.int8, np.int16)
        and not add.output.table
    )
    output = add.output
    scaling = Scaling(
        add.scale.multiplier, add.scale.shift, output.rounding, output.low, output.high
    )
    return Product(left, right, result, scaling, spare) if is_plain else None


def _view(operand: FeatureMap | Scalar) -> MapView | None:
    if isinstance(operand, Scalar) or operand.bricked or len(operand.blocks) > 1:
        return None
    region, address, _, (row, pixel, *_), dtype = operand.blocks[0]
    return MapView(region, address, operand.shape, (row, pixel), dtype, operand.zero_point)
