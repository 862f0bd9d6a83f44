"""Ranks a node's forms by compiling each one alone. Equal layers are measured once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields, replace

import numpy as np

from ethosc import ir
from ethosc.backend.vela import Vela
from ethosc.errors import VelaError
from ethosc.ir import Node
from ethosc.transform.legalize import NoForm, legalize
from ethosc.tune.goal import Goal

CostKey = tuple[str, Hashable, Hashable]
"""The kind of op, its settings, and its inputs' types."""


def cost_key(node: Node) -> CostKey:
    """What a node's cost depends on: not its weights' values, nor its scales."""

    def describe(name: str, value: object) -> Hashable:
        if isinstance(value, np.ndarray):
            pattern = {"indices": value, "matrix": value != 0}.get(name)
            return value.shape, None if pattern is None else pattern.tobytes()
        if isinstance(value, ir.Requant):
            return value.dtype, value.is_unit
        if name in ("offset", "value"):
            return bool(value)
        return None if name.startswith(("zero_point", "gains")) else value

    op = tuple(describe(field.name, getattr(node.op, field.name)) for field in fields(node.op))
    return type(node.op).__name__, op, tuple((x.shape, x.dtype) for x in node.inputs)


class FormRanking:
    def __init__(self, vela: Vela, max_trials: int) -> None:
        self.vela, self.trials_left = vela, max_trials
        self.costs: dict[CostKey, dict[str, tuple[float, int]]] = {}
        """For each key, the cycles and SRAM of the forms that compile."""

    def choose(self, node: Node, names: list[str]) -> str:
        key = cost_key(node)
        if key not in self.costs:
            # While a node is measured, an equal one inside its own forms gets the first guess.
            self.costs[key] = {}
            self.costs[key] = self._measure(node, names)
        costs = {name: cost for name, cost in self.costs[key].items() if name in names}
        return Goal().best(list(costs), costs.__getitem__) if costs else names[0]

    def _measure(self, node: Node, names: list[str]) -> dict[str, tuple[float, int]]:
        fresh = {x: ir.Input(x.shape, x.dtype)() for x in node.inputs if not x.match(ir.Const)}
        alone = replace(node, inputs=tuple(fresh.get(x, x) for x in node.inputs))
        graph, costs = ir.Graph(tuple(fresh.values()), (alone,)), {}
        for name in names if self.trials_left > 0 else ():
            self.trials_left -= 1

            def choose(inner: Node, inner_names: list[str], name: str = name) -> str:
                is_measured = inner is alone and name in inner_names
                return name if is_measured else self.choose(inner, inner_names)

            try:
                legal = legalize(graph, self.vela.target.limits, choose)
                compiled = self.vela.compile(legal.graph)
            except (NoForm, VelaError):
                continue
            costs[name] = compiled.mean_cycles, compiled.sram
        return costs
