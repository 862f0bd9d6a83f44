"""Mistakes that a new user makes. Each gets a message that names the cause, and status 2."""

from pathlib import Path

import numpy as np
import pytest
import torch


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o m.onnx", "m.onnx: use .pte, .tflite, .h"),
        ("-o out/m.pte", "there is no folder out"),
        ("-o folder.pte", "it is a folder"),
        (f"-o {'m' * 300}.pte", "File name too long"),
        ("-o m.pte --report out/r.html", "there is no folder out"),
        ("-o m.pte --report m.pte", "name it .html"),
        ("-o m.pte --keep net.py/files", "net.py is not a folder"),
        ("-o link.pte --calibration data.npy", "would overwrite the input data.npy"),
        ("-o m.h --section a;b", "not a section name"),
        ("-o m.pte --test-vector", "add -o NAME.h"),
        ("-o m.pte --target ethos-u55-182", "ethos-u55-128"),
        ("-o m.pte --board corstone-30", "corstone-300"),
        ("-o m.pte --config vendor.ini", "vendor.ini"),
        ("-o m.pte --mean 0.5;0.5", "--mean takes numbers"),
        ("-o m.pte --state h", "INPUT=OUTPUT"),
        ("-o m.pte --state h=0 --state h=1", "two outputs"),
        ("-o m.pte --sram-budget lots", "'lots'"),
        ("-o m.pte --time-budget soon", "'soon'"),
        ("-o m.pte --io int4", "int4"),
        ("-o m.pte --min-sqnr nan", "finite"),
    ],
    ids=lambda text: text[:40],
)
def test_arguments_are_checked_before_the_model_is_read(ethosc, flags, message):
    Path("folder.pte").mkdir()
    Path("link.pte").symlink_to("data.npy")
    result = ethosc(f"compile missing.py {flags}", status=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_an_output_may_not_overwrite_a_named_model(ethosc):
    Path("m.h").symlink_to("net.py")
    assert "overwrite the input net.py" in ethosc("compile net.py:cell -o m.h", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.pt2", "missing.pt2"),
        ("cut.pt2", "truncated"),
        ("data.npy", "not a model"),
        ("weights.pt", "state dict"),
        ("broken.py", "broken.py, line 1"),
        ("net.py:nothing", "does not define 'nothing'"),
        ("net.py:training", "eval()"),
        ("net.py --calibration missing.npy", "missing.npy"),
        ("net.py --calibration nan.npy", "NaN"),
        ("net.py --calibration empty.npy", "empty.npy"),
        ("net.py --calibration wide.npy", "wide.npy"),
        ("net.py --int16 neck", "neck"),
        ("net.py:cell --state c=1", "no input 'c'"),
    ],
)
def test_unusable_input_is_named(ethosc, arguments, message):
    torch.save(torch.nn.Linear(2, 2).state_dict(), "weights.pt")
    Path("cut.pt2").write_bytes(Path("weights.pt").read_bytes()[:200])
    Path("broken.py").write_text("import a_package_that_is_missing")
    np.save("nan.npy", np.full((2, 3, 8, 8), np.nan))
    np.save("empty.npy", np.zeros((0, 3, 8, 8)))
    np.save("wide.npy", np.ones((2, 3, 8, 9)))
    result = ethosc(f"compile {arguments} -o m.pte", status=2)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not Path("m.pte").exists()


@pytest.mark.parametrize("command", ["--debug inspect m.pte", "inspect m.pte --debug"])
def test_debug_adds_the_traceback(ethosc, command):
    errors = ethosc(command, status=2).stderr
    assert errors.startswith("Traceback")
    assert errors.splitlines()[-1].startswith("error: cannot read m.pte")
