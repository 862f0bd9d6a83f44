"""Replaces every node with one of its forms, until only native nodes are left."""

from __future__ import annotations

from collections.abc import Callable

from ethosc import ir
from ethosc.errors import CompileError
from ethosc.ir import Node
from ethosc.target import Limits
from ethosc.transform.forms import NATIVE, offered
from ethosc.transform.rewrite import rewired

MAX_DEPTH = 24
Choose = Callable[[Node, list[str]], str]
"""Picks one of the names of a node's forms."""


class NoForm(CompileError):
    """No way is known to run a node on the chip."""


def first_form(node: Node, names: list[str]) -> str:
    return names[0]


def select_forms(graph: ir.Graph, limits: Limits, choose: Choose) -> ir.Graph:
    return ir.Graph(graph.inputs, _Selector(limits, choose).subgraph(graph.outputs, frozenset(), 0))


class _Selector:
    def __init__(self, limits: Limits, choose: Choose) -> None:
        self.limits, self.choose = limits, choose
        self.legal: set[Node] = set()

    def subgraph(
        self, outputs: tuple[Node, ...], settled: frozenset[type], depth: int
    ) -> tuple[Node, ...]:
        new: dict[Node, Node] = {}
        for node in ir.postorder(outputs, lambda x: () if x in self.legal else x.inputs):
            new[node] = (
                node if node in self.legal else self.node(rewired(node, new), settled, depth)
            )
        return tuple(new[node] for node in outputs)

    def node(self, node: Node, settled: frozenset[type], depth: int) -> Node:
        """`settled` holds the ops that were already native when a faster form replaced them.

        Their native descendants stay as they are, or two such forms could take turns for ever.
        """
        forms, kind = offered(node, self.limits), type(node.op)
        names = [NATIVE] if NATIVE in forms and kind in settled else list(forms)
        if not names or depth > MAX_DEPTH:
            sources = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in node.inputs)
            raise NoForm(f"the NPU cannot do this {kind.__name__} of {sources}")
        name = self.choose(node, names) if len(names) > 1 else names[0]
        result = forms[name]().attribute(node.origin)
        if result is node:
            self.legal.add(node)
            return node
        ir.require((result.shape, result.dtype) == (node.shape, node.dtype), f"{name} is mistyped")
        return self.subgraph(
            (result,), settled | {kind} if NATIVE in forms else settled, depth + 1
        )[0]
