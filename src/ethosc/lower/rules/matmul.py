"""Products of two computed matrices."""

from __future__ import annotations

import math

from ethosc import ir
from ethosc.graph.model import aten
from ethosc.ir import INT8, INT32
from ethosc.lower.arithmetic import Operand, operands, scaling
from ethosc.lower.registry import Context, lowers
from ethosc.lower.value import Unsupported, Value


@lowers(aten.matmul.default)
def matmul(ctx: Context, a: Operand, b: Operand) -> Value:
    """In int8 or int16, with batches that broadcast."""
    left, right = operands(a, b)
    right = right.move_axis(-1, -2)
    if math.prod(right.shape[:-2]) == 1:
        left, right = left.reshape(1, -1, left.shape[-1]), right.reshape(1, *right.shape[-2:])
    else:
        left, right = (in_batches(x, ctx.shape[:-2]) for x in (left, right))
    p, q = left.quant, right.quant
    peak = p.peak * q.peak * left.shape[2]
    shift = 0 if left.dtype is INT8 else max(math.ceil(math.log2(peak / 2**30)), 2)
    if peak >> shift > INT32.max:
        raise Unsupported("its sums could overflow int32")
    requant = scaling(p.scale * q.scale * 2**shift, peak >> shift, ctx.out)
    op = ir.MatMul((p.zero_point, q.zero_point), shift, requant)
    return Value(op(left.node, right.node), ctx.out).reshape(*ctx.shape)


def in_batches(x: Value, batches: ir.Shape) -> Value:
    for axis, size in enumerate(batches):
        if x.shape[axis] != size:
            x = x.moved(ir.take, axis, [0] * size)
    return x.reshape(-1, *x.shape[-2:])
