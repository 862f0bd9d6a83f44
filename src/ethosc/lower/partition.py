"""Splits a model into as few NPU regions as its CPU ops allow, and lowers each region."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ethosc import ir
from ethosc.graph.model import INPUT, Call
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import Signature
from ethosc.graph.storage import Storage
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait
from ethosc.lower.arithmetic import convert
from ethosc.lower.driver import Lowering
from ethosc.lower.fallback import Reasons, Refused, falling_back
from ethosc.lower.unsigned import as_unsigned, flip_edges
from ethosc.lower.value import Unsupported, Value
from ethosc.program import BoundaryTensor, Partition
from ethosc.target import Limits
from ethosc.transform.approximate import approximate


@dataclass(frozen=True, eq=False)
class Region:
    graph: ir.Graph
    inputs: tuple[BoundaryTensor, ...]
    outputs: tuple[BoundaryTensor, ...]
    calls: Sequence[Call]
    """By the key of the origin that each call's nodes carry."""
    values: Mapping[Call, Value]
    """Of the calls whose results are stored."""

    def call_of(self, node: ir.Node) -> Call | None:
        """The call that a node of this graph, or of any rewrite of it, was lowered from."""
        return (
            None if node.origin is None or node.origin.key is None else self.calls[node.origin.key]
        )

    def evaluate(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.graph.evaluate(inputs)


def partition(
    storage: Storage,
    signature: Signature,
    limits: Limits,
    refused: Reasons,
    *,
    smallest: bool,
) -> Partition[Region]:
    """`refused` holds the calls that are already known not to run on the NPU.

    With `smallest`, the least SRAM comes before the fewest cycles.
    """
    structure, required = storage.structure, storage.required_by(signature)
    model, stated = structure.model, {**storage.stated, **required}
    unsigned = {call for call, spec in model.edges(signature) if spec.unsigned}
    unsigned |= {call for call in model.calls if call.unsigned}

    def attempt(reasons: Reasons) -> Partition[Region]:
        stages, quants, more = _stages(structure, reasons), dict(stated), dict[Call, str]()
        steps: list[Call | Region] = []
        stored: dict[Call, QParams] = {}
        for stage in range(max(number for number, _ in stages.values()) + 1):
            steps += [c for c in model.calls if stages[c] == (stage, False) and c.op != INPUT]
            if calls := [call for call in model.calls if stages[call] == (stage, True)]:
                lowering = Lowering(
                    replace(storage, stated=quants), limits, model.orders(signature)
                )
                if region := _lower(lowering, calls, required, more, smallest):
                    quants |= {x.call: x.quant for x in region.outputs}
                    steps.append(region := _with_unsigned(region, unsigned))
                    stored |= {x.call: x.quant for x in (*region.inputs, *region.outputs)}
        if more:
            raise Refused(more)
        described = replace(storage, stated=stated).described(signature, stored)
        return Partition(tuple(steps), model, described, reasons)

    return falling_back(attempt, refused)


def _as_int64(x: ir.Node, call: Call) -> ir.Node:
    words = ir.reshape(x, -1, 1)
    if call.has(Trait.COUNTS):
        # A position is never negative, so its second word is zero.
        factors = ir.Const(np.array([[1, 0]], np.int32))()
        return ir.Mul((0, 0), ir.Requant.unit(ir.INT32))(words, factors)
    sign = ir.Minimum()(ir.Maximum()(words, ir.scalar(-1, words)), ir.scalar(0, words))
    return ir.concat([words, sign], 1)


def _with_unsigned(region: Region, edges: set[Call]) -> Region:
    inputs, outputs = as_unsigned(region.inputs, edges), as_unsigned(region.outputs, edges)
    graph = flip_edges(region.graph, inputs, outputs)
    return replace(region, graph=graph, inputs=inputs, outputs=outputs)


def _stages(structure: Structure, reasons: Reasons) -> dict[Call, tuple[int, bool]]:
    """Each call's earliest stage, and whether it is on the NPU. In a stage, the CPU goes first."""
    model = structure.model
    on_cpu = {*reasons, *model.inputs}
    if reasons:
        on_cpu |= structure.moved_on_cpu(reasons.keys()) | structure.preparing(reasons.keys())
    stages: dict[Call, tuple[int, bool]] = {}
    for call in model.calls:
        on_npu = call not in on_cpu
        earliest = (stages[x][0] + (stages[x][1] and not on_npu) for x in call.inputs)
        stages[call] = max(earliest, default=0), on_npu
    return stages


def _lower(
    lowering: Lowering,
    calls: list[Call],
    required: Mapping[Call, QParams],
    reasons: dict[Call, str],
    smallest: bool,
) -> Region | None:
    """None if any call turns out to be unsupported, after adding each such call to `reasons`."""
    model, known, inside = lowering.storage.structure.model, len(reasons), set(calls)
    for call in calls:
        try:
            lowering.lower(call)
        except Unsupported as error:
            reasons[call] = str(error)
    if len(reasons) > known:
        return None
    leaving = [call for call in model.results if call in inside]
    leaving += [
        c for c in calls if c not in model.results and not inside.issuperset(model.users[c])
    ]
    outputs, nodes = [], []
    for call in leaving:
        try:
            value = lowering.value(call)
            value = convert(value, required.get(call, value.quant))
        except Unsupported as error:
            reasons[call] = str(error)
            return None
        order = lowering.orders.get(call, tuple(range(call.ndim)))
        outputs.append(BoundaryTensor(call, value.quant, order, call.stays_int64))
        node = ir.transpose(value.node, *order)
        node = _as_int64(node, call) if call.stays_int64 else node
        nodes.append(node.attribute(value.node.origin))
    position = {call: index for index, call in enumerate(model.calls)}
    entering = sorted(lowering.inputs, key=position.__getitem__)
    inputs = tuple(BoundaryTensor(c, lowering.inputs[c].quant, lowering.order(c)) for c in entering)
    graph = ir.Graph(tuple(lowering.inputs[call].node for call in entering), tuple(nodes))
    values = {call: lowering.value(call) for call in calls if lowering.has(call)}
    if lowering.storage.is_calibrated:
        watched = [x.node for x in values.values()]
        graph, inner = approximate(graph, watched, lowering.limits, smallest=smallest)
        values = {
            call: replace(values[call], node=x) for call, x in zip(values, inner, strict=True)
        }
    return Region(graph.verify(), inputs, tuple(outputs), lowering.calls, values)
