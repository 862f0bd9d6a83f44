"""Playing a stream until its state settles, and saturating a state that counts."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, source_of, sqnr

import ethosc
from ethosc.data.spool import Spool
from ethosc.quantize.calibration.samples import draw
from ethosc.quantize.calibration.streams import play
from ethosc.report.html import render
from ethosc.runtime import LoadedModel

FRAMES = torch.randn(400, 1, 32, generator=torch.Generator().manual_seed(0))
ZERO = torch.zeros(1, 32)


@contextlib.contextmanager
def streamed(step, samples):
    source = source_of(Fn(step), samples[0])
    with Spool() as given, Spool() as played:
        data, signature = draw(samples, given, {1}, 8), source.signature.with_state({1: 1})
        yield play(source.model.run, signature, data, played, 16, settle=True)


def average(x, mean):
    return x - mean, 0.98 * mean + 0.02 * x


def counter(x, state):
    """The first element counts calls, and the others forget."""
    keep = torch.tensor([1.0] + [0.5] * 31)
    return state.tanh() + x, keep * state + (keep == 1) + 0.1 * x


def test_a_slow_state_is_played_until_it_has_its_final_value():
    with streamed(average, [(x + 5, ZERO) for x in FRAMES[:20]]) as stream:
        last = stream.data.samples(stream.data.used[-1])[1]
    assert last.mean() == pytest.approx(5, abs=0.2)
    assert not stream.unsettled


def test_neither_an_offset_nor_a_large_neighbour_hides_a_drift():
    def step(x, state):
        rate = torch.tensor([0.5] * 16 + [0.02] * 16)
        return x - state, state + rate * (x * (1 + 200 * rate.round(decimals=1)) - state)

    with streamed(step, [(x / 50 + 5, ZERO + 4.5) for x in FRAMES[:10]]) as stream:
        last = stream.data.samples(stream.data.used[-1])[1]
    assert last[0, 16:].mean() == pytest.approx(5, abs=0.03)


def test_a_state_that_never_repeats_itself_is_not_said_to_grow():
    samples = [(x, ZERO) for x in FRAMES[:100]]
    mixing = 2 * torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) / 32**0.5
    with streamed(
        lambda x, state: (x - state, (x / 10 + state @ mixing).tanh()), samples
    ) as stream:
        assert len(stream.data.used) > 500
        assert not stream.unsettled


def test_a_state_that_forgets_quickly_is_hardly_played_on():
    with streamed(lambda x, old: (x + old, x), [(x, ZERO) for x in FRAMES[:50]]) as stream:
        assert len(stream.data.used) <= 52


def test_a_counter_saturates_where_no_output_changes():
    with streamed(counter, [(x, ZERO) for x in FRAMES[:200]]) as stream:
        ((low, high),) = stream.saturated.values()
    assert -low == high
    assert 3 < high < 20


def test_a_counter_that_an_output_reads_keeps_its_range_and_is_named():
    def step(x, state):
        return state + x, counter(x, state)[1]

    with streamed(step, [(x, ZERO) for x in FRAMES[:100]]) as stream:
        assert not stream.saturated
        assert len(stream.unsettled) == 1
        assert len(stream.data.used) == 100


def test_shuffled_states_are_taken_as_they_are():
    with streamed(average, list(zip(FRAMES[:40], FRAMES[40:], strict=False))) as stream:
        assert len(stream.data.used) == 40


@pytest.mark.filterwarnings("ignore:.*became int16")
def test_a_counting_lstm_stays_accurate_for_longer_than_it_was_calibrated():
    def step(cell, head, x, state):
        hidden, memory = cell(x, state.unbind(-1))
        return head(hidden), torch.stack([hidden, memory], -1)

    torch.manual_seed(0)
    model = Fn(step, nn.LSTMCell(32, 8), nn.Linear(8, 4)).requires_grad_(False)
    model.layers[0].bias_ih[[0, 8, 16]] = 15
    ours = theirs = torch.zeros(1, 8, 2)
    result = ethosc.compile(model, [(x, ours) for x in FRAMES[:100]], io="int16", state={1: 1})
    assert result.report.inputs[1].scale * 2**15 < 40
    loaded, wanted, actual = LoadedModel(result.tflite), [], []
    for x in FRAMES[100:]:
        y, ours = model(x, ours)
        z, theirs = loaded.run([x.numpy(), np.array(theirs)])
        wanted.append(y)
        actual.append(z.copy())
    assert sqnr(torch.stack(wanted[-50:]), np.stack(actual[-50:])) > 30


def test_the_end_of_a_stream_is_judged_and_plotted():
    """In int8, the average stalls at zero while the float one moves away from it."""
    steps = [(x / 50 + 1, ZERO) for x in FRAMES]
    model = Fn(lambda x, total: (total + x, total + 0.025 * x))
    ranges = {"output1": (-8, 8)}
    with pytest.warns(ethosc.CompileWarning) as caught:
        report = ethosc.compile(model, steps, precision="int8", state={1: 1}, ranges=ranges).report
    history = [figure for _, figure in report.errors[0].over_time]
    assert history[0] > history[-1] + 6
    assert report.errors[0].parts[-1].sqnr_db == history[-1]
    assert any("output0" in str(x.message) for x in caught)
    assert render(report).count("<polyline") == 2
