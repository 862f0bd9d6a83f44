"""Board presets, and the command that lists them."""

import json
from pathlib import Path

import pytest
import typer
from ethosu.vela.architecture_features import ArchitectureFeatures
from typer.testing import CliRunner

from ethosc.cli.targets import targets
from ethosc.errors import InputError
from ethosc.target import BOARDS, CHIPS, resolve


def vela(target, folder):
    (folder / "vela.ini").write_text(target.ini)
    names = (target.name, target.system_config, target.memory_mode)
    return ArchitectureFeatures([str(folder / "vela.ini")], *names, 3, False, None)


@pytest.mark.parametrize("name", BOARDS)
def test_vela_accepts_every_board(name, tmp_path):
    target = resolve(board=name.upper())
    assert vela(target, tmp_path).core_clock == target.clock_hz
    assert (target.board, target.system_config) == (name, BOARDS[name].system_config)
    assert target.generic_timing == name.startswith(("corstone", "nxp"))


def test_the_e7_has_the_bandwidth_that_alifs_guide_prints(tmp_path):
    arch = vela(resolve(board="alif-e7-hp"), tmp_path)
    gigabytes = (arch.memory_bandwidths_per_second / 1e9).round(2)
    assert (gigabytes[arch.axi0_port], gigabytes[arch.axi1_port]) == (2.44, 0.39)


def test_arguments_override_a_preset():
    smaller = resolve("ethos-u55-64", memory_mode="Sram_Only", board="alif-e7-hp")
    assert (smaller.macs, smaller.memory_mode, smaller.clock_hz) == (64, "Sram_Only", 400e6)
    generic = resolve(system_config="Ethos_U55_Deep_Embedded", board="alif-e7-hp")
    assert (generic.macs, generic.clock_hz, generic.generic_timing) == (256, 200e6, True)
    other_family = resolve("ethos-u65-256", board="corstone-300")
    assert (other_family.system_config, other_family.sram_size) == ("Ethos_U65_High_End", 2 << 20)


def test_an_unknown_board_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean openmv-ae3"):
        resolve(board="openmv")


def test_the_command_and_the_docs_list_everything():
    app = typer.Typer()
    app.command()(targets)
    text = CliRunner().invoke(app, []).stdout
    listing = json.loads(CliRunner().invoke(app, ["--json"]).stdout)
    page = (Path(__file__).parents[2] / "docs" / "targets.md").read_text()
    assert [name for name in CHIPS | BOARDS if name not in text or name not in page] == []
    assert [entry["target"] for entry in listing["targets"]] == list(CHIPS)
    assert [entry["board"] for entry in listing["boards"] if entry["sources"]] == list(BOARDS)
