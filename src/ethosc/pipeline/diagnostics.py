"""The errors and warnings of a compile: what went wrong, where, by how much, and what to try."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from ethosc.errors import CompileError, CompileWarning
from ethosc.pipeline.regions import Plan
from ethosc.quantize.statistics import Statistics
from ethosc.report import Report
from ethosc.report.data import OutputError
from ethosc.report.wording import size
from ethosc.tune import Goal

# Below this, the error is a third of the signal or more.
LOST_DB = 10.0
LOST_AGREEMENT = 0.5


def require_budget(plan: Plan, goal: Goal) -> None:
    for region in plan.regions:
        compiled = region.compiled
        if not goal.fits(compiled.sram):
            peak = max(compiled.profile.steps, key=lambda step: step.sram, default=None)
            lines = [
                f"the model needs at least {size(compiled.sram)} of SRAM ({compiled.sram} bytes); "
                f"the budget is {size(goal.sram_budget or 0)}"
            ]
            if peak and (node := peak.node):
                live = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in (*node.inputs, node))
                lines += [f"  peak at  {node.origin}", f"  live     {live}"]
            lines.append("  help     raise the budget, or make that layer's tensors smaller")
            raise CompileError("\n".join(lines))


def calibration_warnings(calibration: Statistics, *, has_data: bool) -> Iterator[str]:
    if not has_data:
        yield (
            "No calibration data was given, so ranges come from one example or random input. "
            "Real inputs will be clipped: pass --calibration (calibration= in Python)."
        )
    elif calibration.count == 1:
        yield "Calibration had one sample, so other inputs may be clipped. Give a few dozen."
    model = calibration.structure.model
    read = (x for x in calibration.ranges.items() if model.users[x[0]] or x[0] in model.results)
    constant = [x for x, seen in read if seen.is_constant and x.numel() * calibration.count > 1]
    if constant:
        value = calibration.ranges[constant[0]].high
        more = f" So were {len(constant) - 1} later tensors." if len(constant) > 1 else ""
        yield (
            f"{constant[0].origin} was constant in calibration ({value:g}), so its range is a "
            f"guess.{more} Calibrate with data in which it varies."
        )


def signal_warnings(errors: Sequence[OutputError]) -> Iterator[str]:
    for error in errors:
        if error.sqnr_db is None:
            if (agreement := error.agreement or 0) < LOST_AGREEMENT:
                yield f"Only {agreement:.0%} of {error.name} is right. Try --precision int16."
        elif error.sqnr_db < LOST_DB:
            yield (
                f"{error.name} has lost its signal: {error.sqnr_db:.1f} dB. "
                "Try --min-sqnr 25, or --precision int16."
            )
        else:
            yield from (
                f"{error.name}, {part.name}, has lost its signal: {part.sqnr_db:.1f} dB, "
                f"though the whole output has {error.sqnr_db:.1f} dB. One range must hold all "
                "the parts. Return them as separate outputs, or try --min-sqnr 25."
                for part in error.parts
                if part.sqnr_db < LOST_DB
            )


def warn(report: Report) -> None:
    """In Python, nobody is made to read the report."""
    fallbacks = (f"{x.place} runs on the CPU: {x.reason}" for x in report.fallbacks)
    for message in (*fallbacks, *report.warnings):
        warnings.warn(message, CompileWarning, stacklevel=3)
