"""Gathers a compile's figures into its report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ethosc import ir
from ethosc.backend.profile import Step
from ethosc.export.artifact import Delegate
from ethosc.pipeline import firmware
from ethosc.pipeline.findings import Findings, place
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import Plan
from ethosc.pipeline.verify import SIMULATOR
from ethosc.report import Report, data
from ethosc.report.wording import size

# A layer is bound by flash if it spends this share of its cycles waiting for its constants.
FLASH_BOUND = 0.5
# Advice is given about layers that take at least this share of the cycles or the SRAM.
WORTH_MENTIONING = 0.1


def report(
    plan: Plan,
    delegates: Sequence[Delegate],
    options: Options,
    findings: Findings,
    notes: Sequence[str],
    from_tflite: bool,
) -> Report:
    target, compiled = options.target, [region.compiled for region in plan.regions]
    steps = [step for each in compiled for step in each.profile.steps if step.cycles]
    cycles, sram = sum(x.cycles for x in compiled), max((x.sram for x in compiled), default=0)
    layers = _layers(steps)
    on_cpu = tuple(data.Fallback(place(origin), why) for origin, why in plan.fallbacks.items())
    limit = options.goal.sram_budget or target.sram_size
    warnings = [
        *findings.warnings,
        *firmware.warnings(target, delegates, bool(on_cpu), from_tflite),
    ]
    if limit and sram > limit:
        warnings.append(
            f"The model needs {size(sram)} of SRAM, and the board has {size(limit)}. "
            "Try --optimise size."
        )
    advice = *_flash_advice(steps, cycles), *_channel_advice(plan, target.limits.brick, sram)
    return Report(
        system=data.SystemSummary(
            target.name, target.system_config, target.memory_mode, target.clock_hz, target.board,
            target.generic_timing,
        ),
        delegates=len(compiled),
        fully_delegated=len(compiled) == 1 and not on_cpu,
        fallbacks=on_cpu,
        cycles=cycles,
        corrected_cycles=sum(x.corrected_cycles for x in compiled),
        seconds=cycles / target.clock_hz,
        sram_bytes=sram,
        sram_limit_bytes=limit,
        scratch_bytes=max((x.payload.scratch_size for x in compiled), default=0),
        fast_scratch_bytes=max((x.payload.fast_scratch_size or 0 for x in compiled), default=0),
        flash_bytes=sum(len(x.payload.commands) + len(x.payload.weights) for x in compiled),
        check=SIMULATOR if options.verify and compiled else None,
        inputs=tuple(port for each in delegates for port in each.metadata.inputs),
        outputs=tuple(port for each in delegates for port in each.metadata.outputs),
        samples=findings.samples,
        reference=findings.reference,
        errors=findings.errors,
        blame=findings.blame,
        layers=layers,
        timeline=tuple(data.Moment(_place_of(step), step.cycles, step.sram) for step in steps),
        weight_trade=findings.weight_trade,
        promotion=findings.promotion,
        warnings=tuple(warnings),
        notes=(*notes, *findings.notes, *firmware.notes(target, delegates)),
        advice=advice,
        spending=findings.spending,
    )  # fmt: skip


def _place_of(step: Step) -> data.Place:
    return place(step.node.origin if step.node else None)


def _layers(steps: Sequence[Step]) -> tuple[data.LayerCost, ...]:
    groups: dict[data.Place, list[Step]] = {}
    for step in steps:
        groups.setdefault(_place_of(step), []).append(step)
    return tuple(
        data.LayerCost(
            where,
            cycles := sum(step.cycles for step in group),
            sum(step.macs for step in group),
            max(step.sram for step in group),
            sum(step.weight_bytes for step in group),
            sum(step.waiting_cycles for step in group) >= FLASH_BOUND * cycles,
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
