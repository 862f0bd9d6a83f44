"""Time the simulator on one core, on networks with random weights.

    OMP_NUM_THREADS=1 python benchmarks/simulator_speed.py [--check]

Times are CPU time. The first run includes decoding the commands and the weights.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from ethosc.sim import Simulator

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from tosa_graphs import (
    U55_128,
    U55_SMALLEST_ARENA,
    U85_256,
    U85_2048,
    Graph,
    payload_of,
    reference,
    vela,
)


def layer(g, x, channels, size=1, stride=1):
    # TOSA wants no unused padding at the end.
    before, after = size // 2, size - stride - size // 2
    if after < 0:
        x = g.pool("MAX_POOL2D", x, (stride, stride), (stride, stride))
        return g.layer(x, channels, (size, size), zero=3)
    pad = (before, after, before, after)
    return g.layer(x, channels, (size, size), stride=(stride, stride), pad=pad, zero=3)


def add(g, a, b):
    wide = [g.rescale(a, "int32", 2.0**19, 3), g.rescale(b, "int32", 0.8 * 2**19, 3)]
    return g.rescale(g.op("ADD", wide), "int8", 0.7 / 2**19, zero_out=3)


def classify(g, x):
    return layer(g, g.pool("AVG_POOL2D", x, x.shape[1:3], zero=3), 1000)


def mobilenet_v2(g):
    x = layer(g, g.input((1, 224, 224, 3)), 32, 3, 2)
    x = layer(g, layer(g, x, None, 3), 16)
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for channels, repeats, stride in stages:
        for index in range(repeats):
            expanded = layer(g, x, 6 * x.shape[3])
            y = layer(g, layer(g, expanded, None, 3, 1 if index else stride), channels)
            x = add(g, x, y) if index else y
    return classify(g, layer(g, x, 1280))


def resnet_18(g):
    x = layer(g, g.input((1, 224, 224, 3)), 64, 7, 2)
    x = g.pool("MAX_POOL2D", x, (3, 3), (2, 2), (1, 0, 1, 0))
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // x.shape[3]
        y = layer(g, layer(g, x, channels, 3, stride), channels, 3)
        x = add(g, layer(g, x, channels, 1, stride) if stride > 1 else x, y)
    return classify(g, x)


def long_matmul(g):
    """Vela spends two small operations on each column."""
    zero = g.const(0, "int8")
    operands = [g.input((1, 16, 32)), g.input((1, 32, 5000)), zero, zero]
    return g.op("MATMUL", operands, shape=(1, 16, 5000), dtype="int32")


CASES = [
    (mobilenet_v2, U55_128),
    (mobilenet_v2, U55_SMALLEST_ARENA),
    (mobilenet_v2, U85_256),
    (mobilenet_v2, U85_2048),
    (resnet_18, U55_128),
    (resnet_18, U85_2048),
    (long_matmul, U55_128),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare with the TOSA reference")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for build, system in CASES:
        g = Graph()
        tosa, inputs = g.finish(build(g)), g.sample()
        payload = payload_of(vela(tosa, system))
        marks = [time.process_time()]
        simulator = Simulator(payload)
        for _ in range(6):
            (result,) = simulator.run(inputs)
            marks.append(time.process_time())
        first, *later = np.diff(marks)
        line = f"{build.__name__:13} {system!s:32} {len(simulator.operations):6,} operations"
        line += f"  first {first:.2f} s  later {statistics.median(later):.2f} s"
        if options.check:
            wrong = np.count_nonzero(result.ravel() != reference(tosa, inputs)[0].ravel())
            line += f"  {wrong} of {result.size:,} differ ({len(np.unique(result))} levels seen)"
        print(line, flush=True)


if __name__ == "__main__":
    main()
