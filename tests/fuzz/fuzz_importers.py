"""Mutation fuzzing of the .tflite and ONNX importers. `make fuzz` runs this.

Each mutant is imported, and run once in float. Only `ethosc.Error` may come out.
"""

import argparse
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from fuzz_readers import Hang, mutate, on_alarm
from onnx_models import imported, small_cnn
from tflite_nets import excited

import ethosc


def originals():
    model = small_cnn("1, 3, 8, 8").SerializeToString()
    return [(".tflite", excited()), (".onnx", model), (".tflite", excited("float32"))]


def attempt(corpus, seed):
    suffix, original = corpus[seed % len(corpus)]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        (path := Path(folder, "model" + suffix)).write_bytes(mutate(original, random.Random(seed)))
        try:
            source = imported(path)
            source.verify([source.signature.fed_back(source.example_or_noise(), None)])
        except ethosc.Error:
            return suffix, "refused"
    return suffix, "imported"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--memory-mib", type=int, default=4096, help="of data, beside libraries")
    parser.add_argument("--seconds", type=int, default=30, help="longer than this is a hang")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (options.memory_mib << 20,) * 2)
    signal.signal(signal.SIGALRM, on_alarm)
    corpus, counts, slowest = originals(), Counter(), 0.0
    for seed in range(options.first, options.first + options.count):
        started = time.monotonic()
        signal.alarm(options.seconds)
        try:
            counts[" ".join(attempt(corpus, seed))] += 1
        except (Exception, Hang):
            counts["FAILED"] += 1
            print(f"seed {seed}: {traceback.format_exc(-3)}", flush=True)
        signal.alarm(0)
        slowest = max(slowest, time.monotonic() - started)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))
    print(f"The slowest took {slowest:.1f} s.")
    return int("FAILED" in counts)


if __name__ == "__main__":
    sys.exit(main())
