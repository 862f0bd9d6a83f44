"""Chains of operations, which the U85 runs as one, and in the shape of the first.

Vela loads all of a chain's tables before it starts. An int16 table fills the table RAM, so it and
any other table of its chain overwrite each other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ethosc import ir
from ethosc.ir import INT16, Node, Shape
from ethosc.target import Limits
from ethosc.transform.rewrite import Uses
from ethosc.transform.shapes import divisors, four_axes, regroup
from ethosc.transform.vela.common import FUSED, may_share_shape, with_copies

MAX_CHAIN = 4

_ELEMENTWISE = (ir.Binary, ir.Copy, ir.LeadingZeros)


def shares_table_ram(table: Node[ir.Table], uses: Uses) -> bool:
    """Whether Vela may chain this table to an earlier one that does not fit beside it."""
    run = _fused_run(table.inputs[0], table, uses)
    # An operation takes one activation. A second one starts a new chain.
    if not run or any(x.match(ir.Table) for x in run):
        return False
    return any(
        INT16 in (table.inputs[0].dtype, other.inputs[0].dtype)
        and not np.array_equal(other.op.entries, table.op.entries)
        for other in _earlier_tables(run[-1], uses, MAX_CHAIN - 1)
    )


def break_chain(table: Node[ir.Table], uses: Uses) -> Node | None:
    """Only this chain is broken, and where possible without an operation more."""
    if not shares_table_ram(table, uses):
        return None
    return _in_another_shape(table, uses) or _after_pooling(table)


def chain_in_written_shape(node: Node, uses: Uses) -> Node | None:
    """f(a, reshape(b)) -> reshape(f(reshape(a), b)), if a's chain may have b's shape.

    Vela allocates b for its new shape. When f then takes the shape of the chain, b is written and
    read in bricks of its old one, which may take more room.
    """
    if any(x.shape != node.shape for x in node.inputs):
        return None
    for chained, other in node.inputs, node.inputs[::-1]:
        while isinstance(other.op, FUSED):
            other = other.inputs[0]
        shape = other.shape
        if not other.inputs or _bricks(shape) <= _bricks(node.shape):
            continue
        if any(four_axes(x)[-2:] == four_axes(shape)[-2:] for x in _shapes(chained, node, uses)):
            return ir.reshape(node.op(*(ir.reshape(x, *shape) for x in node.inputs)), *node.shape)
    return None


def copy_broadcast_slice(node: Node, uses: Uses) -> Node | None:
    """In a chain, Vela misplaces a slice that is broadcast, if the tensor that it is cut from has
    as many elements as the result."""
    size = math.prod(node.shape)
    return with_copies(
        node,
        lambda x: x.match(ir.Slice) and math.prod(x.shape) < size == math.prod(x.inputs[0].shape),
    )


def copy_single_slice(node: Node, uses: Uses) -> Node | None:
    """In a chain of one element that reads a slice, Vela forgets the result's place in a concat."""
    return with_copies(node, lambda x: x.match(ir.Slice)) if node.size == 1 else None


def _bricks(shape: Shape) -> int:
    *pixels, channels = four_axes(shape)
    return math.prod(pixels) * -(-channels // Limits.brick)


def _shapes(x: Node, reader: Node, uses: Uses, links: int = MAX_CHAIN - 1) -> Iterator[Shape]:
    """Of the operations that a chain through `x` may start with."""
    run = _fused_run(x, reader, uses)
    yield from (y.shape for y in run if y.inputs and not y.match(ir.Reshape))
    if run and links > 1 and isinstance(run[-1].op, _ELEMENTWISE):
        for operand in run[-1].inputs:
            yield from _shapes(operand, run[-1], uses, links - 1)


def _after_pooling(table: Node[ir.Table]) -> Node:
    """A pooling starts a new chain, and one of a single element changes nothing."""
    pixels = ir.reshape(table.inputs[0], -1, *four_axes(table.shape)[-3:])
    return ir.reshape(table.op(ir.MaxPool(ir.Span(), ir.Span())(pixels)), *table.shape)


def _in_another_shape(table: Node[ir.Table], uses: Uses) -> Node | None:
    """table(f(a, b)) -> reshape(table(f(reshape(a), reshape(b)))): a chain has one shape."""
    *between, operation = _fused_run(table.inputs[0], table, uses)
    steps = [x.op for x in reversed([table, *between]) if not x.match(ir.Reshape)]
    if any(isinstance(op, ir.Rescale) and op.out.per_channel for op in steps):
        return None
    for shape in _other_shapes(operation.shape):
        shapes = [regroup(x.shape, operation.shape, shape) for x in operation.inputs]
        if None not in shapes:
            pairs = zip(operation.inputs, shapes, strict=True)
            result = operation.op(*(ir.reshape(x, *s or ()) for x, s in pairs))
            result.attribute(operation.origin)
            for op in steps:
                result = op(result)
            if not shares_table_ram(result, uses):
                return ir.reshape(result, *table.shape)
    return None


def _fused_run(x: Node, reader: Node, uses: Uses) -> list[Node]:
    """From `x` back to the operation that computes it. It stops short of a tensor that has
    another reader, since that one is stored."""
    run: list[Node] = []
    while uses(x) <= reader.inputs.count(x):
        run.append(x)
        if not isinstance(x.op, FUSED):
            return run
        x, reader = x.inputs[0], x
    return run


def _earlier_tables(operation: Node, uses: Uses, links: int) -> Iterator[Node[ir.Table]]:
    if not links or not isinstance(operation.op, _ELEMENTWISE):
        return
    for x in operation.inputs:
        run = _fused_run(x, operation, uses)
        shapes = (y.shape for y in run if not y.match(ir.Reshape))
        if any(may_share_shape(shape, operation.shape) for shape in shapes):
            yield from (y for y in run if y.match(ir.Table))
            yield from _earlier_tables(run[-1], uses, links - 1)


def _other_shapes(shape: Shape) -> Iterator[Shape]:
    """Those that keep the channels together come first, since they fill the NPU's lanes as well."""
    if len(shape) > 4 or (shape := four_axes(shape))[0] > 1:
        return
    _, rows, columns, channels = shape
    options = [(columns, rows, channels), (1, rows * columns, channels)]
    options += [
        (rows, columns * channels // depth, depth)
        for depth in reversed(divisors(channels))
        if depth % Limits.brick == 0 or channels <= 2 * Limits.brick
    ]
    yield from ((1, *each) for each in options if each != shape[1:] and max(each) <= Limits.axis)
