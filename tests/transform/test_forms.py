"""Each form gives the same bits on the NPU, and is as quick as it is meant to be."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz_graphs import assert_same, check_bytes
from random_graphs import graph_of
from small_graphs import SAME, ZERO_POINT, assert_exact, cycles, feed_for, layer, tensor, tuned
from witness import U55, U85, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.ir import INT8, INT16, INT32, Requant, Span
from ethosc.pipeline.regions import prepared
from ethosc.target.activations import SIGMOID_KNOTS
from ethosc.transform.forms import offered
from ethosc.transform.legalize import legalize
from ethosc.transform.simplify import LEVELS
from ethosc.transform.tables import as_rescale
from ethosc.transform.variants import join_resizes, swap_rows_and_columns


def check_form(node, name, target=U55):
    """The node in that form, and its parts in their first forms."""
    vela, graph = vela_for(target), graph_of([node])
    formed = ir.Graph(graph.inputs, (offered(node, vela.target.limits)[name](),))
    assert_exact(graph, legal := legalize(formed, vela.target.limits).graph)
    check_bytes(legal, feed_for(legal), vela, Schedule())


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((1, 49, 10, 1), Span(10, 2, 1, 4, 5), Span(4, 2, 1, 1, 1)),
        ((1, 20, 22, 1), Span(5, 3, 1, 2, 1), Span(7, 1, 1, 3, 3)),
        ((2, 12, 12, 2), Span(5, 1, 1, 2, 2), Span(4)),
        ((1, 1, 201, 1), Span(), Span(33, 2, 1, 5, 5)),
    ],
)
@pytest.mark.parametrize("target", [U55, U85])
def test_patches(shape, rows, columns, target):
    op = layer(shape[3], 48, rows, columns)
    op = replace(op, out=replace(op.out, double_round=True))
    check_form(op(tensor(*shape)), "patches", target)


def test_a_spectrogram_fills_the_lanes_of_its_first_layer():
    """Alone in its lane, each of the 40 taps would take a sixteenth of a cycle for each result."""
    y = layer(1, 64, Span(10, 2, 1, 4, 5), Span(4, 2, 1, 1, 1))(tensor(1, 49, 20, 1))
    assert cycles(y) < 0.5 * y.size * 40 / 16


def test_a_narrow_odd_width_is_swapped_with_the_height():
    y = tensor(1, 40, 3, 32)
    for _ in range(12):
        y = layer(32, 32, SAME, groups=32)(y)
    graph = prepared(graph_of([y]))
    assert_exact(graph, swapped := swap_rows_and_columns(graph))
    assert sum(bool(node.match(ir.Transpose)) for node in swapped.nodes) == 2
    assert {node.shape[2] for node in tuned(y).graph.nodes if node.match(ir.Conv)} == {40}
    assert swap_rows_and_columns(swapped) is swapped


@pytest.mark.parametrize("dtype", [INT8, INT16])
@pytest.mark.parametrize(
    ("shape", "perm", "name"),
    [
        ((43, 50), (1, 0), "bands of 8"),
        ((43, 50), (1, 0), "bands of 16"),
        ((3, 24, 20), (0, 2, 1), "woven bands"),
        ((6, 7, 4, 2, 3), (0, 3, 1, 4, 2), "pixels of axis 2 first"),
        ((6, 2, 7, 3, 4), (0, 2, 4, 1, 3), "pixels of axis 2 last"),
    ],
)
def test_transposes(shape, perm, name, dtype):
    check_form(ir.Transpose(perm)(tensor(*shape, dtype=dtype)), name)


@pytest.mark.parametrize(
    ("shape", "perm"), [((101, 131), (1, 0)), ((24, 24, 8, 2, 2), (0, 3, 1, 4, 2))]
)
def test_a_transpose_writes_no_single_bytes(shape, perm):
    """Those would take 4.5 cycles each."""
    y = ir.Transpose(perm)(tensor(*shape))
    assert cycles(y) < 2 * y.size


def test_a_nearest_resize_by_two_writes_each_result_once():
    y = tensor(1, 24, 20, 16)
    for axis in 2, 1:
        y = ir.take(y, axis, np.arange(y.shape[axis]).repeat(2))
    assert cycles(y) < 0.6 * y.size


def test_a_resize_with_no_period_transposes_nothing():
    places = np.linspace(0, 15, 41)[:, None]
    matrix = np.rint(127 * (1 - np.abs(places - np.arange(16))).clip(0)).astype(np.int8)
    y = ir.Resample(1, matrix, 0, Requant.of(1 / 127, 0, INT8))(tensor(1, 16, 64, 32))
    assert cycles(y) < y.size


def test_a_product_with_a_constant_for_each_channel():
    out = replace(Requant.of(0.004, 3, INT8), double_round=True)
    factors = ir.Const(np.linspace(-128, 127, 16).astype(np.int8).reshape(1, 1, 1, 16))()
    y = ir.Mul((100, ZERO_POINT), out)(factors, tensor(1, 32, 32, 16))
    check_form(y, "depthwise")
    assert cycles(y) < 0.75 * y.size


@pytest.mark.parametrize(
    ("scale", "zero", "low"), [(0.93, -11, -128), (2.03, 39, -52), (0.1, 0, 0)]
)
def test_a_table_that_only_rescales_and_clamps_is_not_looked_up(scale, zero, low):
    entries = ir.Rescale(zero, Requant.of(scale, 5, INT8)).evaluate(LEVELS).clip(low)
    y = ir.Table(entries)(tensor(1, 32, 32, 16))
    assert cycles(y) < 0.75 * y.size
    entries = entries.copy()
    entries[140:] += entries[140:] < 127
    entries[150:] += entries[150:] < 127
    assert as_rescale(ir.Table(entries)) is None


@pytest.mark.parametrize(("function", "moves"), [(np.tanh, True), (np.abs, False)])
def test_a_rising_table_is_applied_after_a_max_pool(function, moves):
    table = ir.Table(np.rint(30 * function(LEVELS / 40)).astype(np.int8))
    y = ir.MaxPool(*[Span(3, 2, 1, 1, 1)] * 2)(table(layer(8, 16)(tensor(1, 9, 9, 8))))
    assert bool(prepared(graph_of([y])).outputs[0].match(ir.Table)) == moves
    tuned(y)


@pytest.mark.parametrize("order", [1, -1])
def test_padding_that_widens_a_residual_is_never_written(order):
    x = tensor(1, 16, 16, 16)
    gains, step = ir.add_gains(0.7, -0.4, INT8)
    add = ir.Add(gains, (3, ZERO_POINT), replace(Requant.of(step, 0, INT8), double_round=True))
    y = add(*(ir.pad(x, 3, 0, 16, 9), layer(16, 32)(x))[::order])
    assert not any(node.match(ir.Pad) for node in tuned(y).graph.nodes)


@pytest.mark.parametrize("target", [U55, "ethos-u55-32", "ethos-u65-512", U85])
@pytest.mark.parametrize("as_tanh", [False, True])
def test_the_int16_sigmoid_on_every_level(as_tanh, target):
    """A clamp with the range that would otherwise stand for the function stays a clamp."""
    x, scaling = tensor(1, 64, 64, 16, dtype=INT16), Requant.of(3, 0, INT32)
    y = ir.Sigmoid(scaling, as_tanh, SIGMOID_KNOTS - (1 << 15))(x)
    outputs = y, ir.Clamp(INT16.min + 1 + as_tanh, INT16.max - 1)(x)
    compiled, every = tuned(*outputs, target=target), np.arange(INT16.min, INT16.max + 1)
    actual = sim.Simulator(compiled.payload).run([every.astype(np.int16)])
    assert_same(actual, graph_of(outputs).evaluate([every]))
    real = np.tanh(every / 4096) if as_tanh else 1 / (1 + np.exp(every / -4096))
    assert np.abs(actual[0].ravel() - real * 32768).max() < 4
    assert target == U85 or any(node.match(ir.Sigmoid) for node in compiled.graph.nodes)


def test_a_sum_with_a_constant_for_each_channel():
    gains, step = ir.add_gains(128, -1, INT8)
    offsets = ir.Const(np.arange(16, dtype=np.int8).reshape(1, 1, 1, 16))()
    add = ir.Add(gains, (ZERO_POINT, 2), Requant.of(step, 0, INT16))
    check_form(y := add(tensor(1, 32, 32, 16), offsets), "depthwise")
    assert cycles(y) < y.size


def test_positions_become_int64_at_the_full_width_of_the_npu():
    words = ir.Rescale(0, Requant.unit(INT32))(tensor(2048, 1))
    y = ir.Mul((0, 0), Requant.unit(INT32))(words, ir.Const(np.array([[1, 0]], np.int32))())
    assert cycles(y) < 2 * y.size


@pytest.mark.parametrize("axes", [(1, 2), (2, 1)])
def test_a_bilinear_resize_by_two_is_one_pass_over_its_result(axes):
    y, size = tensor(1, 26, 26, 16), 48
    matrix = sum(np.eye(26, dtype=np.int8)[(np.arange(size) + n) // 2] for n in (0, 1, 2, 3, 1, 2))
    y = ir.Resample(axes[0], matrix, ZERO_POINT, Requant.unit(INT16, bits=15))(y)
    y = ir.Resample(axes[1], matrix, 0, Requant.of(1 / 36, 3, INT8, 15))(y)
    graph = graph_of([y])
    assert_exact(graph, join_resizes(graph))
    assert cycles(y) < 1.1 * y.size


def test_products_of_matrices_are_int16_only_where_they_fit():
    def product(*zero_points):
        op = ir.MatMul(zero_points, 0, Requant.of(0.001, 0, INT8))
        return op(tensor(2, 9, 32), tensor(2, 5, 32))

    check_form(product(-128, 0), "narrow columns")
    assert "narrow columns" not in offered(product(-128, 1), vela_for(U55).target.limits)
