"""A first convolution reads uint8 pixels where they lie."""

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, sqnr

import ethosc

FRAMES = np.random.default_rng(0).integers(0, 256, (8, 1, 48, 48, 3), np.uint8)


def two_readers(first, second, x):
    return first(x) + second(x).repeat(1, 2, 1, 1)


def pooled():
    """Its later tensors are small enough to take the input's memory."""
    return nn.Sequential(nn.Conv2d(3, 4, 3, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))


MODELS = {
    "padded": lambda: nn.Conv2d(3, 4, 3, 2, 1),
    "chain": pooled,
    "two readers": lambda: Fn(two_readers, nn.Conv2d(3, 6, 3, 2), nn.Conv2d(3, 3, 3, 2, groups=3)),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [("padded", "ethos-u65-256"), ("chain", "ethos-u55-64"), ("two readers", "ethos-u55-64")],
)
def test_uint8_pixels_cost_no_more_than_int8_ones(name, target):
    torch.manual_seed(0)
    model = MODELS[name]().eval().requires_grad_(False)
    options = {"input_layout": "nhwc", "mean": 0.4, "std": 0.3, "precision": "int8"}
    example = torch.zeros(1, 3, 48, 48)
    unsigned, signed = (
        ethosc.compile(model, FRAMES, target, example_inputs=example, pixels=kind, **options)
        for kind in ("uint8", "int8")
    )
    assert unsigned.report.sram_bytes == signed.report.sram_bytes
    assert unsigned.report.cycles == pytest.approx(signed.report.cycles, rel=0.02)
    wanted = model(torch.tensor((FRAMES[0] / 255 - 0.4) / 0.3).float().permute(0, 3, 1, 2))
    assert sqnr(wanted, ethosc.simulate(unsigned.pte, [FRAMES[0]])[0]) > 30
