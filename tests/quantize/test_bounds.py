"""A detector that is calibrated on background alone must still be able to fire."""

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, samples_for, source_of, sqnr

import ethosc
from ethosc.ir import INT8
from ethosc.quantize.calibration.statistics import Statistics
from ethosc.quantize.outputs import slices_of
from ethosc.report.verdict import verdicts
from ethosc.runtime import LoadedModel

HEADS = {
    "sigmoid": lambda z: z[:, 1:].sigmoid(),
    "softmax": lambda z: z.softmax(1)[:, 1:],
    "pooled": lambda z: z[:, 1:].repeat(1, 2).mean(1).sigmoid(),
    "percent": lambda z: 100 * z[:, 1:].sigmoid(),
    "product": lambda z: z[:, 1:].sigmoid() * (z[:, :1] + 9).sigmoid(),
    "tanh": lambda z: z[:, 1:].tanh(),
    "clamp": lambda z: (0.2 * z[:, 1:] + 0.5).clamp(0, 1),
    "averaged": lambda z: (z[:, 1:].sigmoid() + (z[:, 1:] + z[:, :1]).sigmoid()) / 2,
    "summed": lambda z: z[:, 1:].repeat(1, 4).sigmoid().sum(1) / 4,
    "attended": lambda z: (z[:, 1:].repeat(1, 4).sigmoid() * z[:, :1].repeat(1, 4).softmax(1)).sum(
        1
    ),
    "written out": lambda z: 1 / (1 + (-z[:, 1:]).exp()),
    "log softmax": lambda z: z.log_softmax(1)[:, 1:].exp(),
    "joined": lambda z: torch.cat([z[:, :1] / 100, z[:, 1:].sigmoid()], 1),
}


def detector(head):
    """The background gives logits of 0 and about -9. The event's features are no larger."""
    samples = samples_for((1, 256), count=24)
    layer, event = nn.Linear(256, 2).requires_grad_(False), torch.randn(1, 256).sign()
    layer.weight[0], layer.weight[1], layer.bias[:] = 0, event / 16, torch.tensor([0, -9])
    return Fn(lambda layer, x: head(layer(x)), layer), samples, event


@pytest.mark.parametrize("head", HEADS)
def test_the_event_reaches_its_float_value(head):
    model, samples, event = detector(HEADS[head])
    graph = source_of(model, samples[0]).model
    quants = Statistics(graph, samples).quants({}, {}, clip=True)

    def rounded(call, value):
        quant = quants.get(call)
        return torch.tensor(quant.dequantize(quant.quantize(value))).float() if quant else value

    assert {quant.dtype for quant in quants.values()} == {INT8}
    (actual,) = graph.run([event], rounded)
    assert float(actual.flatten()[-1]) == pytest.approx(float(model(event).flatten()[-1]), rel=0.02)


def test_a_softmax_that_can_never_decide_keeps_its_small_range():
    samples = samples_for((1, 8), count=8)
    graph = source_of(nn.Sequential(nn.Linear(8, 200), nn.Softmax(1)), samples[0]).model
    assert Statistics(graph, samples).quants({}, {}, clip=True)[graph.outputs[0]].high < 0.2


def test_a_softmax_of_the_input_itself_keeps_the_ranges_of_the_data():
    samples = samples_for((1, 4, 3), count=8)
    graph = source_of(Fn(lambda x: x.transpose(1, 2).softmax(2)), samples[0]).model
    quants = Statistics(graph, samples).quants({}, {}, clip=False)
    assert quants[graph.inputs[0]].high < torch.stack([x for (x,) in samples]).max() + 0.1


def test_the_file_fires_and_the_report_says_that_this_was_not_measured():
    model, samples, event = detector(HEADS["sigmoid"])
    with pytest.warns(ethosc.CompileWarning, match="stayed under 0.1.*not measured"):
        result = ethosc.compile(model, samples)
    assert ethosc.simulate(result.pte, [event.numpy()])[0] > 0.98
    assert verdicts(result.report)[2].answer == "Unknown"


@pytest.mark.parametrize("head", ["sigmoid", "softmax"])
def test_a_detector_that_smooths_its_probability_in_a_state_fires(head):
    def step(model, x, smoothed):
        return (0.95 * smoothed + 0.05 * model(x),) * 2

    model, samples, event = detector(HEADS[head])
    state = torch.zeros(1, 1)
    with pytest.warns(ethosc.CompileWarning, match="not measured"):
        result = ethosc.compile(Fn(step, model), [(x, state) for (x,) in samples], state={1: 1})
    loaded, state = LoadedModel(result.pte), state.numpy()
    for _ in range(100):
        probability, state = (x.copy() for x in loaded.run([event.numpy(), state]))
    assert probability > 0.9


def test_the_layers_after_a_stated_range_hold_what_it_lets_in():
    model = Fn(lambda first, second, x: first(x) + second(x), nn.Linear(8, 8), nn.Linear(8, 8))
    samples, loud = samples_for((1, 8), count=24), samples_for((1, 8), count=16, seed=1)
    name = source_of(model, samples[0]).signature.inputs[0].name
    result = ethosc.compile(model, samples, ranges={name: (-40, 40)})
    actual = [ethosc.simulate(result.pte, [8 * x.numpy()])[0] for (x,) in loud]
    assert sqnr(torch.stack([model(8 * x) for (x,) in loud]), np.stack(actual)) > 25


@pytest.mark.parametrize("head", [lambda p: p.sum(1), lambda p: p / (1 - p + 1e-6)])
def test_a_count_and_odds_keep_the_range_of_their_data(head):
    samples = samples_for((1, 400), count=8, offset=-5)
    graph = source_of(Fn(lambda x: head(x.sigmoid())), samples[0]).model
    assert Statistics(graph, samples).quants({}, {}, clip=True)[graph.outputs[0]].high < 10
    assert not slices_of(graph.outputs[0]).probabilities
