"""A compile's report as one web page, with no scripts and nothing to fetch."""

from __future__ import annotations

from markupsafe import Markup

from ethosc.report import breakdown, history, timeline, wording
from ethosc.report.data import CompileFigures
from ethosc.report.plain import plain
from ethosc.report.verdict import verdicts
from ethosc.target import CHIPS

# A limit further above the peak than this would flatten the chart.
_HIGHEST_LIMIT = 2.0


def render(report: CompileFigures) -> str:
    # Most compiles write no page, and importing Jinja would be a part of their time.
    import jinja2

    macs = CHIPS[report.system.chip].macs
    columns = timeline.columns(report.timeline)
    peak = max(columns, key=lambda column: column.tallest.sram_bytes, default=None)
    top = peak.tallest.sram_bytes if peak else 0
    limit = report.sram_limit_bytes
    drawn_limit = limit if limit and limit <= _HIGHEST_LIMIT * top else None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ethosc.report"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        report=report,
        say=wording,
        verdicts=verdicts(report),
        by_module=breakdown.cycles_by_module(report.layers, macs),
        by_operator=breakdown.cycles_by_operator(report.layers, macs),
        by_source=breakdown.cycles_by_source(report.layers, macs),
        flash=breakdown.flash_by_layer(report),
        blame=breakdown.error_by_layer(report),
        history=history.charts(report.errors),
        columns=columns,
        peak=peak,
        drawn_limit=drawn_limit,
        ceiling=max(top, drawn_limit or 0, 1),
    )


def _visible(value: object) -> object:
    """Escaping leaves control characters, such as those that reverse the text around them."""
    return value if isinstance(value, Markup) else plain(str(value))
