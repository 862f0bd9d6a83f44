"""Gathers a compile's figures into its report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ethosc import ir
from ethosc.backend.profile import Step
from ethosc.formats import tflite_reader
from ethosc.formats.metadata import Metadata
from ethosc.formats.payload import Payload
from ethosc.formats.tflite_graphs import Graphs
from ethosc.formats.tflite_schema import OPERATOR_NAME
from ethosc.graph.model import Model
from ethosc.pipeline import firmware
from ethosc.pipeline.baseline import CONVERSIONS, Baseline
from ethosc.pipeline.findings import Findings, place
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import Plan
from ethosc.pipeline.shipping import Shipment
from ethosc.pipeline.verify import SIMULATOR
from ethosc.report import Report, data
from ethosc.report.wording import size
from ethosc.target.runtimes import Runtime

# A layer is bound by flash if it spends this share of its cycles waiting for its constants.
FLASH_BOUND = 0.5
# Advice is given about layers that take at least this share of the cycles or the SRAM.
WORTH_MENTIONING = 0.1


def report(
    shipment: Shipment, options: Options, findings: Findings, notes: Sequence[str]
) -> Report:
    plan, original, target = shipment.plan, shipment.files.original, options.target
    work = _velas_work(shipment.stand_in) if shipment.stand_in else _own_work(shipment)
    memory = shipment.stand_in.memory if shipment.stand_in else shipment.memory
    steps, delegates = [step for step in work.steps if step.cycles], shipment.files.program.regions
    payloads = [payload for payload, _ in work.calls]
    limit = options.goal.sram_budget or target.sram_size
    warnings = [
        *findings.warnings,
        *firmware.warnings(target, delegates, memory.arena, bool(plan.fallbacks), bool(original)),
    ]
    notes = [*notes, *findings.notes, *firmware.notes(target, delegates)]
    if original and memory.runtime is Runtime.TFLITE_MICRO:
        graphs = shipment.stand_in.graphs if shipment.stand_in else Graphs(shipment.files.tflite)
        warnings += firmware.tflite_warnings(target, graphs)
        notes += firmware.tflite_notes(graphs)
    if shipment.stand_in:
        notes.append(_stand_in_note(shipment))
    if limit and memory.sram > limit:
        warnings.append(
            f"The model needs {size(memory.sram)} of SRAM, and the board has {size(limit)}. "
            "Try --optimise size."
        )
    constants = {x.weights for x in payloads}
    advice = (
        *_flash_advice(steps, work.cycles),
        *_channel_advice(plan, target.limits.brick, memory.sram),
    )
    return Report(
        system=data.SystemSummary(
            target.name, target.system_config, target.memory_mode, target.clock_hz, target.board,
            target.generic_timing,
        ),
        delegates=len(work.calls),
        fully_delegated=len(work.calls) == 1 and not work.on_cpu,
        fallbacks=work.on_cpu,
        cycles=work.cycles,
        corrected_cycles=work.corrected_cycles,
        seconds=work.cycles / target.clock_hz,
        sram_bytes=memory.sram,
        sram_limit_bytes=limit,
        arena_bytes=memory.arena,
        runtime=memory.runtime and str(memory.runtime),
        scratch_bytes=max((x.scratch_size for x in payloads), default=0),
        fast_scratch_bytes=max((x.fast_scratch_size or 0 for x in payloads), default=0),
        flash_bytes=sum(len(x.commands) for x in payloads) + sum(map(len, constants)),
        check=SIMULATOR if (options.verify or shipment.stand_in) and work.calls else None,
        exact=True if shipment.stand_in else original.exact if original else None,
        inputs=tuple(port for _, each in work.calls for port in each.inputs),
        outputs=tuple(port for _, each in work.calls for port in each.outputs),
        samples=findings.samples,
        reference=findings.reference,
        errors=findings.errors,
        blame=findings.blame,
        layers=_layers(steps, plan.model),
        timeline=tuple(data.Moment(_place_of(step), step.cycles, step.sram) for step in steps),
        weight_trade=findings.weight_trade,
        promotion=findings.promotion,
        warnings=tuple(warnings),
        notes=tuple(notes),
        advice=advice,
        spending=findings.spending,
        metric=findings.metric,
    )  # fmt: skip


class _Work(NamedTuple):
    """What the file that ships has the NPU and the CPU do."""

    calls: Sequence[tuple[Payload, Metadata]]
    steps: Sequence[Step]
    cycles: int
    corrected_cycles: int
    on_cpu: tuple[data.Fallback, ...]


def _own_work(shipment: Shipment) -> _Work:
    plan, (cycles, corrected) = shipment.plan, shipment.copy_cycles
    steps = [step for region in plan.regions for step in region.compiled.profile.steps]
    return _Work(
        [(x.payload, x.metadata) for x in shipment.files.program.regions],
        [*steps, Step(None, "MemoryCopy", 0, 0, 0, (), cycles, corrected)],
        *shipment.cycles,
        tuple(data.Fallback(place(origin), why) for origin, why in plan.fallbacks.items()),
    )


def _velas_work(baseline: Baseline) -> _Work:
    file, main = baseline.file, baseline.graphs.main
    calls = tflite_reader.read(file.content).npu_calls
    on_cpu = tuple(
        data.Fallback(
            data.Place(x.name, main.tensors[x.outputs[0]].name if x.outputs else "", ""),
            "Vela leaves it there",
        )
        for x in main.operators
        if x.name != OPERATOR_NAME and x.name not in CONVERSIONS
    )
    described = [(call.payload, call.metadata) for call in calls if call.metadata]
    return _Work(described, file.steps, file.cycles, file.corrected_cycles, on_cpu)


def _stand_in_note(shipment: Shipment) -> str:
    own, placement = shipment.memory, "partly" if shipment.plan.fallbacks else "wholly"
    return (
        f"The .tflite is Vela's own, since {' and '.join(shipment.advantages)}. A .pte or a driver "
        f"header holds ethosc's program instead, which runs {placement} on the NPU in an estimated "
        f"{shipment.cycles[0]:,} cycles. As a .tflite, that needs an arena of {size(own.arena)}."
    )


def _place_of(step: Step) -> data.Place:
    return place(step.node.origin if step.node else None)


def _layers(steps: Sequence[Step], model: Model) -> tuple[data.LayerCost, ...]:
    groups: dict[data.Place, list[Step]] = {}
    for step in steps:
        groups.setdefault(_place_of(step), []).append(step)
    shapes: dict[data.Place, tuple[ir.Shape | None, ir.Shape | None]] = {}
    for call in (x for x in model.calls if x.inputs and x.dtype):
        where = place(call.origin)
        shapes[where] = shapes.get(where, (call.inputs[0].shape,))[0], call.shape
    return tuple(
        data.LayerCost(
            where,
            cycles := sum(step.cycles for step in group),
            sum(step.macs for step in group),
            max(step.sram for step in group),
            sum(step.weight_bytes for step in group),
            sum(step.waiting_cycles for step in group) >= FLASH_BOUND * cycles,
            *shapes.get(where, (None, None)),
        )
        for where, group in groups.items()
    )


def _flash_advice(steps: Sequence[Step], cycles: int) -> Iterator[str]:
    """Weights that are in SRAM, or that reach it in time, are not waited for."""
    waits = Counter[data.Place]()
    for step in steps:
        waits[_place_of(step)] += step.waiting_cycles if step.weight_bytes else 0
    if waits.total() > WORTH_MENTIONING * cycles:
        ((worst, wait),) = waits.most_common(1)
        weights = sum(step.weight_bytes for step in steps if _place_of(step) == worst)
        yield (
            f"{waits.total() / cycles:.0%} of the cycles wait for weights from flash. The longest "
            f"wait is in {worst}: {wait:,} cycles for {size(weights)}. Fewer weights, a larger "
            "--weight-loss, or weights in SRAM (--memory-mode Sram_Only) would help."
        )


def _channel_advice(plan: Plan, brick: int, sram: int) -> Iterator[str]:
    """A channel or two past a multiple of 16 costs as much as 16 more."""
    worst: tuple[float, ir.Node] | None = None
    for region in plan.regions:
        for node in region.region.graph.nodes:
            channels = node.shape[3] if node.match(ir.Conv) else 0
            if channels > brick and 0 < channels % brick <= brick // 4:
                waste = node.size // channels * (-channels % brick) * node.dtype.bits / 8
                worst = max(worst or (waste, node), (waste, node), key=lambda pair: pair[0])
    if worst and worst[0] >= WORTH_MENTIONING * sram:
        node, channels = worst[1], worst[1].shape[3]
        fewer, more = channels - channels % brick, channels + -channels % brick
        each = node.size // channels * node.dtype.bits // 8
        yield (
            f"{place(node.origin)} has {channels} channels, and the NPU works {brick} at a time. "
            f"Stored whole, its result takes up to {size(each * more)}; with {fewer} channels it "
            f"would take {size(each * fewer)}."
        )
