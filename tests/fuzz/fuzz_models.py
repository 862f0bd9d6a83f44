"""Compiles random models and checks each through every witness. `make fuzz` runs this."""

import argparse
import gc
import random
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import replace

import torch
from random_models import draw_case
from witness import built, check_each_op, check_other_forms, outputs_of

import ethosc
from ethosc.tune import Goal


def outcome(case, tuned=True):
    """How the case ends, if it ends well. A wrong result or a crash raises."""
    try:
        result = built(case.module, case.samples, case.target, case.wide, goal=Goal(tunes=tuned))
    except ethosc.Error as error:
        if "fault in ethosc" in str(error):
            raise
        return "refused", str(error)
    outputs_of(result, case.target, case.samples[1:])
    with torch.no_grad():
        check_each_op(result, case.target, case.samples[0])
    check_other_forms(result, case.target, len(case.steps), tuned)
    report = result.report
    if report.fallbacks:
        return "split", "; ".join(f"{x.place.op}: {x.reason}" for x in report.fallbacks)
    return "delegated" if report.delegates else "nothing to compute", ""


def failure(case, tuned):
    try:
        outcome(case, tuned)
    except Exception as error:
        return error
    return None


def shrunk(case, error, tuned):
    for simpler in case.simpler():
        if type(found := failure(simpler, tuned)) is type(error):
            return shrunk(simpler, found, tuned)
    return case, error


def tally(attempt, seeds):
    """Prints each reason and then the count of each kind of outcome. Returns the exit status."""
    counts = Counter()
    for seed in seeds:
        kind, reason = attempt(seed)
        counts[kind] += 1
        if reason:
            print(f"seed {seed} {kind}: {reason}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int("FAILED" in counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--targets", nargs="+", help="taken in turn; by default, drawn")
    parser.add_argument("--tune-every", type=int, default=10, help="tuning takes most of the time")
    arguments = parser.parse_args()
    gc.freeze()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    def attempt(seed):
        case, tuned = draw_case(seed), random.Random(-seed).randrange(arguments.tune_every) == 0
        if arguments.targets:
            case = replace(case, target=arguments.targets[seed % len(arguments.targets)])
        try:
            return outcome(case, tuned)
        except Exception as error:
            case, error = shrunk(case, error, tuned)
            trace = traceback.format_exception(error, limit=-3, chain=False)
            return "FAILED", f"{case}\n{''.join(trace)}"

    return tally(attempt, range(arguments.first, arguments.first + arguments.count))


if __name__ == "__main__":
    sys.exit(main())
