"""Reschedules the streams of random graphs, and checks their bytes and their hazards.

`make fuzz` runs this.
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
from fuzz_graphs import assert_same, draw_legal
from random_graphs import graph_of
from witness import CHIPS, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.stream import made_safe, require_no_hazard
from ethosc.stream.operations import read
from ethosc.stream.search import Rescheduler
from ethosc.transform.legalize import legalize

TARGETS = [chip for chip in CHIPS if "u85" not in chip]


def convolution(x, outputs, kernel=1, stride=1, dilation=1, depthwise=False, seed=0):
    """With "same" padding, and a scale that keeps its results spread over the levels."""
    chance, inputs = np.random.default_rng(seed), 1 if depthwise else x.shape[3]
    weights = chance.integers(-90, 91, (outputs, kernel, kernel, inputs)).astype(np.int8)
    padding = (kernel - 1) * dilation // 2
    span = ir.Span(kernel, stride=stride, dilation=dilation, before=padding, after=padding)
    bits = 15 if x.dtype is ir.INT16 else 31
    out = ir.Requant.of(1 / (50 * kernel * inputs**0.5), 0, x.dtype, bits)
    bias = chance.integers(-999, 999, outputs)
    return ir.Conv(span, span, weights, bias, outputs if depthwise else 1, 0, out)(x)


def draw_network(seed):
    """A small CNN. Its tensors and weights are large enough for stripes and slices."""
    r, vela = random.Random(seed), vela_for(TARGETS[seed // 2 % len(TARGETS)])
    dtype = r.choice([ir.INT8, ir.INT8, ir.INT8, ir.INT16])
    shape = 1, r.choice([1, 7, 12, 23, 32]), r.randint(3, 24), r.choice([3, 8, 16, 24])
    x = ir.Input(shape, dtype)()
    for index in range(r.randint(2, 6)):
        kind, depth = r.randrange(9), x.shape[3]
        window = r.choice([1, 3, 3, 5]), r.choice([1, 1, 2]), r.choice([1, 1, 1, 2])
        wider = r.choice([8, 16, 40, 64, 100, 160])
        if kind < 3:
            x = convolution(x, wider, *(window if kind else ()), seed=seed + index)
        elif kind == 3:
            x = convolution(x, depth, *window, depthwise=True, seed=seed + index)
        elif kind == 4:
            out = ir.Requant.of(0.5, 0, dtype)
            x = ir.Add((1, 1), (0, 0), out)(x, convolution(x, depth, 3, seed=seed + index))
        elif kind == 5:
            x = ir.Concat(3)(*(convolution(x, n, seed=seed + n) for n in (16, wider)))
        elif kind == 6:
            x = ir.concat([x, convolution(x, depth, 3, seed=seed + index)], r.randint(1, 3))
        elif kind == 7:
            for axis in 1, 2:
                x = ir.take(x, axis, np.pad(np.arange(x.shape[axis]), 1, "edge"))
        else:
            span = ir.Span(3, stride=window[1], before=1, after=1)
            x = ir.MaxPool(span, span)(x)
        if dtype is ir.INT8 and r.random() < 0.3:
            x = ir.Table(np.random.default_rng(index).permutation(256).astype(np.int8))(x)
    graph = legalize(graph_of([x]), vela.target.limits).graph
    feed = [np.random.default_rng(seed).integers(dtype.min, dtype.max, shape, dtype.numpy)]
    return graph, feed, vela, Schedule(optimise=r.choice([None, None, "Size"]))


def check(seed):
    """Raises if the rescheduled stream is wrong. Returns what the rescheduling did."""
    graph, feed, vela, schedule = draw_network(seed) if seed % 2 else draw_legal(seed // 2, TARGETS)
    r = random.Random(-seed)
    schedule = replace(schedule, disabled=r.choice([(), ("buffering",), ("buffering",)]))
    payload, weight = vela.compile(graph, schedule).payload, r.choice([0, 0.2, 1, 50])
    rescheduler = Rescheduler.of(payload, vela.target)
    draft = rescheduler.search(lambda x: np.log(x.mean_cycles + 1) + weight * np.log(x.sram + 1))
    new = rescheduler.finish(draft).change.payload
    require_no_hazard(new, strict=True)
    assert_same(sim.Simulator(new).run(feed), graph.evaluate(feed))
    before, after = (sum(not x.is_transfer for x in read(y.commands)) for y in (payload, new))
    return {
        "right": 1,
        "with stripes": bool(draft.placement.stripings),
        "with more kernels": after > before,
        "with fewer kernels": after < before,
        "with a hazard in Vela's stream": bool(made_safe(payload, vela.target)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    arguments = parser.parse_args()
    counts = Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            counts.update(check(seed))
        except Exception as error:
            print(f"seed {seed}: {' '.join(repr(error).split())[:300]}", flush=True)
            counts["FAILED"] += 1
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
