"""The errors and warnings of a compile: what went wrong, where, by how much, and what to try."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from ethosc.errors import CompileError, CompileWarning
from ethosc.metrics import LOST_DB, POOR_DB, OutputError, aspects
from ethosc.pipeline.memory import Memory
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import Plan
from ethosc.quantize.samples import WILD_FACTOR, WILD_SHARE, CalibrationSet
from ethosc.quantize.statistics import Statistics
from ethosc.report import Report
from ethosc.report.data import Blame
from ethosc.report.wording import counted, size

# With fewer samples, one in eight new ones passes the ends of any range.
MIN_CALIBRATION = 8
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


def calibration_warnings(statistics: Statistics | None, data: CalibrationSet) -> Iterator[str]:
    if statistics is None:
        return
    if not data.count:
        yield (
            "No calibration data was given, so ranges come from one example or random input. "
            "Real inputs will be clipped: pass --calibration (calibration= in Python)."
        )
    elif data.count < MIN_CALIBRATION:
        amount = "one sample" if data.count == 1 else f"only {data.count} samples"
        yield f"Calibration had {amount}, so other inputs may be clipped. Give a few dozen."
    if data.wild:
        named = ", ".join(map(str, data.wild[:MAX_NAMED])) + ", ..." * (len(data.wild) > MAX_NAMED)
        yield (
            f"{counted(len(data.wild), 'calibration sample')} (number {named}, from 0) went over "
            f"{WILD_FACTOR} times as far as any other, and set no range. Such inputs get "
            f"clipped. If they are real, let them be more than {WILD_SHARE:.0%} of the data."
        )
    model, histograms = statistics.structure.model, statistics.histograms
    read = (x for x in histograms.items() if model.users[x[0]] or x[0] in model.results)
    constant = [x for x, seen in read if seen.is_constant and x.numel() * statistics.count > 1]
    constant = [x for x in constant if not all(y.cpu_reason for y in (x, *model.users[x]))]
    if constant:
        value = histograms[constant[0]].high
        more = f" So were {len(constant) - 1} later tensors." if len(constant) > 1 else ""
        yield (
            f"{constant[0].origin} was constant in calibration ({value:g}), so its range is a "
            f"guess.{more} Calibrate with data in which it varies."
        )


def signal_warnings(
    errors: Sequence[OutputError], count: int, blame: Sequence[Blame]
) -> Iterator[str]:
    """For errors over `count` samples."""
    remedy = _remedy(blame[0]) if blame else ""
    for error in errors:
        poor = {name: figure for name, figure in aspects(error).items() if figure < POOR_DB}
        if poor and error.sqnr_db is None:
            yield f"Only {error.agreement:.0%} of {error.name} is right.{remedy}"
        elif poor:
            parts = [part.name for part in error.parts if part.name in poor]
            for name in [""] if "" in poor else parts or [min(poor, key=poor.__getitem__)]:
                subject = f"{error.name}, {name}," if name else error.name
                verdict = "has lost its signal" if poor[name] < LOST_DB else "is poor"
                whole = f", though the whole output has {error.sqnr_db:.1f} dB" if name else ""
                apart = " One range must hold all the parts: return them apart." * (name in parts)
                yield f"{subject} {verdict}: {poor[name]:.1f} dB{whole}.{apart}{remedy}"
        elif error.lowest_sqnr_db is not None and error.lowest_sqnr_db < LOST_DB:
            yield f"On one sample, {error.name} has only {error.lowest_sqnr_db:.1f} dB.{remedy}"
        elif _hangs_on_one_sample(error, count):
            yield (
                f"One of {count} samples supplies {error.largest_share:.0%} of {error.name}'s "
                f"signal, and with it {error.sqnr_db:.1f} dB. The median sample has "
                f"{error.median_sqnr_db:.1f} dB."
            )


def _remedy(worst: Blame) -> str:
    amount = "Most" if worst.share > 0.5 else f"The largest share, {worst.share:.0%},"
    return f" {amount} is lost at {worst.place}; {worst.advice}."


def _hangs_on_one_sample(error: OutputError, count: int) -> bool:
    """The others together would measure 3 dB less."""
    return (
        count >= MIN_CALIBRATION
        and None not in (error.largest_share, error.median_sqnr_db)
        and (error.largest_share or 0) > 0.5
        and (error.sqnr_db or 0) - (error.median_sqnr_db or 0) > 6
    )


def warn(report: Report, stacklevel: int = 2) -> None:
    """In Python, nobody is made to read the report. `stacklevel` counts from the caller."""
    for message in report.all_warnings:
        warnings.warn(message, CompileWarning, stacklevel=stacklevel + 1)
