"""What the page is drawn from: its verdicts, breakdowns and timeline."""

import pytest

from ethosc import metrics
from ethosc.report import breakdown, data, timeline
from ethosc.report.verdict import verdicts

FALLBACK = data.Fallback(data.Place("sort", "", ""), "it has no lowering")


def leaves(rows):
    for row in rows:
        if row.children:
            assert row.amount == sum(child.amount for child in row.children)
        yield from leaves(row.children) if row.children else [row]


@pytest.mark.parametrize(
    ("changes", "answers"),
    [
        ({}, "Yes Yes Yes"),
        ({"sram_limit_bytes": None}, "Yes Unknown Yes"),
        ({"sram_limit_bytes": 100}, "Yes No Yes"),
        ({"samples": 0}, "Yes Yes Unknown"),
        ({"errors": ()}, "Yes Yes Unknown"),
        ({"errors": (metrics.OutputError("y", 8.0, 0.9, 1.0, 0.0, None),)}, "Yes Yes No"),
        ({"errors": (metrics.OutputError("y", None, None, 1.0, None, 0.99),)}, "Yes Yes Yes"),
        ({"fully_delegated": False, "fallbacks": (FALLBACK,)}, "Partly Unknown Yes"),
        ({"fully_delegated": False, "fallbacks": (FALLBACK,), "delegates": 0}, "No Unknown Yes"),
    ],
)
def test_verdicts(make_report, changes, answers):
    assert [verdict.answer for verdict in verdicts(make_report(**changes))] == answers.split()


@pytest.mark.parametrize("split", [breakdown.cycles_by_module, breakdown.cycles_by_source])
@pytest.mark.parametrize("count", [1, 10, 11, 2000])
def test_every_layer_is_counted_once(make_report, split, count):
    layers = make_report(count).layers
    rows = split(layers)
    assert len(rows) <= breakdown.MAX_ROWS
    assert sorted(row.amount for row in leaves(rows)) == sorted(x.cycles for x in layers)


def test_modules_roll_up_and_wrappers_are_skipped():
    places = [("add", "", 1), ("conv", "a.b.c", 20), ("mul", "a.b", 300), ("conv", "ab", 4000)]
    layers = [data.LayerCost(data.Place(op, path, ""), n, 0, 0, 0, False) for op, path, n in places]
    rows = breakdown.cycles_by_module(layers)
    assert [(row.label, row.amount) for row in rows] == [("ab", 4000), ("a.b", 320), ("add", 1)]
    assert [row.label for row in rows[1].children] == ["mul", "a.b.c"]


def test_flash_adds_up(make_report):
    report = make_report(40)
    assert sum(row.amount for row in leaves(breakdown.flash_by_layer(report))) == report.flash_bytes


def test_a_long_timeline_is_thinned_and_keeps_a_brief_peak(make_report):
    moments = list(make_report(2000).timeline)
    peak = moments[777] = data.Moment(data.Place("cat", "neck", ""), 1, 10**6)
    columns = timeline.columns(moments)
    assert len(columns) < 500
    assert peak in [column.tallest for column in columns]
    assert sum(column.count for column in columns) == 2000
    assert columns[-1].start + columns[-1].width == pytest.approx(1)
