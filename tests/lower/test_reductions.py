import math
import random

import numpy as np
import pytest
import torch
from witness import CHIPS, U55, U85, Fn, built, check, outputs_of, samples_for

import ethosc
from ethosc.runtime import read_program

SIZES = [1, 1, 2, 3, 7, 16, 31, 64, 97, 256, 401, 1009]


def random_reduction(seed):
    r = random.Random(seed)
    while True:
        shape = [r.choice(SIZES) for _ in range(r.randint(1, 6))]
        if seed % 4 == 0:
            shape[r.randrange(len(shape))] = r.choice([65537, 70000, 100003])
        if 1 < math.prod(shape) <= 250_000:
            return shape, tuple(r.sample(range(len(shape)), r.randint(1, len(shape)))), r


def assert_within_one_level(op, shape, axes, keep, offset, target, wide=False):
    samples = samples_for(shape, count=2, offset=offset)
    result = built(Fn(lambda x: op(x, axes, keep)), samples, target, wide)
    assert result.report.fully_delegated
    (source,), (out,) = result.plan.regions[0].inputs, result.plan.regions[0].outputs
    for (x,), (actual,) in zip(samples, outputs_of(result, target, samples), strict=True):
        stored = torch.from_numpy(source.quant.dequantize(source.quant.quantize(x.numpy())))
        exact = np.clip(op(stored, axes, keep).numpy(), out.quant.low, out.quant.high)
        assert actual.shape == exact.shape
        assert np.abs(actual.numpy() - exact).max() <= out.quant.scale
    return result


@pytest.mark.parametrize("seed", range(32))
def test_mean_and_sum_are_within_one_level_of_exact_arithmetic(seed):
    shape, axes, r = random_reduction(seed)
    op, offset = r.choice([torch.mean, torch.sum]), r.choice([0, 1, -2, 5, -5])
    assert_within_one_level(op, shape, axes, r.random() < 0.5, offset, r.choice(CHIPS))


def test_the_mean_that_started_the_project_reads_its_input_about_once():
    report = assert_within_one_level(torch.mean, (1, 256, 400), (1, 2), True, 0, U55).report
    # Reading the input takes 12,800 cycles, at 8 bytes each.
    assert report.cycles <= 1.25 * 12_800
    assert report.scratch_bytes <= 102 * 1024


def test_the_mean_in_int16_would_overflow_one_int32_and_does_not():
    assert_within_one_level(torch.mean, (1, 256, 400), (1, 2), True, 9, U55, wide=True)
    check(lambda x: x.mean((1, 2)), (1, 256, 400), wide=True, db=60)


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize(("shape", "axis"), [((2, 21, 9), 1), ((3, 1000), -1), ((1, 70000), 1)])
def test_argmax_of_any_depth_takes_the_first_of_equals(shape, axis, target):
    torch.manual_seed(0)
    # Few distinct values, far apart: many ties, and none that rounding makes.
    samples = [
        (torch.randint(0, max(shape) // 4 % 60 + 3, shape).float().sqrt(),) for _ in range(2)
    ]
    module = Fn(lambda x: (x.argmax(axis).int(), x.argmin(axis).int()))
    check(module, samples=samples, target=target, agreement=1.0)


def test_an_int64_index_leaves_only_its_cast_to_the_cpu():
    samples = samples_for((4, 10))
    result = ethosc.compile(Fn(lambda x: x.max(1).indices), samples)
    others = [op for op in read_program(result.pte).cpu_operators if "quantize" not in op]
    assert len(others) == 1
    assert "copy" in others[0]
    (indices,) = ethosc.simulate(result.pte, [samples[0][0].numpy()])
    assert indices.dtype == np.int64
    assert indices.tolist() == samples[0][0].argmax(1).tolist()


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.cumsum(1), (2, 1500)),
        (lambda x: torch.var_mean(x, (0, 2)), (4, 6, 50)),
        (lambda x: x.std(), (1, 300, 500)),
        (lambda x: x.norm(p=3, dim=1), (4, 40)),
        (lambda x: torch.aminmax(x, dim=0), (1009, 3)),
        (lambda x: (x > 2).any(1), (8, 40)),
    ],
)
def test_other_reductions(function, shape):
    check(function, shape, db=28)
