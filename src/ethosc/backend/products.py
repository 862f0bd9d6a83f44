"""Applies run-time weights to each compile, so that the tuner weighs products as they ship."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ethosc import ir
from ethosc.backend.profile import Profile
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Compiled, Vela
from ethosc.target import Target

PRODUCT, PATCHED_PRODUCT = "MatMul", "MatMul with run-time weights"
"""The operators of a profile's steps."""


class RuntimeWeightsVela(Vela):
    """For the U55 and U65."""

    def __init__(self, target: Target) -> None:
        # This loads Vela's older compiler, which takes time that other compiles should not pay.
        from ethosc.stream.runtime_weights import Patcher

        super().__init__(target)
        self._patcher = Patcher(target)

    def compile(
        self,
        graph: ir.Graph,
        schedule: Schedule | None = None,
        *,
        profile: bool = False,
        data: bytes | None = None,
    ) -> Compiled:
        if not any(node.match(ir.MatMul) for node in graph.nodes):
            return super().compile(graph, schedule, profile=profile, data=data)
        compiled = super().compile(graph, schedule, profile=True, data=data)
        steps = list(compiled.profile.steps)
        products = [index for index, step in enumerate(steps) if step.operator == PRODUCT]
        change, replaced = self._patcher.patch(
            compiled.payload, [steps[x].commands for x in products]
        )
        for index in itertools.compress(products, replaced):
            steps[index] = replace(steps[index], operator=PATCHED_PRODUCT)
        compiled = replace(compiled, profile=Profile(tuple(steps)))
        return compiled.with_stream(change, self.target) if change else compiled


def vela_for(target: Target) -> Vela:
    patches = target.runtime_weights and target.family != "u85"
    return RuntimeWeightsVela(target) if patches else Vela(target)


def describe(target: Target, compiled: Sequence[Compiled]) -> str:
    """What the option did, for the report."""
    if target.family == "u85":
        return "Run-time weights change nothing on the U85, which has a matrix product of its own."
    operators = [step.operator for each in compiled for step in each.profile.steps]
    if not (count := operators.count(PATCHED_PRODUCT)):
        return (
            "Run-time weights changed nothing: the model has no product of two computed int8 "
            "tensors that they make faster."
        )
    return (
        f"Experimental: {count} matrix product{'s use' if count > 1 else ' uses'} weights that the "
        "NPU writes as it runs. No chip or FVP has run such a program, and a fault could hang the "
        "NPU. Run the self-test on the board first."
    )
