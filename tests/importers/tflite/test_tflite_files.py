"""Whole .tflite models: what the result keeps of them, their state, and what is refused."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from fuzz_importers import attempt, originals
from sample_files import sample
from tflite_micro_runtime import run_micro
from tflite_models import pack, unpack
from tflite_nets import WEIGHT_SCALE, Net, Reference, excited, operators, ports
from tflite_state import with_lstm, with_narrow_svdf, with_resource_variable, with_svdf
from tosa_graphs import U65_512, vela
from witness import U55, U85, sqnr

import ethosc
from ethosc.runtime import LoadedModel


def played(content, compiled, calls=1):
    """Each output over the calls, from the original and from the compiled file."""
    reference, loaded = Reference(content), LoadedModel(compiled)
    feeds = [reference.noise(seed) for seed in range(calls)]
    sides = (zip(*map(each.run, feeds), strict=True) for each in (reference, loaded))
    return [(np.array(a, float), np.array(b, float)) for a, b in zip(*sides, strict=True)]


def nearness(wanted, actual):
    return sqnr(wanted - wanted.mean(), actual - wanted.mean())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_the_result_stands_in_for_the_original(dtype):
    content = excited(dtype)
    result = ethosc.compile(content)
    assert operators(result.tflite) == ["ethos-u"] and ports(result.tflite) == ports(content)
    assert all(nearness(*pair) > 28 for pair in played(content, result.tflite, 8))


def test_every_format_is_written_and_validates(tmp_path):
    (model := tmp_path / "model.tflite").write_bytes(content := excited())
    result, data = ethosc.compile(model), [Reference(content).noise(n)[0] for n in range(8)]
    for name in "out.pte", "out.tflite":
        result.save(tmp_path / name)
        assert ethosc.validate(model, tmp_path / name, data).worst_sqnr_db > 28
    for wrap in "pte", "tflite", "driver":
        assert '#define M_INPUT0_NAME "image"' in result.header("m", wrap=wrap, test_vector=True)
    assert "scores" in result.report.to_dict()["outputs"][0]["name"]


def test_a_float_file_is_calibrated():
    content = excited("float32")
    result = ethosc.compile(content, [Reference(content).noise(100 + n)[0] for n in range(32)])
    assert operators(result.tflite) == ["QUANTIZE", "ethos-u", "DEQUANTIZE", "DEQUANTIZE"]
    assert ports(result.tflite) == ports(content)
    assert all(sqnr(*pair) > 25 for pair in played(content, result.tflite, 8))


def test_asking_for_nhwc_changes_nothing_since_the_file_has_it():
    content = excited()
    result = ethosc.compile(content, input_layout="nhwc", output_layout="nhwc")
    assert all(nearness(*pair) > 28 for pair in played(content, result.tflite, 4))


def test_a_file_with_no_names_gets_a_test_vector():
    model = unpack(excited())
    for tensor in model.subgraphs[0].tensors:
        tensor.name = None
    assert "m_test_input0" in ethosc.compile(pack(model)).header(
        "m", wrap="tflite", test_vector=True
    )


def test_weights_keep_their_levels():
    """One level of one input shows each weight in the output."""
    net = Net()
    x, levels = net.input(4, 4, scale=1.0, zero_point=0), np.arange(-7, 9).reshape(4, 4) * 5
    weights = net.constant(levels, "int8", WEIGHT_SCALE)
    content = net.finish(
        net.op("FULLY_CONNECTED", x, weights, -1, scale=WEIGHT_SCALE, zero_point=0)
    )
    (shown,) = ethosc.simulate(ethosc.compile(content).tflite, [np.eye(4, dtype=np.int8)])
    np.testing.assert_array_equal(shown, levels.T)


def test_an_operator_that_the_npu_lacks_stays_between_two_of_its_own():
    net = Net()
    x = net.dense(net.input(1, 12), 12, 16)
    best = net.op("TOPK_V2", x, net.constant(6), count=2)
    net.graph.tensors[best[1]].type = schema.TensorType.INT32
    net.graph.tensors[best[1]].quantization = None
    content = net.finish(net.dense(best[0], 6, 8, scale=0.1))
    with pytest.warns(UserWarning, match="TOPK_V2"):
        result = ethosc.compile(content)
    assert operators(result.tflite) == ["ethos-u", "TOPK_V2", "ethos-u"]
    assert all(nearness(*pair) > 28 for pair in played(content, result.tflite, 8))


def test_a_custom_operator_keeps_its_options():
    net = Net()
    x = net.conv(net.input(1, 6, 6, 3), 3, 4)
    boxes = net.op("Postprocess", x, shape=(1, 4), dtype="float32")
    net.graph.tensors[x].shape, net.graph.operators[-1].customOptions = [1, 6, 6, 4], [1, 2, 3]
    content = net.finish(boxes, infer=False)
    with pytest.warns(UserWarning, match="custom operator"):
        result = ethosc.compile(content)
    assert operators(result.tflite) == ["ethos-u", "Postprocess"]
    assert list(unpack(result.tflite).subgraphs[0].operators[1].customOptions) == [1, 2, 3]
    assert ports(result.tflite) == ports(content)
    assert "what depends on it is not measured" in " ".join(result.report.notes)


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("make", [with_resource_variable, with_lstm, with_svdf, with_narrow_svdf])
def test_state_follows_the_original_from_call_to_call(make, target):
    content = make()
    result = ethosc.compile(content, target=target)
    assert result.report.fully_delegated and ports(result.tflite) == ports(content)
    shape = ports(content)[0][0][2]
    feeds = np.random.default_rng(0).integers(-60, 60, (30, 1, *shape), np.int8)
    feeds = list(map(list, feeds))
    wanted = np.array(run_micro(content, feeds))
    for compiled in result.tflite, result._artifact.files.tflite, result.pte:
        loaded = LoadedModel(compiled)
        for _ in range(2):
            np.testing.assert_array_equal([loaded.run(feed) for feed in feeds], wanted)
            loaded.reset()
    assert not np.array_equal(run_micro(content, feeds[-1:])[0], wanted[-1])


def test_a_compiled_file_is_refused_as_such():
    with pytest.raises(ethosc.Error, match="already compiled for an Ethos-U, by Vela"):
        ethosc.compile(bytes(vela(sample().tosa, U65_512, "TFLite").model))
    with pytest.raises(ethosc.Error, match="by ethosc"):
        ethosc.compile(ethosc.compile(excited()).tflite)


def test_damaged_and_huge_files_are_refused(tmp_path):
    (path := tmp_path / "cut.tflite").write_bytes(excited()[:900])
    with pytest.raises(ethosc.Error, match=r"cut\.tflite.*damaged"):
        ethosc.compile(path)
    model = unpack(excited())
    model.subgraphs[0].tensors[0].shape = [1, 60_000, 60_000, 3]
    with pytest.raises(ethosc.Error, match="elements"):
        ethosc.compile(pack(model))


def test_mutants_are_imported_or_refused():
    corpus = originals()
    outcomes = {attempt(corpus, seed) for seed in range(120)}
    assert outcomes == {(x, y) for x in (".tflite", ".onnx") for y in ("imported", "refused")}


def test_float_operators_behind_one_that_cannot_be_run_are_not_quantized_by_a_guess():
    net = Net()
    x = net.op("TANH", net.input(1, 8, dtype="float32"), shape=(1, 8), dtype="float32")
    for name in "Mystery", "LOGISTIC", "ABS":
        x = net.op(name, x, shape=(1, 8), dtype="float32")
    with pytest.warns(UserWarning) as caught:
        result = ethosc.compile(net.finish(x, infer=False), [torch.randn(1, 8) for _ in range(16)])
    said = " ".join(str(x.message) for x in caught)
    assert "custom operator" in said
    assert "constant in calibration" not in said
    assert operators(result.tflite)[-3:] == ["Mystery", "LOGISTIC", "ABS"]
    assert "ethos-u" in operators(result.tflite)
    assert "cannot run the Mystery before it" in str(result.report)


def test_an_operator_that_reads_integers_without_a_scale_is_not_taken_for_a_bug():
    model = unpack(excited())
    graph = model.subgraphs[0]
    graph.tensors[graph.operators[1].outputs[0]].quantization.scale = [0.0]
    with pytest.warns(UserWarning, match="CPU"):
        result = ethosc.compile(content := pack(model))
    assert "FULLY_CONNECTED" in operators(result.tflite)
    assert all(nearness(*pair) > 28 for pair in played(content, result.tflite, 8))
