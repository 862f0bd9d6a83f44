"""Tiny cases through the flows, the referee and the runner."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import isolate
from benchmarks.cases import CASES
from benchmarks.cases.case import plain
from benchmarks.flows import ethosc, floor
from benchmarks.memory import PeakMemory
from benchmarks.referee import judge
from benchmarks.store import Row, Store
from benchmarks.targets import MAIN

TINY = plain(lambda: nn.Linear(32, 16), (8, 32))


def test_the_referee_accepts_ethosc_but_not_another_models_tosa(tmp_path: Path) -> None:
    row = ethosc.flow(TINY, MAIN, tmp_path)
    assert row["status"] == "npu"
    assert row["cycles"] > 0
    assert row["sqnr_db"] > 30

    model, samples = plain(lambda: nn.Sequential(nn.Linear(32, 16), nn.ReLU()), (8, 32)).build()
    other = ethosc.build(torch.export.export(model, samples[0]), samples, MAIN)
    (folder := tmp_path / "other").mkdir()
    with pytest.raises(AssertionError, match="not from this TOSA"):
        judge(other.pte, [tmp_path / "delegate0.tosa"], [], model, samples, MAIN, folder)


def test_floor_counts_macs_io_and_weights(tmp_path: Path) -> None:
    assert floor.flow(TINY, MAIN, tmp_path) == {"MACs": 32, "SRAM": 48, "flash": 512}


@pytest.mark.parametrize(
    ("name", "macs"),
    [("recurrent/lstm", 8 * 4 * 32 * (16 + 32)), ("matmul/causal_attention", 2 * 2 * 32 * 32 * 16)],
)
def test_floor_sees_into_fused_kernels(name: str, macs: int, tmp_path: Path) -> None:
    assert floor.flow(CASES[name], MAIN, tmp_path)["MACs"] == macs // 128


def test_a_failure_costs_only_its_own_case() -> None:
    def refuse(folder: Path) -> Row:
        raise ValueError(f"cannot use {folder}/model")

    jobs = {"raises": refuse, "dies": lambda _: os._exit(3), "works": lambda _: {"status": "npu"}}
    assert dict(isolate.run(jobs, 2)) == {
        "raises": {"status": "error", "why": "ValueError: cannot use model"},
        "dies": {"status": "error", "why": "ended with 3"},
        "works": {"status": "npu"},
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_includes_a_child() -> None:
    with PeakMemory() as alone:
        pass
    command = [sys.executable, "-c", "held = b'x' * (100 << 20); print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with PeakMemory() as both, subprocess.Popen(command, **pipes) as child:
        child.stdout.readline()
        both.sample()
        child.communicate(b"\n")
    assert 100 <= both.mib - alone.mib < 150


def test_stored_results_name_every_case() -> None:
    assert list(Store().rows("ideal")) == list(CASES)
