"""The three questions to ask before flashing: is it delegated, does it fit, is it accurate?"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ethosc.metrics import POOR_AGREEMENT, POOR_DB, is_poor
from ethosc.report import wording
from ethosc.report.data import CompileFigures
from ethosc.report.wording import counted, size


@dataclass(frozen=True)
class Verdict:
    question: str
    answer: Literal["Yes", "Partly", "No", "Unknown"]
    evidence: str


def verdicts(report: CompileFigures) -> tuple[Verdict, ...]:
    return _delegated(report), _fits(report), _accurate(report)


def _delegated(report: CompileFigures) -> Verdict:
    evidence = f"Runs {wording.placement(report)}."
    if report.fully_delegated:
        return Verdict("Delegated?", "Yes", evidence)
    return Verdict("Delegated?", "Partly" if report.delegates else "No", evidence)


def _fits(report: CompileFigures) -> Verdict:
    needed, limit = report.sram_bytes, report.sram_limit_bytes
    evidence = f"SRAM: {wording.sram(needed, limit)}. Flash: {size(report.flash_bytes)}."
    if limit is None:
        return Verdict("Fits?", "Unknown", f"{evidence} Set a limit with --board or --sram-budget.")
    if needed > limit:
        return Verdict("Fits?", "No", evidence)
    if report.fallbacks and not report.runtime:
        return Verdict("Fits?", "Unknown", f"{evidence} The CPU's part needs memory too.")
    return Verdict("Fits?", "Yes", evidence)


def _accurate(report: CompileFigures) -> Verdict:
    if report.exact:
        return Verdict("Accurate?", "Yes", f"The values are {wording.exactness(True)}.")
    sqnr, share = wording.lowest_sqnr(report.errors), wording.lowest_agreement(report.errors)
    facts = [] if sqnr is None else [f"Lowest SQNR: {wording.decibels(sqnr)}."]
    facts += [] if share is None else [f"Lowest agreement: {wording.percent(share)}."]
    unseen = [x.name for x in report.errors if not x.is_measured or x.is_dormant]
    facts += [f"Not measured: {', '.join(unseen)}."] if facts and unseen else []
    if not facts:
        return Verdict("Accurate?", "Unknown", "No output was measured.")
    for error in report.errors:
        poor = wording.poor_aspects(error)
        facts += [
            f"{error.name}, {x}: {wording.decibels(poor[x])}."
            for x in sorted(poor, key=poor.__getitem__)[:1]
        ]
    evidence = " ".join(facts)
    if report.metric:
        evidence += f" The metric is {wording.metric(report.metric)}."
    if is_poor(report.errors) and not report.meets_metric:
        bar = f"{POOR_DB:g} dB SQNR or {POOR_AGREEMENT:.0%} agreement"
        return Verdict("Accurate?", "No", f"{evidence} Less than {bar} counts as poor.")
    if unseen:
        return Verdict("Accurate?", "Unknown", evidence)
    if report.samples < 2:
        data = counted(report.samples, "calibration sample")
        return Verdict("Accurate?", "Unknown", f"{evidence} With {data}, that says little.")
    return Verdict("Accurate?", "Yes", f"{evidence} Confirm on unseen data with ethosc validate.")
