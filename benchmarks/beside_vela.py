"""Compiles quantized .tflite files with ethosc and with Vela, and prints a table of both.

    python -m benchmarks.beside_vela FILE... [--target NAME]

Both files are timed by ethosc's timing model, and both arenas are sized for TFLite Micro.
"""

import argparse
import statistics
import warnings
from pathlib import Path

import ethosc
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela
from ethosc.backend.vela_file import compile_file
from ethosc.formats import tflite_micro
from ethosc.formats.tflite_graphs import Graphs
from ethosc.pipeline.baseline import CONVERSIONS
from ethosc.target import resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--target", default="ethos-u55-128")
    arguments, ratios = parser.parse_args(), []
    warnings.simplefilter("ignore", ethosc.CompileWarning)
    print("| Model | Vela, cycles | ethosc, cycles | Vela, arena | ethosc, arena |")
    print("|---|--:|--:|--:|--:|")
    with Vela(resolve(arguments.target)) as vela:
        for path in arguments.files:
            ours = ethosc.compile(path, target=arguments.target).report
            theirs = compile_file(vela, path.read_bytes(), Schedule())
            graphs = Graphs(theirs.content)
            arena, is_whole = (
                tflite_micro.arena_size(graphs),
                tflite_micro.cpu_kernels(graphs) <= CONVERSIONS,
            )
            cycles = f"{theirs.cycles:,}" if is_whole else "partly on the CPU"
            arenas = (f"{size / 1024:,.1f} KiB" for size in (arena, ours.arena_bytes or 0))
            print(
                "|", " | ".join([path.stem, cycles, f"{ours.cycles:,}", *arenas]), "|", flush=True
            )
            if is_whole:
                ratios.append((ours.cycles / theirs.cycles, (ours.arena_bytes or 0) / arena))
    cycles_ratio, arena_ratio = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\n{cycles_ratio:.2f}x Vela's cycles and {arena_ratio:.2f}x its arena (n={len(ratios)})")


if __name__ == "__main__":
    main()
