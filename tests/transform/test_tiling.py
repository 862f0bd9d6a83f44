import itertools

import numpy as np
import pytest
import torch
from fuzz_graphs import assert_same
from random_graphs import draw_graph
from torch import nn
from witness import CHIPS, built, check, samples_for

from ethosc import ir
from ethosc.pipeline.regions import prepared
from ethosc.target import resolve
from ethosc.transform.tiling import tilings
from ethosc.tune import Goal


def count_exact_tilings(graph, feed):
    tiled, wanted = list(itertools.islice(tilings(graph), 6)), graph.evaluate(feed)
    for each in tiled:
        assert_same(each.verify().evaluate(feed), wanted)
    return len(tiled)


def assert_tiles_exactly(model, shape):
    result = built(model, samples_for(shape, count=1), verify=False)
    graph, r = prepared(result.plan.regions[0].region.graph), np.random.default_rng(0)
    feed = [r.integers(x.dtype.min, x.dtype.max, x.shape) for x in graph.inputs]
    assert count_exact_tilings(graph, feed)


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(16, 2, 128, 0.0, batch_first=True).eval()


def test_strips_of_random_graphs_change_no_bit():
    cases = (draw_graph(seed, resolve(CHIPS[seed % len(CHIPS)]).limits) for seed in range(600))
    assert sum(count_exact_tilings(prepared(graph), feed) for graph, feed in cases) > 100


@pytest.mark.parametrize("seed", range(12))
def test_strips_of_windows_and_resizes_change_no_bit(seed):
    r = np.random.default_rng(seed)
    kernel, stride, dilation = (int(r.integers(1, n)) for n in (6, 4, 3))
    first = nn.Conv2d(3, 24, kernel, stride, int(r.integers(kernel)), dilation)
    resize = nn.Upsample(scale_factor=r.choice([1.5, 2]), mode=r.choice(["nearest", "bilinear"]))
    model = nn.Sequential(first, nn.Tanh(), resize, nn.MaxPool2d(3, 2, 1), nn.Conv2d(24, 2, 2))
    assert_tiles_exactly(model, (1, 3, 40, 12))


@pytest.mark.parametrize("batch", [1, 3])
def test_strips_of_attention_change_no_bit(batch):
    assert_tiles_exactly(encoder(), (batch, 30, 16))


def test_strips_change_no_bit_where_a_matrix_multiplies_itself():
    x, out = ir.Input((1, 24, 24), ir.INT8)(), ir.Requant.of(0.002, 0, ir.INT8)
    product = ir.Add((1, 1), (0, 0), ir.Requant.unit(ir.INT8))(ir.MatMul((0, 0), 0, out)(x, x), x)
    y = ir.Conv.pointwise(np.ones((2, 24)), 0, out)(ir.reshape(product, 1, 1, 24, 24))
    feed = [np.random.default_rng(0).integers(-128, 128, x.shape)]
    assert count_exact_tilings(ir.Graph((x,), (y,)), feed)


def test_the_smallest_file_never_holds_an_upsampled_tensor_whole():
    class Hourglass(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Conv2d(1, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, padding=1)
            self.head = nn.Conv2d(16, 1, 1)

        def forward(self, x):
            wide = nn.functional.interpolate(self.down(x).relu(), scale_factor=2)
            return self.head(wide + self.up(wide).relu())

    torch.manual_seed(0)
    report = check(Hourglass(), (1, 1, 64, 64), goal=Goal(smallest=True)).report
    assert report.sram_bytes < 16 * 64 * 64 / 2
