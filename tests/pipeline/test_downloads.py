"""Models as they are downloaded: joined outputs, camera frames and sounds, from every importer."""

import wave

import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from onnx_models import model_of, run_original
from PIL import Image
from tflite_nets import Net, Reference
from torch import nn
from typer.testing import CliRunner
from witness import Fn, sqnr

import ethosc
from ethosc.cli.app import app
from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Assembly, Encoding
from ethosc.runtime import LoadedModel

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.errors.CompileWarning")

RANDOM = np.random.default_rng(0)
FRAMES = RANDOM.integers(0, 256, (9, 1, 8, 10, 3), np.uint8)
WEIGHT = RANDOM.normal(0, 0.3, (6, 3, 3, 3)).astype(np.float32)
MEAN, STD = [0.3, 0.45, 0.6], [0.2, 0.25, 0.3]
IMPORTERS = ["torch", "onnx", "tflite"]


def head(x):
    """Two columns of boxes and four of scores, in one NCHW map."""
    y = torch.conv2d(x, torch.tensor(WEIGHT), padding=1)
    return torch.cat([y[:, :2] * 100, y[:, 2:].sigmoid()], 1)


def as_onnx(planar):
    shape, first, last = ("1, 3, 8, 10", "Identity", "Identity")
    if not planar:
        shape = "1, 8, 10, 3"
        first, last = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"
    return model_of(
        f"""g (float[{shape}] x) => (float[N, A, B, C] y) {{
        a = {first} (x)
        features = Conv <pads = [1, 1, 1, 1]> (a, w)
        b, c = Split <axis = 1> (features, sizes)
        boxes = Mul(b, gain)
        scores = Sigmoid(c)
        d = Concat <axis = 1> (boxes, scores)
        y = {last} (d)
        }}""",
        w=WEIGHT, sizes=np.array([2, 4]), gain=np.float32(100),
    )  # fmt: skip


def as_tflite(planar):
    file = Assembly(schema.ModelT())

    def tensor(name, shape, value=None):
        dtype = "float32" if value is None else value.dtype.name
        data = b"" if value is None else value.tobytes()
        return file.add_tensor(Encoding(dtype).tensor(name, shape), data)

    def step(op, inputs, name, shape, table=None, **options):
        inputs = [x if isinstance(x, int) else tensor("", x.shape, x) for x in inputs]
        added = file.add_operator(op, inputs, [result := tensor(name, shape)])
        if table:
            added.builtinOptions = getattr(schema, f"{table}T")()
            added.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            vars(added.builtinOptions).update(options)
        return result

    def conv(x, rows, name):
        inputs = [x, WEIGHT[rows].transpose(0, 2, 3, 1), np.zeros(len(WEIGHT[rows]), "f4")]
        shape = (1, 8, 10, len(WEIGHT[rows]))
        return step("CONV_2D", inputs, name, shape, "Conv2DOptions", strideH=1, strideW=1)

    x = y = tensor("x", (1, 3, 8, 10) if planar else (1, 8, 10, 3))
    if planar:
        y = step("TRANSPOSE", [x, np.array([0, 2, 3, 1], "i4")], "a", (1, 8, 10, 3))
    gain = np.full(1, 100, "f4")
    boxes = step("MUL", [conv(y, slice(2), "b"), gain], "boxes", (1, 8, 10, 2), "MulOptions")
    scores = step("LOGISTIC", [conv(y, slice(2, 6), "c")], "scores", (1, 8, 10, 4))
    y = step("CONCATENATION", [boxes, scores], "d", (1, 8, 10, 6), "ConcatenationOptions", axis=3)
    if planar:
        y = step("TRANSPOSE", [y, np.array([0, 3, 1, 2], "i4")], "y", (1, 6, 8, 10))
    file.main.inputs, file.main.outputs = [x], [y]
    return tflite_model.pack(file.model)


def model_from(importer, planar=True):
    """The same function in each form, and what else `compile` needs for it."""
    if importer == "torch":
        interleaved = Fn(lambda x: head(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        example = torch.zeros(1, 3, 8, 10) if planar else torch.zeros(1, 8, 10, 3)
        return Fn(head) if planar else interleaved, {"example_inputs": example}
    return (as_onnx if importer == "onnx" else as_tflite)(planar), {}


def real_outputs(file, inputs):
    loaded = LoadedModel(file)
    ports = [end.port for end in loaded.outputs]
    return [
        y if y.dtype.kind == "f" else (y.astype(float) - port.zero_point) * port.scale
        for y, port in zip(loaded.run(inputs), ports, strict=True)
    ]


def wanted_from(frame, bgr=False):
    pixels = (frame[..., ::-1] if bgr else frame) / 255
    return head(torch.tensor((pixels - MEAN) / STD).float().permute(0, 3, 1, 2))


@pytest.mark.parametrize("planar", [True, False], ids=["planar", "interleaved"])
@pytest.mark.parametrize("importer", IMPORTERS)
def test_every_camera_option_takes_effect(importer, planar):
    """Whatever layout the model has, the file takes RGB bytes less 128 and gives NHWC parts."""
    model, example = model_from(importer, planar)
    result = ethosc.compile(
        model, FRAMES[1:], io="int8", input_layout="nhwc", output_layout="nhwc", pixels="int8",
        bgr=True, mean=MEAN, std=STD, split_outputs=True, require_npu=True, **example,
    )  # fmt: skip
    wanted = wanted_from(FRAMES[0], bgr=True).permute(0, 2, 3, 1)
    graph = schema.ModelT.InitFromPackedBuf(result.tflite, 0).subgraphs[0]
    shapes = [list(graph.tensors[i].shape) for i in (*graph.inputs, *graph.outputs)]
    assert shapes == [[1, 8, 10, 3], [1, 8, 10, 2], [1, 8, 10, 4]]
    for file in result.tflite, result.pte:
        boxes, scores = real_outputs(file, [(FRAMES[0] - 128).view(np.int8)])
        assert min(sqnr(wanted[..., :2], boxes), sqnr(wanted[..., 2:], scores)) > 30
    assert ethosc.validate(model, result.tflite, FRAMES, **example).worst_sqnr_db > 30


@pytest.mark.parametrize("importer", IMPORTERS)
def test_an_interleaved_model_is_made_planar_and_takes_rgb_floats(importer):
    model, example = model_from(importer, planar=False)
    result = ethosc.compile(
        model, FRAMES[1:], input_layout="nchw", output_layout="nchw", bgr=True, mean=MEAN, std=STD,
        **example,
    )  # fmt: skip
    given = ((FRAMES[0] / 255 - MEAN[::-1]) / STD[::-1]).transpose(0, 3, 1, 2)
    (got,) = real_outputs(result.tflite, [given.astype(np.float32)])
    assert sqnr(wanted_from(FRAMES[0], bgr=True), got) > 30
    found = ethosc.validate(model, result.tflite, FRAMES, mean=MEAN, std=STD, **example)
    assert found.errors[0].sqnr_db > 30


def focus(layer, x):
    """The first layer of YOLOX and of early YOLOv5."""
    return layer(torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1))


FIRST_LAYERS = {
    "focus": lambda: Fn(focus, nn.Conv2d(12, 4, 3, padding=1)),
    "padded after": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 4, 3, 2)),
    "depthwise": lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3),
    "no convolution": lambda: Fn(lambda x: x * torch.tensor([1.0, 2, 3]).view(3, 1, 1)),
}


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_bgr_and_means_are_right_whatever_reads_the_image_first(name):
    torch.manual_seed(0)
    model = FIRST_LAYERS[name]().eval().requires_grad_(False)
    result = ethosc.compile(
        model, FRAMES, example_inputs=torch.zeros(1, 3, 8, 10), input_layout="nhwc",
        pixels=True, bgr=True, mean=MEAN, std=STD, precision="int8", require_npu=True,
    )  # fmt: skip
    given = torch.tensor((FRAMES[0][..., ::-1] / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
    assert sqnr(model(given), ethosc.simulate(result.pte, [FRAMES[0]])[0]) > 33


@pytest.mark.parametrize("importer", ["onnx", "tflite"])
def test_a_file_ends_at_named_tensors(importer):
    model, samples = (
        model_from(importer)[0],
        list(RANDOM.normal(size=(9, 1, 3, 8, 10)).astype("f4")),
    )
    result = ethosc.compile(model, samples[1:], end_at=["scores", "boxes"])
    scores, boxes = real_outputs(result.tflite, samples[:1])
    wanted = head(torch.tensor(samples[0]))
    wanted = (wanted[:, 2:], wanted[:, :2])
    if importer == "tflite":
        wanted = [x.permute(0, 2, 3, 1) for x in wanted]
    assert min(map(sqnr, wanted, (scores, boxes))) > 30
    assert ethosc.validate(model, result.tflite, samples).worst_sqnr_db > 30
    with pytest.raises(ethosc.Error, match="Did you mean 'scores'"):
        ethosc.compile(model, samples, end_at="score")


def test_a_refusal_at_suppression_names_the_tensors_to_end_at():
    model = model_of(
        """g (float[1, 8, 6] x) => (int64[N, 3] y) {
        boxes = MatMul(x, w)
        a = MatMul(x, v)
        b = Sigmoid(a)
        scores = Transpose <perm = [0, 2, 1]> (b)
        y = NonMaxSuppression(boxes, scores, most)
        }""",
        w=(6, 4), v=(6, 2), most=np.array([5]),
    )  # fmt: skip
    with pytest.raises(ethosc.Error, match="--end-at boxes --end-at scores"):
        ethosc.compile(model)
    assert ethosc.compile(model, end_at=["boxes", "scores"]).report.fully_delegated


def nested(x):
    """As YOLOX joins them: each level's columns, then the levels, and then a transpose."""
    levels = [head(each).flatten(2) for each in (x, x[..., ::2, ::2])]
    return torch.cat(levels, 2).permute(0, 2, 1)


def written_in_place(x):
    """As YOLOv5 decodes its boxes."""
    y = torch.conv2d(x, torch.tensor(WEIGHT)).permute(0, 2, 3, 1).sigmoid().clone()
    y[..., :1] = y[..., :1] * 300
    y[..., 1:2] = y[..., 1:2] ** 2 * 200
    return y.reshape(1, -1, 6)


def scaled_after(x):
    y = torch.conv2d(x, torch.tensor(WEIGHT)).flatten(2)
    gains = torch.tensor([100.0, 100, 1, 1, 1, 1]).view(6, 1)
    return torch.cat([y[:, :2], y[:, 2:].sigmoid()], 1) * gains


@pytest.mark.parametrize(
    ("function", "axis"), [(nested, 2), (written_in_place, 2), (scaled_after, 1)]
)
def test_boxes_and_scores_come_apart_however_they_were_joined(function, axis):
    unseen, *samples = torch.tensor(RANDOM.normal(size=(9, 1, 3, 8, 10))).float()
    result = ethosc.compile(Fn(function), samples, io="int8", split_outputs=True)
    parts = real_outputs(result.tflite, [unseen.numpy()])
    assert [part.shape[axis] for part in parts] == [2, 4]
    assert min(map(sqnr, function(unseen).split([2, 4], axis), parts)) > 30


def test_parts_of_one_size_and_state_stay_whole():
    def step(x, h):
        return torch.cat([x * 100, h.sigmoid()], 1), torch.cat([x, -x], 1), (h + x).tanh()

    frames, example = list(torch.randn(12, 1, 4)), (torch.zeros(1, 4), torch.zeros(1, 4))
    result = ethosc.compile(
        Fn(step), frames, example_inputs=example, state={1: 2}, split_outputs=True
    )
    outputs = result.report.outputs
    assert [(x.name, x.shape[1]) for x in outputs] == [
        ("output0_0", 4), ("output0_1", 4), ("output1", 8), ("output2", 4),
    ]  # fmt: skip
    assert outputs[3].scale == result.report.inputs[1].scale
    found = ethosc.validate(Fn(step), result.pte, frames, example_inputs=example, stream=True)
    assert found.worst_sqnr_db > 25


@pytest.mark.parametrize("form", ["list", "stack", "folder"])
def test_frames_alone_calibrate_a_model_with_state(form, tmp_path):
    """The state grows to about five times a frame, so a range from anything else would clip it."""
    model = model_of(
        """g (float[N, 3, 8, 10] x, float[N, 3, 8, 10] h) => (float[N, 3, 8, 10] y) {
        kept = Mul(h, rate) y = Add(kept, x) }""",
        rate=np.float32(0.9),
    )
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame[0]).save(tmp_path / f"{index}.png")
    data = {"list": list(FRAMES), "stack": FRAMES, "folder": tmp_path}[form]
    loaded = LoadedModel(ethosc.compile(model, data, state={"h": "y"}, mean=0, std=1).pte)
    wanted = got = np.zeros((1, 3, 8, 10), np.float32)
    for x in (FRAMES / 255).astype(np.float32).transpose(0, 1, 4, 2, 3):
        wanted, (got,) = 0.9 * wanted + x, loaded.run([x, got])
    assert sqnr(wanted, got) > 30


@pytest.mark.parametrize("importer", IMPORTERS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_rate": 16_000}, "sample_rate is for"),
        ({"pixels": True, "std": 255}, "std is 255"),
        ({"pixels": "int16"}, "pixels must be one of"),
        ({"end_at": ["nowhere"]}, "end_at"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(importer, options, message):
    model, example = model_from(importer)
    with pytest.raises(ethosc.Error, match=message):
        ethosc.compile(model, FRAMES / 255, **options, **example)


def test_sounds_are_resampled_and_scaled_alike_in_a_compile_and_a_validation(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(4800) / 48_000) * 8000
    with wave.open(str(path := tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 48_000, 0, "NONE", ""))
        file.writeframes(tone.astype("<i2").tobytes())
    model = model_of("g (float[N, 100] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(100, 4))
    result = ethosc.compile(model, path, sample_rate=16_000, std=1 / 32768)
    assert result.report.samples == 16
    assert "from 48,000 Hz to 16,000 Hz" in str(result.report)
    frame = tone[:300:3][None].astype(np.float32)
    assert sqnr(run_original(model, frame)[0], ethosc.simulate(result.pte, [frame])[0]) > 25
    found = ethosc.validate(model, result.pte, path)
    assert (found.samples, found.worst_sqnr_db > 25) == (16, True)


def test_one_command_takes_a_detector_to_a_camera_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(as_onnx(planar=True), "yolo.onnx")
    (photos := tmp_path / "photos").mkdir()
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame[0, :4]).save(photos / f"{index}.png")
    for pixels, dtype in ("--pixels", np.uint8), ("--pixels int8", np.int8):
        command = (
            f"compile {pixels} yolo.onnx --calibration photos --input-layout nhwc --bgr --std 1/4 "
            "--resize letterbox --io int8 --split-outputs -o yolo.tflite"
        )
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        boxed = np.full((1, 8, 10, 3), 114, np.uint8)
        boxed[:, 2:6] = FRAMES[0, :, :4]
        wanted = head(torch.tensor(boxed[..., ::-1] / 255 * 4).float().permute(0, 3, 1, 2))
        given = boxed if dtype is np.uint8 else (boxed - 128).view(np.int8)
        assert sqnr(wanted[:, 2:], real_outputs("yolo.tflite", [given])[1]) > 30


@pytest.mark.parametrize(
    ("options", "given", "returned"),
    [
        ({"bgr": True}, lambda x: x[..., ::-1], lambda y: y),
        ({"input_layout": "nchw"}, lambda x: x.transpose(0, 3, 1, 2), lambda y: y),
        ({"output_layout": "nchw"}, lambda x: x, lambda y: y.transpose(0, 3, 1, 2)),
    ],
    ids=["bgr", "input", "output"],
)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantized_tflite_takes_the_same_options(dtype, options, given, returned):
    net = Net(dtype)
    reference = Reference(file := net.finish(net.conv(net.input(1, 8, 10, 3), 3, 6)))
    (x,) = reference.noise(0)
    (got,) = ethosc.simulate(ethosc.compile(file, **options).tflite, [given(x)])
    np.testing.assert_allclose(got.astype(int), returned(reference.run([x])[0]), atol=1)
