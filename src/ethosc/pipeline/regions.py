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
from ethosc.lower.fallback import Reasons, Refused, falling_back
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
    limits, required = tuner.vela.target.limits, storage.required_by(signature)

    def attempt(reasons: Reasons) -> Plan:
        split = parts
        if reasons != parts.reasons:
            split = partition(storage, signature, limits, reasons, smallest=tuner.goal.smallest)
        steps = tuple(x if isinstance(x, Call) else _compiled(x, tuner) for x in split.steps)
        held = [required.get(split.model.inputs[tie.input]) for tie in signature.own_state]
        return Partition(steps, split.model, split.signature.with_stored_state(held), split.reasons)

    return falling_back(attempt, parts.reasons)


def _compiled(region: Region, tuner: Tuner) -> CompiledRegion:
    graph = prepared(region.graph)
    try:
        return CompiledRegion(region, tuner.tune(graph))
    except (NoForm, VelaError) as error:
        raise Refused({_culprit(region, graph, tuner, error): str(error)}) from error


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
