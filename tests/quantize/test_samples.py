"""Which samples are fitted to, which judge, and which are outliers."""

import pytest
import torch
from torch import nn
from witness import sqnr

import ethosc
from ethosc.data.spool import Spool
from ethosc.quantize.calibration.samples import draw
from ethosc.runtime import LoadedModel


def drawn(samples):
    with Spool() as spool:
        return draw(((x,) for x in samples), spool, (), 32)


def noise(count):
    torch.manual_seed(0)
    return torch.randn(count, 1, 32)


def test_nothing_that_is_fitted_to_is_held_out_and_every_sample_sets_ranges():
    data = drawn(noise(100))
    assert not set(data.fit) & set(data.held_out)
    assert (len(data.fit), len(data.held_out), len(data.used)) == (32, 32, 100)


@pytest.mark.parametrize("marker", [-999.0, 65535.0, -12.34 * 50])
def test_a_marker_is_dropped_and_the_rare_events_beside_it_are_kept(marker):
    samples = noise(200)
    samples[[5, 50], 0, 3] = marker
    samples[[7, 70, 170]] *= 30
    data = drawn(samples)
    assert (data.outliers.dropped, data.outliers.kept) == ((5, 50), (7, 70, 170))
    assert not {5, 50} & set(data.used)
    assert {7, 70, 170} & set(data.probes)
    assert {7, 70, 170} & set(data.held_out)


def test_a_common_marker_is_dropped_however_often_it_comes():
    samples = noise(100)
    samples[::5, 0, 3] = -9999
    assert drawn(samples).outliers.dropped == tuple(range(0, 100, 5))


def test_a_spike_in_whole_numbers_is_an_event():
    samples = (3 * noise(200)).round()
    samples[[7, 70, 170], 0, 3] = torch.tensor([412.0, 655, 870])
    samples[9, 0, 3] = -999
    outliers = drawn(samples).outliers
    assert (outliers.kept, outliers.dropped) == ((7, 70, 170), (9,))


def test_a_sample_that_int16_could_not_hold_is_dropped():
    samples = noise(40)
    samples[9] *= 1e6
    assert drawn(samples).outliers.dropped == (9,)


def test_a_range_that_rests_on_a_few_samples_is_a_warning():
    samples = noise(64)
    samples[[3, 30], 0, 5] = torch.tensor([8.5, -9.5])
    with pytest.warns(ethosc.CompileWarning, match="Only a few calibration samples reach half"):
        ethosc.compile(nn.Tanh(), list(samples), precision="int8")


def test_rare_events_and_the_quiet_samples_both_keep_their_signal():
    samples, fresh = noise(150).split([100, 50])
    samples[::25] *= 100
    model = nn.Sequential(nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 20)).requires_grad_(False)
    with pytest.warns(ethosc.CompileWarning, match=r"4 calibration samples .* The ranges hold"):
        loaded = LoadedModel(ethosc.compile(model, list(samples)).pte)
    for inputs in fresh, 60 * fresh:
        actual = torch.stack([torch.tensor(loaded.run([x.numpy()])[0]) for x in inputs])
        assert sqnr(model(inputs), actual) > 20
