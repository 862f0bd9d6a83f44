"""Compare the CPU time of `ethosc compile` with that of `vela`, each as a whole process.

    python benchmarks/startup.py kws_ref_model.tflite [--runs 5]

On a small model most of the time goes to starting up. The time includes every child process.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET = "ethos-u55-128"


def cpu_seconds(arguments: list[str], folder: str) -> float:
    # An installed package has its bytecode already. The first run writes it for a checkout too.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", *arguments]
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a quantized .tflite")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    model = str(options.model.resolve())
    commands = {
        "vela": ["ethosu.vela", model, "--accelerator-config", TARGET],
        "ethosc": ["ethosc", "compile", model, "--target", TARGET, "-o", "compiled.tflite"],
    }
    with tempfile.TemporaryDirectory() as folder:
        # The two take turns, so that other load falls on both alike. The first turn is a warm-up.
        turns = [
            {name: cpu_seconds(command, folder) for name, command in commands.items()}
            for _ in range(options.runs + 1)
        ][1:]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in commands}
    for name, seconds in medians.items():
        print(f"{name:8}{seconds:6.2f} s  {seconds / medians['vela']:5.1f}x")


if __name__ == "__main__":
    main()
