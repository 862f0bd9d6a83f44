"""What several workarounds share: changing what a node reads."""

from __future__ import annotations

from collections.abc import Callable

from ethosc import ir
from ethosc.ir import Node
from ethosc.transform.rewrite import rewired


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
