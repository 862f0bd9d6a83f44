"""Stated ranges: the file saturates there, and is judged so."""

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, samples_for, sqnr

import ethosc
from ethosc.runtime import LoadedModel


def outputs(result, samples):
    loaded = LoadedModel(result.pte)
    return np.stack([loaded.run([x.numpy() for x in sample])[0] for sample in samples])


def test_an_output_keeps_the_values_that_matter_and_validate_agrees():
    def logits(layer, x):
        return (y := layer(x)) - 900 * (-y - 0.5).relu()

    samples = samples_for((1, 64), count=48)
    model = Fn(logits, nn.Linear(64, 64)).requires_grad_(False)
    result = ethosc.compile(model, samples[:32], precision="int8", ranges={"output0": (-2, 2)})
    wanted, actual = torch.stack([model(*x) for x in samples[32:]]), outputs(result, samples[32:])
    assert actual.min() == pytest.approx(-2, abs=0.02)
    assert sqnr(wanted[wanted > 0], actual[wanted > 0]) > 25
    measured = ethosc.validate(model, result.tflite, samples[32:]).errors[0].sqnr_db
    assert measured == pytest.approx(sqnr(wanted.clamp(-2, 2), actual), abs=0.1)


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_an_input_takes_its_whole_range_and_saturating_costs_no_cycles(precision):
    samples = samples_for((1, 16), count=24)
    model = nn.Linear(16, 8).requires_grad_(False)
    plain, result = (
        ethosc.compile(model, samples, precision=precision, ranges=x)
        for x in (None, {"input": (-1, 1)})
    )
    wanted = torch.stack([model(x.clamp(-1, 1)) for (x,) in samples])
    assert sqnr(wanted, outputs(result, samples)) > 35
    assert result.report.errors[0].sqnr_db > 35
    assert result.report.cycles <= plain.report.cycles


def test_one_end_of_a_state_gives_both_the_range():
    steps = [(x, torch.zeros(1, 8)) for (x,) in samples_for((1, 8), count=64, offset=1)]
    model = Fn(lambda x, total: total + x)
    result = ethosc.compile(model, steps, io="int8", state={1: 0}, ranges={"output0": (-4, 4)})
    scales = [port.scale for port in (result.report.inputs[1], *result.report.outputs)]
    assert scales == pytest.approx([8 / 255] * 2, rel=1e-3)
    assert result.report.errors[0].sqnr_db > 30


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"scores": (0, 1)}, "has only input, output0"),
        ({"output0": (1, 0)}, "the lower one first"),
        ({"output0": 8}, "must map names to pairs"),
    ],
)
def test_a_bad_range_is_refused(ranges, message):
    with pytest.raises(ethosc.Error, match=message):
        ethosc.compile(nn.Linear(4, 4), samples_for((1, 4)), ranges=ranges)
