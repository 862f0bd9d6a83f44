"""Runs a set of rules over a graph until none applies."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import TypeVar

from ethosc.ir import Graph, InvalidGraph, Node, Op, Reshape, require, reshape

Uses = Callable[[Node], int]
Rule = TypeVar("Rule", bound=Callable[..., Node | None])
MAX_PASSES = 64


def rewired(node: Node, new: Mapping[Node, Node]) -> Node:
    """`node`, reading the replacements of its inputs."""
    inputs = tuple(new.get(x, x) for x in node.inputs)
    return node if inputs == node.inputs else replace(node, inputs=inputs)


def mapped(
    graph: Graph, replacement: Callable[[Node], Node], only: Container[Node] | None = None
) -> Graph:
    """Replaces every node once, or only some, from the inputs on."""
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        new[old] = rewired(old, new)
        # The rules look past only one reshape.
        if old.match(Reshape) and new[old].inputs[0].match(Reshape):
            new[old] = reshape(new[old].inputs[0], *old.shape).attribute(old.origin)
        if only is None or old in only:
            new[old] = replacement(new[old]).attribute(old.origin)
    return Graph(graph.inputs, tuple(new[node] for node in graph.outputs))


class Rules:
    """A rule takes a node and a count of any node's users, and returns a replacement or None.

    The rules of one set must be correct in any order. Equal nodes are merged along the way.
    """

    def __init__(self, *inherited: Rules) -> None:
        self._inherited = inherited
        self._own: list[tuple[tuple[type[Op], ...], Callable[..., Node | None]]] = []
        self._for_kind: Callable[..., list[Callable[..., Node | None]]]
        self._for_kind = functools.cache(self._find)

    def rule(self, *kinds: type[Op]) -> Callable[[Rule], Rule]:
        def register(function: Rule) -> Rule:
            self._own.append((kinds, function))
            return function

        return register

    def _find(self, kind: type[Op]) -> list[Callable[..., Node | None]]:
        inherited = (rule for rules in self._inherited for rule in rules._find(kind))
        return [*inherited, *(rule for kinds, rule in self._own if issubclass(kind, kinds))]

    def __call__(self, graph: Graph) -> Graph:
        for _ in range(MAX_PASSES):
            result = self._once(graph)
            if result.outputs == graph.outputs:
                return graph
            graph = result
        raise InvalidGraph("the rules undo one another")

    def _once(self, graph: Graph) -> Graph:
        new: dict[Node, Node] = {}
        known: dict[tuple[Op, tuple[Node, ...]], Node] = {}
        users: Counter[Node] = Counter()
        for old in graph.nodes:
            node = self._apply(rewired(old, new), lambda x: users[x] or 1)
            new[old] = node = known.setdefault((node.op, node.inputs), node)
            users[node] += graph.uses[old]
        return Graph(graph.inputs, tuple(new[node] for node in graph.outputs))

    def _apply(self, node: Node, uses: Uses) -> Node:
        for rule in self._for_kind(type(node.op)):
            if (result := rule(node, uses)) is not None:
                same = (result.shape, result.dtype) == (node.shape, node.dtype)
                require(same, f"{rule.__name__} changed a type")
                return result.attribute(node.origin)
        return node
