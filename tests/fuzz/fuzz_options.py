"""Compiles random models with random mixes of options, and holds each file to what was asked.

make fuzz ONLY=options ARGS="[COUNT [FIRST_SEED]]"
"""

import copy
import json
import random
import sys
import traceback
import warnings

import numpy as np
import torch
from fuzz_models import tally
from random_models import draw_case
from witness import sqnr

import ethosc
from ethosc.report import html
from ethosc.runtime import LoadedModel

SAMPLES = 24
# The report is of a few held-out samples, and this check is of all of them.
TOLERANCE_DB = 6


def closeness(wanted, got):
    return -max(float(np.abs(a.astype(float) - b).mean()) for a, b in zip(wanted, got, strict=True))


def draw_options(r, first):
    """`first` is the model's first output on every sample."""
    offers = {
        "precision": r.choice(["int8", "int16"]),
        "io": r.choice(["int8", "int16"]),
        "optimise": "size",
        "reschedule": False,
        "split_outputs": True,
        "runtime_weights": True,
        "weight_loss": r.choice([0, 3]),
        "min_sqnr": r.choice([20, 35, 45]),
        "time_budget": 10 ** r.uniform(-4.7, -3),
        "sram_budget": int(2 ** r.uniform(13, 18)),
        "metric": closeness,
    }
    if first.dtype.kind == "f":
        offers["ranges"] = {"output0": tuple(map(float, np.quantile(first, (0.05, 0.95))))}
    options = dict(r.sample(list(offers.items()), r.randint(1, 4)))
    return options | ({"min_metric": -0.01 * float(first.std())} if "metric" in options else {})


def check(result, model, samples, wanted, options):
    report = result.report
    assert report.seconds <= options.get("time_budget", np.inf)
    assert report.sram_bytes <= options.get("sram_budget", np.inf)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["cycles"] == report.cycles
    assert "</html>" in html.render(report)
    loaded = LoadedModel(result.pte)
    got = [[y.copy() for y in loaded.run([x.numpy() for x in sample])] for sample in samples]
    if "io" not in options and len(got[0]) == len(wanted[0]):
        low, high = options.get("ranges", {}).get("output0", (None, None))
        first = np.stack([each[0] for each in wanted])
        if report.errors and first.dtype.kind == "f" and first.std():
            figure = sqnr(first.clip(low, high), np.stack([each[0] for each in got]))
            promised = max(min(report.errors[0].sqnr_db, 60), options.get("min_sqnr", -np.inf))
            assert figure > promised - TOLERANCE_DB or report.warnings, (figure, promised)
    if report.fully_delegated and report.delegates == 1:
        assert "MODEL_ARENA_SIZE" in result.header("model", wrap="driver")
    validation = ethosc.validate(model, result.pte, samples, metric=options.get("metric"))
    assert len(validation.errors) == len(report.errors)


@torch.no_grad()
def run_trial(seed):
    """How the trial ends, and why."""
    case, r = draw_case(seed), random.Random(-seed)
    model, like = case.module, case.samples[0]
    samples = [
        tuple(torch.randn_like(x) * x.std() + x.mean() for x in like) for _ in range(SAMPLES)
    ]
    original = copy.deepcopy(model)
    wanted = [[y.numpy().copy() for y in original(*sample)] for sample in samples]
    options = draw_options(r, np.stack([each[0] for each in wanted]))
    try:
        with warnings.catch_warnings(action="ignore"):
            result = ethosc.compile(model, samples, case.target, **options)
            check(result, model, samples, wanted, options)
    except Exception as error:
        if isinstance(error, ethosc.Error) and "fault in ethosc" not in str(error):
            return "refused", f"{options}: {str(error).splitlines()[0]}"
        return "FAILED", f"{options}\n{case}\n{traceback.format_exc(limit=-3)}"
    return "compiled", ""


def main(count=200, first=0):
    torch.set_num_threads(1)
    return tally(run_trial, range(first, first + count))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
