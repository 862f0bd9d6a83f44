import re

import pytest
import torch
from torch import nn
from witness import built, check, samples_for

import ethosc
from ethosc import ir
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela
from ethosc.pipeline.regions import prepared
from ethosc.target import resolve
from ethosc.tune import Goal, Tuner

SAMPLES = samples_for((1, 3, 48, 48))


def body():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(32, 8, 3, 2), nn.AdaptiveAvgPool2d(1))


def test_the_default_takes_the_least_sram_within_one_percent_of_the_fewest_cycles():
    options = [(1000, 90), (1009, 60), (1011, 10)]
    assert Goal().best(options, lambda x: x) == (1009, 60)
    assert Goal(smallest=True).best(options, lambda x: x) == (1011, 10)
    assert Goal(sram_budget=50).best(options, lambda x: x) == (1011, 10)


def test_the_tuner_never_returns_worse_than_its_starting_point():
    (region,) = built(body(), SAMPLES).plan.regions
    with Vela(resolve()) as vela:
        start = Tuner(vela, Goal(), Schedule()).untuned(prepared(region.region.graph)).compiled
    assert region.compiled.cycles <= start.cycles


def test_size_and_budgets():
    fast, small = (built(body(), SAMPLES, goal=Goal(x)).report for x in (False, True))
    assert small.sram_bytes < fast.sram_bytes
    budget = (small.sram_bytes + fast.sram_bytes) // 2
    between = built(body(), SAMPLES, goal=Goal(sram_budget=budget)).report
    assert between.sram_bytes <= budget
    assert between.cycles <= 1.01 * small.cycles


def test_a_budget_that_cannot_be_kept_gives_the_least_that_can():
    with pytest.raises(ethosc.Error, match=r"peak at +\w+") as raised:
        ethosc.compile(body(), SAMPLES, sram_budget="1KiB")
    least = int(re.search(r"\((\d+) bytes\)", str(raised.value))[1])
    assert ethosc.compile(body(), SAMPLES, sram_budget=least).report.sram_bytes <= least


def test_repeated_layers_are_measured_once():
    def trials(depth):
        model = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(depth)))
        (region,) = built(model, samples_for((1, 4, 16, 16))).plan.regions
        with Vela(resolve()) as vela:
            tuner = Tuner(vela, Goal(), Schedule())
            tuner.tune(prepared(region.region.graph))
        return tuner.ranking.trials_left

    assert trials(2) == trials(6)


def test_an_nchw_model_has_no_transpose_inside_and_permutes_at_its_edges_cancel():
    class Nhwc(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(32, 16, 1)

        def forward(self, x):
            x = x.permute(0, 3, 1, 2)
            y = self.first(x).relu() + x
            y = torch.cat([y * y.mean((2, 3), True).sigmoid(), x], 1)
            return self.second(nn.functional.channel_shuffle(y, 2)).permute(0, 2, 3, 1)

    (region,) = built(Nhwc(), samples_for((1, 8, 8, 16))).plan.regions
    assert not any(node.match(ir.Transpose) for node in prepared(region.region.graph).nodes)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.out = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 3, 1)
        self.body = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2)))

    def forward(self, x):
        y = self.stem(x).relu()
        return self.out(y + self.body(y)).mean((2, 3))


def test_the_layers_at_the_peak_are_tiled_so_that_no_large_tensor_is_whole():
    result = check(Residual(), samples=SAMPLES, goal=Goal(smallest=True))
    assert result.report.sram_bytes < 16 * 48 * 48
