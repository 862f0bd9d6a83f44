import numpy as np
import pytest
import torch
from fuzz_graphs import assert_same
from torch import nn
from witness import built, check, samples_for

from ethosc.pipeline.regions import prepared
from ethosc.target.runtimes import Runtime
from ethosc.transform.blocks import in_blocks
from ethosc.tune import Goal


class Outputs(nn.Module):
    def __init__(self, kind, *sizes, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layer = kind(*sizes, **options)

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Outputs(nn.LSTM, 4, 8, batch_first=True, bidirectional=True), (1, 7, 4)),
        (Outputs(nn.GRU, 4, 8, batch_first=True, num_layers=2), (2, 5, 4)),
        (Outputs(nn.RNN, 4, 8), (5, 3, 4)),
    ],
)
def test_blocks_change_no_bit(model, shape):
    result = built(model, samples_for(shape, count=2), verify=False, goal=Goal(tunes=False))
    graph, r = prepared(result.plan.regions[0].region.graph), np.random.default_rng(0)
    feed = [r.integers(x.dtype.min, x.dtype.max, x.shape) for x in graph.inputs]
    for steps in 1, 2, 3:
        blocked = in_blocks(graph, steps).verify()
        assert len(blocked.nodes) != len(graph.nodes)
        assert_same(blocked.evaluate(feed), graph.evaluate(feed))


def test_a_tight_budget_never_holds_the_gates_of_every_step():
    model, shape = Outputs(nn.LSTM, 8, 32, batch_first=True), (1, 12, 8)
    every_gate = 12 * 4 * 32 * 2
    smallest, fitted = (
        check(model, shape, goal=goal, runtimes=(Runtime.DRIVER,)).report
        for goal in (Goal(smallest=True), Goal(sram_budget=every_gate * 2 // 3))
    )
    assert smallest.sram_bytes < fitted.sram_bytes < every_gate
    assert fitted.corrected_cycles < smallest.corrected_cycles
