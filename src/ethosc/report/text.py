"""Reports as plain text. Names from the model cannot act on the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ethosc.messages import short_name
from ethosc.metrics import OutputError, is_poor
from ethosc.report import wording
from ethosc.report.data import Blame, CompileFigures, ValidationFigures
from ethosc.report.plain import columns, plain
from ethosc.report.wording import counted, decibels, percent, size
from ethosc.target.runtimes import Runtime

BLAMED_IN_SUMMARY = 3
BLAMED_IN_VALIDATION = 5


def report_text(report: CompileFigures) -> str:
    """The short summary of a compile."""
    lines = [f"Compiled for {wording.system(report.system)}", *columns(list(_figures(report)))]
    if report.fallbacks:
        lines += ["", "On the CPU"]
        for fallback in report.fallbacks:
            lines += [f"  {fallback.place}", f"    {fallback.reason}"]
    if report.errors:
        rows = [row for error in report.errors for row in _brief(error)]
        lines += ["", f"Error against {report.reference}", *columns(rows)]
    if is_poor(report.errors) and not report.meets_metric:
        lines += _blame(report.blame[:BLAMED_IN_SUMMARY])
    return _joined(lines + _remarks(report.warnings, report.notes))


def validation_text(validation: ValidationFigures) -> str:
    lines = [
        f"Ran {counted(validation.samples, 'sample')} on {validation.ran}",
        *columns(wording.error_table(validation.errors)),
        *([f"The metric is {wording.metric(validation.metric)}"] if validation.metric else []),
        *_blame(validation.blame[:BLAMED_IN_VALIDATION]),
    ]
    return _joined(lines + _remarks((), validation.notes))


def _figures(report: CompileFigures) -> Iterator[list[str]]:
    yield ["runs", wording.placement(report)]
    if report.delegates:
        scope = ", for the NPU's part only" if report.fallbacks else ""
        if report.system.board and report.system.generic_timing:
            scope += ", with generic memory timing"
        time = f"{report.cycles:,} cycles, {wording.duration(report.seconds)}"
        yield ["time", f"an estimated {time}{scope}"]
        if report.corrected_cycles:
            yield ["corrected", wording.corrected(report.corrected_cycles, report.cycles)]
        arena = f", the arena of {Runtime(report.runtime).described}" if report.runtime else ""
        sram = wording.sram(report.sram_bytes, report.sram_limit_bytes)
        if report.scratch_bytes and report.sram_bytes == report.fast_scratch_bytes:
            # The SRAM is only a cache, and the activations lie elsewhere.
            yield ["SRAM", sram]
            yield ["other RAM", size(report.arena_bytes or report.scratch_bytes) + arena]
        else:
            yield ["SRAM", sram + arena]
        yield ["flash", size(report.flash_bytes)]
        yield ["check", wording.check(report.check, report.delegates)]
    if report.exact is not None:
        yield ["values", wording.exactness(report.exact)]
    if report.weight_trade and report.weight_trade.bits:
        yield ["weights", wording.weight_trade(report.weight_trade)]
    if report.spending:
        yield ["precision", wording.spending(report.spending, report.cycles)]
    if report.promotion:
        yield ["min SQNR", wording.promotion(report.promotion)]
    if report.metric:
        yield ["metric", wording.metric(report.metric)]


def _brief(error: OutputError) -> Iterator[list[str]]:
    name = short_name(error.name)
    if not error.is_measured:
        yield [name, wording.UNMEASURED]
    elif error.sqnr_db is None:
        yield [name, f"{percent(error.agreement)} of values agree"]
    else:
        figure = wording.DORMANT if error.is_dormant else f"{decibels(error.sqnr_db)} SQNR"
        yield [name, f"{figure}, largest error {error.max_error:.3g}"]
        yield from ([f"  {part}", text] for part, text in wording.part_rows(error).items())


def _blame(blamed: Sequence[Blame]) -> list[str]:
    rows = []
    for blame in blamed:
        rows += [[percent(blame.share), str(blame.place)], ["", blame.advice]]
    return ["", "Layers that lose most, by estimated share", *columns(rows)] if rows else []


def _remarks(warnings: Sequence[str], notes: Sequence[str]) -> list[str]:
    lines = [*(f"warning: {text}" for text in warnings), *(f"note: {text}" for text in notes)]
    return ["", *lines] if lines else []


def _joined(lines: list[str]) -> str:
    return "\n".join(map(plain, lines))
