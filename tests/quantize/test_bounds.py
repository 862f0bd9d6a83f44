"""A detector that is calibrated on background alone must still be able to fire."""

import pytest
import torch
from torch import nn
from witness import Fn, samples_for, source_of

import ethosc
from ethosc.ir import INT8
from ethosc.quantize.calibration.statistics import Statistics
from ethosc.report.verdict import verdicts

HEADS = {
    "sigmoid": lambda z: z[:, 1:].sigmoid(),
    "softmax": lambda z: z.softmax(1)[:, 1:],
    "pooled": lambda z: z[:, 1:].repeat(1, 2).mean(1).sigmoid(),
    "percent": lambda z: 100 * z[:, 1:].sigmoid(),
    "product": lambda z: z[:, 1:].sigmoid() * (z[:, :1] + 9).sigmoid(),
    "tanh": lambda z: z[:, 1:].tanh(),
    "clamp": lambda z: (0.2 * z[:, 1:] + 0.5).clamp(0, 1),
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
