"""The timing model beside published runs of the very streams that it times.

It needs checkouts of github.com/zwb725/tinycnn-edgi_talk and github.com/renesas/ruhmi-model-zoo.
"""

import argparse
import re
from pathlib import Path

from benchmarks.tables import table
from ethosc.formats.payload import Payload
from ethosc.runtime import read_program
from ethosc.stream import require_no_hazard, time_stream
from ethosc.target import resolve

# The counters of Arm's Corstone-300 FVP, from tinycnn/reports/fvp_e84_final_compare.log.
TINYCNN = {"cycles": 247_553, "sram_read": 44_542, "sram_written": 42_419, "external_read": 3_629}
# Milliseconds on the RA8P1 with the weights in its internal flash, from each model's README.
RA8P1 = {
    "key_word_spotting": 0.108,
    "auto_encoder": 0.132,
    "resnet8": 0.640,
    "visualwakeword": 0.364,
    "blazeface": 3,
    "mobilenetv1": 1,
}


def commands_in(source: Path) -> bytes:
    """Renesas publishes each stream as an array in C."""
    array = source.read_text().partition("= {")[2]
    return bytes(int(byte, 16) for byte in re.findall(r"0x(\w\w)", array))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tinycnn", type=Path)
    parser.add_argument("renesas", type=Path)
    folders = parser.parse_args()
    (call,) = read_program(next(folders.tinycnn.rglob("tinycnn_u55.pte"))).npu_calls
    timing = time_stream(call.payload, resolve())
    ours = {"cycles": timing.cycles, **timing.beats._asdict()}
    rows = [(f"TinyCNN, {name}", count, ours[name]) for name, count in TINYCNN.items()]
    board = resolve(board="renesas-ra8p1")
    for model, milliseconds in RA8P1.items():
        commands = commands_in(next(folders.renesas.rglob(f"{model}/**/*_command_stream.c")))
        measured = round(milliseconds * board.clock_hz / 1000)
        rows.append((f"RA8P1, {model}", measured, time_stream(commands, board).cycles))
    cells = ([name, f"{a:,}", f"{b:,}", f"{b / a:.2f}"] for name, a, b in rows)
    print(table(["Run", "Published", "Model", "Ratio"], cells))
    sources = list(folders.renesas.rglob("*_command_stream.c"))
    for source in sources:
        require_no_hazard(Payload(commands_in(source), b"", 0, (), ()))
    print(f"None of Renesas's {len(sources)} streams has a hazard.")


if __name__ == "__main__":
    main()
