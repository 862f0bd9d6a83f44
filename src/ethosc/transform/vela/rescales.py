"""Vela fuses a RESCALE into the op before or after it, also where that changes the result."""

from __future__ import annotations

from dataclasses import replace

from ethosc import ir
from ethosc.ir import INT8, INT16, INT32, Node
from ethosc.transform.rewrite import Uses
from ethosc.transform.vela.common import may_share_shape, reading, with_copies


def rescales_operands_apart(x: Node) -> bool:
    """The U55 has no RESCALE to or from int32. Vela makes a MUL of one that it cannot fuse, but
    only after it has folded slices and concatenations in, and it then forgets those."""
    if isinstance(x.op, ir.Rescale):
        return INT32 in (x.dtype, x.inputs[0].dtype)
    return isinstance(x.op, ir.Add) and x.dtype is INT32 and x.op.gains not in ((1, 1), (1, -1))


def rescales_result_apart(x: Node) -> bool:
    if isinstance(x.op, ir.Add | ir.Mul | ir.Conv | ir.SumChannels) and x.dtype is INT32:
        return not x.op.out.is_unit
    return isinstance(x.op, ir.Rescale) and rescales_operands_apart(x)


def merge_through_int32(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """Vela makes one of two rescales with int32 between them, if either is a cast. Doing that
    first lets the other workarounds see the rescale that Vela will see."""
    (x,), out = node.inputs, node.op.out
    inner = ir.past_reshape(x).match(ir.Rescale)
    if not inner or inner.dtype is not INT32 or uses(x) > 1 or uses(inner) > 1:
        return None
    if not inner.op.out.is_unit:
        if not out.is_unit:
            return None
        if inner.op.out.per_channel:
            return with_copies(node, lambda _: True)
        out = replace(inner.op.out, zero_point=out.zero_point, dtype=out.dtype)
    return ir.Rescale(inner.op.zero_point, out)(ir.reshape(inner.inputs[0], *x.shape))


def keep_saturation(node: Node, uses: Uses) -> Node | None:
    """Vela fuses two scalings if either is 1, and so no longer saturates between them."""
    rescale = node.match(ir.Rescale)
    if rescale.op.zero_point if rescale else not rescales_operands_apart(node):
        return None

    def fuses(x: Node) -> bool:
        out = getattr(x.op, "out", None)
        if out is None or x.dtype is INT32:
            return False
        return out.is_unit or bool(rescale and rescale.op.out.is_unit and not out.zero_point)

    return with_copies(node, fuses)


def keep_table_narrowing(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """In TOSA, an int16 table ends in a rescale. Vela fuses a cast into that one instead of fusing
    it into the table, and repeats it in the wrong shape if the result is reshaped and shared."""
    if not node.op.out.is_unit or node.op.zero_point:
        return None
    return with_copies(node, lambda x: x.match(ir.Table) and x.dtype is INT16)


def separate_shared_rescale(node: Node, uses: Uses) -> Node | None:
    """Vela repeats a rescale for each op that reads it, and mixes up their shapes and slices."""

    def safe(x: Node) -> Node:
        source = ir.past_reshape(x)
        viewed = node.match(ir.Slice) or (source is not x and uses(x) > 1)
        if viewed and rescales_result_apart(source):
            return ir.reshape(ir.Copy()(source), *x.shape)
        rescale = source.match(ir.Rescale)
        if viewed and rescale and source is not x and not rescale.op.out.per_channel:
            return rescale.op(ir.reshape(rescale.inputs[0], *x.shape))
        return x

    return reading(node, safe)


def keep_operand_scales(node: Node[ir.Add], uses: Uses) -> Node | None:
    """Vela would fuse them as gains, which it gets wrong: see `ir.add_gains`."""
    sources = [ir.past_reshape(x) for x in node.inputs]
    if not all(x.match(ir.Rescale) and x.dtype is not INT8 for x in sources):
        return None
    return with_copies(node, lambda x: not x.op.out.is_unit)


def cast_as_product(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """Vela fuses a cast to int16 into a convolution, and then crashes on its bias of 48 bits."""
    (x,), op = node.inputs, node.op
    if op.out.is_unit and (x.dtype, node.dtype) == (INT8, INT16):
        return ir.Mul((op.zero_point, 0), op.out)(x, ir.scalar(1, x))
    return None


def keep_long_multiplier(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """Vela fuses a rescale into an unscaled convolution of int16, and keeps only the low 15 bits
    of its multiplier. The copy is chained to the convolution, and takes the rescale instead."""
    return None if node.op.out.is_unit else with_copies(node, _is_unscaled_int48)


def widen_as_product(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """Vela fuses a rescale to a wider type into an unscaled op, and clamps the scaled result to
    the narrow type. A product with 1 is not fused."""
    (x,), op = node.inputs, node.op
    source = ir.past_reshape(x)
    out = getattr(source.op, "out", None)
    unscaled = source.inputs and (out is None or (out.is_unit and not out.zero_point))
    if node.dtype.bits > x.dtype.bits and unscaled and not op.zero_point and not op.out.is_unit:
        return ir.Mul((0, 0), op.out)(x, ir.scalar(1, x))
    return None


def keep_operands_narrow(node: Node, uses: Uses) -> Node | None:
    """Vela passes the 48-bit sums of two unscaled convolutions straight to an elementwise op,
    which takes 32 bits at most. Often it crashes first."""
    sources = [ir.past_reshape(x) for x in node.inputs]
    if not all(map(_is_unscaled_int48, sources)):
        return None
    return with_copies(node, lambda x: x is sources[0])


def rescale_in_final_shape(node: Node, uses: Uses) -> Node | None:
    """f(reshape(rescale(reshape(x)))) -> f(rescale(x)), if f has x's shape.

    Vela fuses the rescale into f. It then allocates x for the shape in between, but writes it in
    bricks of its own shape, which may take more room.
    """

    def direct(x: Node) -> Node:
        steps, source = [], x
        while (
            rescale := ir.past_reshape(source).match(ir.Rescale)
        ) and not rescale.op.out.per_channel:
            steps.append(rescale)
            source = rescale.inputs[0]
        source = ir.past_reshape(source)
        if all(step.shape == x.shape for step in steps) or not may_share_shape(
            source.shape, x.shape
        ):
            return x
        result = ir.reshape(source, *x.shape)
        for step in reversed(steps):
            result = step.op(result).attribute(step.origin)
        return result

    return reading(node, direct)


def _is_unscaled_int48(x: Node) -> bool:
    return isinstance(x.op, ir.Conv) and x.inputs[0].dtype is INT16 and x.op.out.is_unit


def isolate_sigmoid(node: Node, uses: Uses) -> Node | None:
    """A built-in sigmoid is written as a rescale and a clamp, which must stay one operation of
    their own: see `backend.tosa_sigmoids`. Vela would fuse either with a neighbour."""

    def fuses(x: Node) -> bool:
        if not node.match(ir.Sigmoid):
            return bool(x.match(ir.Sigmoid))
        out = getattr(x.op, "out", None)
        is_scaled = out is not None and not out.is_unit and not x.match(ir.Rescale)
        is_stored = isinstance(x.op, ir.Input | ir.Copy | ir.Slice) or is_scaled
        return isinstance(x.op, ir.Concat | ir.Pad) or not (is_stored or uses(x) > 1)

    return with_copies(node, fuses)
