"""Quantized ONNX files, whole or in part, against ONNX Runtime and wholly on the NPU."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import model_of, noise, run_original
from onnxruntime import quantization
from witness import sqnr

import ethosc
from ethosc.importers.onnx.registry import CONVERTERS, Converter

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.errors.CompileWarning")

SAMPLES = [noise(1, 3, 10, 10, seed=seed) for seed in range(8)]
CONSTANTS = {
    "w": (8, 3, 3, 3), "v": (8, 8, 1, 1), "gain": 1 + noise(8) / 3, "shift": noise(8, seed=1),
    "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]), "scales": np.float32([1, 1, 2, 2]),
    "half": np.float32(0.5),
}  # fmt: skip
MIDDLES = {
    "layer norm": "LayerNormalization(a, gain, shift)",
    "instance norm": "InstanceNormalization(a, gain, shift)",
    "LRN": "LRN <size = 3, alpha = 0.5> (a)",
    "uneven pool": 'AveragePool <kernel_shape = [2, 2], auto_pad = "SAME_UPPER"> (a)',
    "Lp pool": "LpPool <kernel_shape = [2, 2]> (a)",
    "resize": """Resize <mode = "linear", coordinate_transformation_mode = "asymmetric">
        (a, "", scales)""",
    "pad": "Pad(a, pads)",
    "pad with a value": "Pad(a, pads, half)",
    "softplus": "Softplus(a)",
    "log softmax": "LogSoftmax <axis = 1> (a)",
}


def by_its_quantizer(model, folder, form):
    feeds = iter({"x": x} for x in SAMPLES)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    del model.opset_import[1:]
    onnx.save(model, folder / "float.onnx")
    kind = quantization.QuantType.QInt8 if form == "QDQ" else quantization.QuantType.QUInt8
    paths = folder / "float.onnx", folder / "quantized.onnx"
    quantization.quantize_static(
        *paths, Reader(), quantization.QuantFormat[form], activation_type=kind
    )
    return onnx.load(paths[1])


def between_layers(middle):
    body = f"a = Conv(x, w) b = {middle} y = Conv(b, v)"
    used = {name: x for name, x in CONSTANTS.items() if name in body}
    return model_of(f"g (float[1, 3, 10, 10] x) => (float[N, C, H, W] y) {{ {body} }}", **used)


def check(model, data=None, least=28):
    result = ethosc.compile(model, data, require_npu=True)
    assert sqnr(exactly(model), ethosc.simulate(result.pte, SAMPLES[:1])[0]) > least


def exactly(model):
    """ONNX Runtime's integer convolution saturates on many CPUs, and ONNX's evaluator does not."""
    if any(node.op_type == "QLinearConv" for node in model.graph.node):
        return ReferenceEvaluator(model.graph, {"": 19}).run(None, {"x": SAMPLES[0]})[0]
    return run_original(model, SAMPLES[0])[0]


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "QDQ") for name in MIDDLES), ("pad", "QOperator"), ("pad with a value", "QOperator")],
)
def test_a_file_from_onnx_runtimes_quantizer_needs_no_data(name, form, tmp_path):
    check(by_its_quantizer(between_layers(MIDDLES[name]), tmp_path, form))


def test_argmax_reads_levels(tmp_path):
    model = model_of(
        """g (float[1, 3, 10, 10] x) => (int64[1, 1, 8, 8] y) {
        a = Conv(x, w) y = ArgMax <axis = 1> (a) }""",
        w=CONSTANTS["w"],
    )
    model = by_its_quantizer(model, tmp_path, "QOperator")
    (got,) = ethosc.simulate(ethosc.compile(model, require_npu=True).pte, SAMPLES[:1])
    assert np.mean(got == exactly(model)) > 0.95


def marked(body):
    """As quantization-aware training writes it: only what the layers read has a scale."""
    return model_of(
        f"g (float[1, 3, 10, 10] x) => (float[N, C, H, W] y) {{ {body} }}",
        w=(3, 3, 3, 3), step=np.float32(0.04), zero=np.int8(3), low=np.int8(-8), high=np.int8(15),
    )  # fmt: skip


def rounded(name):
    return f"""{name}q = QuantizeLinear({name}, step, zero)
    {name}d = DequantizeLinear({name}q, step, zero)"""


@pytest.mark.parametrize("data", [None, SAMPLES], ids=["bounds", "data"])
def test_gaps_are_filled_and_the_files_scales_are_kept(data):
    conv = "Conv <pads = [1, 1, 1, 1]>"
    body = f"""{rounded("x")} a = {conv} (xd, w) b = Add(a, xd) c = Relu(b)
    {rounded("c")} d = {conv} (cd, w) y = Transpose(d)"""
    check(marked(body), data, least=35)


def test_an_int8_output_without_a_scale_gets_all_its_levels():
    model = marked(f"{rounded('x')} y = Conv(xd, w)")
    file = ethosc.compile(model, SAMPLES, io="int8").tflite
    assert sqnr(exactly(model), ethosc.simulate(file, SAMPLES[:1])[0]) > 36


def test_a_first_layer_in_float_needs_data():
    model = marked(f"a = Conv(x, w) {rounded('a')} y = Conv(ad, w)")
    assert ethosc.compile(model).report.fallbacks
    check(model, SAMPLES)


@pytest.mark.parametrize("op", ["Clip(q, low, high)", "Relu(q)", "Max(q, low)"])
def test_limits_on_levels_are_levels(op):
    body = f"""{rounded("x")} a = Conv(xd, w) q = QuantizeLinear(a, step, zero)
    c = {op} y = DequantizeLinear(c, step, zero)"""
    check(marked(body))


def test_a_misreading_of_a_quantized_file_is_found_though_the_first_sample_hides_it(monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), Converter(lambda node, x: x, False, False))
    with pytest.raises(ethosc.Error, match="does not give ONNX Runtime's y"):
        ethosc.compile(marked(f"{rounded('x')} y = Neg(xd)"), [SAMPLES[0] * 0, *SAMPLES])
