"""Takes regions through layout, tuning and Vela. What Vela rejects goes back to the CPU."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ethosc import ir
from ethosc.backend.vela import Compiled
from ethosc.errors import CompileError, VelaError
from ethosc.graph.model import Call
from ethosc.graph.signature import Signature
from ethosc.graph.storage import Storage
from ethosc.lower.partition import Region, partition
from ethosc.program import BoundaryTensor, Partition
from ethosc.transform.channels import pick_by_weights, prune_channels
from ethosc.transform.layout import lay_out
from ethosc.transform.legalize import NoForm
from ethosc.transform.simplify import absorb
from ethosc.tune import Trial, Tuner


@dataclass(frozen=True, eq=False)
class CompiledRegion:
    region: Region
    trial: Trial

    @property
    def compiled(self) -> Compiled:
        return self.trial.compiled

    @cached_property
    def inputs(self) -> list[BoundaryTensor]:
        return [self.region.inputs[index] for index in self.trial.kept]

    @property
    def outputs(self) -> tuple[BoundaryTensor, ...]:
        return self.region.outputs

    def evaluate(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """What the NPU must compute, from the graph as it was before any rewrite."""
        given, graph = dict(zip(self.trial.kept, inputs, strict=True)), self.region.graph
        feed = [given.get(i, np.zeros(node.shape)) for i, node in enumerate(graph.inputs)]
        return graph.evaluate(feed)


Plan = Partition[CompiledRegion]


def prepared(graph: ir.Graph) -> ir.Graph:
    """Everything before the choice of forms."""
    laid_out = absorb(lay_out(absorb(graph).verify()).verify())
    return absorb(pick_by_weights(prune_channels(laid_out))).verify()


def compile_regions(
    storage: Storage, signature: Signature, tuner: Tuner, parts: Partition[Region]
) -> Plan:
    """`parts` is the partition with nothing refused."""
    while True:
        outcome = _compile(parts, tuner)
        if isinstance(outcome, tuple):
            required = storage.required_by(signature)
            held = [required.get(parts.model.inputs[tie.input]) for tie in signature.own_state]
            return Partition(
                outcome, parts.model, parts.signature.with_stored_state(held), parts.reasons
            )
        limits, refused = tuner.vela.target.limits, {**parts.reasons, **outcome}
        parts = partition(storage, signature, limits, refused, smallest=tuner.goal.smallest)


def _compile(
    parts: Partition[Region], tuner: Tuner
) -> tuple[Call | CompiledRegion, ...] | dict[Call, str]:
    """The compiled steps, or the call that stood in their way with the reason."""
    steps: list[Call | CompiledRegion] = []
    for step in parts.steps:
        if isinstance(step, Call):
            steps.append(step)
            continue
        graph = prepared(step.graph)
        try:
            steps.append(CompiledRegion(step, tuner.tune(graph)))
        except (NoForm, VelaError) as error:
            return {_culprit(step, graph, tuner, error): str(error)}
    return tuple(steps)


def _culprit(region: Region, graph: ir.Graph, tuner: Tuner, error: CompileError) -> Call:
    """Vela names no node, so the graph is cut short until it compiles."""
    nodes = [node for node in graph.nodes if node.inputs]

    def fails(count: int) -> bool:
        read = {x for node in nodes[:count] for x in node.inputs}
        ends = tuple(node for node in nodes[:count] if node not in read)
        try:
            tuner.untuned(ir.Graph(graph.inputs, ends))
        except (NoForm, VelaError):
            return True
        return False

    last = bisect.bisect_left(range(1, len(nodes) + 1), True, key=fails)
    if last < len(nodes) and (call := region.call_of(nodes[last])):
        return call
    if last < len(nodes) or not nodes:
        return region.outputs[0].call
    raise error
