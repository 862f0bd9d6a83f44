"""What ONNX's node tests leave out, against ONNX Runtime."""

import random

import numpy as np
import pytest
from onnx_models import check_import, imported, model_of, noise, run_original
from witness import sqnr

import ethosc
from ethosc.errors import CompileError, InputError
from ethosc.graph.model import aten
from ethosc.importers.onnx.registry import CONVERTERS, Converter


def ops_of(source):
    return {call.op for call in source.model.calls}


def one_node(node, shape, opset=19, **weights):
    return model_of(f"g (float{list(shape)} x) => (float[] y) {{ y = {node} }}", opset, **weights)


def window(r, rank):
    kernel = [r.randint(1, 4) for _ in range(rank)]
    pads = [r.randrange(k) for k in kernel * 2]
    strides = [r.randint(1, 3) for _ in kernel]
    return kernel, f"kernel_shape = {kernel}, strides = {strides}, pads = {pads}", strides


@pytest.mark.parametrize("seed", range(40))
def test_windows_with_any_padding(seed):
    r = random.Random(seed)
    rank = r.randint(1, 3)
    shape = (1, 4, *(r.randint(8, 11) for _ in range(rank)))
    kernel, text, strides = window(r, rank)
    gaps = f"dilations = {[r.choice([1, 1, 2]) for _ in kernel]}"
    ceil = f"ceil_mode = {r.randint(0, 1)}"
    extra = f"output_padding = {[r.randrange(s) for s in strides]}"
    for node in (
        f"Conv <{text}, {gaps}, group = 2> (x, w, b)",
        f"ConvTranspose <{text}, {gaps}, {extra}, group = 2> (x, w, b)",
        f"MaxPool <{text}, {gaps}, {ceil}> (x)",
        f"AveragePool <{text}, {ceil}, count_include_pad = {r.randint(0, 1)}> (x)",
    ):
        check_import(one_node(node, shape, w=(4, 2, *kernel), b=(4,)))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize("scales", [[2, 2], [0.7, 1.5], [1, 3]])
def test_resize(mode, coordinates, scales):
    how = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}"'
    factors = np.float32([1, 1, *scales])
    check_import(one_node(f'Resize <{how}> (x, "", s)', (1, 2, 10, 7), s=factors))


def test_a_resize_that_pytorch_has_takes_its_lowering_in_either_layout():
    for scales in [1, 1, 2, 2], [1, 2, 2, 1]:
        model = one_node('Resize <mode = "linear"> (x, "", s)', (1, 4, 5, 6), s=np.float32(scales))
        assert aten.upsample_bilinear2d.default in ops_of(check_import(model))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "more"),
    [("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1"), ("RNN", 1, "")],
)
def test_recurrent_layers(op, gates, more, direction):
    count = 1 + (direction == "bidirectional")
    model = model_of(
        f"""g (float[4, 2, 3] x, float[{count}, 2, 5] h) => (float[] y, float[] last) {{
        y, last = {op} <hidden_size = 5, direction = "{direction}"{more}> (x, w, r, b, "", h) }}""",
        w=noise(count, gates * 5, 3),
        r=noise(count, gates * 5, 5) / 2,
        b=noise(count, gates * 10),
    )
    check_import(model)


def test_softmax_before_opset_13_is_over_all_later_axes():
    for opset in 11, 13:
        check_import(one_node("Softmax <axis = 1> (x)", (2, 3, 4), opset))


def test_a_layer_norm_that_is_written_out_is_one_op():
    model = model_of(
        """g (float[2, 5, 8] x) => (float[] y) <float two = {2}, float eps = {0.001}> {
        mean = ReduceMean <axes = [-1]> (x)
        centred = Sub(x, mean)
        squares = Pow(centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        raised = Add(variance, eps)
        spread = Sqrt(raised)
        y = Div(centred, spread) }""",
        11,
    )
    assert ops_of(check_import(model)) == {"input", aten.layer_norm.default}


def test_shapes_fold_and_only_the_branch_that_is_taken_is_read():
    model = model_of(
        """g (float[N, 6] x) => (float[] y) <int64[1] one = {1}, int64[1] rest = {-1}> {
        batch = Shape <end = 1> (x)
        single = Equal(batch, one)
        y = If (single) <
            then_branch = t () => (float[] a) { found = NonZero(x) a = Cast <to = 1> (found) },
            else_branch = e () => (float[] b) {
                shape = Concat <axis = 0> (rest, batch)
                b = Reshape(x, shape) }> }"""
    )
    assert ops_of(check_import(model, noise(3, 6))) == {"input", aten.reshape.default}


def test_a_branch_on_the_data_computes_both():
    model = model_of(
        """g (float[4] x) => (float[] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater(total, zero)
        y = If (positive) <then_branch = t () => (float[4] a) { a = Tanh(x) },
                           else_branch = e () => (float[4] b) { b = Neg(x) }> }"""
    )
    for sign in 1, -1:
        check_import(model, np.abs(noise(4)) * sign)


def test_a_loop_is_unrolled_with_its_sequence():
    model = model_of(
        """g (float[3, 4] x) => (float[] y, float[] z) <int64 count = {3}, bool go = {1}> {
        empty = SequenceEmpty()
        rows, z = Loop (count, go, empty) <body = b (int64 i, bool on, seq(float[4]) before)
            => (bool still, seq(float[4]) after, float[4] seen) {
            row = Gather(x, i)
            seen = Tanh(row)
            after = SequenceInsert(before, row)
            still = Identity(on) }>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (rows) }"""
    )
    check_import(model)


def test_a_write_to_a_slice_stays_on_its_axis():
    places = np.stack(np.meshgrid([0, 1], [1, 3], indexing="ij"), -1)
    model = model_of(
        "g (float[2, 5, 3] x, float[2, 2, 3] u) => (float[] y) { y = ScatterND(x, at, u) }",
        at=places,
    )
    assert all(call.ndim == 3 for call in check_import(model).model.calls)


def test_nodes_out_of_order_dead_nodes_and_functions():
    model = model_of(
        """g (float[2, 4] x) => (float[] y) {
        y = Relu(a)
        unused = NonZero(x)
        a = local.Leak <slope = 0.5> (x) }
        <domain: "local", opset_import: ["": 17]>
        Leak <slope> (v) => (w) { n = Neg(v) w = LeakyRelu <alpha: float = @slope> (n) }"""
    )
    check_import(model)


def test_an_old_opset_is_converted():
    check_import(one_node("Clip <min = -0.5, max = 0.25> (x)", (2, 6), 9))


@pytest.mark.parametrize(
    "node",
    [
        "Gelu(x)",
        "BiasGelu(x, b)",
        "FastGelu(x, b)",
        "QuickGelu(x)",
        "SkipLayerNormalization <epsilon = 0.01> (x, x, b, b, b)",
        "FusedMatMul <alpha = 0.5, transA = 1> (x, x)",
        'FusedConv <activation = "HardSigmoid", activation_params = [0.3, 0.4]> (x, w)',
        "MatMulNBits <K = 32, N = 3, bits = 4, block_size = 16> (x, packed, scales)",
    ],
)
def test_onnx_runtimes_fused_ops(node):
    packed = np.random.default_rng(0).integers(0, 256, (3, 2, 8), np.uint8)
    weights = {"b": (32,), "w": (2, 5, 3), "packed": packed, "scales": noise(6)}
    check_import(one_node(f"com.microsoft.{node}", (1, 5, 32), **weights))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op", "opset", "scale"), [("Upsample", 9, 2), ("Upsample", 9, 2.5), ("Resize", 10, 0.7)]
)
def test_a_resize_before_opset_11_aligns_the_first_corner(op, opset, scale, mode):
    factors = np.float32([1, 1, scale, scale])
    check_import(one_node(f'{op} <mode = "{mode}"> (x, s)', (1, 2, 10, 8), opset, s=factors))


UNPOOLED = """g (float[1, 3, 6, 8] x) => (float[] y) {
    a, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
    b = Tanh(a)
    y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (b, i)
}"""
FOLDED = """g (float[1, 12, 15] x) => (float[] y) {
    y = Col2Im <strides = [2, 1], pads = [1, 0, 0, 1]> (x, size, block)
}"""
CACHED = """g (float[1, 2, 6, 4] x, float[1, 2, 1, 4] new, int64[1] at) => (float[] y) {
    y = TensorScatter(x, new, at)
}"""


@pytest.mark.filterwarnings("ignore::ethosc.errors.CompileWarning")
@pytest.mark.parametrize(
    ("text", "shapes"),
    [(UNPOOLED, [(1, 3, 6, 8)]), (FOLDED, [(1, 12, 15)]), (CACHED, [(1, 2, 6, 4), (1, 2, 1, 4)])],
    ids=["MaxUnpool", "Col2Im", "TensorScatter"],
)
def test_ops_that_put_values_in_place_run_on_the_npu(text, shapes):
    model = model_of(text, 24, size=np.array([5, 5]), block=np.array([2, 2]))
    samples = [
        [
            *(noise(*shape, seed=seed) for shape in shapes),
            *[np.array([seed % 6])] * (text is CACHED),
        ]
        for seed in range(8)
    ]
    result = ethosc.compile(model, list(map(tuple, samples)), precision="int16", require_npu=True)
    assert (
        sqnr(run_original(model, *samples[3])[0], ethosc.simulate(result.pte, samples[3])[0]) > 35
    )


def test_ties_in_top_k_pass_the_check_of_the_import():
    model = model_of(
        "g (float[1, 40] x) => (float[] y, int64[] i) { a = Relu(x) y, i = TopK(a, k) }",
        k=np.array([36]),
    )
    source = imported(model)
    source.verify([source.example_or_noise()])
    values, indices = source.model.run([x := source.example_or_noise()[0]])
    np.testing.assert_array_equal(values, run_original(model, x.numpy())[0])
    np.testing.assert_array_equal(values, x.relu().gather(1, indices))


def test_a_converter_that_fails_on_a_good_file_is_our_fault(monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), Converter(lambda node, x: x.missing, False, False))
    with pytest.raises(CompileError, match="fault in ethosc"):
        imported(one_node("Neg(x)", (1, 4)))
    with pytest.raises(InputError, match="cannot take inputs"):
        imported(one_node("MatMul(x, w)", (1, 4), w=(5, 2)))
