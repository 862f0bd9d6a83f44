"""A vendor's vela.ini, however it was saved, and what Regor makes of the result."""

import subprocess
import sys

import numpy as np
import pytest
from ethosu import regor
from tosa_graphs import Graph

from ethosc.errors import InputError
from ethosc.target import resolve

CLEAN = """\
; A vendor's file
[System_Config.Board]
core_clock=400e6
axi0_port=Sram
axi1_port=Dram
Sram_clock_scale=0.75
Sram_read_latency=29
Dram_clock_scale=0.125
Dram_burst_length=16

[Memory_Mode.Cached]
const_mem_area=Axi1
arena_mem_area=Axi1
cache_mem_area=Axi0
arena_cache_size=16384
"""


def resolve_text(folder, text, **arguments):
    path = folder / "carte é.ini"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return resolve("ethos-u65-256", config=path, **arguments)


def test_the_only_sections_are_chosen(tmp_path):
    target = resolve_text(tmp_path, CLEAN)
    assert (target.system_config, target.memory_mode) == ("Board", "Cached")
    assert (target.clock_hz, target.arena_cache_size) == (400e6, 16384)
    assert target.dedicated_sram and not target.generic_timing


SAME = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "code page": f"; 5 µs\n{CLEAN}".encode("cp1252"),
    "comments": CLEAN.replace("400e6", "400e6 ; 100% of the PLL\n# hash").replace("]", "] # x"),
    "spaces": CLEAN.replace("=", " : ").replace("\nSram", "\n\tSram"),
    "quotes": CLEAN.replace("400e6", '"400e6"').replace("Axi0", "'Axi0'"),
    "letter case": CLEAN.replace("Dram", "DRAM").replace("Axi", "axi"),
    "later parent": CLEAN.replace("Sram_read_latency=29", "inherit=System_Config.Base")
    + "[System_Config.Base]\ncore_clock=1e6\nSram_read_latency=29\n",
    "DEFAULT": CLEAN.replace("core_clock=400e6\n", "") + "[DEFAULT]\ncore_clock=400e6",
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_give_the_same_target(tmp_path, form):
    assert resolve_text(tmp_path, SAME[form], system_config="board") == resolve_text(
        tmp_path, CLEAN
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"no \[System_Config"),
        (b"\x89PNG\x00\xff", "not a vela.ini"),
        (";" * (1 << 21), "larger than"),
        (CLEAN + "oops", "line 16.*oops"),
        (CLEAN + CLEAN, "already exists"),
        (CLEAN + "[System_Config.Other]", "--system-config.*Board, Other"),
        (CLEAN + "inherit=Memory_Mode.A\n[A]", "not in the file"),
        (CLEAN + "inherit=A\n[A]\ninherit=Memory_Mode.Cached", "loop"),
        (CLEAN.replace("400e6", "400 MHz"), "core_clock=400 MHz"),
        (CLEAN.replace("core_clock", "clock"), "does not set core_clock"),
        (CLEAN.replace("0.75", "0,75"), "Sram_clock_scale=0,75"),
        (CLEAN.replace("16384", "16k"), "arena_cache_size=16k"),
        (CLEAN.replace("=Dram", "=Dramm"), "Did you mean Dram"),
        (CLEAN.replace("=Dram", "=OffChipFlash"), "arena in OffChipFlash"),
    ],
    ids=range(14),
)
def test_bad_files_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        resolve_text(tmp_path, text)
    assert "carte é.ini" in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"nope\.ini: No such file"):
        resolve(config=tmp_path / "nope.ini")


@pytest.mark.parametrize(
    ("name", "vendor"),
    [
        ("ethos-u55-128", False),
        ("ethos-u65-512", False),
        ("ethos-u85-256", False),
        ("ethos-u65-256", True),
    ],
)
def test_regor_compiles_what_velas_command_line_does(tmp_path, name, vendor):
    graph = Graph()
    tosa = graph.finish(
        graph.layer(graph.layer(graph.input((1, 24, 24, 16)), 96, (3, 3)), 64, (3, 3))
    )
    (tmp_path / "net.tosa").write_bytes(tosa)
    (tmp_path / "vendor.ini").write_text(CLEAN)
    config = tmp_path / "vendor.ini" if vendor else "Arm/vela.ini"
    target = resolve(name, config=config)
    command = [
        *(sys.executable, "-m", "ethosu.vela", tmp_path / "net.tosa", "--output-format=raw"),
        *(f"--accelerator-config={name}", f"--config={config}", f"--output-dir={tmp_path}"),
        *(f"--system-config={target.system_config}", f"--memory-mode={target.memory_mode}"),
    ]
    subprocess.run(command, check=True, capture_output=True)

    options = (
        "[compiler]\noutput_format=Raw\n"
        f"[scheduler]\noptimize=Performance\narena_size_limit={target.arena_cache_size}\n"
    )
    ours = regor.compile(
        f"Ethos{target.family.upper()}", tosa, "TOSA", target.regor_config, options=options
    )
    with np.load(tmp_path / "net_vela.npz") as theirs:
        assert bytes(ours.command_stream) == theirs["cmd_data"].tobytes()
        assert bytes(ours.read_only.data) == theirs["weight_data"].tobytes()
