"""The arena that a report, a header and a budget count, beside TFLite Micro's own allocator."""

import re

import numpy as np
import pytest
import torch
from flatbuffers import flexbuffers
from tflite_micro_runtime import micro_arena, run_vela
from tflite_nets import Net, excited
from tflite_state import with_lstm, with_resource_variable, with_svdf
from torch import nn
from witness import U65

import ethosc
from ethosc.formats import tflite_micro
from ethosc.formats.tflite_graphs import Graphs

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.CompileWarning")


def macro(result, name, wrap="tflite"):
    return int(re.search(rf"M_{name} (\d+)", result.header("m", wrap=wrap))[1])


def float_input(channels):
    net = Net()
    x = net.op("QUANTIZE", net.input(1, 48, 48, 3, dtype="float32"))
    return net.finish(
        net.op("DEQUANTIZE", net.conv(net.conv(x, 3, channels), channels, 1), dtype="float32")
    )


def detector():
    net, boxes = Net(), 400
    x = net.input(1, 20, 20, 3)

    def head(size):
        rows = net.op("RESHAPE", net.conv(x, 3, size, kernel=1), [1, boxes, size])
        return net.op("DEQUANTIZE", rows, dtype="float32")

    operands = head(4), head(3), net.constant(net.random.uniform(0.1, 0.6, (boxes, 4)), "float32")
    net.finish(*operands[:2])
    found = net.op("TFLite_Detection_PostProcess", *operands, count=4, dtype="float32")
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.5, "use_regular_nms": False}
    options |= {f"{axis}_scale": 5.0 for axis in "yxhw"}
    net.graph.operators[-1].customOptions = list(flexbuffers.Dumps(options))
    return net.finish(*found, infer=False)


@pytest.mark.parametrize(
    "make", [excited, lambda: float_input(32), detector, with_resource_variable, with_lstm]
)
def test_the_arena_is_what_the_allocator_needs_and_no_more_than_velas(make):
    result = ethosc.compile(content := make())
    needed, stated = micro_arena(result.tflite), macro(result, "ARENA_SIZE")
    assert stated == result.report.sram_bytes
    assert needed <= stated <= needed + 3072
    assert needed <= micro_arena(run_vela(content)) + 1024


@pytest.mark.parametrize("make", [excited, detector, with_resource_variable, with_svdf])
def test_the_cpu_kernels_own_memory_is_counted(make):
    content = make()
    assert micro_arena(content) <= tflite_micro.arena_size(Graphs(content))


def test_a_header_gives_the_sizes_that_a_detector_leaves_to_its_kernel():
    result = ethosc.compile(detector())
    assert [macro(result, f"OUTPUT{n}_BYTES") for n in range(4)] == [160, 40, 40, 4]


def test_a_float_input_lies_in_the_idle_scratch():
    own = ethosc.compile(float_input(32))._artifact.files
    scratch = own.program.regions[0].payload.scratch_size
    assert micro_arena(own.tflite) < scratch + 4 * 48 * 48 * 3


def test_a_header_counts_the_resource_variables():
    assert macro(ethosc.compile(with_resource_variable()), "RESOURCE_VARIABLES") == 1


def test_a_budget_counts_a_float_input():
    with pytest.raises(ethosc.Error, match=r"budget is 24(\.0)? KiB(?s:.*)for inputs, outputs"):
        ethosc.compile(float_input(1), sram_budget="24KiB")


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ring", torch.zeros(1, 100, 64))

    def forward(self, x):
        self.ring.copy_(torch.cat([self.ring[:, 1:], x[:, None]], 1))
        return self.ring.mean(1)


def test_a_budget_counts_state():
    samples, how = list(torch.randn(8, 1, 64)), {"io": "int8", "precision": "int8"}
    free = ethosc.compile(Ring(), samples, **how)
    assert free.report.sram_bytes == macro(free, "ARENA_SIZE", "driver")
    assert free.report.sram_bytes >= free.report.scratch_bytes + 100 * 64
    with pytest.raises(ethosc.Error, match="budget"):
        ethosc.compile(Ring(), samples, sram_budget=2 * 100 * 64, **how)


def test_no_file_is_written_over_its_budget():
    model, samples = nn.Conv2d(8, 8, 1).eval(), list(torch.randn(8, 1, 8, 32, 32))
    how = {"precision": "int8", "sram_budget": "32KiB"}
    result = ethosc.compile(model, samples, **how)
    assert micro_arena(result.tflite) <= 32 * 1024
    with pytest.raises(ethosc.Error, match=r'on ExecuTorch.*runtime="executorch"'):
        result.pte  # noqa: B018
    with pytest.raises(ethosc.Error, match="--io int8"):
        ethosc.compile(model, samples, runtime="executorch", **how)
    fitted = ethosc.compile(
        model, samples, runtime="executorch", io="int8", **how | {"sram_budget": "48KiB"}
    )
    sizes = (macro(fitted, name, "pte") for name in ("ARENA_SIZE", "PLANNED_SIZE"))
    assert sum(sizes) == fitted.report.sram_bytes <= 48 * 1024


@pytest.mark.parametrize("source", ["torch", "tflite"])
def test_without_fast_memory_the_two_scratches_lie_apart(source):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 3)).eval()
    given = (model, list(torch.randn(8, 1, 3, 16, 16))) if source == "torch" else (excited(),)
    result = ethosc.compile(*given, target=U65)
    main = Graphs(result.tflite).main
    scratch, fast = (main.tensors[index] for index in main.operators[0].inputs[2:4])
    assert fast.nbytes == result.report.fast_scratch_bytes > 0
    assert fast.offset >= scratch.offset + scratch.nbytes
    assert micro_arena(result.tflite) <= result.report.arena_bytes


def test_float_edges_are_named_for_firmware_that_takes_only_bytes():
    report = ethosc.compile(float_input(1), board="grove-vision-ai-v2").report
    assert np.sum(["takes no float32" in text for text in report.warnings]) == 2
