"""Measures ethosc through its one-call API: in int8 like its peers, and otherwise by default."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases.case import Case
from benchmarks.referee import judge
from benchmarks.store import Row
from benchmarks.targets import TARGETS

# Asking for the name loads the compiler here, once, ahead of the forks.
from ethosc import compile as ethosc_compile
from ethosc.export import pte  # noqa: F401


def build(
    exported: torch.export.ExportedProgram,
    samples: Iterable[tuple[torch.Tensor, ...]],
    target: str,
    **options: Any,
) -> Any:
    result = ethosc_compile(
        exported, samples, target, *TARGETS[target], precision="int8", **options
    )
    assert result.pte, "the file is written only when it is asked for, and that takes time too"
    return result


def flow(case: Case, target: str, folder: Path, **options: Any) -> Row:
    model, samples = case.build()
    exported = torch.export.export(model, samples[0])
    start = time.perf_counter()
    result = build(exported, samples, target, **options)
    seconds = round(time.perf_counter() - start, 1)
    files = [folder / f"delegate{index}.tosa" for index in range(len(result.delegates))]
    for file, delegate in zip(files, result.delegates, strict=True):
        file.write_bytes(delegate.tosa)
    flags = list(result.delegates[0].vela_flags) if files else []
    row = judge(result.pte, files, flags, case.build()[0], samples, target, folder)
    return row | {"seconds": seconds}
