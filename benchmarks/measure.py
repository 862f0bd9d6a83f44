"""What every flow is measured with: one Vela configuration and one error measure."""

import csv
import math
import os
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from ethosu.vela import vela

from benchmarks.cases.case import Samples, as_tuple
from benchmarks.isolate import fork
from benchmarks.store import Row
from benchmarks.targets import TARGETS
from ethosc.formats.payload import Payload
from ethosc.stream import time_stream
from ethosc.target import resolve


def timed(payload: Payload, target: str) -> Row:
    """The timing model's two estimates. For the U85 there is only Vela's, from `run_vela`."""
    if "u85" in target:
        return {}
    timing = time_stream(payload, resolve(target, *TARGETS[target]))
    return {"cycles": timing.cycles, "corrected_cycles": timing.corrected_cycles}


def run_vela(model: Path, target: str, out: Path, extra: Sequence[str]) -> Row:
    """Vela's own figures for a .tosa or .tflite file."""
    system, memory = TARGETS[target]
    arguments = [
        str(model), f"--output-dir={out}", *extra,
        f"--accelerator-config={target}", "--config=Arm/vela.ini",
        f"--system-config={system}", f"--memory-mode={memory}",
    ]  # fmt: skip

    def work() -> int:
        try:
            return vela.main(arguments)
        except Exception:
            traceback.print_exc()
            return 1

    log = out.with_suffix(".log")
    status = os.waitpid(fork(work, log), 0)[1]
    printed = log.read_text(errors="replace")
    if status:
        raise RuntimeError("Vela: " + printed.strip()[-200:])
    with next(out.glob("*_summary_*.csv")).open() as summary:
        row = next(csv.DictReader(summary))
    flash = float(row["off_chip_flash_memory_used"]) + float(row["dram_memory_used"])
    cpu_ops = int(re.findall(r"CPU operators = (\d+)", printed)[0])
    return {
        "vela_cycles": round(float(row["cycles_total"])),
        "sram_kib": round(float(row["sram_memory_used"]), 2),
        "flash_kib": round(flash, 2),
        "vela_cpu_ops": cpu_ops,
    }


def for_size(model: Path, target: str, folder: Path, extra: Sequence[str] = ()) -> Row:
    """The SRAM of the same file under `--optimise Size`."""
    row = run_vela(model, target, folder / "size", [*extra, "--optimise=Size"])
    return {"sram_kib": row["sram_kib"]}


def fidelity(
    model: torch.nn.Module, samples: Samples, run: Callable[[list[np.ndarray]], list[np.ndarray]]
) -> Row:
    """Worst output's signal-to-noise ratio against the float model; agreement for indices."""
    wanted = [as_tuple(model(*sample)) for sample in samples]
    got = [run([x.numpy() for x in sample]) for sample in samples]
    figures: dict[str, float] = {}
    for index in range(len(wanted[0])):
        want = np.concatenate([w[index].numpy().ravel() for w in wanted]).astype(np.float64)
        have = np.concatenate([np.ravel(g[index]) for g in got]).astype(np.float64)
        if wanted[0][index].is_floating_point():
            noise = max(np.sum((want - have) ** 2), 1e-10 * np.sum(want**2), 1e-300)
            name, value = "sqnr_db", round(10 * math.log10(np.sum(want**2) / noise), 1)
        else:
            name, value = "agreement", round(float(np.mean(want == have)), 3)
        figures[name] = min(value, figures.get(name, value))
    return figures
