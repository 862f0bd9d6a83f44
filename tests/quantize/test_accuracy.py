"""Accuracy that users can see and repair."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, built, samples_for, source_of, sqnr

import ethosc
from ethosc.graph.weights import Weights
from ethosc.ir import INT8
from ethosc.pipeline.options import Options
from ethosc.pipeline.stages import build
from ethosc.quantize.calibration.histogram import Histogram
from ethosc.quantize.calibration.samples import MAX_FIT
from ethosc.target import resolve


def detection_head():
    torch.manual_seed(0)

    def run(boxes, scores, x):
        return torch.cat([boxes(x).flatten(2) * 160, scores(x).flatten(2).sigmoid()], 1)

    return Fn(run, nn.Conv2d(16, 4, 1), nn.Conv2d(16, 8, 1)).requires_grad_(False)


def test_a_part_of_an_output_that_lost_its_signal_warns_and_min_sqnr_repairs_it():
    model, samples = detection_head(), samples_for((1, 16, 10, 10), count=8)
    with pytest.warns(UserWarning, match="part 2, from sigmoid.*lost its signal"):
        assert ethosc.compile(model, samples, precision="int8").report.errors[0].sqnr_db > 30
    result = ethosc.compile(model, samples, precision="int8", min_sqnr=25)
    assert result.report.fully_delegated
    assert [text[:20] for text in result.report.warnings] == ["output0 became int16"]
    assert result.report.promotion.reached_db >= 25
    (actual,) = ethosc.simulate(result.pte, [samples[0][0].numpy()])
    assert sqnr(model(*samples[0])[:, 4:], actual[:, 4:]) >= 25


def test_min_sqnr_out_of_reach_gives_the_best_that_is_not():
    with pytest.raises(ethosc.Error, match=r"90 dB cannot be reached.* \d\d\.\d dB"):
        ethosc.compile(detection_head(), samples_for((1, 16, 10, 10)), min_sqnr=90)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "No calibration data"),
        (samples_for((2, 8), count=1), "one sample"),
        ([(torch.ones(2, 8),)] * 3, "input .* was constant"),
    ],
)
def test_thin_calibration_warns(calibration, message):
    with pytest.warns(UserWarning, match=message):
        ethosc.compile(nn.Linear(8, 3), calibration, example_inputs=(torch.randn(2, 8),))


class Bottleneck(nn.Module):
    """One outlying channel leaves the others few levels, and then is thrown away."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wild, self.head = nn.Linear(16, 16), nn.Linear(15, 4)
        self.wild.weight.data[0] *= 60

    def forward(self, x):
        y = self.wild(x)
        return self.head(y[:, 1:]) + y[:, :1].tanh() / 100


def test_blame_names_the_layer_and_its_advice_works(tmp_path):
    model, samples = Bottleneck(), samples_for((8, 16), count=8)
    result = ethosc.compile(model, samples, precision="int8")
    result.save(tmp_path / "m.pte")
    for report in result.report, ethosc.validate(model, tmp_path / "m.pte", samples):
        assert report.blame[0].place.module == "wild"
        assert "--int16 wild" in report.blame[0].advice
    mended = ethosc.compile(model, samples, precision={"wild": "int16"})
    assert mended.report.errors[0].sqnr_db > result.report.errors[0].sqnr_db + 10


@pytest.mark.parametrize("suffix", [".pte", ".tflite"])
def test_validation_agrees_with_figures_worked_out_by_hand(tmp_path, suffix):
    torch.manual_seed(0)
    model, unseen = nn.Linear(8, 5).requires_grad_(False), samples_for((1, 8), count=40, seed=1)
    ethosc.compile(model, samples_for((1, 8))).save(path := tmp_path / f"m{suffix}")
    labels = np.arange(40) % 5
    (error,) = ethosc.validate(model, path, unseen, labels=labels).errors
    wanted = np.concatenate([model(x).numpy() for (x,) in unseen])
    actual = np.concatenate([ethosc.simulate(path, [x.numpy()])[0] for (x,) in unseen])
    assert error.sqnr_db == pytest.approx(sqnr(wanted, actual))
    assert error.max_error == pytest.approx(np.abs(wanted - actual).max())
    assert error.agreement == np.mean(wanted.argmax(1) == actual.argmax(1))
    assert error.accuracy == np.mean(actual.argmax(1) == labels)
    assert error.reference_accuracy == np.mean(wanted.argmax(1) == labels)
    assert error.clipped > 0


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_validation_runs_the_file_that_it_is_given(target):
    torch.manual_seed(0)
    model, other, samples = nn.Linear(8, 5), nn.Linear(8, 5), samples_for((1, 8), count=8)
    file = ethosc.compile(model, samples, target).pte
    assert ethosc.validate(model, file, samples).worst_sqnr_db > 30
    assert ethosc.validate(other, file, samples).worst_sqnr_db < 5


def test_coarser_weights_save_cycles_and_keep_within_the_allowance_on_unseen_data():
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 96, 3), nn.ReLU(), nn.Conv2d(96, 192, 3), nn.ReLU(), nn.Conv2d(192, 64, 1)
    model = nn.Sequential(*layers)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    samples, unseen = (samples_for((1, 8, 8, 8), count=32, seed=seed) for seed in (0, 1))
    full, traded = (
        ethosc.compile(model, samples, precision="int8", weight_loss=loss) for loss in (0, None)
    )
    assert full.report.weight_trade is None
    assert traded.report.weight_trade.loss_db <= 0.5
    assert traded.report.cycles < 0.95 * full.report.cycles
    figures = [ethosc.validate(model, result, unseen).worst_sqnr_db for result in (full, traded)]
    assert figures[0] - figures[1] <= 0.5


def test_uneven_channels_are_equalized():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16))
    gains = torch.logspace(0, -2, 16)
    for tensor, gain in (
        (model[0].weight, gains),
        (model[0].bias, gains),
        (model[2].weight, 1 / gains),
    ):
        tensor.data *= gain.reshape(-1, *[1] * (tensor.ndim - 1))
    # Left alone, the smallest channel has two or three levels, and the output has about 15 dB.
    assert built(model, samples_for((1, 4, 12, 12))).report.errors[0].sqnr_db > 26


def test_a_range_chosen_by_error_beats_the_whole_range_on_heavy_tails():
    values = torch.from_numpy(np.random.default_rng(0).laplace(size=200_000))
    seen = Histogram()
    for part in values.split(1000):
        seen.observe(part)

    def error(quant):
        return np.mean((quant.dequantize(quant.quantize(values.numpy())) - values.numpy()) ** 2)

    assert error(seen.choose(INT8, clip=True)) < 0.9 * error(seen.choose(INT8, clip=False))


@pytest.mark.parametrize("most", [1, 7, 100, 127])
def test_weights_that_were_learned_on_a_grid_are_not_rounded_again(most):
    random = np.random.default_rng(most)
    weights = (random.integers(-most, most + 1, (20, 9)) * random.random((20, 1))).astype(
        np.float32
    )
    np.testing.assert_allclose(Weights.nearest(weights).real, weights, rtol=1e-5)


def test_calibration_lets_go_of_the_samples_that_it_has_streamed():
    given, most = [], 0

    def data():
        nonlocal most
        for _ in range(300):
            given.append(weakref.ref(sample := torch.randn(1, 64)))
            most = max(most, sum(reference() is not None for reference in given))
            yield (sample,)

    source = source_of(nn.Tanh(), (torch.randn(1, 64),))
    assert build(source, data(), Options(resolve()), []).report.samples == 300
    assert most <= MAX_FIT


def test_loud_samples_that_come_late_set_the_ranges():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).requires_grad_(False)
    quiet, loud = torch.randn(32, 1, 3, 24, 24), 5 * torch.randn(41, 1, 3, 24, 24)
    result = ethosc.compile(model, iter([*quiet, *loud[1:]]))
    assert sqnr(model(loud[0]), ethosc.simulate(result.pte, [loud[0].numpy()])[0]) > 30


def test_a_channel_that_wakes_late_keeps_its_range_under_relu6():
    model = nn.Sequential(nn.Conv1d(8, 8, 1, bias=False), nn.ReLU6(), nn.Conv1d(8, 8, 1, groups=8))
    model.requires_grad_(False)[0].weight.copy_(torch.eye(8)[..., None])
    model[2].weight.fill_(1)[0] = 0.01
    model[2].bias.zero_()
    torch.manual_seed(0)
    early, late = torch.rand(2, 32, 1, 8, 64) * 5
    early[:, :, 1:] /= 50
    result = ethosc.compile(model, [*early, *late[1:]], precision={"0": "int8"})
    assert sqnr(model(late[0]), ethosc.simulate(result.pte, [late[0].numpy()])[0]) > 30


def test_the_error_of_a_flat_background_is_taken_up_by_the_next_bias():
    """Every background pixel rounds the same way, and the mean over them keeps that error."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Tanh(), nn.Conv2d(16, 32, 16))
    images = (
        0.3 + 4 * torch.randn(48, 1, 1, 16, 16) * (torch.rand(48, 1, 1, 16, 16) < 0.05)
    ).unbind()
    result = ethosc.compile(model.requires_grad_(False), images[:32], precision="int8", io="int16")
    loaded = ethosc.runtime.LoadedModel(result.tflite)
    errors = torch.stack([torch.tensor(loaded.run([x.numpy()])[0]) - model(x) for x in images[32:]])
    assert errors.mean(0).square().mean().sqrt() < errors.std(0).mean()
