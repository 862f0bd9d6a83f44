"""Mutation fuzzing of the .pte, .tflite and command-stream readers.

    make fuzz ONLY=readers ARGS="--count 100000"

Each mutant is read, listed and, if it loads, run. Only `ethosc.errors.Error` may come out.
"""

from __future__ import annotations

import argparse
import collections
import functools
import random
import resource
import signal
import time
import traceback
import warnings
from dataclasses import replace

import numpy as np
import tosa_serializer as ts
from sample_files import sample, sample_pte
from tosa_graphs import U65_512, U85_128, U85_2048, Graph, payload_of, vela

from ethosc import sim
from ethosc.errors import Error
from ethosc.formats.payload import Payload
from ethosc.runtime import LoadedModel

EDGES = [0, 1, 2, 0x7F, 0x80, 0xFF, 0x100, 0x7FFF, 0x8000, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1]


def u85_features() -> tuple[bytes, list[np.ndarray]]:
    """A gather, a matrix product, a chain, a resize and kept accumulators."""
    g = Graph()
    rows = g.op("GATHER", [g.input((2, 9, 8)), g.input((2, 4), "int32", 0, 8)], shape=(2, 4, 8))
    zero = g.const(0, "int8")
    x = g.op("MATMUL", [rows, g.input((2, 8, 16)), zero, zero], shape=(2, 4, 16), dtype="int32")
    x = g.op("RESHAPE", [g.rescale(x, "int8", 0.003), g.shape([1, 2, 4, 16])], shape=(1, 2, 4, 16))
    x = g.rescale(g.mul(g.layer(x, 16, (1, 1)), g.input(x.shape)), "int8", 0.01)
    geometry = [g.shape([4, 2, 4, 2]), g.shape([-1, -1]), g.shape([1, 1])]
    x = g.op("RESIZE", [x, *geometry], ts.ResizeMode.NEAREST, shape=(1, 4, 8, 16))
    return g.finish(g.layer(x, 4, (2, 2), stride=(4, 4), pad=(1, 1, 1, 1))), g.sample()


@functools.cache
def streams() -> dict[bytes, tuple[Payload, list[np.ndarray]]]:
    """By their commands, payloads with inputs for them."""
    cases = [(each.payload, each.inputs) for each in (sample(), sample(U65_512), sample(U85_2048))]
    tosa, inputs = u85_features()
    cases.append((payload_of(vela(tosa, U85_128, cop_format="COP2")), inputs))
    return {payload.commands: (payload, inputs) for payload, inputs in cases}


def originals(ptes: list[bytes]) -> list[tuple[str, bytes]]:
    by_vela = bytes(vela(sample().tosa, U65_512, "TFLite").model)
    return [
        *((".pte", pte) for pte in ptes),
        (".tflite", sample().tflite),
        (".tflite", by_vela),
        (".tflite", sample(U85_2048).tflite),
        *(("commands", commands) for commands in streams()),
    ]


def mutate(original: bytes, chance: random.Random) -> bytes:
    data = bytearray(original)
    for _ in range(chance.choice([1, 1, 1, 2, 3, 8])):
        at, other = (chance.randrange(len(data)) for _ in range(2))
        width = chance.choice([1, 2, 4])
        start = at - at % width
        match chance.randrange(12):
            case 0:
                del data[at + 1 :]
            case 1:
                data[at:at] = chance.randbytes(chance.randint(1, 8))
            case 2:
                data[at : at + 16] = data[other : other + 16]
            case 3 | 4 | 5:
                data[start : start + width] = chance.choice(EDGES).to_bytes(4, "little")[:width]
            case 6 | 7:
                data[start : start + width] = chance.randbytes(width)
            case _:
                data[at] ^= 1 << chance.randrange(8)
    return bytes(data)


def exercise(kind: str, data: bytes, original: bytes) -> None:
    if kind == "commands":
        payload, inputs = streams()[original]
        payload = replace(payload, commands=data, fast_scratch_size=None)
        sim.listing(payload)
        sim.Simulator(payload).run(inputs)
    else:
        loaded = LoadedModel(data)
        loaded.run([np.broadcast_to(1.0, each.tensor.shape) for each in loaded.program.inputs])


def attempt(corpus: list[tuple[str, bytes]], seed: int) -> tuple[str, str]:
    """The kind of file, and whether its mutant ran or was refused. Anything else is raised."""
    kind, original = corpus[seed % len(corpus)]
    try:
        with warnings.catch_warnings(action="error"):
            exercise(kind, mutate(original, random.Random(seed)), original)
    except Error:
        return kind, "refused"
    return kind, "ran"


def make_ptes() -> list[bytes]:
    return [sample_pte(True), sample_pte(False)]


class Hang(BaseException):
    """Not an Exception, so that nothing under test can swallow it."""


def on_alarm(*_: object) -> None:
    raise Hang


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--memory-mib", type=int, default=2048)
    parser.add_argument("--seconds", type=int, default=10, help="longer than this is a hang")
    options = parser.parse_args()

    corpus = originals(make_ptes())
    # Not RLIMIT_AS: the libraries that torch maps would exceed that on their own.
    resource.setrlimit(resource.RLIMIT_DATA, (options.memory_mib << 20,) * 2)
    signal.signal(signal.SIGALRM, on_alarm)

    outcomes: collections.Counter[tuple[str, str]] = collections.Counter()
    failures, slowest = 0, 0.0
    for seed in range(options.first_seed, options.first_seed + options.count):
        started = time.monotonic()
        signal.alarm(options.seconds)
        try:
            outcomes[attempt(corpus, seed)] += 1
        except (Exception, Hang):
            failures += 1
            print(f"seed {seed}: {traceback.format_exc()}", flush=True)
        signal.alarm(0)
        slowest = max(slowest, time.monotonic() - started)
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind:9} {outcome:8} {count:7,}")
    print(f"{failures} failures; the slowest case took {slowest:.2f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
