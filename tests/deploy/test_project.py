"""What `ethosc project` writes, keeps and refuses."""

import contextlib
import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import qemu
import torch
from flatbuffers import flexbuffers
from PIL import Image
from qemu import ethosc as command
from tflite_nets import Net
from torch import nn
from witness import samples_for

import ethosc
from ethosc.data import images
from ethosc.runtime import LoadedModel
from ethosc.runtime.kernels import dequantize


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    for name, classes in ("four", 4), ("five", 5):
        torch.manual_seed(0)
        result = ethosc.compile(nn.Linear(8, classes).eval(), samples_for((1, 8), count=8))
        result.save(folder / f"{name}.tflite")
    net = Net()
    x = net.dense(net.input(1, 12), 12, 16)
    x = net.op("CUMSUM", net.op("DEQUANTIZE", x, dtype="float32"), net.constant(1), dtype="float32")
    with warnings.catch_warnings(action="ignore"):
        ethosc.compile(net.finish(x)).save(folder / "kept.tflite")
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh()).eval()
        result = ethosc.compile(model, samples_for((1, 6), count=8), precision={"1": "float"})
        result.save(folder / "cpu.pte")
    return folder


@pytest.fixture(autouse=True)
def in_folder(tmp_path):
    with contextlib.chdir(tmp_path):
        yield


def compile_on_host(compiler, source):
    flags = *qemu.STRICT.split(), "-pedantic", "-fsyntax-only"
    qemu.run(*compiler.split(), *flags, "-isystem", qemu.SDK, source)


def test_an_operator_on_the_cpu_brings_tflite_micro_with_just_the_kernels_needed(files):
    assert "on TFLite Micro" in command("project", files / "kept.tflite", "-o", "out").stdout
    source = Path("out/model/model.cc").read_text()
    assert re.findall(r"resolver->Add(\w+)", source) == ["CumSum", "Dequantize", "EthosU"]
    compile_on_host("c++ -std=c++17", "out/model/model.cc")
    refused = command("project", files / "kept.tflite", "-o", "x", "--runtime", "driver", status=2)
    assert "runs CUMSUM, DEQUANTIZE on the CPU" in refused.stderr


@pytest.mark.parametrize(("operator", "status"), [("SignalEnergy", 0), ("Mine", 2)])
def test_a_custom_operator_needs_a_kernel_and_may_lack_a_self_test(operator, status):
    net = Net()
    x = net.dense(net.input(1, 12), 12, 16, shape=(1, 16))
    with warnings.catch_warnings(action="ignore"):
        ethosc.compile(net.finish(net.op(operator, x, shape=(1, 8)), infer=False)).save("m.tflite")
    output = command("project", "m.tflite", "-o", "out", status=status).output
    if status:
        assert "TFLite Micro has no kernel for Mine" in output
    else:
        assert "warning: the self-test cannot check" in output
        compile_on_host("c++ -std=c++17", "out/model/model.cc")


def test_a_detectors_outputs_have_the_sizes_that_its_kernel_gives_them():
    net = Net()
    x = net.input(1, 6, 8)
    heads = [
        net.dense(x, 8, size, options={"keepNumDims": True}, shape=(1, 6, size)) for size in (4, 3)
    ]
    heads = [
        net.op("DEQUANTIZE", y, dtype="float32", shape=net.graph.tensors[y].shape) for y in heads
    ]
    anchors = net.constant(np.full((6, 4), 0.5), "float32")
    found = net.op("TFLite_Detection_PostProcess", *heads, anchors, count=4, dtype="float32")
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    options |= {f"{axis}_scale": 10.0 for axis in "xywh"}
    net.graph.operators[-1].customOptions = list(flexbuffers.Dumps(options))
    with warnings.catch_warnings(action="ignore"):
        ethosc.compile(net.finish(*found, infer=False)).save("m.tflite")
    command("project", "m.tflite", "-o", "out")
    sizes = re.findall(r"OUTPUT\d_BYTES (\d+)", Path("out/model/model.h").read_text())
    assert sizes == ["160", "40", "40", "4"]
    # Six boxes cannot fill ten rows, and the kernel leaves the others unwritten.
    scores = re.findall(r"\{\d, 2, (\d+),", Path("out/model/model.cc").read_text())
    assert scores
    assert max(map(int, scores)) < 6


def test_a_pte_that_needs_executorch_is_refused(files):
    assert "needs ExecuTorch" in command("project", files / "cpu.pte", "-o", "x", status=2).stderr
    assert not Path("x").exists()


def test_labels_stay_text(files):
    Path("labels.txt").write_text('cat\r\n"*/ \\\r\ncafé\r\n??/\r\n\r\n', "utf-16")
    command("project", files / "four.tflite", "-o", "out", "--labels", "labels.txt")
    compile_on_host("cc -std=c99", "out/model/model.c")
    table = re.search(r"model_labels.*?= \{(.*?)\};", Path("out/model/model.c").read_text(), re.S)
    labels = [x.decode() for x in eval(f"[{re.sub(r'(?m)^ +', 'b', table[1])}]")]
    assert labels == ["cat", '"*/ \\', "café", "??/"]
    refused = command(
        "project", files / "five.tflite", "-o", "x", "--labels", "labels.txt", status=2
    )
    assert "4 labels" in refused.stderr


FRAME_TO_INPUT = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static uint8_t pixels[30 * 50 * 3];
    static MODEL_INPUT0_TYPE levels[MODEL_INPUT0_ELEMENTS];
    const struct ethosc_frame frame = {pixels, 50, 30, 3, 150};
    const struct ethosc_image image = MODEL_INPUT0_IMAGE;
    const struct ethosc_tensor input = {
        levels, MODEL_INPUT0_ELEMENTS, MODEL_INPUT0_BYTES,
        (MODEL_INPUT0_TYPE)-1 < 0 ? ETHOSC_INT8 : ETHOSC_UINT8,
        MODEL_INPUT0_SCALE, MODEL_INPUT0_ZERO_POINT};
    if (!fread(pixels, sizeof pixels, 1, stdin)) return 1;
    ethosc_resize(&input, &image, &frame);
    return !fwrite(levels, sizeof levels, 1, stdout);
}
"""


@pytest.mark.parametrize(
    "options",
    [{"bgr": True}, {"pixels": True, "input_layout": "nhwc"}, {"pixels": "int8", "bgr": True}],
    ids=str,
)
def test_a_frame_that_firmware_resizes_gives_the_models_own_result(options):
    frame = (
        np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8).repeat(10, 0).repeat(10, 1)
    )
    Image.fromarray(frame).save("frame.png")
    torch.manual_seed(0)
    model, mean, std = nn.Conv2d(3, 4, 3).eval(), (0.2, 0.5, 0.8), (0.5, 0.4, 0.3)
    options |= {"mean": mean, "std": std, "resize": "letterbox", "precision": "int8", "io": "int8"}
    with warnings.catch_warnings(action="ignore"):
        result = ethosc.compile(
            model, "frame.png", example_inputs=torch.rand(1, 3, 12, 8), **options
        )
    result.save("model.tflite")
    command("project", "model.tflite", "-o", ".")
    Path("main.c").write_text(FRAME_TO_INPUT)
    qemu.run("cc", "-Imodel", "main.c", "model/ethosc.c", "-lm")
    levels = subprocess.run(
        "./a.out", input=frame.tobytes(), capture_output=True, check=True
    ).stdout

    loaded = LoadedModel("model.tflite")
    given, port = loaded.inputs[0].tensor, loaded.outputs[0].port
    (got,) = loaded.run([np.frombuffer(levels, given.dtype).reshape(given.shape)])
    pixels = images.resized(Image.fromarray(frame), 12, 8, "letterbox")
    pixels = (pixels[..., :: -1 if "bgr" in options else 1] - mean) / std
    wanted = model(torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]).detach()
    np.testing.assert_allclose(dequantize(got, port.scale, port.zero_point), wanted, atol=0.05)


@pytest.mark.parametrize("name", ["my-model", "2nd", "ethosc", "board", ""])
def test_a_name_that_c_cannot_use_is_refused(name, files):
    command("project", files / "four.tflite", "-o", "out", "--name", name, status=2)


def test_a_new_model_keeps_an_edited_port(files):
    command("project", files / "four.tflite", "-o", "out")
    Path("out/corstone300/board.c").write_text("my port")
    for _ in range(2):
        command("project", files / "five.tflite", "-o", "out")
        assert Path("out/corstone300/board.c").read_text() == "my port"
        assert "MODEL_OUTPUT0_ELEMENTS 5" in Path("out/model/model.h").read_text()


def test_nothing_is_written_over_a_persons_work(files):
    Path("CMakeLists.txt").write_text("my application")
    assert "--force" in command("project", files / "four.tflite", "-o", ".", status=2).stderr
    assert list(Path().iterdir()) == [Path("CMakeLists.txt")]
    command("project", files / "four.tflite", "-o", ".", "--force")
    Path("model/model.h").write_text("edited")
    assert "model.h" in command("project", files / "five.tflite", "-o", ".", status=2).stderr
    command("project", files / "four.tflite", "-o", "model/model.h", status=2)


@qemu.needs_tools
def test_cmake_says_which_library_is_missing(files):
    command("project", files / "four.tflite", "-o", "out")
    with pytest.raises(AssertionError, match=r"Set\s+ETHOSU_LIBRARY"):
        qemu.run("cmake", "-S", "out", "-B", "build")
