"""What the default spends on precision, and what it gets for that."""

import pytest
import torch
from torch import nn
from witness import U85, Fn, samples_for, source_of, sqnr

import ethosc
from ethosc.ir import INT8
from ethosc.pipeline.options import Options
from ethosc.pipeline.stages import build
from ethosc.quantize.config import QuantConfig
from ethosc.runtime import LoadedModel
from ethosc.target import resolve


def unseen_sqnr(model, result, samples):
    loaded = LoadedModel(result.pte)
    actual = [torch.tensor(loaded.run([x.numpy() for x in sample])[0]) for sample in samples]
    return sqnr(torch.stack([model(*sample) for sample in samples]), torch.stack(actual))


def edge_types(result):
    loaded = LoadedModel(result.tflite)
    return [x.port.dtype for x in (*loaded.inputs, *loaded.outputs)]


def with_outlier(width, gain=100):
    """The residual stream has one large channel, which no scaling of weights can move."""

    def run(first, second, last, x):
        y = first(x)
        return last((y + second(y.tanh())).tanh())

    torch.manual_seed(0)
    model = Fn(run, *(nn.Linear(width, width) for _ in range(3))).requires_grad_(False)
    model.layers[0].weight[0] *= gain
    return model


def test_flash_bound_layers_get_int16_for_almost_nothing_and_the_edges_stay_int8():
    model = with_outlier(256, 15)
    samples, unseen = (samples_for((1, 256), count=24, seed=seed) for seed in (1, 2))
    narrow, auto = (
        ethosc.compile(model, samples, precision=x, weight_loss=0) for x in ("int8", "auto")
    )
    assert narrow.report.spending is None
    assert auto.report.spending.int8_cycles == narrow.report.cycles
    assert auto.report.cycles <= 1.03 * narrow.report.cycles
    assert unseen_sqnr(model, auto, unseen) > unseen_sqnr(model, narrow, unseen) + 4
    assert edge_types(auto) == ["int8", "int8"]


def test_a_poor_model_that_runs_in_microseconds_takes_whatever_mends_it():
    model = with_outlier(128, 100)
    samples, unseen = (samples_for((1, 128), count=24, seed=seed) for seed in (1, 2))
    narrow, auto = (ethosc.compile(model, samples, precision=x) for x in ("int8", "auto"))
    assert unseen_sqnr(model, narrow, unseen) < 15
    assert unseen_sqnr(model, auto, unseen) > 20


def test_a_poor_model_that_takes_milliseconds_gets_15_percent():
    model, samples = with_outlier(64, 100), samples_for((1024, 64), count=8)
    narrow, auto, wide = (
        ethosc.compile(model, samples, "ethos-u55-32", precision=x).report
        for x in ("int8", "auto", "int16")
    )
    assert narrow.seconds > 1e-3
    assert auto.cycles <= 1.15 * narrow.cycles < wide.cycles


def test_an_input_that_int8_rounds_to_zero_is_widened_whatever_the_weights_seem_to_lose():
    """The weights round exactly, which no estimate knows, and ignore the one loud feature."""
    torch.manual_seed(0)
    model = nn.Linear(16, 64, bias=False).requires_grad_(False)
    model.weight[:] = torch.randint(-10, 11, (64, 16)) / 127
    model.weight[:, :2] = torch.tensor([0.0, 1.0])
    loudness = torch.tensor([1000.0, 0.0] + [1.0] * 14)
    samples, unseen = (
        [(x * loudness,) for (x,) in samples_for((1, 16), count=24, seed=seed)] for seed in (1, 2)
    )
    result = ethosc.compile(model, samples, "ethos-u55-128")
    assert edge_types(result)[0] == "int16"
    assert unseen_sqnr(model, result, unseen) > 15


def test_an_input_is_widened_where_no_gradient_shows_what_it_loses():
    torch.manual_seed(0)
    model = Fn(lambda layer, x: layer((x[:, 1:] > 0).float()), nn.Linear(15, 256))
    loudness = torch.tensor([1000.0] + [1.0] * 15)
    samples, unseen = (
        [(x * loudness,) for (x,) in samples_for((1, 16), count=24, seed=seed)] for seed in (1, 2)
    )
    result = ethosc.compile(model.requires_grad_(False), samples)
    assert edge_types(result)[0] == "int16"
    assert unseen_sqnr(model, result, unseen) > 8


def test_a_probability_is_mended_though_no_sample_is_near_a_decision():
    """In calibration, int8 rounds every faint input to zero, and no decision hangs on one."""
    torch.manual_seed(0)
    layer = nn.Linear(16, 1, bias=False).requires_grad_(False)
    layer.weight[0, 0], layer.weight[0, 1:] = 0.02, 1.5

    def clips(loudest, count):
        return [(torch.cat([loudest(n), torch.randn(1, 15)], 1),) for n in range(count)]

    def far_from_decisions(x):
        return x[0, 0].sign() * layer(x) > 8

    samples = clips(lambda n: torch.full((1, 1), 1000.0 * (-1) ** n), 48)
    samples = [(x,) for (x,) in samples if far_from_decisions(x)]
    model = nn.Sequential(layer, nn.Sigmoid())
    result = ethosc.compile(model, samples)
    assert unseen_sqnr(model, result, clips(lambda _: torch.zeros(1, 1), 64)) > 15


def test_a_compute_bound_model_that_is_not_poor_stays_within_3_percent():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
    samples = samples_for((1, 8, 24, 24), count=8)
    narrow, auto = (ethosc.compile(model, samples, precision=x).report for x in ("int8", "auto"))
    assert auto.cycles <= 1.03 * narrow.cycles


def test_an_edge_is_widened_only_if_io_was_left_open_and_then_the_summary_says_so():
    torch.manual_seed(0)
    model, samples = nn.Linear(256, 64).requires_grad_(False), samples_for((1, 256), count=24)
    model.bias += 100
    with pytest.warns(UserWarning, match="--io int8 holds it"):
        assert edge_types(ethosc.compile(model, samples, io="int8")) == ["int8", "int8"]
    with pytest.warns(ethosc.CompileWarning, match="output0 became int16"):
        assert edge_types(ethosc.compile(model, samples))[1] == "int16"


def test_int16_keeps_within_the_sram_budget():
    model, samples = with_outlier(256), samples_for((1, 256), count=24)
    narrow = ethosc.compile(model, samples, precision="int8").report
    budgeted = ethosc.compile(model, samples, sram_budget=narrow.sram_bytes).report
    assert budgeted.sram_bytes <= narrow.sram_bytes


def test_a_module_can_stay_in_float():
    def run(front, back, x):
        return back(front(x * 1e3) - x * 1e3)

    torch.manual_seed(0)
    model, samples = Fn(run, nn.Softplus(), nn.Linear(16, 8)), samples_for((1, 16), count=8)
    with pytest.warns(UserWarning, match="layers.0.*runs on the CPU"):
        result = ethosc.compile(model, samples, precision={"layers.0": "float"})
    assert [x.place.module for x in result.report.fallbacks] == ["layers.0"]
    assert unseen_sqnr(model, result, samples) > 25


def test_min_sqnr_splits_weights_that_are_the_limit():
    torch.manual_seed(0)
    model = nn.Linear(64, 32).requires_grad_(False)
    samples, unseen = (samples_for((1, 64), count=24, seed=seed) for seed in (1, 2))
    assert unseen_sqnr(model, ethosc.compile(model, samples, precision="int16"), unseen) < 52
    assert unseen_sqnr(model, ethosc.compile(model, samples, min_sqnr=60), unseen) > 58


def test_an_outlying_channel_is_moved_across_a_norm_into_the_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).requires_grad_(False)
    model[0].weight[0] = 100
    model[1].weight[:, 0] /= 100
    samples, unseen = (samples_for((4, 32), count=16, seed=seed) for seed in (1, 2))
    # Left alone, the other channels have two or three levels, and the output has about 5 dB.
    assert unseen_sqnr(model, ethosc.compile(model, samples, precision="int8"), unseen) > 22


def test_coarser_weights_stay_sparse_and_so_stay_fast_on_the_u85():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Conv2d(128, 64, 1))
    groups = model.requires_grad_(False)[0].weight.permute(0, 2, 3, 1).unflatten(3, (-1, 4))
    groups.scatter_(4, groups.abs().argsort(4)[..., :2], 0)
    samples = [(torch.randn(1, 128, 1, 1) + x,) for (x,) in samples_for((1, 128, 4, 4), count=12)]
    system = U85, "Ethos_U85_SYS_Flash_Low"
    fine, coarse = (
        ethosc.compile(model, samples, *system, precision="int8", weight_loss=x) for x in (0, 6)
    )
    assert coarse.report.weight_trade
    assert coarse.report.cycles < fine.report.cycles
    options = Options(resolve(*system), quant=QuantConfig(INT8, weight_loss=6))
    weights = build(source_of(model, samples[0]), samples, options, []).candidate.weights.values()
    levels = max((x.levels for x in weights), key=lambda x: x.size)
    assert abs(levels).max() < 100
    assert not levels[model[0].weight == 0].any()
