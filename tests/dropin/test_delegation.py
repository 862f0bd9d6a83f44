"""What ExecuTorch's log and tools are told, and what is kept from the NPU."""

import logging

import pytest
import torch
from arm_script import int8_quantizer, lowered, quantized
from executorch.devtools.backend_debug import get_delegation_info
from executorch.devtools.etrecord import parse_etrecord
from executorch.exir.backend.operator_support import DontPartition
from executorch.exir.dialects._ops import ops
from torch import nn
from witness import Fn, samples_for, sqnr

import ethosc

SAMPLES = samples_for((1, 8))


def sorting():
    layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    return quantized(Fn(lambda m, x: m(x).sort().values, layers), SAMPLES, int8_quantizer())


def test_the_log_says_what_was_delegated_and_what_was_not(caplog, tmp_path):
    spec = ethosc.EthosUCompileSpec("ethos-u55-128").dump_intermediate_artifacts_to(tmp_path)
    with caplog.at_level(logging.INFO, "executorch.backends.arm.tosa.partitioner"):
        lowered(sorting(), spec)
    lines = [x.message for x in caplog.records if x.name.endswith("tosa.partitioner")]
    assert [line.split()[:2] for line in lines[1:]] == [
        ["Delegated", "aten.linear.default"],
        ["Delegated", "aten.tanh.default"],
        ["Delegated", "aten.linear.default"],
        ["Rejected", "sort"],
    ]
    assert "witness.py:" in lines[-1]
    assert "no lowering" in lines[-1]
    assert (tmp_path / "partition_report.txt").read_text().splitlines() == lines


def test_delegation_info_and_an_etrecord_name_the_models_ops(tmp_path):
    edge, _ = lowered(sorting(), generate_etrecord=True)
    edge.to_executorch().get_etrecord().save(str(tmp_path / "etrecord.bin"))
    recorded = parse_etrecord(str(tmp_path / "etrecord.bin")).edge_dialect_program
    wanted = {
        "aten_linear_default": (2, 0),
        "aten_tanh_default": (1, 0),
        "aten_sort_default": (0, 1),
    }
    for program in edge.exported_program(), recorded:
        table = get_delegation_info(program.graph_module).delegation_by_operator
        counts = {name: (row.delegated, row.non_delegated) for name, row in table.items()}
        assert {name: x for name, x in counts.items() if name in wanted or x[0]} == wanted | {
            "getitem": counts["getitem"]
        }


def test_an_additional_check_keeps_its_op_on_the_cpu():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    program = quantized(model, SAMPLES, int8_quantizer())
    edge, report = lowered(program, checks=[DontPartition(ops.edge.aten.tanh.default)])
    assert [(x.place.op, x.reason) for x in report.fallbacks] == [
        ("tanh", "the check DontPartition rejected it")
    ]
    assert report.delegates == 2
    assert sqnr(model(*SAMPLES[0]), edge.exported_program().module()(*SAMPLES[0])) > 30


def branch(layer, x):
    y = layer(x)
    return torch.cond(x.sum() > 0, lambda y: layer(y).tanh(), lambda y: y.cos() * 3, (y,))


def loop(layer, x):
    start = torch.tensor(0), layer(x)
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.tanh()), start)[1]


def test_a_loop_is_refused_since_executorch_cannot_run_one():
    model = Fn(loop, nn.Linear(8, 8)).requires_grad_(False)
    with pytest.raises(ethosc.Error, match=r"no while_loop.*unroll"):
        lowered(quantized(model, SAMPLES, int8_quantizer()))


def test_a_branch_stays_on_the_cpu():
    model = Fn(branch, nn.Linear(8, 8)).requires_grad_(False)
    edge, report = lowered(quantized(model, SAMPLES, int8_quantizer()))
    assert report.delegates == 1
    for (x,) in SAMPLES[:4]:
        assert sqnr(model(x), edge.exported_program().module()(x)) > 25
    assert edge.to_executorch().buffer
