"""Sizes and spellings that the random models do not reach."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from witness import U85, Fn, check, check_other_forms, samples_for

import ethosc
from ethosc import ir

torch.manual_seed(0)
LARGE = {
    "tall kernel": (nn.Conv2d(1, 2, (70, 3)), (1, 1, 75, 8)),
    "kernel of great area": (nn.Conv2d(1, 2, 66), (1, 1, 68, 67)),
    "long kernel": (nn.Conv1d(1, 4, 4500, 500), (1, 1, 6000)),
    "long signal": (nn.Conv1d(2, 2, 5, groups=2), (1, 2, 70001)),
    "wide dilation": (nn.Conv1d(8, 8, 3, dilation=200, padding=200), (1, 8, 700)),
    "depthwise patches": (nn.Conv2d(8, 8, 7, 7, 3, groups=8), (1, 8, 30, 30)),
    "many groups": (nn.Conv2d(160, 160, 1, groups=80), (1, 160, 3, 3)),
    "deep linear": (nn.Linear(70000, 3), (1, 70000)),
    "wide linear": (nn.Linear(2, 70000), (1, 2)),
    "many rows": (nn.Linear(2, 3), (70001, 2)),
    "tall pool": (nn.MaxPool2d((300, 2), 1), (1, 2, 305, 4)),
    "large average": (nn.AvgPool2d(70, 2, 5), (1, 2, 72, 72)),
    "long transpose": (Fn(lambda x: x.transpose(1, 2).tanh()), (1, 70000, 3)),
    "long resize": (nn.Upsample(scale_factor=2.5, mode="linear"), (1, 2, 3000)),
    "long shuffle": (Fn(lambda x, i=torch.randperm(1500): x[:, i].tanh()), (2, 1500)),  # noqa: B008
    "many parts": (Fn(lambda x: torch.cat([x[:, i : i + 2] for i in range(90)], 1)), (2, 100)),
    "long softmax": (nn.Softmax(-1), (1, 70000)),
}


@pytest.mark.parametrize("name", LARGE)
def test_beyond_one_operations_limits(name):
    module, shape = LARGE[name]
    result = check(module, samples=samples_for(shape, count=2), db=24)
    for node in result.plan.regions[0].compiled.graph.nodes:
        if isinstance(op := node.op, ir.Conv):
            assert op.rows.extent <= 64
            assert op.rows.extent * op.columns.extent <= 4096
            assert abs(op.weights.astype(int)).sum((1, 2, 3)).max() <= 127 * 65536
        if isinstance(op, ir.Window):
            assert max(op.rows.stride, op.columns.stride) <= 3
            assert op.rows.extent <= 256


@pytest.mark.parametrize(
    "module",
    [
        nn.LayerNorm(64),
        nn.LayerNorm(200),
        nn.RMSNorm(64),
        nn.GroupNorm(16, 16),
        Fn(lambda x: F.normalize(x, dim=-1)),
        Fn(lambda x: F.cosine_similarity(x, x.roll(1, -1) + x, -1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("wide", [False, True])
def test_norms_lose_nothing_more_than_the_input_when_rows_differ_thirty_times(module, wide):
    width = getattr(module, "normalized_shape", [64])[0]
    rows = torch.logspace(0, -1.477, 16)[:, None]
    samples = [(x * rows,) for (x,) in samples_for((1, 16, width))]
    check(module, samples=samples, wide=wide, db=50 if wide else 18)


def length(x):
    return x.norm(dim=-1, keepdim=True)


def power(x):
    return x.square().sum(-1, keepdim=True)


@pytest.mark.parametrize(
    "unit",
    [
        lambda x: x / length(x).clamp(min=1e-12),
        lambda x: x / (length(x) + 1e-8),
        lambda x: x / torch.maximum(torch.tensor(1e-6), length(x)),
        lambda x: x * length(x).clamp_min(1e-12).reciprocal(),
        lambda x: x / power(x).sqrt().clamp(min=1e-12),
        lambda x: x / (power(x).sqrt() + 1e-10),
        lambda x: x * power(x).clamp(min=1e-12).rsqrt(),
    ],
)
def test_a_row_of_zeros_is_normalized_however_the_division_is_guarded(unit):
    rows = torch.tensor([0, 0.3, 0.5, 1])[:, None]
    check(unit, samples=[(x * rows,) for (x,) in samples_for((1, 4, 32))], db=28)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda x: x / length(x).clamp(min=6),
        lambda x: x / (length(x) + 3),
        lambda x: x / length(x).clamp(1e-12, 4),
        lambda x: x * power(x).clamp(min=40).rsqrt(),
    ],
)
def test_a_bound_on_a_length_that_matters_is_kept(scaled):
    check(scaled, (1, 4, 32))


@pytest.mark.parametrize(
    "ratio",
    [
        lambda x: F.normalize(x, p=1, dim=-1),
        lambda x: x / (x.abs().amax(-1, keepdim=True) + 1e-8),
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
        lambda x: x.relu().sum(-1) / (x > 0).float().sum(-1).clamp(min=1e-9),
    ],
)
def test_zero_over_a_guard_does_not_take_the_range_from_other_rows(ratio):
    rows = torch.tensor([0, 0.3, 0.5, 1])[:, None]
    check(ratio, samples=[(x * rows,) for (x,) in samples_for((1, 4, 32))], db=28)


def test_normalizing_an_axis_of_one_element_gives_its_sign():
    samples = [(torch.logspace(-14, -10, 64)[None] * x.sign(),) for (x,) in samples_for((1, 64))]
    check(lambda x: F.normalize(x, dim=0), samples=samples, wide=True, db=30)


@pytest.mark.parametrize("reader", [nn.LogSoftmax(-1), nn.LayerNorm(26), lambda x: x.var(-1)])
def test_what_reads_a_sign_in_int16_is_not_rounded_to_whole_numbers(reader):
    check(Fn(lambda x: reader(x.sign())), (5, 26), wide=True, db=35)


@pytest.mark.parametrize("kind", [nn.Softmax, nn.LogSoftmax])
def test_softmax_when_rows_differ_thirty_times(kind):
    rows = torch.logspace(0.5, -0.977, 16)[:, None]
    check(kind(-1), samples=[(x * rows,) for (x,) in samples_for((1, 16, 100))], db=26)


def masked(fill):
    mask = torch.ones(6, 6).triu(1).bool()
    return lambda q: (q @ q.mT / 3).masked_fill(mask, fill).softmax(-1) @ q


SPELLINGS = {
    "bicubic": (lambda x: F.interpolate(x, (9, 13), mode="bicubic"), (1, 3, 6, 7)),
    "antialiased": (
        lambda x: F.interpolate(x, (4, 5), mode="bilinear", antialias=True),
        (1, 3, 16, 17),
    ),
    "area": (lambda x: F.interpolate(x, (4, 5), mode="area"), (1, 3, 16, 17)),
    "mask of -inf": (masked(-torch.inf), (1, 6, 8)),
    "mask of -1e9": (masked(-1e9), (1, 6, 8)),
    "grouped queries": (
        lambda q: F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], enable_gqa=True),
        (1, 4, 5, 8),
    ),
    "diagonal": (lambda x: x.diagonal(1, 1, 2).tanh(), (2, 6, 6)),
    "paired indices": (lambda x: x[:, [0, 2, 1], [3, 3, 0]].tanh(), (2, 4, 5)),
    "rank 6": (lambda x: x.permute(5, 3, 1, 0, 4, 2).tanh(), (2, 3, 4, 2, 3, 5)),
    "triangle": (lambda x: x.tril() + x.mT.triu(1), (2, 5, 5)),
    "outer": (lambda x: torch.outer(x[0], x[1]), (2, 9)),
    "lerp": (lambda x: torch.lerp(x[0], x[1], x[2].sigmoid()), (3, 40)),
    "hypot": (lambda x: torch.hypot(x[0], x[1]), (2, 400)),
    "scalar": (lambda x: x.sum() * x.mean() + 1, (3, 5)),
    "an activation of one's own": (lambda x: x + torch.sin(2 * x) ** 2 / 2, (4, 50)),
    "handwritten rms norm": (lambda x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(), (6, 32)),
    "in-place through a view": (lambda x: (y := x * 2, y[:, 1:3].zero_())[0], (4, 6)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    function, shape = SPELLINGS[name]
    check_other_forms(check(function, shape, db=27), "ethos-u55-128", 0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_with_state_store_their_weights_once(kind):
    layer = kind(8, 32, num_layers=2, bidirectional=True)
    state = (lambda h: (h, h * 2)) if kind is nn.LSTM else (lambda h: h)
    module = Fn(lambda m, x, h: m(x, state(h)), layer)
    short, long = (check(module, (steps, 1, 8), (4, 1, 32)) for steps in (2, 5))
    sizes = [len(x.plan.regions[0].compiled.payload.weights) for x in (short, long)]
    assert sizes[1] < 1.25 * sizes[0]


def test_a_jump_in_int16_is_not_smeared():
    samples = [(torch.linspace(-1, 1, 4001)[None],)] * 2
    check(
        lambda x: (torch.where(x > 0.3001, x, -1.0), x < -0.2001),
        samples=samples,
        wide=True,
        db=60,
        agreement=1,
    )


def test_the_u85_gathers_at_computed_indices():
    torch.manual_seed(0)
    samples = [(torch.randint(0, 50, (2, 7), dtype=torch.int32),) for _ in range(4)]
    check(nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 4)), samples=samples, target=U85)


def test_masks_come_in_and_go_out():
    samples = [(x, y > 0) for x, y in samples_for((3, 20), (3, 20))]
    check(lambda x, m: (torch.where(m, x, -x), m & (x > 0)), samples=samples, agreement=0.97)


def test_core_aten_programs_are_whole_too():
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 8),
        nn.Flatten(),
    )
    model = nn.Sequential(*layers, nn.Linear(72, 9), nn.LayerNorm(9), nn.Softmax(-1)).eval()
    samples = samples_for((1, 3, 8, 8))
    exported = torch.export.export(model, samples[0]).run_decompositions()
    report = ethosc.compile(exported, samples).report
    assert report.fully_delegated
    assert report.errors[0].sqnr_db > 25


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("factor", "channels"), [(3, 1), (2, 1), (2, 3)])
def test_pixel_shuffle_to_a_few_channels_is_right_in_every_form(factor, channels, wide):
    layers = nn.Conv2d(4, channels * factor**2, 3, padding=1), nn.PixelShuffle(factor)
    model = Fn(lambda m, x: m(x).permute(0, 2, 3, 1), nn.Sequential(*layers))
    result = check(model, (1, 4, 10, 24), wide=wide)
    for seed in range(4):
        check_other_forms(result, "ethos-u55-128", seed)


@pytest.mark.parametrize(("classes", "spread"), [(2, 4), (12, 1), (12, 6), (100, 0.3), (128, 4)])
def test_a_small_softmax_is_within_a_level_and_loads_no_wide_table(classes, spread):
    samples = [(x * spread,) for (x,) in samples_for((1, classes), count=32)]
    (compiled,) = check(nn.Softmax(-1), samples=samples, db=25).plan.regions
    graph, (source,), (result,) = compiled.region.graph, compiled.inputs, compiled.outputs
    assert not any(x.match(ir.Table) and len(x.op.entries) > 256 for x in graph.nodes)
    errors = []
    for (x,) in samples_for((1, classes), count=300, seed=1):
        levels = source.quant.quantize(x.numpy() * spread)
        wanted = torch.from_numpy(source.quant.dequantize(levels)).softmax(-1).numpy()
        actual = result.quant.dequantize(graph.evaluate([levels])[0])
        errors.append(np.abs(actual - wanted.clip(max=result.quant.high)).max())
    assert max(errors) < 0.9 * result.quant.scale
