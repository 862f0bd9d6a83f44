"""Compiles random quantized .tflite files, and compares each result with Vela's.

    make fuzz ONLY=tflite ARGS="[--start SEED] [--count N] [--targets NAME,...]"

The witnesses are LiteRT's reference kernels and TFLite Micro. ethosc's own program is judged too
where Vela's file ships in its place, since a .pte or a driver header would hold it.
"""

import argparse
import sys
import warnings
from collections import Counter

import numpy as np
from random_tflite import random_file
from tflite_micro_runtime import SYSTEMS, micro_arena, run_micro, run_vela
from tflite_nets import Reference, operators, ports

import ethosc
from ethosc.runtime import LoadedModel

CALLS = 4
ARENA_SLACK = 1024


def simulated(content, feeds):
    loaded = LoadedModel(content)
    return [loaded.run(feed) for feed in feeds]


def same(first, second):
    pairs = (pair for a, b in zip(first, second, strict=True) for pair in zip(a, b, strict=True))
    return all(np.array_equal(a, b) for a, b in pairs)


def judge(content, target, *, arenas=True):
    """What happened, and the faults."""
    reference = Reference(content)
    feeds = [reference.noise(seed) for seed in range(CALLS)]
    witnesses = [x for x in (list(map(reference.run, feeds)), run_micro(content, feeds)) if x]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = ethosc.compile(content, target=target)
    shipped, own, velas = result.tflite, result._artifact.files.tflite, run_vela(content, target)
    facts, faults = ["Vela's file ships" if shipped != own else "ethosc's file ships"], []
    if ports(shipped) != ports(content):
        faults.append("the inputs or outputs changed")
    if not velas or "ethos-u" not in operators(velas):
        theirs = witnesses[0]
    else:
        try:
            theirs = simulated(velas, feeds)
        except ethosc.Error as error:
            theirs = None
            print(f"Vela's own file fails: {error}")
        if extra := set(operators(shipped)) - set(operators(velas)):
            faults.append(f"it needs {sorted(extra)}, and Vela's file does not")
    is_vela_exact = theirs and any(same(theirs, witness) for witness in witnesses)
    facts += ["Vela is exact"] * bool(is_vela_exact)
    for content_, name in {own: "ethosc's program", shipped: "the file"}.items():
        if "ethos-u" in operators(content_):
            got = simulated(content_, feeds)
            if any(same(got, witness) for witness in witnesses):
                facts += ["the file is exact"] * (name == "the file")
            elif is_vela_exact:
                faults.append(f"{name} is not exact, and Vela's file is")
    if arenas and velas and (needed := micro_arena(shipped)):
        if needed > result.report.arena_bytes:
            faults.append(f"it needs an arena of {needed}, and says {result.report.arena_bytes}")
        # On the U65, Vela's fast scratch overlaps its scratch, which ethosc does not allow.
        limit = (micro_arena(velas) or needed) + ARENA_SLACK + result.report.fast_scratch_bytes
        if needed > limit and is_vela_exact:
            faults.append(f"it needs an arena of {needed}, over {limit}")
    return facts, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--targets", default=",".join(SYSTEMS))
    arguments, counts = parser.parse_args(), Counter()
    targets = arguments.targets.split(",")
    for seed in range(arguments.start, arguments.start + arguments.count):
        target = targets[seed % len(targets)]
        try:
            content, names = random_file(seed)
            Reference(content).run(Reference(content).noise(0))
        except (RuntimeError, ValueError):
            counts["LiteRT refuses it"] += 1
            continue
        try:
            facts, faults = judge(content, target)
        except Exception as error:
            facts, faults = [], [f"{type(error).__name__}: {error}"]
        counts.update(["graphs", *facts, *["faults"] * bool(faults)])
        for fault in faults:
            print(f"seed {seed} on {target}, {' '.join(names)}: {fault}", flush=True)
    print(", ".join(f"{name}: {count}" for name, count in counts.most_common()))
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main())
