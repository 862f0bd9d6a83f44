"""Turns a plan into plain data, so that the graphs and the float weights can be freed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ethosc.export.delegate import Delegate
from ethosc.formats.metadata import Metadata, Port, StateTie
from ethosc.formats.payload import Payload
from ethosc.graph.expand.quantized import quant_arguments
from ethosc.graph.model import INPUT, Call, Model, map_leaves
from ethosc.graph.saturation import ranges_of
from ethosc.graph.signature import Signature
from ethosc.pipeline.feeding import described
from ethosc.pipeline.regions import CompiledRegion, Plan
from ethosc.program import BoundaryTensor, Partition
from ethosc.target import Target


def package(
    plan: Plan,
    target: Target,
    test_inputs: Sequence[Sequence[np.ndarray]],
    first: Sequence[torch.Tensor] | None,
) -> Partition[Delegate]:
    """Packages the plan. Only the calls that run on the CPU keep their ops and arguments.

    `first` is the first calibration sample, which holds the state that firmware should start from.
    """
    new: dict[Call, Call] = {}

    def kept(leaf: Any) -> Any:
        if isinstance(leaf, Call) and leaf not in new:
            described = leaf.shape, leaf.dtype, leaf.name, leaf.scope
            new[leaf] = Call(INPUT, (), {}, *described, unsigned=leaf.unsigned)
        return new[leaf] if isinstance(leaf, Call) else leaf

    steps: list[Call | Delegate] = []
    tests = iter(test_inputs)
    for step in plan.steps:
        if isinstance(step, Call):
            args, kwargs = map_leaves(kept, (step.args, step.kwargs))
            new[step] = replace(step, args=args, kwargs=kwargs, group=None)
            steps.append(new[step])
            continue
        inputs, outputs = (
            tuple(replace(x, call=kept(x.call)) for x in side)
            for side in (step.inputs, step.outputs)
        )
        compiled, metadata = step.compiled, _metadata(plan, step, target, first)
        steps.append(
            Delegate(
                inputs, outputs, _payload(step), metadata, compiled.tosa,
                compiled.schedule.flags, next(tests), _listings(step),
            )
        )  # fmt: skip
    model = Model(*map_leaves(kept, (plan.model.inputs, plan.model.outputs)))
    reasons = {new[call]: reason for call, reason in plan.reasons.items() if call in new}
    return Partition(tuple(steps), model, plan.signature, reasons)


def _payload(region: CompiledRegion) -> Payload:
    """The region's payload with int64 outputs restored. Vela sees each int64 as two int32 words."""
    payload = region.compiled.payload
    outputs = (
        replace(slot, shape=x.call.shape, element_size=8) if x.is_int64 else slot
        for x, slot in zip(region.outputs, payload.outputs, strict=True)
    )
    return replace(payload, outputs=tuple(outputs))


def _metadata(
    plan: Plan, region: CompiledRegion, target: Target, first: Sequence[torch.Tensor] | None
) -> Metadata:
    signature = plan.signature
    unnamed = list(zip(plan.model.outputs, signature.outputs, strict=True))

    def output(boundary: BoundaryTensor) -> Port:
        for index, (call, spec) in enumerate(unnamed):
            if call is boundary.call:
                del unnamed[index]
                return replace(_port(boundary), name=spec.name)
        return _port(boundary)

    return Metadata(
        target.name,
        target.system_config,
        target.memory_mode,
        region.compiled.payload.fast_scratch_size or 0,
        tuple(map(_port, region.inputs)),
        tuple(map(output, region.outputs)),
        state=_ties(signature, _starts(plan, region, first) if first else {}),
        **described(signature),
        ranges=tuple((name, *ends) for name, ends in ranges_of(plan.model, signature).items()),
    )


def _starts(plan: Plan, region: CompiledRegion, first: Sequence[torch.Tensor]) -> dict[int, bytes]:
    """The quantized initial value of each nonzero state that the caller holds, by input index."""
    boundaries, found = {x.call: x for x in region.inputs}, {}
    for tie in plan.signature.state:
        boundary, value = boundaries.get(plan.model.inputs[tie.input]), first[tie.input]
        if boundary and tie.initial is None and value.any():
            stored = value.double().permute(boundary.order).numpy()
            found[tie.input] = boundary.quant.quantize(stored).tobytes()
    return found


def _ties(signature: Signature, starts: Mapping[int, bytes]) -> tuple[StateTie, ...]:
    initial = dict(zip(signature.own_state, signature.stored_initial_state, strict=True))
    return tuple(
        StateTie(
            signature.inputs[tie.input].name,
            signature.outputs[tie.output].name,
            initial[tie].flatten().view(torch.uint8).numpy().tobytes() if tie in initial else None,
            starts.get(tie.input),
        )
        for tie in signature.state
    )


def _port(boundary: BoundaryTensor) -> Port:
    call, quant = boundary.call, boundary.quant
    name = call.name or ".".join(filter(None, (call.origin.module, call.origin.op)))
    dtype = "uint8" if boundary.dtype is torch.uint8 else quant.dtype.name
    dtype = "int64" if boundary.is_int64 else dtype
    scale = quant.scale if call.is_float else None
    return Port(name, call.shape, dtype, boundary.order, scale, quant_arguments(quant)[1])


def _listings(region: CompiledRegion) -> dict[str, str]:
    rows = (
        f"{step.operator}\t{step.cycles}\t{step.sram}\t{step.node.origin if step.node else ''}"
        for step in region.compiled.profile.steps
    )
    return {
        "lowered.ir": str(region.region.graph),
        "legal.ir": str(region.compiled.graph),
        "vela-profile.tsv": "\n".join(["operator\tcycles\tsram\torigin", *rows]),
    }
