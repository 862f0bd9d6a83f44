"""A quantized .tflite, beside Vela's result for it and the real TFLite Micro."""

import io
import zipfile

import numpy as np
import pytest
from fuzz_tflite import judge
from random_tflite import random_file
from tflite_micro_runtime import SYSTEMS, micro_arena, run_micro
from tflite_models import pack, unpack
from tflite_nets import Net, Reference, excited, operators
from tflite_state import with_resource_variable
from witness import U55, U65, U85, sqnr

import ethosc
from ethosc.runtime import read_program

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.CompileWarning")


@pytest.mark.parametrize("seed", [*range(100, 109), 39])
def test_a_random_file_is_no_worse_than_velas(seed):
    facts, faults = judge(random_file(seed)[0], list(SYSTEMS)[seed % 3])
    assert facts and not faults


def residual(depth):
    net = Net()
    x = net.input(1, 12, 12, 16)
    for step in range(depth):
        y = net.op("HARD_SWISH", net.conv(x, 16, 16, kernel=1), scale=0.031)
        x = net.op("ADD", x, y, scale=0.05 + 0.007 * step)
    return net.finish(net.op("MEAN", x, [1], table="reducer", scale=0.013))


def test_exact_is_the_default_and_the_summary_says_which():
    content = residual(6)
    inputs = Reference(content).noise(0)
    ((wanted,),) = run_micro(content, [inputs])
    exact, fast = (ethosc.compile(content, exact=x) for x in (True, False))
    assert np.array_equal(ethosc.simulate(exact.tflite, inputs)[0], wanted)
    assert "exact: the same bytes" in str(exact.report)
    assert not np.array_equal(ethosc.simulate(fast._artifact.files.tflite, inputs)[0], wanted)
    assert fast.report.exact is (fast.tflite != fast._artifact.files.tflite)


def test_no_accuracy_is_made_up_and_no_layer_is_blamed():
    content = residual(6)
    report = ethosc.compile(content, exact=False).report
    assert not report.errors and not report.warnings
    data = [Reference(content).noise(seed)[0] for seed in range(4)]
    measured = ethosc.compile(content, data, exact=False).report
    assert measured.errors and not measured.blame


def test_an_exact_file_validates_with_no_error_though_litert_rounds_otherwise():
    content = excited()
    data = [Reference(content).noise(seed)[0] for seed in range(8)]
    errors = ethosc.validate(content, ethosc.compile(content).tflite, data).errors
    assert max(error.max_error for error in errors) < 1e-6


def wide_product():
    net = Net("int16")
    product = net.op("BATCH_MATMUL", net.input(1, 4, 8), net.input(1, 8, 3), scale=0.3)
    return net.finish(net.op("ABS", product, scale=0.3))


def test_what_the_npu_cannot_round_alike_stays_on_the_cpu_and_says_so():
    result = ethosc.compile(content := wide_product())
    assert operators(result.tflite) == ["BATCH_MATMUL", "ethos-u"]
    assert "exact=False" in " ".join(map(str, result._artifact.program.fallbacks.values()))
    assert operators(ethosc.compile(content, exact=False).tflite) == ["ethos-u"]


def test_velas_file_ships_where_only_it_is_both_whole_and_exact(tmp_path):
    result = ethosc.compile(content := wide_product(), target=U85, require_npu=True)
    assert operators(result.tflite) == ["ethos-u"] and result.report.fully_delegated
    assert "needs no CPU kernel for BATCH_MATMUL" in " ".join(result.report.notes)
    assert sum(layer.cycles for layer in result.report.layers) == result.report.cycles > 0
    inputs = Reference(content).noise(3)
    assert np.array_equal(ethosc.simulate(result.tflite, inputs), Reference(content).run(inputs))
    assert "M_ARENA_SIZE" in result.header("m", wrap="tflite", test_vector=True)
    with pytest.raises(ethosc.Error, match="already compiled"):
        ethosc.compile(result.tflite)


def test_a_file_with_no_names_is_held_to_velas_too():
    model = unpack(wide_product())
    for tensor in model.subgraphs[0].tensors:
        tensor.name = None
    compiled = ethosc.compile(pack(model), target=U85).tflite
    assert operators(compiled) == ["ethos-u"]
    graph = unpack(compiled).subgraphs[0]
    assert not any(graph.tensors[index].name for index in (*graph.inputs, *graph.outputs))


def test_a_softmax_may_give_int16():
    net = Net()
    y = net.op("SOFTMAX", net.input(3, 10), options={"beta": 1.0}, dtype="int16", scale=1 / 256)
    net.graph.tensors[y].quantization.zeroPoint = [-32768]
    content = net.finish(y)
    own, inputs = ethosc.compile(content)._artifact.files.tflite, Reference(content).noise(0)
    assert operators(own) == ["ethos-u"]
    assert np.array_equal(ethosc.simulate(own, inputs), run_micro(content, [inputs])[0])


def test_a_sum_of_int32_runs_on_the_npu():
    net = Net()
    x = net.input(1, 4, 6, dtype="int32")
    content = net.finish(net.op("SUM", x, [2], table="reducer", dtype="int32"))
    own = ethosc.compile(content)._artifact.files.tflite
    given = np.arange(-12, 12, dtype=np.int32).reshape(1, 4, 6) * 1000
    assert operators(own) == ["ethos-u"]
    assert np.array_equal(ethosc.simulate(own, [given])[0], given.sum(2))


def test_a_u85_needs_no_kernels_for_resource_variables():
    own = ethosc.compile(with_resource_variable(), target=U85)._artifact.files.tflite
    assert operators(own) == ["CALL_ONCE", "ethos-u"]
    assert micro_arena(own)


def split_in_two():
    net = Net()
    best = net.op("TOPK_V2", net.dense(net.input(1, 12), 12, 16), net.constant(6), count=2)
    net.graph.tensors[best[1]].type, net.graph.tensors[best[1]].quantization = 2, None
    return net.finish(net.op("TANH", net.dense(best[0], 6, 40), scale=1 / 128, zero_point=0))


def test_on_a_u65_all_operators_share_their_constants():
    content = split_in_two()
    shared, apart = (ethosc.compile(content, target=x)._artifact.files.tflite for x in (U65, U85))
    first, second = (x.inputs[1] for x in unpack(shared).subgraphs[0].operators[::2])
    assert first == second
    inputs = Reference(content).noise(0)
    assert np.array_equal(ethosc.simulate(shared, inputs), ethosc.simulate(apart, inputs))


def test_a_kernel_that_tflite_micro_lacks_is_named_unless_the_board_runs_linux():
    assert run_micro(content := split_in_two(), []) is None
    assert "no kernel for TOPK_V2" in " ".join(ethosc.compile(content).report.warnings)
    assert "no kernel" not in " ".join(ethosc.compile(content, board="nxp-imx93").report.warnings)


def test_appended_labels_are_kept():
    file = io.BytesIO(excited())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "yes\nno\n")
    written = ethosc.compile(file.getvalue()).tflite
    assert zipfile.ZipFile(io.BytesIO(written)).read("labels.txt") == b"yes\nno\n"
    assert read_program(written).npu_calls


def open_image():
    net = Net()
    net.finish(y := net.conv(net.op("RELU", net.input(1, 1, 1, 3)), 3, 4))
    for tensor in (x for x in net.graph.tensors if not x.buffer):
        tensor.shapeSignature = [-1, -1, -1, tensor.shape[3]]
    return net.finish(y, infer=False)


@pytest.mark.parametrize("example", [(1, 6, 9, 3), (np.ones((1, 6, 9, 3), np.int8),)])
def test_open_sizes_are_fixed_by_an_example_or_a_shape(example):
    written = ethosc.compile(open_image(), example_inputs=example).tflite
    assert ethosc.simulate(written, [np.ones((1, 6, 9, 3), np.int8)])[0].shape == (1, 6, 9, 4)


def test_open_sizes_are_not_taken_for_one_pixel():
    with pytest.raises(ethosc.Error, match=r"\(\?, \?, \?, 3\).*--input-shape"):
        ethosc.compile(open_image())


def test_a_loop_that_hands_on_its_sequence_is_written_out():
    net, steps = Net("float32"), 4
    main, carried = net.graph, [((), "int32"), ((1, 8), "float32"), ((steps, 1, 8), "float32")]
    x = net.input(steps, 1, 8)
    options = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    first = net.constant(0), net.constant(np.zeros((1, 8)), "float32"), x
    last = net.op("WHILE", *first, count=3, options=options)
    for index, (shape, dtype) in zip(last, carried, strict=True):
        main.tensors[index] = main.tensors[net.tensor(shape, dtype)]
    y = net.op("TANH", last[1], shape=(1, 8))
    for is_body in False, True:
        net.graph = net.subgraph()
        count, state, rows = (net.input(*shape, dtype=dtype) for shape, dtype in carried)
        net.graph.outputs = [net.op("LESS", count, net.constant(steps), dtype="bool")]
        if is_body:
            state = net.op("ADD", state, net.op("GATHER", rows, count, shape=(1, 8)), shape=(1, 8))
            net.graph.outputs = [net.op("ADD", count, net.constant(1), dtype="int32"), state, rows]
    net.graph = main
    data = list(np.random.default_rng(0).standard_normal((33, steps, 1, 8), np.float32) / 3)
    written = ethosc.compile(net.finish(y, infer=False), data[1:]).tflite
    assert "WHILE" not in operators(written)
    assert sqnr(np.tanh(data[0].sum(0)), ethosc.simulate(written, data[:1])[0]) > 25


def test_a_spectrum_runs_on_the_npu():
    net = Net("float32")
    bins = net.op("RFFT2D", net.input(4, 1, 32), [1, 32], dtype="complex64")
    data = list(np.random.default_rng(0).standard_normal((17, 4, 1, 32), np.float32))
    written = ethosc.compile(net.finish(net.op("COMPLEX_ABS", bins)), data[1:]).tflite
    assert operators(written) == ["QUANTIZE", "ethos-u", "DEQUANTIZE"]
    assert sqnr(np.abs(np.fft.rfft(data[0])), ethosc.simulate(written, data[:1])[0]) > 25


def test_vela_of_another_version_is_refused(tmp_path, monkeypatch):
    (tmp_path / "ethos_u_vela-5.1.0.dist-info").mkdir()
    metadata = "Metadata-Version: 2.1\nName: ethos-u-vela\nVersion: 5.1.0\n"
    (tmp_path / "ethos_u_vela-5.1.0.dist-info" / "METADATA").write_text(metadata)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ethosc.Error, match=r"needs Vela 5\.2.*5\.1\.0"):
        ethosc.compile(excited())


def test_an_int16_add_is_as_fast_as_velas_and_exact():
    net = Net("int16")
    a, b = (net.input(1, 4, 12, 64, scale=scale) for scale in (9.58e-4, 5.94e-4))
    facts, faults = judge(content := net.finish(net.op("ADD", a, b, scale=9.69e-4)), U55)
    assert facts and not faults
    assert ethosc.compile(content).report.cycles < 3 * 4 * 12 * 64
