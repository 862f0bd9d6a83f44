"""Generated projects, built and run under QEMU, and `validate --port` against them."""

import functools
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import qemu
from qemu import ethosc

from ethosc.deploy.board import connect
from ethosc.deploy.link import BoardError, Command, Status, open_link
from ethosc.runtime import LoadedModel, read_program

pytestmark = qemu.needs_tools

MODELS = """
import torch
from torch import nn

class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("past", torch.randn(3, 8))

    def forward(self, x):
        result = self.past.sum(0) + x
        self.past.copy_(torch.cat([self.past[1:], self.layer(x)]))
        return result

torch.manual_seed(0)
layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3, 2), nn.Flatten(), nn.Linear(288, 10)
cnn = nn.Sequential(*layers).eval(), (torch.rand(1, 3, 16, 16),)
streaming = Streaming().eval(), (torch.rand(1, 8),)
cell = nn.RNNCell(8, 8).eval(), (torch.rand(1, 8), torch.rand(1, 8))
"""
CASES = {
    "cnn": ("cnn", "images.npy", 128, "--target ethos-u55-128"),
    "u65": ("cnn", "images.npy", 256, "--target ethos-u65-256 --pixels --input-layout nhwc"),
    "streaming": ("streaming", "rows.npy", 64, "--target ethos-u55-64 --memory-mode Sram_Only"),
    "cell": ("cell", "pairs.npz", 256, "--target ethos-u85-256 --state 1=0"),
}
SAMPLES = 6


class Firmware(NamedTuple):
    model: str
    compiled: Path
    data: Path
    image: Path
    macs: int
    cycles: int

    def board(self):
        return qemu.board(self.image, self.macs)

    def validate(self, url, *flags, status=0, compiled=None):
        arguments = self.model, compiled or self.compiled, "--data", self.data, "--port", url
        # The simulator stands in for the NPU, and CI's other tests compete with it for the CPU.
        return ethosc("validate", *arguments, "--timeout", 30, *flags, status=status)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return qemu.build_driver(tmp_path_factory.mktemp("sdk"))


@pytest.fixture(scope="module")
def built(tmp_path_factory, driver):
    folder, random = tmp_path_factory.mktemp("firmware"), np.random.default_rng(0)
    (folder / "models.py").write_text(MODELS)
    np.save(folder / "images.npy", random.random((SAMPLES, 3, 16, 16), np.float32))
    rows = random.normal(size=(2, SAMPLES, 8)).astype(np.float32)
    np.save(folder / "rows.npy", rows[0])
    np.savez(folder / "pairs.npz", rows[0], np.tanh(rows[1]))

    @functools.cache
    def build(case):
        name, data, macs, flags = CASES[case]
        model, compiled = f"{folder / 'models.py'}:{name}", folder / f"{case}.tflite"
        outputs = "-o", compiled, "-o", compiled.with_suffix(".pte")
        options = "--calibration", folder / data, "--precision", "int8", *flags.split()
        report = json.loads(ethosc("compile", model, *outputs, *options, "--json").stdout)
        ethosc("project", compiled, "-o", folder / case)
        image = qemu.build(folder / case, driver)
        return Firmware(model, compiled, folder / data, image, macs, report["cycles"])

    return build


@pytest.mark.parametrize(
    ("case", "memories"),
    [
        ("cnn", ["DDR", "DDR", "SRAM"]),
        ("u65", ["DDR", "DDR", "DDR", "SRAM"]),
        ("streaming", ["SRAM", "SRAM", "SRAM"]),
        ("cell", ["DDR", "DDR", "SRAM"]),
    ],
)
def test_a_board_gives_the_simulators_results_and_its_own_counts(case, memories, built):
    firmware = built(case)
    flags = ["--json", "--stream"] if case == "cell" else ["--json"]
    with firmware.board() as (url, npu):
        measured = json.loads(firmware.validate(url, *flags).stdout)
        assert npu.memories == memories
    arguments = firmware.model, firmware.compiled, "--data", firmware.data, *flags
    assert measured["errors"] == json.loads(ethosc("validate", *arguments).stdout)["errors"]
    board = measured["board"]
    assert (board["samples"], board["self_test_passed"], board["differences"]) == (
        SAMPLES,
        True,
        [],
    )
    assert {key: each["median"] for key, each in board["counters"].items()} == qemu.COUNTS
    estimated = board["counters"]["cycles"]["estimated"]
    assert 0 < estimated <= firmware.cycles
    assert estimated == firmware.cycles or case == "cell"  # A U85's file gives a lower bound.


def test_each_session_starts_the_state_anew_and_either_file_of_a_compile_serves(built):
    firmware = built("streaming")
    with firmware.board() as (url, _):
        first = firmware.validate(url).stdout
        second = firmware.validate(url, compiled=firmware.compiled.with_suffix(".pte")).stdout
    for text in first, second:
        assert f"equal to the simulator's on {SAMPLES} samples" in text
        assert re.search(r"NPU cycles +123,456", text)


def test_a_line_that_drops_and_corrupts_bytes(built):
    firmware = built("cnn")
    with firmware.board() as (url, _), qemu.relayed(url, qemu.noise(0.002)) as noisy:
        board = json.loads(firmware.validate(noisy, "--json").stdout)["board"]
    assert board["repeated_frames"] > 0
    assert board["differences"] == []


def test_a_run_whose_reply_is_lost_does_not_advance_the_state_twice(built):
    firmware, seen, dropping = built("streaming"), set(), False

    def lose_every_first_reply(data, is_to_board):
        """A run's replies are lost until the NPU has finished it, and one more after that."""
        nonlocal dropping
        if is_to_board:
            dropping = (data, npu.runs) not in seen
            seen.add((data, npu.runs))
        return b"" if dropping and not is_to_board else data

    with firmware.board() as (url, npu), qemu.relayed(url, lose_every_first_reply) as lossy:
        with connect(firmware.compiled, lossy, 115_200, 30) as board:
            before = npu.runs
            for level in range(3):
                board.run([np.full((1, 8), 40 * level, np.int8)])
        assert npu.runs - before == 3
    assert board.measurement().differences == ()


def test_a_flipped_weight_byte_fails_the_self_test(built, tmp_path):
    firmware = built("cnn")
    weights = read_program(firmware.compiled).npu_calls[0].payload.weights
    image = bytearray(firmware.image.read_bytes())
    image[image.index(weights) + len(weights) - 1] ^= 1
    (tmp_path / "flipped.elf").write_bytes(image)
    with qemu.board(tmp_path / "flipped.elf") as (url, _):
        assert "does not match its checksum" in firmware.validate(url, status=1).stderr


def test_another_model_on_the_board(built):
    with built("cnn").board() as (url, npu):
        assert "holds another model" in built("streaming").validate(url, status=1).stderr
    assert npu.runs == 0


@pytest.mark.parametrize(("first_wrong_run", "self_test"), [(1, "FAILED"), (5, "passed")])
def test_wrong_bytes_are_found_and_explained(first_wrong_run, self_test, built):
    firmware = built("cnn")
    with firmware.board() as (url, npu):
        npu.corrupts = lambda run: run >= first_wrong_run
        result = firmware.validate(url, status=1)
    first = max(first_wrong_run - 3, 0)
    assert re.search(f"self-test +{self_test}", result.stdout)
    assert f"on {SAMPLES - first} samples, first on sample {first}, by up to 4" in result.stderr
    assert "ethosu_flush_dcache" in result.stderr
    assert "--no-reschedule" in result.stderr


def test_each_fault_of_the_npu_is_named_and_the_board_recovers(built):
    firmware = built("cnn")
    with firmware.board() as (url, npu):
        npu.status = qemu.BUS_ERROR
        assert "met a bus error" in firmware.validate(url, status=1).stderr
        npu.status, npu.mailbox["log2_macs"] = qemu.DONE, 8
        assert "compiled for an ethos-u55-128" in firmware.validate(url, status=1).stderr
        npu.hangs, npu.mailbox["log2_macs"] = True, 7
        assert "the NPU hangs" in firmware.validate(url, "--timeout", 2, status=1).stderr
        npu.hangs, npu.mailbox["interrupts"] = False, False
        assert "never got its interrupt" in firmware.validate(url, "--timeout", 2, status=1).stderr
        npu.mailbox["interrupts"] = True
        assert "equal to the simulator's" in firmware.validate(url).stdout


def test_a_line_that_dies_or_turns_to_noise_during_a_run(built):
    firmware, alter = built("cnn"), None
    with firmware.board() as (url, _), qemu.relayed(url, lambda *x: alter(*x)) as line:
        for fault, words in (qemu.noise(1), "stopped answering"), (garbling, "too noisy"):
            alter = qemu.noise(0)
            with connect(firmware.compiled, line, 115_200, 30) as board:
                alter, board._line.timeout = fault, 1
                with pytest.raises(BoardError, match=words):
                    board.run([np.zeros((1, 3, 16, 16), np.int8)])


def garbling(data, is_to_board):
    return data if is_to_board else data.replace(b"\0", b"\1")


def test_the_firmware_says_that_it_restarted_and_keeps_within_its_tensors(built):
    with built("cnn").board() as (url, _), open_link(url, 115_200, 30) as line:
        assert line.ask(Command.RUN).status == Status.RESTARTED
        line.ask(Command.HELLO)
        assert line.ask(Command.READ, 0, 8, count=3).status == Status.BAD_REQUEST
        assert line.ask(Command.WRITE, 1, 0, b"x").status == Status.BAD_REQUEST


APPLICATION = """
#include "board.h"
#include "speech.h"

static void send(const void *data, size_t count) {
    for (size_t i = 0; i < count; i++) board_write(((const uint8_t *)data)[i]);
}

static void say(int status) { board_write((uint8_t)status); }

int main(void) {
    static const float frame[8] = {0.5f, -1.0f, 0.25f, 1.5f, 0.0f, -0.75f, 1.0f, -0.5f};
    int status, polls = 0;
    board_init(NULL, 0);
    say(speech_run());
    say(speech_init());
    say(speech_wait());
    for (int step = 0; step < 4; step++) {
        if (step == 3) speech_reset();
        ethosc_quantize(speech_input(0), frame);
        speech_start();
        if (step == 0) say(speech_start());
        while ((status = speech_poll()) == ETHOSC_BUSY) polls++;
        if (step == 0) say(status);
        if (step == 0) say(polls > 0);
        send(speech_output(0)->data, SPEECH_OUTPUT0_BYTES);
    }
    return 0;
}
"""
SDK_PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(application C)
add_compile_options(-mcpu=cortex-m55 -mfloat-abi=hard -Os)
add_library(vendor_npu STATIC {sdk}/driver.c)
target_include_directories(vendor_npu PUBLIC {sdk})
set(ETHOSU_LIBRARY vendor_npu)
add_subdirectory(speech)
add_executable(application main.c speech/corstone300/startup.c speech/corstone300/board.c)
target_include_directories(application PRIVATE speech/validate)
target_link_libraries(application speech)
target_link_options(application PRIVATE -mcpu=cortex-m55 -mfloat-abi=hard -nostartfiles
    -T${{CMAKE_SOURCE_DIR}}/speech/corstone300/firmware.ld)
"""


def test_an_sdk_links_the_model_and_runs_it_asynchronously_with_its_state_fed_back(built, tmp_path):
    firmware = built("cell")
    ethosc(
        "project",
        firmware.compiled.with_suffix(".pte"),
        "-o",
        tmp_path / "speech",
        "--name",
        "speech",
    )
    (tmp_path / "main.c").write_text(APPLICATION)
    (tmp_path / "CMakeLists.txt").write_text(SDK_PROJECT.format(sdk=qemu.SDK))
    toolchain = tmp_path / "speech/corstone300/toolchain.cmake"
    qemu.run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "--toolchain", toolchain)
    qemu.run("cmake", "--build", tmp_path / "build")
    with qemu.board(tmp_path / "build/application", 256) as (url, _), qemu.connected(url) as line:
        received = np.frombuffer(line.makefile("rb").read(6 + 4 * 8), np.int8)
    assert received[:6].tolist() == [-2, 0, -2, -2, 0, 1]

    loaded = LoadedModel(firmware.compiled)
    frame = np.float32([[0.5, -1.0, 0.25, 1.5, 0.0, -0.75, 1.0, -0.5]])
    start = loaded.program.metadata.state[0].start
    state, wanted = np.frombuffer(start, np.int8) if start else np.zeros(8, np.float32), []
    for _ in range(3):
        (state,) = loaded.record([frame, state])[1]
        wanted.append(state.ravel())
    np.testing.assert_equal(received[6:].reshape(4, 8), [*wanted, wanted[0]])


def test_the_image_is_small(built):
    """Beyond the model and its arena. The stand-in's code is counted in place of the driver's."""
    listing = qemu.run("arm-none-eabi-size", "-A", built("cnn").image)
    sizes = {name: int(size) for name, size in re.findall(r"^\.(\w+) +(\d+)", listing, re.M)}
    assert sizes["text"] + sizes["data"] < 24 << 10
    assert sizes["data"] + sizes["bss"] < 2 << 10
