"""What the page is drawn from: its verdicts, breakdowns and timeline."""

import pytest
import torch
from torch import nn

import ethosc
from ethosc import metrics
from ethosc.report import breakdown, data, timeline
from ethosc.report.html import render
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


@pytest.mark.parametrize("count", [1, 10, 11, 2000])
def test_every_layer_is_listed_once(make_report, count):
    layers = make_report(count).layers
    rows = breakdown.cycles_by_module(layers, 128)
    assert len(rows) <= breakdown.MAX_ROWS
    assert sorted(row.amount for row in leaves(rows)) == sorted(x.cycles for x in layers)


def test_totals_by_operator_and_source_line_do_not_repeat_the_layers(make_report):
    layers = make_report(100).layers
    total = sum(x.cycles for x in layers)
    assert breakdown.cycles_by_operator(layers, 128) == (
        breakdown.Row("conv2d", total, "100 layers · MAC use 50.0%"),
    )
    lines = list(leaves(breakdown.cycles_by_source(layers, 128)))
    assert (len(lines), sum(row.amount for row in lines)) == (37, total)
    assert breakdown.cycles_by_source(layers[:5], 128) == ()


def test_the_page_gives_a_layers_shapes_and_mac_use():
    model, samples = nn.Conv2d(16, 32, 3), list(torch.randn(8, 1, 16, 10, 12))
    report = ethosc.compile(model, samples, precision="int8").report
    (layer,) = (x for x in report.layers if x.place.op == "conv2d")
    assert (layer.input_shape, layer.output_shape) == ((1, 16, 10, 12), (1, 32, 8, 10))
    shapes = "1x16x10x12 \N{RIGHTWARDS ARROW} 1x32x8x10".replace("x", "\N{MULTIPLICATION SIGN}")
    assert f"{shapes} · MAC use {layer.macs / layer.cycles / 128:.1%}" in render(report)


def test_modules_roll_up_and_wrappers_are_skipped():
    places = [("add", "", 1), ("conv", "a.b.c", 20), ("mul", "a.b", 300), ("conv", "ab", 4000)]
    layers = [data.LayerCost(data.Place(op, path, ""), n, 0, 0, 0, False) for op, path, n in places]
    rows = breakdown.cycles_by_module(layers, 128)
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
