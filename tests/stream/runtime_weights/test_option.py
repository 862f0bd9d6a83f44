import numpy as np
import pytest
import torch
from torch import nn
from witness import U55, U85, Fn, samples_for, sqnr

import ethosc


def compiled(model, samples, target, runtime_weights):
    return ethosc.compile(
        model, samples, target, io="int8", precision="int8", runtime_weights=runtime_weights
    )


@pytest.mark.parametrize("target", [U55, "ethos-u55-64"])
def test_attention_is_faster_and_gives_the_same_bits(target, tmp_path, capfd):
    model, samples = Fn(nn.functional.scaled_dot_product_attention), samples_for(*[(2, 48, 32)] * 3)
    plain, patched = (compiled(model, samples, target, option) for option in (False, True))
    assert not capfd.readouterr().out
    assert patched.report.cycles < 0.5 * plain.report.cycles
    assert "Experimental: 2 matrix products" in " ".join(patched.report.notes)
    assert "Experimental" not in " ".join(plain.report.notes)

    patched.save(tmp_path / "model.tflite")
    inputs = list(np.random.default_rng(0).integers(-128, 128, (3, 2, 48, 32), np.int8))
    for file in patched.pte, tmp_path / "model.tflite":
        np.testing.assert_array_equal(
            ethosc.simulate(file, inputs), ethosc.simulate(plain.pte, inputs)
        )


@pytest.mark.parametrize(
    ("function", "target", "reason"),
    [(torch.matmul, U85, "nothing on the U85"), (torch.add, U55, "no product")],
)
def test_it_says_when_it_changes_nothing(function, target, reason):
    model, samples = Fn(function), samples_for((32, 32), (32, 32))
    result = ethosc.compile(model, samples, target, precision="int8", runtime_weights=True)
    assert reason in " ".join(result.report.notes)
    assert sqnr(function(*samples[0]), ethosc.simulate(result.pte, samples[0])[0]) > 30
