"""The command line as a process: its streams, signals, limits and imports."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

from ethosc.cli.guard import guarded

ETHOSC = [sys.executable, "-m", "ethosc"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

NOISY = """
import atexit, os
print("from Python")
os.write(1, b"from C\\n")
atexit.register(print, "at exit")
ModelUnderTest, ModelInputs = cell
"""

BARS = """
from ethosc.cli.terminal import show_error, working
with working() as progress:
    progress("Calibrating", 3, None)
    progress("Validating", 1, 4)
show_error("it failed")
"""


@pytest.mark.parametrize("arguments", ["--help", "compile --help", "--version", "targets"])
def test_light_commands_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", *ETHOSC[1:], *arguments.split()]
    result = subprocess.run(command, check=True, **PIPES)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported
    assert "ethos" in result.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        "compile missing.tflite -o m.pte",
        "compile net.py:cell --calibration missing -o m.pte",
        "validate net.py missing.pte --data data.npy",
    ],
)
def test_a_mistyped_path_fails_before_torch_is_loaded(arguments):
    command = [sys.executable, "-X", "importtime", *ETHOSC[1:], *arguments.split()]
    errors = subprocess.run(command, check=False, **PIPES).stderr
    assert "error: cannot read missing" in errors
    assert "torch" not in {line.split("|")[-1].strip() for line in errors.splitlines()}


def test_a_noisy_model_gives_clean_json_while_another_compile_runs(ethosc, folder):
    (folder / "noisy.py").write_text((folder / "net.py").read_text() + NOISY)
    ethosc("compile net.py:cell -o alone.pte")
    with subprocess.Popen(
        [*ETHOSC, "compile", "noisy.py", "-o", "m.pte", "--json"], **PIPES
    ) as run:
        first_line = run.stderr.readline()
        ethosc("compile net.py:cell -o m.pte")
        errors, output = first_line + run.stderr.read(), run.stdout.read()
    assert sorted(errors.splitlines()) == ["at exit", "from C", "from Python"]
    assert (run.returncode, json.loads(output)["fully_delegated"]) == (0, True)
    assert Path("m.pte").read_bytes() == Path("alone.pte").read_bytes()
    assert not list(folder.glob(".*"))


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        result = subprocess.run([*ETHOSC, "targets"], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_standard_output_is_reported():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*ETHOSC, "targets"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 2
    assert result.stderr.endswith(b"standard output: No space left on device\n")


def on_a_terminal(**settings):
    ours, theirs = pty.openpty()
    kept = {key: value for key, value in os.environ.items() if "COLOR" not in key}
    environment = kept | {"TERM": "xterm"} | settings
    with subprocess.Popen([sys.executable, "-c", BARS], stderr=theirs, env=environment):
        shown = b""
        os.close(theirs)
        while b"it failed" not in shown:
            shown += os.read(ours, 65536)
    os.close(ours)
    return shown.decode()


def test_bars_and_colour_are_for_terminals():
    coloured, colourless = on_a_terminal(), on_a_terminal(NO_COLOR="1")
    assert all("Validating" in shown and "1/4" in shown for shown in (coloured, colourless))
    assert "\x1b[31m" in coloured
    assert "\x1b[3" not in colourless
    piped = subprocess.run([sys.executable, "-c", BARS], check=True, **PIPES)
    assert (piped.stdout, piped.stderr) == ("", "error: it failed\n")


def test_an_unexpected_exception_is_called_a_bug(capsys):
    with pytest.raises(typer.Exit) as end, guarded(debug=False):
        raise KeyError("node")
    errors = capsys.readouterr().err
    assert end.value.exit_code == 70
    assert "bug in ethosc. Rerun with --debug" in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_is_not_called_a_bug(allocate, capsys):
    with pytest.raises(typer.Exit) as end, guarded(debug=False):
        allocate(1 << 58)
    assert end.value.exit_code == 1
    assert capsys.readouterr().err == "error: this computer ran out of memory\n"


def test_an_interrupt_that_a_library_disguises_is_not_called_a_bug(capsys):
    with pytest.raises(typer.Exit) as end, guarded(debug=False):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt as interrupt:
            raise ImportError("initialization failed") from interrupt
    assert (end.value.exit_code, capsys.readouterr().err) == (143, "")


def children():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


@pytest.mark.skipif(sys.platform != "linux", reason="children are found through /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_compile_leaves_nothing_behind(ethosc, number):
    # So many samples outlast the signal.
    np.savez("many.npz", np.random.default_rng(0).random((4000, 3, 8, 8), np.float32))
    Path("m.pte").write_bytes(b"old")
    files, others, finished = set(Path().iterdir()), children(), threading.Event()

    def stop_once_vela_runs():
        while not finished.wait(0.05):
            if children() - others and not finished.wait(0.1):
                os.kill(os.getpid(), number)
                return

    # A shell makes its background jobs ignore SIGINT.
    previous = signal.signal(number, signal.default_int_handler)
    threading.Thread(target=stop_once_vela_runs).start()
    try:
        result = ethosc("compile net.py --calibration many.npz -o m.pte", status=128 + number)
    finally:
        finished.set()
        signal.signal(number, previous)
    assert result.output == ""
    assert (children(), set(Path().iterdir())) == (others, files)
    assert Path("m.pte").read_bytes() == b"old"
