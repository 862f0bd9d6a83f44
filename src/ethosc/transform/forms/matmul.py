"""Forms of a product of two computed matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ethosc import ir
from ethosc.ir import INT8, INT16, INT32, DType, MatMul, Node, Requant
from ethosc.target import Limits
from ethosc.transform.forms.registry import Form, forms, native


@native(MatMul)
def matmul_is_native(node: Node[MatMul], limits: Limits) -> bool:
    a, b = node.inputs
    keeps_tables = limits.table_memory or limits.reloads_tables
    return keeps_tables and a.dtype is INT8 and max(*a.shape, *b.shape) < limits.axis


@forms(MatMul)
def matmul_forms(node: Node[MatMul], limits: Limits) -> Iterator[Form]:
    _, rows, columns = node.shape
    is_native = matmul_is_native(node, limits)
    if columns > rows or (is_native and columns != rows):
        yield "swapped", partial(_swapped, node)
    if columns <= rows and (not is_native or node.shape[0] > 1 or columns == 1):
        yield "columns", partial(_by_columns, node, INT32)
    if 1 < columns <= rows and _products_fit_int16(node):
        # A sum is bound by reading its terms, so narrower ones take half the time.
        yield "narrow columns", partial(_by_columns, node, INT16)


def _products_fit_int16(node: Node[MatMul]) -> bool:
    peaks = (max(INT8.max - zero, zero - INT8.min) for zero in node.op.zero_points)
    return node.inputs[0].dtype is INT8 and math.prod(peaks) <= INT16.max


def _swapped(node: Node[MatMul]) -> Node:
    op = replace(node.op, zero_points=node.op.zero_points[::-1])
    return ir.transpose(op(*node.inputs[::-1]), 0, 2, 1)


def _by_columns(node: Node[MatMul], products: DType) -> Node:
    """Each column is one elementwise product and one sum, over all batches at once."""
    op, (a, b) = node.op, node.inputs
    multiply = ir.Mul(op.zero_points, Requant.of(2.0**-op.shift, 0, products))
    columns = [
        ir.Sum((2,), 0, op.out)(multiply(a, ir.narrow(b, 1, column, 1)))
        for column in range(node.shape[2])
    ]
    return ir.concat(columns, 2)
