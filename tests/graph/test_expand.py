"""Ops that are computed with simpler ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from witness import U55, U85, Fn, built, check, samples_for

torch.manual_seed(0)
POINTS, GRID = torch.randn(300, 8), torch.rand(2, 3, 4, 2) * 2.4 - 1.2
SPREAD, ORDER = torch.rand(3) + 0.5, torch.tensor([4, 0, 3])
IMAGE, PAIR = [(2, 3, 7, 6)], [(4, 30), (4, 30)]


def unpooled(x):
    y, indices = F.max_pool2d(x.round(), 2, return_indices=True)
    return F.max_unpool2d(y.tanh(), indices, 2, output_size=x.shape)


def unpooled_at_constants(x):
    indices = torch.tensor([[0, 3], [9, 14]]).expand(2, 3, 2, 2)
    return F.max_unpool2d(x[..., :2, :2], indices, 2)


def eval_norm(x):
    return torch.native_batch_norm(x, SPREAD, None, SPREAD, SPREAD, False, 0.1, 1e-5)[0]


CASES = {
    "native_batch_norm": (eval_norm, IMAGE),
    "native_layer_norm": (
        lambda x: torch.native_layer_norm(x + 1, [7, 6], None, None, 1e-5),
        IMAGE,
    ),
    "unfold": (lambda x: F.unfold(x, (3, 2), (1, 2), (1, 0), (2, 1)), IMAGE),
    "fold": (lambda x: F.fold(x, (5, 6), 2, 1, (0, 1), (1, 2)), [(2, 8, 16)]),
    "bilinear": (nn.Bilinear(30, 30, 5), PAIR),
    "vecdot": (lambda a, b: torch.linalg.vecdot(a, b, dim=0), PAIR),
    "cross": (lambda a, b: torch.cross(a[:3], b[:3], 0), PAIR),
    "narrow_copy": (lambda x: torch.narrow_copy(x, -1, -4, 3), IMAGE),
    "cdist": (torch.cdist, PAIR),
    "cdist of order 1": (lambda a, b: torch.cdist(a, b[:3], 1), PAIR),
    "cdist to a codebook": (lambda x: torch.cdist(x, POINTS + 3), [(20, 8)]),
    "pdist": (F.pdist, PAIR[:1]),
    "cumprod": (lambda x: (x.tanh() / 4 + 1).cumprod(2), IMAGE),
    "max_unpool at constants": (unpooled_at_constants, IMAGE),
    "grid_sample": (lambda x: F.grid_sample(x, GRID, align_corners=False), IMAGE),
    "nearest": (lambda x: F.grid_sample(x, GRID, "nearest", "border", True), IMAGE),
    "bicubic": (lambda x: F.grid_sample(x, GRID, "bicubic", "reflection", False), IMAGE),
    "atan2": (lambda a, b: torch.atan2(a.round() * 2 + 1, b), [(4, 30), (30,)]),
    "pow": (lambda a, b: (a.abs() + 0.2) ** b.tanh(), PAIR),
    "pow of negatives": (lambda x: x.tanh() ** torch.arange(6.0), IMAGE),
    "logaddexp": (torch.logaddexp, PAIR),
    "xlogy": (lambda a, b: torch.xlogy(a, b.abs() + 0.5), PAIR),
    "index_copy": (lambda a, b: a.index_copy(1, ORDER, b[:, :3]), PAIR),
    "index_add": (lambda a, b: a.index_add(1, ORDER // 2, b[:, :3], alpha=2), PAIR),
    "scatter": (lambda a, b: a.scatter(1, ORDER[None], b), PAIR),
    "diag_embed": (lambda x: torch.diag_embed(x[0, 0], 1), IMAGE),
}


@pytest.mark.parametrize("name", CASES)
def test_against_float(name):
    function, shapes = CASES[name]
    check(function, *shapes, target=(U55, U85)[len(name) % 2], db=22 if name == "atan2" else 30)


def test_prod():
    check(lambda x: (x.tanh() / 2 + 1).prod(1), (20, 7))


@pytest.mark.parametrize("target", [U55, U85])
def test_max_unpool_puts_each_value_where_its_pool_found_it(target):
    samples = [(x.round(),) for (x,) in samples_for(*IMAGE)]
    check(unpooled, samples=samples, target=target)


def test_a_negative_eps_is_left_to_the_cpu():
    report = built(Fn(lambda x: F.layer_norm(x * 9, [30], eps=-0.5)), samples_for((4, 30))).report
    assert ["eps is negative" in x.reason for x in report.fallbacks] == [True]
