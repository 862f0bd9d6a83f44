"""What cannot run on the NPU stays on the CPU, in as few pieces as possible, and is named."""

import pytest
import torch
from torch import nn
from witness import U55, Fn, built, outputs_of, samples_for, sqnr

import ethosc
from ethosc import ir
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela
from ethosc.errors import VelaError
from ethosc.pipeline.evaluator import IntegerEvaluator
from ethosc.runtime import read_program
from ethosc.target import resolve
from ethosc.tune import Goal, Tuner


class Sorted(nn.Module):
    def forward(self, x):
        return x.sort(-1).values


def with_sort():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Sorted(), nn.Linear(8, 4))


def test_the_user_is_told_which_where_and_why():
    with pytest.warns(UserWarning, match=r"sort in 2 \(test_fallback.py:\d+\) runs on the CPU"):
        result = ethosc.compile(with_sort(), samples_for((2, 8)))
    assert not result.report.fully_delegated
    program = read_program(result.pte)
    assert len(program.npu_calls) == 2
    assert any("topk" in name for name in program.cpu_operators)
    assert ethosc.validate(with_sort(), result, samples_for((2, 8))).worst_sqnr_db > 30
    with pytest.raises(ethosc.Error, match="sort in 2"):
        _ = result.tflite


def test_require_npu_makes_it_an_error():
    with pytest.raises(ethosc.Error, match=r"sort in 2.*no lowering") as raised:
        ethosc.compile(with_sort(), samples_for((2, 8)), require_npu=True)
    assert raised.value.exit_status == 1


@pytest.mark.parametrize(
    ("function", "delegates"),
    [
        # The two CPU ops are independent, so they share one gap.
        (lambda x: (x.tanh().sort().values + x).sigmoid() * (x * x).sort(0).values, 2),
        (lambda x: x.reshape(4, 4).sort().values.t().tanh(), 1),
        (lambda x: torch.gather(x.tanh(), 1, x.tanh().argsort(1)) + x, 2),
        (lambda x: torch.nextafter(x, x.flip(0)).relu() + 1, 1),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * x, 2),
        (lambda x: x.sort().values, 0),
    ],
)
def test_as_few_delegates_as_possible(function, delegates):
    samples = samples_for((2, 8))
    result = built(function, samples)
    assert result.report.delegates == delegates
    assert sqnr(function(*samples[0]), outputs_of(result, U55, samples)[0][0]) > 20


def test_the_u55_looks_up_embeddings_on_the_cpu():
    torch.manual_seed(0)
    samples = [(torch.randint(0, 20, (1, 5)),) for _ in range(4)]
    with pytest.warns(UserWarning, match="cannot gather"):
        report = ethosc.compile(nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3)), samples).report
    assert [fallback.place.op for fallback in report.fallbacks] == ["embedding"]
    assert report.errors[0].sqnr_db > 30


class VelaWithoutPools(Vela):
    def compile(self, graph, *args, **kwargs):
        if any(node.match(ir.MaxPool) for node in graph.nodes):
            raise VelaError("Vela refused it: an operation could not run on NPU")
        return super().compile(graph, *args, **kwargs)


def test_only_the_node_that_vela_rejects_leaves_the_npu():
    layers = nn.Conv2d(2, 4, 3), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.Sigmoid()
    samples = samples_for((1, 2, 8, 8))
    result = built(nn.Sequential(*layers), samples)
    with VelaWithoutPools(resolve()) as vela:
        tuner = Tuner(vela, Goal(), Schedule())
        plan = IntegerEvaluator(None, result.plan.signature, tuner).plan(result.candidate)
    assert [origin.module for origin in plan.fallbacks] == ["2"]
    assert len(plan.regions) == 2


def test_an_empty_part_of_a_concat_is_dropped():
    module = Fn(lambda x: torch.cat([x[:, :0], x.tanh()], 1))
    assert built(module, samples_for((2, 8))).report.fully_delegated
