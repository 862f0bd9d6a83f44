"""Legal graphs that Vela compiles wrongly, rewritten so that it does not."""

from __future__ import annotations

from collections.abc import Callable

from ethosc import ir
from ethosc.ir import INT8, INT16, INT32, Node
from ethosc.target import Limits
from ethosc.transform.chains import break_chain
from ethosc.transform.rewrite import Rules, Uses, rewired

_everywhere = Rules()
_without_table_memory = Rules()
_with_short_multipliers = Rules()
_with_every_result_scaled = Rules()
_with_chains = Rules()
_with_chains.rule(ir.Table)(break_chain)


def avoid_hazards(graph: ir.Graph, limits: Limits) -> ir.Graph:
    wanted = {
        _with_every_result_scaled: limits.scales_every_result,
        _everywhere: True,
        _without_table_memory: not limits.table_memory,
        _with_short_multipliers: limits.int16_multiplier_bits < 31,
        _with_chains: limits.chains,
    }
    return Rules(*(rules for rules, applies in wanted.items() if applies))(_keep_outputs(graph))


def _keep_outputs(graph: ir.Graph) -> ir.Graph:
    """Vela transposes MATMUL's second operand back, and drops that tensor if it is an output."""
    operands = {ir.past_reshape(node.inputs[1]) for node in graph.nodes if node.match(ir.MatMul)}
    outputs = (ir.Copy()(x).attribute(x.origin) if x in operands else x for x in graph.outputs)
    return ir.Graph(graph.inputs, tuple(outputs))


def _rescales_operands_apart(x: Node) -> bool:
    """The U55 has no RESCALE to or from int32. Vela makes a MUL of one that it cannot fuse, but
    only after it has folded slices and concatenations in, and it then forgets those."""
    if isinstance(x.op, ir.Rescale):
        return INT32 in (x.dtype, x.inputs[0].dtype)
    return isinstance(x.op, ir.Add) and x.dtype is INT32 and x.op.gains not in ((1, 1), (1, -1))


def _rescales_result_apart(x: Node) -> bool:
    if isinstance(x.op, ir.Add | ir.Mul | ir.Conv | ir.SumChannels) and x.dtype is INT32:
        return not x.op.out.is_unit
    return isinstance(x.op, ir.Rescale) and _rescales_operands_apart(x)


def _reading(node: Node, replacement: Callable[[Node], Node]) -> Node | None:
    result = rewired(node, {x: replacement(x) for x in node.inputs})
    return None if result is node else result


def _with_copies(node: Node, needs_copy: Callable[[Node], object]) -> Node | None:
    """`node`, reading a copy of each operand whose maker needs that."""

    def safe(x: Node) -> Node:
        source = ir.past_reshape(x)
        return ir.reshape(ir.Copy()(source), *x.shape) if needs_copy(source) else x

    return _reading(node, safe)


@_everywhere.rule(ir.MatMul, ir.SumChannels, ir.Reverse, ir.Upscale, ir.Gather)
def copy_slices(node: Node, uses: Uses) -> Node | None:
    """Vela folds a slice into the op that reads it. If it then rewrites that op, as it does these,
    it forgets the slice and reads the whole tensor."""
    # MATMUL's second operand is transposed first, which copies it anyway.
    read = ir.past_reshape(node.inputs[0]) if node.match(ir.MatMul) else None
    return _with_copies(node, lambda x: x.match(ir.Slice) and read in (None, x))


@_everywhere.rule(ir.Rescale, ir.Add)
def copy_before_rescale(node: Node, uses: Uses) -> Node | None:
    """Vela rescales each part of a concatenation on its own, so that is a slice as well."""
    if not _rescales_operands_apart(node):
        return None
    return _with_copies(node, lambda x: isinstance(x.op, ir.Slice | ir.Concat | ir.Pad))


@_everywhere.rule(ir.Concat, ir.Pad)
def copy_joined(node: Node, uses: Uses) -> Node | None:
    """Vela has an op write straight into the larger tensor. If it then rewrites that op, or fuses
    it into a transpose, it takes the larger tensor's shape for the op's."""

    def misplaced(x: Node) -> object:
        fused = isinstance(x.op, ir.Clamp | ir.Table) and ir.past_reshape(x.inputs[0])
        after_transpose = fused and isinstance(fused.op, ir.Transpose | ir.MatMul)
        return after_transpose or x.match(ir.MatMul) or _rescales_result_apart(x)

    return _with_copies(node, misplaced)


@_everywhere.rule(ir.Rescale, ir.Add)
def keep_saturation(node: Node, uses: Uses) -> Node | None:
    """Vela fuses two scalings if either is 1, and so no longer saturates between them."""
    rescale = node.match(ir.Rescale)
    if rescale.op.zero_point if rescale else not _rescales_operands_apart(node):
        return None

    def fuses(x: Node) -> bool:
        out = getattr(x.op, "out", None)
        if out is None or x.dtype is INT32:
            return False
        return out.is_unit or bool(rescale and rescale.op.out.is_unit and not out.zero_point)

    return _with_copies(node, fuses)


@_everywhere.rule(ir.Binary, ir.Copy, ir.Slice)
def separate_shared_rescale(node: Node, uses: Uses) -> Node | None:
    """Vela repeats a rescale for each op that reads it, and mixes up their shapes and slices."""

    def safe(x: Node) -> Node:
        source = ir.past_reshape(x)
        viewed = node.match(ir.Slice) or (source is not x and uses(x) > 1)
        if viewed and _rescales_result_apart(source):
            return ir.reshape(ir.Copy()(source), *x.shape)
        rescale = source.match(ir.Rescale)
        if viewed and rescale and source is not x and not rescale.op.out.per_channel:
            return rescale.op(ir.reshape(rescale.inputs[0], *x.shape))
        return x

    return _reading(node, safe)


@_everywhere.rule(ir.Add)
def keep_operand_scales(node: Node[ir.Add], uses: Uses) -> Node | None:
    """Vela would fuse them as gains, which it gets wrong: see `ir.add_gains`."""
    sources = [ir.past_reshape(x) for x in node.inputs]
    if not all(x.match(ir.Rescale) and x.dtype is INT32 for x in sources):
        return None
    return _with_copies(node, lambda x: not x.op.out.is_unit)


@_everywhere.rule(ir.Rescale)
def cast_as_product(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """Vela fuses a cast to int16 into a convolution, and then crashes on its bias of 48 bits."""
    (x,), op = node.inputs, node.op
    if op.out.is_unit and (x.dtype, node.dtype) == (INT8, INT16):
        return ir.Mul((op.zero_point, 0), op.out)(x, ir.scalar(1, x))
    return None


@_without_table_memory.rule(ir.Table)
def unfuse_table(node: Node[ir.Table], uses: Uses) -> Node | None:
    """Vela fuses a table into a transpose, and then loads it past the end of the NPU's RAM."""
    (x,) = node.inputs
    return node.op(ir.Copy()(x)) if ir.past_reshape(x).match(ir.Transpose) else None


@_with_short_multipliers.rule(ir.Rescale)
def keep_long_multiplier(node: Node[ir.Rescale], uses: Uses) -> Node | None:
    """Vela fuses a rescale into an unscaled convolution of int16, and keeps only the low 15 bits
    of its multiplier. The copy is chained to the convolution, and takes the rescale instead."""

    def truncates(x: Node) -> bool:
        return isinstance(x.op, ir.Conv) and x.inputs[0].dtype is INT16 and x.op.out.is_unit

    return None if node.op.out.is_unit else _with_copies(node, truncates)


@_with_every_result_scaled.rule(ir.Rescale)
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
