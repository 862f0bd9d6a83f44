"""Compile time and peak memory: ethosc against ExecuTorch, and ethosc as its input grows."""

import fnmatch
import importlib
import json
import multiprocessing
import os
import platform
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import isolate
from benchmarks.cases import CASES
from benchmarks.cases.case import Case, image, plain
from benchmarks.cases.operators import first
from benchmarks.memory import PeakMemory
from benchmarks.store import Row, Rows, Store
from benchmarks.targets import MAIN
from benchmarks.worker import chosen, prepare_torch


def gru(steps: int) -> Case:
    return plain(lambda: first(nn.GRU(16, 32, batch_first=True)), (1, steps, 16))


def stack(layers: int, side: int = 16) -> Case:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())

    return image(lambda: nn.Sequential(*(block() for _ in range(layers))), (1, 16, side, side))


# Each case, and how many samples a generator gives in place of its own. A sample of the last two
# takes 256 KiB, so that keeping them would show.
PROBES: dict[str, tuple[Case, int | None]] = {
    "memory/mobilenet_v2": (CASES["net/mobilenet_v2"], None),
    "scaling/steps_20": (gru(20), None),
    "scaling/steps_200": (gru(200), None),
    "scaling/layers_10": (stack(10), None),
    "scaling/layers_100": (stack(100), None),
    "scaling/samples_100": (stack(3, 64), 100),
    "scaling/samples_1000": (stack(3, 64), 1000),
}


def run(patterns: list[str], store: Store) -> None:
    """Replaces the stored times, since times from different runs cannot be compared."""
    about = {"machine": machine()}
    if names := chosen(patterns, networks_only=True):
        times = {flow: _afresh(_time_networks, flow, names) for flow in ("ethosc", "executorch")}
        rows = {name: {flow: times[flow][name].get("seconds") for flow in times} for name in names}
        store.write("timing", MAIN, rows, about)
    probes = {}
    for name in PROBES:
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            probes[name] = _afresh(_probe, name)
            print(name, json.dumps(probes[name]), flush=True)
            store.write("scaling", MAIN, probes, about)


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}"


def _afresh(function: Callable[..., Row], *arguments: object) -> Row:
    """In a new interpreter, which holds only what this measurement imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _time_networks(flow: str, names: list[str]) -> Rows:
    build = importlib.import_module(f"benchmarks.flows.{flow}").build
    importlib.import_module("timm")
    prepare_torch()

    def job(case: Case, folder: Path) -> Row:
        return {"seconds": _clock(build, *_export(case))}

    rows = {}
    for name, row in isolate.run({name: partial(job, CASES[name]) for name in names}):
        print("timing", flow, name, json.dumps(row), flush=True)
        rows[name] = row
    return rows


def _probe(name: str) -> Row:
    build = importlib.import_module("benchmarks.flows.ethosc").build
    prepare_torch()
    case, count = PROBES[name]
    # What only a first compile pays would hide how the time grows.
    build(*_export(stack(1)), MAIN)
    exported, samples = _export(case)
    stream = (tuple(map(torch.randn, case.shapes)) for _ in range(count or 0))
    with PeakMemory() as peak:
        seconds = _clock(build, exported, stream if count else samples)
    return {"seconds": seconds, "peak_mib": peak.mib}


def _export(case: Case) -> tuple[torch.export.ExportedProgram, list[tuple[Tensor, ...]]]:
    model, samples = case.build()
    return torch.export.export(model, samples[0]), samples


def _clock(
    build: Callable[..., object],
    exported: torch.export.ExportedProgram,
    samples: Iterable[tuple[Tensor, ...]],
) -> float:
    """CPU seconds of this process and of its children, which a busy machine changes little."""
    start = sum(os.times()[:4])
    build(exported, samples, MAIN)
    return round(sum(os.times()[:4]) - start, 2)
