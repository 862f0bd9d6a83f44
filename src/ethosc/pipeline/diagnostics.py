"""The errors and warnings of a compile: what went wrong, where, by how much, and what to try."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from ethosc.errors import CompileError, CompileWarning
from ethosc.graph.saturation import Saturation
from ethosc.metrics import DORMANT, LOST_DB, POOR_DB, VARIATION, OutputError, details, sqnrs
from ethosc.pipeline.memory import Memory
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import Plan
from ethosc.quantize.calibration.samples import MIN_SAMPLES, OUTLIER_FACTOR, CalibrationSet
from ethosc.quantize.calibration.statistics import Statistics
from ethosc.quantize.outputs import unknown_calls
from ethosc.report import Report
from ethosc.report.data import Blame
from ethosc.report.wording import counted, duration, size

MAX_NAMED = 5


def require_on_npu(plan: Plan, options: Options) -> None:
    if options.require_npu and plan.fallbacks:
        lines = [f"\n  {origin}: {reason}" for origin, reason in plan.fallbacks.items()]
        raise CompileError(
            "the whole model must be on the NPU, but these are not:" + "".join(lines)
        )


def require_fits(plan: Plan, memory: Memory, options: Options) -> None:
    if options.goal.fits(memory.sram):
        return
    lines = [
        f"the model needs at least {size(memory.sram)} of SRAM ({memory.sram} bytes); "
        f"the budget is {size(options.goal.sram_budget or 0)}"
    ]
    compiled = [region.compiled for region in plan.regions]
    if (rest := memory.sram - max((x.sram for x in compiled), default=0)) > 0:
        runtime = memory.runtime.described if memory.runtime else "the runtime"
        lines.append(f"  of that  {size(rest)} is for inputs, outputs, state and {runtime} itself")
    steps = (step for each in compiled for step in each.profile.steps)
    peak = max(steps, key=lambda step: step.sram, default=None)
    if peak and (node := peak.node):
        live = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in (*node.inputs, node))
        lines += [f"  peak at  {node.origin}", f"  live     {live}"]
    lines.append("  help     raise the budget, or make that layer's tensors smaller")
    specs = *plan.signature.arguments, *plan.signature.results
    if memory.runtime and any(spec.is_float and not spec.integer for spec in specs):
        lines.append("           --io int8 stores inputs and outputs in a quarter of the room")
    raise CompileError("\n".join(lines))


def require_time(report: Report, options: Options) -> None:
    if (budget := options.quant.time_budget) is not None and report.seconds > budget:
        raise CompileError(
            f"the time budget of {duration(budget)} cannot be met: the fastest file that was found "
            f"takes an estimated {duration(report.seconds)}"
        )


def calibration_warnings(
    statistics: Statistics | None, data: CalibrationSet, *, is_stream: bool
) -> Iterator[str]:
    if statistics is None:
        return
    if not data.count:
        yield (
            "No calibration data was given, so ranges come from one example or random input. "
            "Real inputs will be clipped: pass --calibration (calibration= in Python)."
        )
    elif data.count < MIN_SAMPLES:
        amount = "one sample" if data.count == 1 else f"only {data.count} samples"
        yield f"Calibration had {amount}, so other inputs may be clipped. Give a few dozen."
    if data.outliers.dropped:
        yield (
            f"{_outliers(data.outliers.dropped)}, with what looks like a marker or a fault. They "
            "set no range, so such values get clipped. If they are real, give the input a range "
            "with --ranges."
        )
    if data.outliers.kept:
        yield (
            f"{_outliers(data.outliers.kept)}. The ranges hold them, which costs the other samples "
            "precision. If they are faults, remove them, or saturate the input with --ranges."
        )
    elif not is_stream:
        inputs = (x for x in statistics.structure.model.inputs if x.group is None)
        for call in (x for x in inputs if x in statistics.histograms):
            if statistics.histograms[call].has_rare_peaks(2):
                yield (
                    f"Only a few calibration samples reach half of the range of {call.name}. "
                    "Others like them may go further, and be clipped. Give more such samples, or "
                    "give the input a range with --ranges."
                )
    yield from _constant_tensors(statistics)


def _outliers(positions: Sequence[int]) -> str:
    named = ", ".join(map(str, positions[:MAX_NAMED])) + ", ..." * (len(positions) > MAX_NAMED)
    return (
        f"{counted(len(positions), 'calibration sample')} (number {named}, from 0) went over "
        f"{OUTLIER_FACTOR} times as far as the rest"
    )


def _constant_tensors(statistics: Statistics) -> Iterator[str]:
    model, histograms = statistics.structure.model, statistics.histograms
    read = (x for x in histograms.items() if model.users[x[0]] or x[0] in model.results)
    constant = [x for x, seen in read if seen.is_constant and x.numel() * statistics.count > 1]
    ranged = unknown_calls(model) | {x for x in constant if isinstance(x.group, Saturation)}
    constant = [x for x in constant if x not in ranged]
    constant = [x for x in constant if not all(y.cpu_reason for y in (x, *model.users[x]))]
    if constant:
        value = histograms[constant[0]].high
        more = f" So were {len(constant) - 1} later tensors." if len(constant) > 1 else ""
        yield (
            f"{constant[0].origin} was constant in calibration ({value:g}), so its range is a "
            f"guess.{more} Calibrate with data in which it varies."
        )


def unsettled_warning(name: str, data: CalibrationSet) -> str:
    return (
        f"The state {name} keeps growing when the data is played again and again. Its range holds "
        f"only what {counted(data.count, 'call')} reach, and it saturates beyond that. Reset it "
        "in time, calibrate on a longer stream, or give it a range with --ranges."
    )


def blind_spots(errors: Sequence[OutputError]) -> Iterator[str]:
    """The outputs whose figures do not say how well the model will work."""
    for error in errors:
        if not error.is_measured:
            yield (
                f"The error of {error.name} was not measured, since it depends on an operator "
                "that cannot be run here. Compare it with the original on the board."
            )
        elif error.is_dormant:
            yield (
                f"{error.name} is a probability that stayed under {DORMANT:g} on the samples that "
                "were judged. Its range reaches 1, but the events that it detects were not "
                "measured, and earlier layers may clip them. Add some to the calibration data."
            )


def signal_warnings(
    errors: Sequence[OutputError], count: int, blame: Sequence[Blame], *, can_choose: bool = False
) -> Iterator[str]:
    """For errors over `count` samples. `can_choose` says that the options of `compile` apply."""
    remedy = _remedy(blame[0]) if blame else ""
    for error in errors:
        poor = {name: x for name, x in (sqnrs(error) | details(error)).items() if x < error.bar_db}
        if poor and error.sqnr_db is None:
            yield f"Only {error.agreement:.0%} of {error.name} is right.{remedy}"
        elif poor:
            parts = [part.name for part in error.parts if part.name in poor]
            for name in [""] if "" in poor else parts or [min(poor, key=poor.__getitem__)]:
                advice = _advice(error, name, poor[name]) if can_choose else ""
                yield f"{_complaint(error, name, poor[name])}{remedy}{advice}"
        elif error.lowest_sqnr_db is not None and error.lowest_sqnr_db < LOST_DB:
            yield f"On one sample, {error.name} has only {error.lowest_sqnr_db:.1f} dB.{remedy}"
        elif _hangs_on_one_sample(error, count):
            yield (
                f"One of {count} samples supplies {error.largest_share:.0%} of {error.name}'s "
                f"signal, and with it {error.sqnr_db:.1f} dB. The median sample has "
                f"{error.median_sqnr_db:.1f} dB."
            )


def _complaint(error: OutputError, name: str, figure: float) -> str:
    if name.endswith(VARIATION):
        subject = ", ".join(filter(None, (error.name, name.removesuffix(VARIATION).strip())))
        return (
            f"{subject}: the error is large next to its variation between samples ({figure:.1f} "
            f"dB), though the whole output has {error.sqnr_db:.1f} dB."
        )
    subject = f"{error.name}, {name}," if name else error.name
    verdict = "has lost its signal" if figure < LOST_DB else "is poor"
    whole = f", though the whole output has {error.sqnr_db:.1f} dB" if name else ""
    return f"{subject} {verdict}: {figure:.1f} dB{whole}."


def _advice(error: OutputError, name: str, figure: float) -> str:
    if error.positive_db is not None and error.positive_db < POOR_DB:
        return (
            f" If only the values near zero matter, as of logits, pass --ranges {error.name}=-8,8."
        )
    if name.startswith("part ") and figure < (error.sqnr_db or 0) - LOST_DB:
        return " Pass --split-outputs (split_outputs=True) to give each part its own scale."
    return ""


def _remedy(worst: Blame) -> str:
    amount = "Most" if worst.share > 0.5 else f"The largest share, {worst.share:.0%},"
    return f" {amount} is lost at {worst.place}; {worst.advice}."


def _hangs_on_one_sample(error: OutputError, count: int) -> bool:
    """The others together would measure 3 dB less."""
    return (
        count >= MIN_SAMPLES
        and None not in (error.largest_share, error.median_sqnr_db)
        and (error.largest_share or 0) > 0.5
        and (error.sqnr_db or 0) - (error.median_sqnr_db or 0) > 6
    )


def warn(report: Report, stacklevel: int = 2) -> None:
    """In Python, nobody is made to read the report. `stacklevel` counts from the caller."""
    for message in report.all_warnings:
        warnings.warn(message, CompileWarning, stacklevel=stacklevel + 1)
