"""From an ONNX file to bytes that run, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_models import imported, model_of, noise, run_original, saved, small_cnn
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from witness import sqnr

import ethosc
from ethosc.errors import CompileError, InputError
from ethosc.importers.onnx import registry
from ethosc.runtime import LoadedModel

SAMPLES, UNSEEN = noise(16, 3, 12, 12), noise(4, 1, 3, 12, 12, seed=1)


def agreement(path, compiled):
    loaded = LoadedModel(compiled)
    wanted = np.stack([run_original(path, x)[0] for x in UNSEEN])
    return sqnr(wanted, np.stack([loaded.run([x])[0] for x in UNSEEN]))


def test_a_float_file_becomes_every_format_with_its_own_names(tmp_path):
    path = saved(small_cnn(), tmp_path)
    result = ethosc.compile(path, SAMPLES, precision={"": "int8", "/head": "int16"})
    assert result.report.fully_delegated
    assert all(name in str(result.report.to_dict()) for name in ("/stem/Conv", "/head/Gemm"))
    for suffix in "pte", "tflite", "h":
        result.save(tmp_path / f"out.{suffix}")
    assert agreement(path, result.pte) > 25
    assert "scores" in (tmp_path / "out.h").read_text()
    (error,) = ethosc.validate(path, tmp_path / "out.tflite", UNSEEN).errors
    assert error.name == "scores" and error.sqnr_db > 25


def test_an_exported_normalize_is_on_the_npu_though_a_relu_leaves_rows_of_zeros():
    model = model_of(
        """g (float[1, 3, 12, 12] x) => (float[1, 3, 12, 12] y) {
        a = Relu(x)
        b = ReduceL2 <axes = [1]> (a)
        c = Clip(b, least)
        d = Shape(a)
        e = Expand(c, d)
        y = Div(a, e)
        }""",
        least=np.float32(1e-12),
    )
    result = ethosc.compile(model, SAMPLES, precision="int16")
    assert result.report.fully_delegated
    assert agreement(model, result.pte) > 25


def test_onnx_runtime_catches_a_wrong_import(monkeypatch):
    monkeypatch.setitem(registry.CONVERTERS, ("", "Relu"), registry.CONVERTERS["", "Identity"])
    with pytest.raises(CompileError, match="does not give ONNX Runtime's scores"):
        ethosc.compile(small_cnn(), SAMPLES)


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter(SAMPLES)

    def get_next(self):
        return next(({"image": x[None]} for x in self.rows), None)


def quantized(folder, **options):
    path = folder / "quantized.onnx"
    quantization.quantize_static(
        saved(small_cnn("N, 3, 12, 12"), folder), path, Reader(), **options
    )
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"activation_type": QuantType.QInt16, "extra_options": {"ActivationSymmetric": True}},
        {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator},
    ],
    ids=["qdq", "qdq16", "qoperator"],
)
def test_a_quantized_file_needs_no_data_and_keeps_its_scales(options, tmp_path):
    path = quantized(tmp_path, **options)
    result = ethosc.compile(path)
    assert result.report.fully_delegated
    assert agreement(path, result.pte) > 35
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
    loaded = LoadedModel(result.pte)
    assert loaded.inputs[0].port.scale == stored["image_scale"]
    assert loaded.outputs[0].port.scale == stored["scores_scale"]


def test_a_file_that_quantizes_as_it_runs_is_calibrated(tmp_path):
    path = tmp_path / "dynamic.onnx"
    quantization.quantize_dynamic(saved(small_cnn(), tmp_path), path, weight_type=QuantType.QUInt8)
    result = ethosc.compile(path, SAMPLES, precision="int8")
    assert result.report.fully_delegated
    assert agreement(path, result.pte) > 25


def test_integer_edges_stay_integers():
    model = model_of(
        """g (uint8[1, 6, 6, 3] pixels) => (uint8[] y)
        <float s = {0.02}, uint8 z = {100}, float t = {0.03}, uint8 u = {120}> {
        moved = Transpose <perm = [0, 3, 1, 2]> (pixels)
        x = DequantizeLinear(moved, s, z)
        real = DequantizeLinear(w, s)
        c = Conv(x, real)
        q = QuantizeLinear(c, t, u)
        y = Flatten(q) }""",
        w=(noise(4, 3, 3, 3) * 8).astype(np.int8),
    )
    result = ethosc.compile(model)
    assert result.report.fully_delegated
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 6, 3), np.uint8)
    for file in result.pte, result.tflite:
        (got,), (wanted,) = LoadedModel(file).run([pixels]), run_original(model, pixels)
        assert got.dtype == np.uint8 and np.abs(got.astype(int) - wanted).max() <= 1
    assert ethosc.validate(model, result.tflite, [pixels]).worst_sqnr_db > 35


def detector():
    """A step of a recurrent model, with a branch for each sample rate."""
    return model_of(
        """g (float[?, ?] audio, float[1, ?, 8] state, int64 sr) => (float[] y, float[] next)
        <int64 fast = {16000}, int64[1] first = {0}> {
        is_fast = Equal(sr, fast)
        features = If (is_fast) <then_branch = t () => (float[] a) { a = MatMul(audio, long) },
                                 else_branch = e () => (float[] b) { b = MatMul(audio, short) }>
        steps = Unsqueeze(features, first)
        "", next = GRU <hidden_size = 8> (steps, w, r, "", "", state)
        y = MatMul(next, head) }""",
        long=noise(32, 6) / 6,
        short=noise(16, 6) / 4,
        w=noise(1, 24, 6) / 2,
        r=noise(1, 24, 8) / 3,
        head=noise(8, 2),
    )


def calls(seed):
    model, state, rate = detector(), np.zeros((1, 1, 8), np.float32), np.array(16000)
    for audio in noise(24, 1, 32, seed=seed):
        yield audio, state, rate
        state = run_original(model, audio, state, rate)[1]


def test_state_is_tied_by_name_and_a_setting_is_fixed_from_the_data():
    result = ethosc.compile(detector(), list(calls(0)), state={"state": "next"})
    assert result.report.fully_delegated
    assert any("Input sr" in note and "16000" in note for note in result.report.notes)
    loaded = LoadedModel(result.pte)
    assert loaded.inputs[1].port.scale == loaded.outputs[1].port.scale
    errors = ethosc.validate(detector(), result, list(calls(1)), stream=True).errors
    assert min(error.sqnr_db for error in errors) > 20
    mixed = [*calls(1), (*next(calls(1))[:2], np.array(8000))]
    with pytest.raises(InputError, match="fixed at 16000, but the data also has 8000"):
        ethosc.validate(detector(), result, mixed)


def test_a_setting_that_is_given_as_a_number_is_no_input():
    shapes = {"audio": (1, 16), "state": (1, 1, 8)}
    source = imported(detector(), {**shapes, "sr": 8000})
    assert [spec.name for spec in source.signature.inputs] == ["audio", "state"]
    source.verify([source.example_or_noise()])
    with pytest.raises(InputError, match="--input-value sr=NUMBER"):
        imported(detector(), shapes)


def test_a_quantized_model_takes_nhwc_with_its_own_scale():
    model = model_of(
        """g (float[1, 3, 6, 6] image) => (float[] y)
        <float s = {0.02}, int8 z = {0}, float t = {0.03}> {
        levels = QuantizeLinear(image, s, z)
        x = DequantizeLinear(levels, s, z)
        real = DequantizeLinear(w, s)
        c = Conv(x, real)
        q = QuantizeLinear(c, t, z)
        y = DequantizeLinear(q, t, z) }""",
        w=(noise(4, 3, 3, 3) * 8).astype(np.int8),
    )
    image, loaded = (
        noise(1, 3, 6, 6),
        LoadedModel(ethosc.compile(model, input_layout="nhwc").tflite),
    )
    (got,), (wanted,) = loaded.run([image.transpose(0, 2, 3, 1)]), run_original(model, image)
    assert np.abs(got - wanted).max() < 0.04
