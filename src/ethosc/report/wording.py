"""Figures and judgements that the text and the page must word alike."""

from __future__ import annotations

from collections.abc import Sequence

from ethosc.messages import short_name
from ethosc.metrics import MAX_DB, POOR_DB, OutputError, details, sqnrs
from ethosc.report.data import (
    CompileFigures,
    MetricFigure,
    Promotion,
    Spending,
    SystemSummary,
    WeightTrade,
)

DORMANT, UNMEASURED = "stayed near zero", "not measured"


def size(count: int) -> str:
    return f"{count / 1024:,.1f} KiB" if count >= 1024 else counted(count, "byte")


def exact_size(count: int) -> str:
    return counted(count, "byte") + (f" ({size(count)})" if count >= 1024 else "")


def corrected(cycles: int, estimate: int) -> str:
    return f"{cycles:,} cycles, {cycles / max(estimate, 1) - 1:+.0%} if no kernels overlap"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def percent(share: float | None) -> str:
    """Only none shows as 0%, and only all as 100%."""
    if share is None:
        return "-"
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def decibels(figure: float | None) -> str:
    if figure is None:
        return "-"
    return f"{figure:.1f} dB" if figure < MAX_DB else f">={MAX_DB:.0f} dB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def system(of: SystemSummary) -> str:
    board = f" on {of.board}" if of.board else ""
    return f"{of.chip}{board} at {of.clock_hz / 1e6:,g} MHz ({of.system_config}, {of.memory_mode})"


def placement(report: CompileFigures) -> str:
    if report.fully_delegated:
        return "wholly on the NPU, in 1 delegate"
    if not report.delegates:
        return "wholly on the CPU"
    on_cpu = counted(len(report.fallbacks), "operator")
    return f"on the NPU in {counted(report.delegates, 'delegate')}, with {on_cpu} on the CPU"


def sram(needed: int, limit: int | None) -> str:
    if limit is None:
        return size(needed)
    if needed > limit:
        return f"{size(needed)}, which is {size(needed - limit)} over the limit of {size(limit)}"
    return f"{size(needed)} of {size(limit)} ({percent(needed / limit)})"


def exactness(is_exact: bool) -> str:
    if is_exact:
        return "exact: the same bytes as TFLite's reference kernels"
    return "not exact: an operator may be a level from TFLite's reference kernel, and that adds up"


def check(what_ran: str | None, delegates: int) -> str:
    if what_ran:
        return f"bit-exact: {what_ran}"
    return "skipped" if delegates else "nothing to check"


def weight_trade(trade: WeightTrade) -> str:
    loss, limit = max(trade.loss_db, 0), trade.allowance_db
    why = (
        f" of the {limit:g} dB that --weight-loss allows"
        if limit
        else ", which was the best use of the cycles"
    )
    layers = counted(len(trade.bits), "flash-bound layer")
    return f"{layers} rounded more coarsely, for {loss:.2f} dB{why}"


def promotion(of: Promotion) -> str:
    return f"reached {decibels(of.reached_db)}, for a goal of {of.min_sqnr_db:g} dB"


def metric(of: MetricFigure) -> str:
    goal = "" if of.min_metric is None else f", for a goal of {of.min_metric:g}"
    return f"{of.mean:.4g} on average{goal}"


def spending(of: Spending, cycles: int) -> str:
    done = [f"{counted(len(of.places), 'layer')} in int16"] if of.places else []
    done += [f"{counted(len(of.split), 'layer')} with weights in two parts"] if of.split else []
    change = cycles / max(of.int8_cycles, 1) - 1
    return (
        f"{' and '.join(done)}, for {abs(change):.1%} {'more' if change >= 0 else 'fewer'} cycles "
        f"than int8, whose scratch needs {size(of.int8_sram_bytes)}"
    )


def poor_aspects(error: OutputError) -> dict[str, float]:
    """Those that the output's own SQNR and its parts' do not show."""
    return {name: figure for name, figure in details(error).items() if figure < POOR_DB}


def part_rows(error: OutputError) -> dict[str, str]:
    """What is shown under an output: its parts, and anything else that is poor."""
    parts = {x.name: DORMANT if x.is_dormant else decibels(x.sqnr_db) for x in error.parts}
    return parts | {name: decibels(figure) for name, figure in poor_aspects(error).items()}


def lowest_sqnr(errors: Sequence[OutputError]) -> float | None:
    """Over the outputs and their parts."""
    floats = (error for error in errors if error.sqnr_db is not None)
    return min((figure for error in floats for figure in sqnrs(error).values()), default=None)


def lowest_agreement(errors: Sequence[OutputError]) -> float | None:
    """Of integers and masks only: on a few samples, one tie moves top-1 agreement far."""
    shares = (error.agreement for error in errors if error.sqnr_db is None)
    return min((share for share in shares if share is not None), default=None)


def error_table(errors: Sequence[OutputError]) -> list[list[str]]:
    """A heading, then a row for each output and part, without the columns that apply to none."""
    heading = ["output", "SQNR", "cosine", "largest error", "clipped", "agreement"]
    heading += ["accuracy", "float accuracy"]
    rows = []
    for error in errors:
        shares = error.clipped, error.agreement, error.accuracy, error.reference_accuracy
        cosine = "-" if error.cosine is None else f"{error.cosine:.5f}"
        figures = [decibels(error.sqnr_db), cosine, f"{error.max_error:.3g}", *map(percent, shares)]
        blanks = [""] * (len(heading) - 2)
        rows.append(
            [short_name(error.name), *(figures if error.is_measured else [UNMEASURED, *blanks])]
        )
        rows += [[f"  {name}", figure, *blanks] for name, figure in part_rows(error).items()]
    used = [at for at in range(len(heading)) if any(row[at] not in ("", "-") for row in rows)]
    return [[row[at] for at in used] for row in (heading, *rows)] if rows else []
