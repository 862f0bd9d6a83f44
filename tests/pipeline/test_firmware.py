"""What a board's preset changes about a compile, and outputs in the layout that firmware reads."""

import numpy as np
import pytest
import torch
from ai_edge_litert.schema_py_generated import ModelT
from torch import nn
from witness import Fn, samples_for, sqnr

import ethosc

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.errors.CompileWarning")

CAMERA = {"input_layout": "nhwc", "pixels": True}
GROVE, OPENMV = "grove-vision-ai-v2", "openmv-ae3"


def convolved(function=lambda x: x, **options):
    torch.manual_seed(0)
    model = Fn(lambda layer, x: function(layer(x)), nn.Conv2d(3, 8, 3)).eval()
    images = list(torch.rand(8, 1, 3, 10, 12) * (1 if options.get("pixels") else 4))
    return model, images, ethosc.compile(model, images, **{"precision": "int8"} | options)


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (torch.relu, {"board": OPENMV, **CAMERA}, None),
        (torch.relu, {"board": "renesas-ra8p1"}, None),
        (torch.relu, {"board": "nxp-imx93"}, None),
        (torch.relu, {"board": OPENMV}, "pass --input-layout nhwc --pixels."),
        (torch.relu, {"board": GROVE, "input_layout": "nhwc"}, "image, pass --pixels int8."),
        (lambda x: x.argmax(1), {"board": OPENMV, **CAMERA}, "takes no int32, and output0"),
        (torch.relu, {"board": GROVE, "io": "int16", **CAMERA}, "takes no int16, and output0"),
        (lambda x: x.sort().values, {"board": GROVE, **CAMERA}, "runs only a .tflite"),
        (torch.relu, {"board": "nxp-imx93", "memory_mode": "Shared_Sram"}, "arena in DRAM"),
    ],
)
def test_a_preset_warns_of_what_its_firmware_cannot_run(function, options, expected):
    warnings = convolved(function, **options)[2].report.warnings
    about_firmware = [each for each in warnings if each.startswith(("OpenMV", "Himax", "NXP"))]
    assert [expected in each for each in about_firmware] == [True] * bool(expected)


def test_a_vendors_u55_section_is_timed_with_the_u55s_bus(tmp_path):
    """Reading the weights takes all the time, so the bus's 8 bytes set the cycles."""
    (tmp_path / "vela.ini").write_text(
        "[System_Config.Mine]\ncore_clock=400e6\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        "OffChipFlash_clock_scale=0.05\n"
        "[Memory_Mode.Shared_Sram]\nconst_mem_area=Axi1\n"
    )
    model, samples = nn.Linear(256, 128).eval(), samples_for((1, 256), count=8)
    report = ethosc.compile(model, samples, config=tmp_path / "vela.ini", precision="int8").report
    assert report.system.system_config == "Mine"
    assert report.cycles == pytest.approx(report.flash_bytes / (8 * 0.05), rel=0.2)


def test_nhwc_outputs_are_interleaved_in_every_file():
    def heads(x):
        return x, x.mean((2, 3)), x.argmax(1, keepdim=True)

    model, images, result = convolved(heads, output_layout="nhwc", require_npu=True)
    graph = ModelT.InitFromPackedBuf(result.tflite, 0).subgraphs[0]
    shapes = [graph.tensors[index].shape.tolist() for index in graph.outputs]
    assert shapes == [[1, 8, 10, 8], [1, 8], [1, 8, 10, 1]]
    assert result.report.errors[0].sqnr_db > 30
    for file in result.pte, result.tflite:
        features, _, classes = ethosc.simulate(file, [images[0].numpy()])
        want = model(images[0])
        assert sqnr(want[0].permute(0, 2, 3, 1), features) > 30
        assert np.mean(classes[..., 0] == want[2][:, 0].numpy()) > 0.9
    for compiled in result, result.pte, result.tflite:
        assert ethosc.validate(model, compiled, images).worst_sqnr_db > 30


def test_nhwc_outputs_leave_state_as_its_input_is():
    model = Fn(lambda x, last: (x + last, 0.5 * x))
    samples = samples_for((1, 2, 3, 4), (1, 2, 3, 4), count=8)
    result = ethosc.compile(model, samples, state={1: 1}, output_layout="nhwc", precision="int8")
    assert [port.stored_shape for port in result.report.outputs] == [(1, 3, 4, 2), (1, 2, 3, 4)]


def test_nhwc_needs_an_output_of_four_axes():
    with pytest.raises(ethosc.Error, match="no output of four axes"):
        convolved(torch.flatten, output_layout="nhwc")


def test_a_state_that_the_application_only_copies_may_be_int16():
    class Smoothed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(1, 8))

        def forward(self, x):
            return x - self.level.copy_(0.998 * self.level + 0.002 * x)

    torch.manual_seed(0)
    frames = list(torch.randn(40, 1, 8) + 2)
    report = ethosc.compile(Smoothed(), frames, board=GROVE, io="int8").report
    assert [port.dtype for port in report.inputs] == ["int8", "int16"]
    assert not any("takes no int16" in text for text in report.warnings)
