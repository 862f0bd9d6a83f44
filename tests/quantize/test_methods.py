"""Each method against the float model, with no compile."""

import numpy as np
import torch
from torch import nn
from witness import samples_for, source_of, sqnr

from ethosc.graph.layers import Layer
from ethosc.graph.weights import Weights
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.methods.bias_correction import correct_for_weights
from ethosc.quantize.methods.equalization import equalize
from ethosc.quantize.methods.gptq import compensated_weights, measure_inputs
from ethosc.quantize.methods.rounding import nearest_weights, split_weights


def linear(samples):
    model = source_of(nn.Linear(64, 32), samples[0]).model
    return model, Layer(model.outputs[0])


def test_gptq_beats_the_nearest_levels_on_fresh_correlated_inputs():
    samples = samples_for((32, 6), count=9)
    mixing = torch.randn(6, 64)
    *fit, (fresh,) = [(x @ mixing + 0.1 * torch.randn(32, 64),) for (x,) in samples]
    model, layer = linear(fit)
    moments = measure_inputs(model, fit, [layer.call], covariance=True)[layer.call]
    weights = compensated_weights(layer, moments, np.full(32, 7))
    nearest = np.rint(layer.weight.numpy() / weights.steps[:, None]).astype(np.int8)
    ours, plain = (
        sqnr(fresh @ layer.weight.T, fresh.numpy() @ x.real.T)
        for x in (weights, Weights(nearest, weights.steps))
    )
    assert ours > plain + 5


def gain_of_bias_correction(fit, fresh):
    model, _ = linear(fit)
    plain = Candidate(model, nearest_weights(model))
    before, after = (
        sqnr(model.run(fresh)[0], x.in_float().run(fresh)[0])
        for x in (plain, correct_for_weights(plain, fit))
    )
    return after - before


def test_a_corrected_bias_takes_up_the_mean_error_of_the_weights():
    *fit, fresh = samples_for((16, 64), count=9, offset=10)
    assert gain_of_bias_correction(fit, fresh) > 15


def test_one_massive_sample_does_not_bias_the_others():
    *fit, fresh = samples_for((1, 64), count=17, offset=3)
    fit[0][0][0, 5] = 3000
    assert gain_of_bias_correction(fit, fresh) > 5


def test_two_parts_hold_about_16_bits():
    _, layer = linear(samples_for((1, 64)))
    weights = split_weights(layer)
    assert sqnr(layer.weight, weights.real + weights.remainder.real) > 90


def test_equalization_evens_the_channels_and_keeps_the_function():
    samples = samples_for((16, 8), count=4)
    module = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 4))
    module.requires_grad_(False)[0].weight *= torch.logspace(0, -2, 16)[:, None]
    model = source_of(module, samples[0]).model
    evened = equalize(model, samples)

    def spread(model):
        peaks = dict(model.trace(samples[0]))[model.outputs[0].args[0]].amax(0)
        return peaks.max() / peaks.min()

    assert spread(evened) < spread(model) / 5
    assert sqnr(module(*samples[0]), evened.run(samples[0])[0]) > 100
