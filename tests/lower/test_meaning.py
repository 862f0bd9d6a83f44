"""Corners of PyTorch's meaning that a lowering could get wrong without a sound."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from witness import U55, Fn, built, check, outputs_of, samples_for

import ethosc
from ethosc.errors import CompileError
from ethosc.graph.expand.quantized import DEQUANTIZE, QUANTIZE

CONSTANT = torch.linspace(-1, 2, 8).expand(4, 8)


def with_masks():
    return [
        (x, (y > -0.5).float().index_fill(1, torch.tensor(0), 1))
        for x, y in samples_for((8, 16), (8, 16))
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: (x * 10 + (1 - m) * -1e9).softmax(-1),
        lambda x, m: (x.masked_fill(m == 0, -torch.inf) / 10).softmax(-1),
        lambda x, m: (x * 0.5).masked_fill(m == 0, -torch.inf).exp(),
        lambda x, m: (x * 0.3).masked_fill(m == 0, -torch.inf).sigmoid(),
        lambda x, m: F.pad(x * 0.1, (0, 8), value=-torch.inf).exp(),
    ],
)
def test_masked_values_come_to_nothing(function):
    check(function, samples=with_masks(), db=24)


def test_an_additive_mask_as_an_input():
    samples = [(x, (1 - m) * -1e9) for x, m in with_masks()]
    check(lambda x, m: (x * 5 + m).softmax(-1), samples=samples, db=26)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.cosine_similarity(CONSTANT, x),
        lambda x: torch.lerp(CONSTANT, x, 0.3),
        lambda x: torch.hypot(CONSTANT, x),
        lambda x: torch.div(1.0, x.abs() + 1),
        lambda x: F.layer_norm(x, (8,), x[0], x[1]),
        lambda x: (x * 2).add_(CONSTANT.double()) @ torch.eye(8),
        lambda x: (x > 0).sum(-1, dtype=torch.int32),
    ],
)
def test_unusual_operands(function):
    check(function, (4, 8), db=26)


def test_a_write_that_pytorch_loses_is_refused():
    """Functionalizing drops a write through the view that einsum returns."""
    with pytest.raises(CompileError, match="does not give PyTorch's output"):
        check(lambda x: (y := x * 2, torch.einsum("ab->ba", y).relu_())[0] > -0.5, (4, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_float_types(dtype):
    samples = [(x.to(dtype),) for (x,) in samples_for((1, 3, 8))]

    def run(layer, x):
        y = layer(x)[0]
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)

    check(Fn(run, nn.LSTM(8, 8, batch_first=True)).to(dtype), samples=samples, db=26)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: n.flip(0),
        lambda x, n: (x * 0 + 1.75).sum(-1, dtype=torch.int32),
        lambda x, n: (x > -9) & torch.arange(8),
        lambda x, n: torch.where(x > -9, 2**33, 0),
        lambda x, n: x.argmax(1) * 2**30,
        lambda x, n: n % 5,
    ],
)
def test_int64_arithmetic_is_left_to_the_cpu_and_is_exact(function):
    samples = [(x, torch.arange(4) + 2**33) for (x,) in samples_for((4, 8))]
    result = built(function, samples)
    assert result.report.fallbacks
    assert torch.equal(outputs_of(result, U55, samples)[0][0], function(*samples[0]))


def test_a_tensor_that_is_quantized_in_two_ways_keeps_both():
    def rounded(x, scale):
        arguments = scale, 0, -128, 127, torch.int8
        return DEQUANTIZE(QUANTIZE(x, *arguments), *arguments)

    check(
        lambda x: (rounded(rounded(x, 0.004).tanh(), 0.004), rounded(rounded(x, 0.03) * 2, 0.06)),
        (4, 64),
        db=35,
    )


def test_an_empty_output_is_no_trouble():
    assert built(lambda x: (x[:0] * 2, x * 2), samples_for((4, 8))).report.errors[1].sqnr_db > 35


def test_a_changed_input_is_noted():
    module = Fn(lambda x, h: h.copy_(h * 0.5 + x) * 2)
    report = ethosc.compile(module, samples_for((4,), (4,))).report
    assert "does not write that back" in report.notes[0]


def test_a_camera_takes_only_the_image_and_in_its_own_order():
    module = Fn(lambda m, x, h: m(x) + h, nn.Conv2d(3, 4, 1))
    samples = [
        (x.contiguous(memory_format=torch.channels_last), h)
        for x, h in samples_for((1, 3, 4, 6), (1, 4, 4, 6))
    ]
    image, state = ethosc.compile(module, samples, input_layout="nhwc", state={1: 0}).report.inputs
    assert (image.shape, image.dim_order) == ((1, 4, 6, 3), (0, 1, 2, 3))
    assert state.shape == (1, 4, 4, 6)
