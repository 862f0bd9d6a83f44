"""A residual stream with a massive activation, as trained transformers have."""

import pytest
import torch
from torch import nn
from witness import Fn, samples_for, source_of, sqnr

import ethosc
from ethosc.quantize.methods.rotation import rotate
from ethosc.runtime import LoadedModel

WIDTH = 256


class Stream(nn.Module):
    """The first token holds one huge value. Only the others are returned."""

    def __init__(self, norm, peak=3000.0, leaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 8)
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.norms, self.leaks = nn.ModuleList([norm(WIDTH), norm(WIDTH)]), leaks
        self.register_buffer("places", torch.zeros(4, WIDTH))
        self.places[0, 5] = peak
        self.requires_grad_(False)
        for x in self.norms.parameters():
            x.add_(0.2 * torch.randn(WIDTH))

    def forward(self, x):
        x = self.embed(x) + self.places
        x = x + self.down(self.up(self.norms[0](x)).tanh())
        y = self.head(self.norms[1](x))[1:]
        return y + x[1:, :8].tanh() if self.leaks else y


def rotated(module):
    samples = samples_for((4, 8))
    return rotate(source_of(module, samples[0]).model, samples)


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_rotation_lowers_the_peak_and_keeps_the_float_function(norm):
    module, (sample,) = Stream(norm), samples_for((4, 8), count=1, seed=1)
    model = rotated(module)
    values = dict(model.trace(sample))
    assert max(float(x.abs().max()) for x in values.values()) < 3000 / 8
    assert sqnr(module(*sample), values[model.outputs[0]]) > 80


@pytest.mark.parametrize("changes", [{"peak": 1.0}, {"leaks": True}])
def test_a_stream_that_is_flat_or_read_by_channel_is_left_alone(changes):
    assert rotated(Stream(nn.RMSNorm, **changes)) is None


def test_the_other_tokens_stay_accurate_on_unseen_inputs():
    """Without rotation, their rows span too few int16 steps for a norm, and are noise."""
    module, unseen = Stream(nn.RMSNorm), samples_for((4, 8), count=8, seed=2)
    result = ethosc.compile(module, calibration=samples_for((4, 8), count=24), precision="int16")
    loaded = LoadedModel(result.pte)
    actual = [torch.tensor(loaded.run([x.numpy()])[0]) for (x,) in unseen]
    assert sqnr(torch.stack([module(x) for (x,) in unseen]), torch.stack(actual)) > 34


def test_int16_gets_no_extra_headroom_beside_a_massive_first_token():
    """Rounding to a range of 1.5 times the peak leaves 31 dB, and one of 3 times leaves 25."""

    def step(x, is_first):
        return (x + 2000 * is_first).tanh()

    tokens = [(x, torch.zeros(1, 1)) for (x,) in samples_for((1, 64), count=64)]
    first, fresh = (tokens[0][0], torch.ones(1, 1)), tokens[32:]
    loaded = LoadedModel(ethosc.compile(Fn(step), [first, *tokens[:31]], precision="int16").pte)
    actual = [torch.tensor(loaded.run([x.numpy() for x in each])[0]) for each in fresh]
    assert sqnr(torch.stack([step(*each) for each in fresh]), torch.stack(actual)) > 29
