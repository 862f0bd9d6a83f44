"""Every case on every size of U85: the simulator against the TOSA reference model."""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import isolate
from benchmarks.cases import CASES
from benchmarks.cases.case import Case
from benchmarks.store import Row
from benchmarks.worker import chosen, prepare_torch
from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela
from ethosc.data.samples import SampleReader
from ethosc.importers import import_model
from ethosc.pipeline.options import Options
from ethosc.pipeline.regions import CompiledRegion, prepared
from ethosc.pipeline.stages import build
from ethosc.pipeline.verify import check
from ethosc.quantize.config import QuantConfig
from ethosc.target import resolve
from ethosc.tune import Goal, Tuner

TARGETS = [f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)]


def job(case: Case, folder: Path) -> Row:
    """The sizes lower alike, so the case is quantized once, and then tuned for each."""
    model, samples = case.build()
    source = import_model(torch.export.export(model, samples[0]), None, SampleReader(None, []), [])
    options = Options(
        resolve(TARGETS[0]), Goal(tunes=False), quant=QuantConfig(ir.INT8, weight_loss=0),
        require_npu=True, verify=False,
    )  # fmt: skip
    built = build(source, samples, options, [])
    ((region,), (delegate,)) = built.plan.regions, built.artifact.program.regions
    graph, inputs, wanted = prepared(region.region.graph), delegate.test_inputs, {}
    for target in TARGETS:
        with Vela(resolve(target)) as vela:
            trial = Tuner(vela, Goal(), Schedule()).tune(graph)
            check(CompiledRegion(region.region, trial), inputs)
            if (tosa := trial.compiled.tosa) not in wanted:
                wanted[tosa] = vela.run_reference(trial.compiled, inputs)
        actual = sim.Simulator(trial.compiled.payload).run(inputs)
        for ours, theirs in zip(actual, wanted[tosa], strict=True):
            np.testing.assert_array_equal(np.ravel(ours), np.ravel(theirs), target)
    return {"status": "bit-exact"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="case names, as globs")
    prepare_torch()
    jobs = {name: partial(job, CASES[name]) for name in chosen(parser.parse_args().patterns)}
    right = 0
    for name, row in isolate.run(jobs):
        print(name, *row.values(), flush=True)
        right += row["status"] == "bit-exact"
    print(f"{right} of {len(jobs)} cases are bit-exact on all of {', '.join(TARGETS)}.")
    return int(right < len(jobs))


if __name__ == "__main__":
    sys.exit(main())
