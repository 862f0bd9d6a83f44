"""Warnings that only calibration can give, and state that calibration must not change."""

import warnings

import pytest
import torch
from arm_script import SPEC, int8_quantizer, lowered, quantized, simulated
from torch import nn
from witness import Fn, samples_for, sqnr

import ethosc


def detector(conv, x):
    y = conv(x).flatten(2)
    return torch.cat([y[:, :4] * 100, y[:, 4:].sigmoid()], 1).transpose(1, 2)


@pytest.mark.parametrize("is_qat", [False, True])
def test_a_lost_part_is_named_with_its_real_figure(is_qat):
    torch.manual_seed(0)
    model, (example, unseen) = Fn(detector, nn.Conv2d(3, 8, 3)), samples_for((1, 3, 9, 9), count=2)
    batches = samples_for((5, 3, 9, 9))
    with pytest.warns(UserWarning, match="part 2, from sigmoid"):
        program = quantized(model, [example, *batches], int8_quantizer(is_qat=is_qat))
    edge, report = lowered(program)
    (warning,) = report.warnings
    measured = sqnr(model(*unseen)[..., 4:], simulated(edge, unseen)[0][..., 4:])
    assert float(warning.split(": ")[1].split()[0]) == pytest.approx(measured, abs=2)


def test_an_offset_that_hides_the_signal_is_warned_of_and_int16_mends_it():
    model, samples = Fn(lambda x: x.mean(1) + 1013), samples_for((1, 4), count=32)
    with pytest.warns(UserWarning, match="next to its variation.*int16"):
        quantized(model, samples, int8_quantizer())
    wide = ethosc.EthosUQuantizer(SPEC).set_global(ethosc.get_symmetric_a16w8_quantization_config())
    with warnings.catch_warnings(action="error", category=ethosc.errors.CompileWarning):
        program = quantized(model, samples, wide)
    assert lowered(program)[1].warnings == ()


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor([1.1]))

    def forward(self, x):
        return torch.sigmoid(x / self.temperature.abs())


@pytest.mark.parametrize("is_qat", [False, True])
def test_a_detector_that_never_fired_in_calibration_still_can(is_qat):
    layer, pattern = nn.Linear(8, 1).requires_grad_(False), torch.tensor([[1.0, -1.0] * 4])
    layer.weight.copy_(2 * pattern)
    layer.bias.fill_(-12)
    model, noise = nn.Sequential(layer, Tempered()), samples_for((1, 8), count=64)
    background = [(x - 0.9 * pattern * (x * pattern).mean(),) for (x,) in noise]
    with pytest.warns(UserWarning, match="stayed under 0.1"):
        program = quantized(model, background, int8_quantizer(is_qat=is_qat))
    assert model(pattern) > 0.9
    assert simulated(lowered(program)[0], (pattern,))[0] > 0.8
