"""What several workarounds share."""

from __future__ import annotations

import math
from collections.abc import Callable

from ethosc import ir
from ethosc.ir import Node, Shape
from ethosc.transform.rewrite import rewired
from ethosc.transform.shapes import four_axes

FUSED = (ir.Reshape, ir.Rescale, ir.Clamp, ir.Table)
"""Vela may make these part of the operation before or after them."""

_THIN = 8


def may_share_shape(a: Shape, b: Shape) -> bool:
    """Whether two ops may end up in one shape. Vela itself reshapes an elementwise op that has a
    batch axis or few channels."""
    fluid = any(math.prod(shape[:-3]) > 1 or four_axes(shape)[-1] < _THIN for shape in (a, b))
    return four_axes(a) == four_axes(b) or (fluid and math.prod(a) == math.prod(b))


def reading(node: Node, replacement: Callable[[Node], Node]) -> Node | None:
    """`node`, reading the replacement of each operand. None if that changes nothing."""
    result = rewired(node, {x: replacement(x) for x in node.inputs})
    return None if result is node else result


def with_copies(node: Node, needs_copy: Callable[[Node], object]) -> Node | None:
    """`node`, reading a copy of each operand whose producer needs that."""

    def safe(x: Node) -> Node:
        source = ir.past_reshape(x)
        return ir.reshape(ir.Copy()(source), *x.shape) if needs_copy(source) else x

    return reading(node, safe)
