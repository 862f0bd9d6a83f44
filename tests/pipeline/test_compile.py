"""`ethosc.compile`, judged by the file that it writes."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from witness import Fn, samples_for, sqnr

import ethosc
from ethosc.runtime import read_program
from ethosc.target import CHIPS

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def cnn(padding=1):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 1, padding), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3, 2)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def arrays(sample):
    return [x.numpy() for x in sample]


def test_importing_ethosc_does_not_import_torch():
    code = "import sys, ethosc; ethosc.simulate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("chip", CHIPS)
def test_every_chip(chip):
    report = ethosc.compile(cnn(), samples_for((1, 3, 8, 8)), chip).report
    assert report.fully_delegated
    assert "simulator" in report.check
    assert report.errors[0].sqnr_db > 30


def test_vela_makes_the_same_bytes_from_the_tosa_and_flags(tmp_path):
    result = ethosc.compile(cnn(), samples_for((1, 3, 64, 64)), optimise="size", reschedule=False)
    (delegate,) = result.delegates
    (tmp_path / "m.tosa").write_bytes(delegate.tosa)
    system = ["--system-config=Ethos_U55_High_End_Embedded", "--memory-mode=Shared_Sram"]
    flags = ["--accelerator-config=ethos-u55-128", "--config=Arm/vela.ini", "--output-format=raw"]
    command = [sys.executable, "-m", "ethosu.vela", "m.tosa", *system, *flags, *delegate.vela_flags]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with np.load(tmp_path / "output" / "m_vela.npz") as again:
        assert again["cmd_data"].tobytes() in result.pte
        assert again["weight_data"].tobytes() in result.pte


def test_unused_shared_repeated_and_constant_edges():
    module = Fn(lambda a, unused, b: (y := a + b, a, y, torch.ones(2), b.tanh()))
    samples = samples_for((2, 8), (3,), (2, 8))
    result = ethosc.compile(module, samples)
    assert result.report.fully_delegated
    outputs = ethosc.simulate(result.pte, arrays(samples[0]))
    assert min(map(sqnr, module(*samples[0]), outputs)) > 30


def test_channels_last_costs_no_transpose():
    samples = samples_for((1, 3, 16, 16))
    last = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in samples]
    first, result = ethosc.compile(cnn(), samples), ethosc.compile(cnn(), last)
    assert result.report.inputs[0].dim_order == result.report.outputs[0].dim_order == (0, 2, 3, 1)
    assert result.report.cycles < first.report.cycles
    assert sqnr(cnn()(*samples[0]), ethosc.simulate(result.pte, arrays(samples[0]))[0]) > 30


@pytest.mark.parametrize("io", ["int8", "int16"])
def test_integer_io_leaves_nothing_to_the_cpu_and_equals_the_tflite(io):
    samples = samples_for((1, 3, 8, 8))
    result = ethosc.compile(cnn(), samples, io=io)
    assert read_program(result.pte).cpu_operators == []
    source, out = result.report.inputs[0], result.report.outputs[0]
    levels = np.rint(samples[0][0].numpy() / source.scale) + source.zero_point
    levels = levels.clip(np.iinfo(io).min, np.iinfo(io).max).astype(io)
    (from_pte,), (from_tflite,) = (
        ethosc.simulate(x, [levels]) for x in (result.pte, result.tflite)
    )
    assert from_pte.dtype == io
    np.testing.assert_array_equal(from_pte, from_tflite)
    assert sqnr(cnn()(*samples[0]), (from_pte.astype(float) - out.zero_point) * out.scale) > 30


@pytest.mark.parametrize(("padding", "mean"), [(1, MEAN), (0, MEAN), (1, 0.5)])
def test_a_camera_gives_its_bytes_straight_to_the_npu(padding, mean):
    model, frames = (
        cnn(padding),
        np.random.default_rng(0).integers(0, 256, (4, 1, 12, 10, 3), np.uint8),
    )
    real = torch.from_numpy((frames / 255 - np.array(mean)) / STD).float().permute(0, 1, 4, 2, 3)
    options = {"input_layout": "nhwc", "pixels": True, "mean": mean, "std": STD, "io": "int8"}
    result = ethosc.compile(model, list(frames), example_inputs=real[0].contiguous(), **options)
    assert read_program(result.pte).cpu_operators == []
    assert (result.report.inputs[0].dtype, result.report.inputs[0].shape) == (
        "uint8",
        (1, 12, 10, 3),
    )
    out = result.report.outputs[0]
    for file in result.pte, result.tflite:
        (levels,) = ethosc.simulate(file, [frames[0]])
        assert sqnr(model(real[0]), (levels.astype(float) - out.zero_point) * out.scale) > 33
    validation = ethosc.validate(
        model, result.pte, list(frames), example_inputs=real[0].contiguous()
    )
    assert validation.worst_sqnr_db > 33


def test_state_goes_out_and_back_in_unchanged():
    torch.manual_seed(0)
    cell, samples = (
        nn.GRUCell(6, 8),
        [(x, h.tanh()) for x, h in samples_for((1, 6), (1, 8), count=16)],
    )
    result = ethosc.compile(cell, samples, io="int8", state={"hx": "output0"})
    state, out = result.report.inputs[1], result.report.outputs[0]
    assert (state.scale, state.zero_point) == (out.scale, out.zero_point)
    levels, wanted = np.full((1, 8), state.zero_point, np.int8), torch.zeros(1, 8)
    for x, _ in samples[:6]:
        (levels,), wanted = ethosc.simulate(result.pte, [x.numpy(), levels]), cell(x, wanted)
    assert sqnr(wanted, (levels.astype(float) - out.zero_point) * out.scale) > 28


def test_dynamic_shapes_are_compiled_for_the_example():
    samples, model = (
        samples_for((2, 3, 8, 8)),
        nn.Sequential(cnn(), Fn(lambda x: x.view(x.size(0), -1))),
    )
    exported = torch.export.export(model, samples[0], dynamic_shapes=({0: torch.export.Dim("n")},))
    result = ethosc.compile(exported, samples)
    assert "dynamic shape" in result.report.notes[0]
    assert sqnr(model(*samples[0]), ethosc.simulate(result.pte, arrays(samples[0]))[0]) > 30


def test_compiles_side_by_side_give_the_same_bytes_and_leave_the_model_alone():
    model, samples = nn.Sequential(nn.ReLU(inplace=True), cnn()), samples_for((1, 3, 8, 8))
    before, given = copy.deepcopy(model.state_dict()), copy.deepcopy(samples)
    with ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda _: ethosc.compile(model, samples).pte, range(3)))
    assert len(set(files)) == 1
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in before.items())
    assert all(torch.equal(a[0], b[0]) for a, b in zip(samples, given, strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"io": "int4"}, "io must be one of"),
        ({"sram_budget": "lots"}, "such as 262144"),
        ({"weight_loss": -1}, "at least 0"),
        ({"precision": {"neck": "int16"}}, "no module named, or of the type, neck"),
        ({"state": {"h": 0}}, "no input 'h'"),
        ({"state": {0: 0}}, "one shape"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ethosc.Error, match=message) as raised:
        ethosc.compile(cnn(), samples_for((1, 3, 8, 8)), **options)
    assert raised.value.exit_status == 2


def test_a_tensor_past_the_limit_is_refused_before_it_is_made():
    with pytest.raises(ethosc.Error, match="the limit is"):
        ethosc.compile(Fn(lambda x: x.expand(30000, 30000) + 1).eval(), samples_for((1, 1)))


def test_a_shape_that_depends_on_the_data_is_refused():
    with pytest.raises(ethosc.Error, match="depends on the data"):
        ethosc.compile(Fn(lambda x: x[x > 0] * 2), samples_for((1, 8)))
