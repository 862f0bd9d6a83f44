"""Reads and writes at run-time positions, and arithmetic on integers."""

import pytest
import torch
import torch.nn.functional as F
from witness import U55, U85, built, check, check_other_forms, outputs_of, sqnr

import ethosc
from ethosc import ir

TABLE = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))


def put(x, at, new):
    x = x.clone()
    x[:, at] = new
    return x


def put_one(x, mask):
    x = x.clone()
    x[mask] = 0.5
    return x


# Each takes x of (3, 6, 10), and four different positions from 0 to 5.
POSITIONS = {
    "index_select": lambda x, at: x.index_select(1, at),
    "last axis": lambda x, at: x[..., at.int() - 6],
    "two axes": lambda x, at: x[:, at, at.flip(0)],
    "axes apart": lambda x, at: x[torch.tensor([0, 2, 1, 1]), :, at],
    "one row": lambda x, at: x.tanh()[:, at[:1]],
    "constant table": lambda x, at: TABLE[at.reshape(2, 2)] + x[0, 0],
    "gather": lambda x, at: x.gather(2, at.reshape(2, 2, 1)),
    "gather rows": lambda x, at: x.gather(1, at[:3, None, None].expand(3, 1, 10)),
    "index_copy": lambda x, at: x.index_copy(1, at, x[:, :4].tanh()),
    "cache": lambda x, at: x.index_copy(1, at[:1], x[:, :1] * 0.5).softmax(1),
    "one row of a matrix": lambda x, at: x[0].index_copy(0, at[:1], x[1, :1]).relu(),
    "index_put": lambda x, at: put(x, at.int() - 6, x[0, 0]),
    "index_put of elements": lambda x, at: x[0].index_put((at, at.flip(0)), x[1, 0, :4]),
    "index_fill": lambda x, at: x.index_fill(2, at, 1.5),
    "scatter": lambda x, at: x[0, :2].scatter(1, at.reshape(2, 2), x[1, :2, :2]),
    "at a maximum": lambda x, at: x[1].index_select(
        0, (x[0, :, 0] * 0 + TABLE[:, 0]).argmax()[None]
    ),
    "through a mask": lambda x, at: put_one(x, x > 9),
}


def positions(count=4):
    torch.manual_seed(0)
    return [(torch.randn(3, 6, 10), torch.randperm(6)[:4]) for _ in range(count)]


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", POSITIONS)
def test_positions(name, target):
    samples = positions()
    if name in ("last axis", "index_put"):
        samples = [(x, at.int()) for x, at in samples]
    check(POSITIONS[name], samples=samples, target=target, wide=len(name) % 2, db=33)


@pytest.mark.parametrize("target", [U55, U85])
def test_a_write_changes_no_other_level_and_stays_inside(target):
    result = built(lambda x, at: x.index_copy(1, at[:1], x[:, :1] * 0), positions(), target)
    check_other_forms(result, target, 0)
    x = positions(5)[-1][0]
    (first,), (last,), (beyond,) = outputs_of(
        result, target, [(x, torch.full((4,), at)) for at in (0, 5, 9)]
    )
    assert torch.equal(first[:, 1:5], last[:, 1:5])
    assert not first[:, 0].any()
    assert not last[:, 5].any()
    assert torch.equal(beyond, last)
    nodes = result.plan.regions[0].compiled.graph.nodes
    assert any(node.match(ir.Scatter) for node in nodes) == (target == U85)


INTEGERS = {
    "sums": lambda a, b: (a + b - 7, 3 - a, torch.sub(a, b, alpha=3), -a, a.abs(), a.sign(), ~a),
    "products": lambda a, b: (b * b[0] * -3, b**2, b << 4, b.sum(1, dtype=torch.int32)),
    "floors": lambda a, b: (a // 7, a % 10, a >> 3, a & 15, a // 1, a % 100_003),
    "truncation": lambda a, b: (torch.div(a, 12, rounding_mode="trunc"), a.fmod(5)),
    "choices": lambda a, b: (a.clamp(-9, 900), a.maximum(b), torch.where(a < b, a, b + 1)),
    "masks": lambda a, b: (a >= a.roll(1, 0) * 0 + b, b == 3, (b > 0).int() + b),
}


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", INTEGERS)
def test_int32_arithmetic_is_exact(name, target):
    torch.manual_seed(0)
    sizes = 2 ** torch.arange(0, 32, 2)
    a = (torch.rand(4, 8, 16) * 2 - 1) * sizes * 1.9
    samples = list(zip(a.int(), torch.randint(-9, 9, (4, 8, 16), dtype=torch.int32), strict=True))
    check(INTEGERS[name], samples=samples, target=target, agreement=1)


def test_integers_that_only_the_cpu_reads_make_no_delegate_of_their_own():
    samples = [(torch.randint(5, (4,), dtype=torch.int32),) for _ in range(4)]
    result = built(lambda ids: F.embedding(ids + 1, TABLE).tanh(), samples)
    assert result.report.delegates == 1


def test_a_token_beyond_the_table_reads_its_end_and_no_other_memory():
    table = torch.nn.Embedding(10, 16).requires_grad_(False)
    result = ethosc.compile(table, [torch.randint(10, (4,)) for _ in range(8)], U85)
    (rows,) = ethosc.simulate(result.pte, [torch.tensor([-1, 10, 5000, 3]).numpy()])
    assert sqnr(table.weight[[9, 9, 9, 3]], rows) > 30
