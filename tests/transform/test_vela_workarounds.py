"""Graphs whose plainest TOSA Vela compiles wrongly, run as bytes in the simulator.

test_each_workaround.py shows that each workaround is needed. These go through every pass.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fuzz_graphs import assert_same
from random_graphs import graph_of
from torch import nn
from witness import U55, U85, Fn, check, samples_for, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.ir import INT8, INT16, INT32, Requant, Span
from ethosc.transform.legalize import NoForm, legalize

SMALL = Schedule(optimise="Size")


def feed_for(graph):
    """Indices, the only inputs of int32 here, are valid for eight rows."""
    random, ranges = (
        np.random.default_rng(0),
        {INT8: (-128, 128), INT16: (-9000, 9000), INT32: (0, 8)},
    )
    return [random.integers(*ranges[x.dtype], x.shape, x.dtype.numpy) for x in graph.inputs]


def assert_exact(inputs, *outputs, target=U55, schedule=None):
    """Through every pass. Returns the compiled graph."""
    graph, vela = ir.Graph(tuple(inputs), outputs), vela_for(target)
    compiled, feed = (
        vela.compile(legalize(graph, vela.target.limits).graph, schedule),
        feed_for(graph),
    )
    assert_same(sim.Simulator(compiled.payload).run(feed), graph.evaluate(feed))
    return compiled


def test_padding_with_a_level_that_is_not_the_zero_point():
    module = Fn(lambda m, x: m(F.pad(x, (1, 1, 1, 1), value=3.0)), nn.Conv2d(4, 4, 3))
    check(module, samples=[(torch.rand(1, 4, 8, 8) * 6,) for _ in range(4)])


def test_layers_that_differ_only_in_their_bias():
    samples = [(a + 2, b - 1) for a, b in samples_for((1, 200, 8, 8), (1, 200, 8, 8))]
    check(
        lambda a, b: (a.mean(1), b.mean(1), a.mean((2, 3)), b.mean((2, 3))), samples=samples, db=25
    )


def test_equal_weights_with_different_biases():
    x, ones = ir.Input((1, 4, 4, 16), INT8)(), np.ones((8, 1, 1, 16), np.int8)
    scale = Requant.of(0.05, 0, INT8)
    convs = (
        ir.Conv(ir.Span(), ir.Span(), ones, np.full(8, b), 1, 0, scale) for b in (0, 300, -500)
    )
    assert_exact([x], *(conv(x) for conv in convs))


def test_a_rescaled_concat_inside_another():
    a, b, c = (ir.Input((1, 4, 4, 16), INT8)() for _ in range(3))
    inner = ir.Rescale(-128, Requant.of(1.1, -128, INT8))(ir.concat([a, b], 3))
    assert_exact([a, b, c], ir.concat([inner, c], 3))


def test_a_product_of_a_slice():
    a, b = ir.Input((2, 8, 24), INT8)(), ir.Input((2, 8, 8), INT8)()
    assert_exact([a, b], ir.MatMul((0, 0), 0, Requant.of(0.002, 0, INT8))(ir.narrow(a, 2, 8, 8), b))


@pytest.mark.parametrize("target", ["ethos-u55-32", "ethos-u55-64"])
def test_tables_beside_transposes_and_products_on_the_smallest_chips(target):
    check(
        lambda x: (x.tanh().mT.sigmoid(), (x.tanh() @ x.mT).tanh()),
        (3, 8, 19),
        target=target,
        db=20,
    )


@pytest.mark.parametrize("shape", [(3, 4, 4, 16, 4), (3, 3, 3, 3, 3, 3)])
def test_a_slice_of_five_axes_before_a_batched_product(shape):
    """How MobileViT's attention takes its queries, which ends Vela from both other flows."""
    inner = (slice(1, None),) * (len(shape) - 1) if len(shape) > 5 else ()
    result = check(lambda x, y: x[(1, *inner)] * y[(2, *inner)], shape, shape, db=25)
    graph = result.plan.regions[0].compiled.graph
    assert all(node.rank <= 4 for node in graph.nodes if node.match(ir.Slice))


@pytest.mark.parametrize("target", ["ethos-u55-32", "ethos-u55-128"])
def test_a_slice_before_a_sum_or_a_rescale_of_int32(target):
    x = ir.Input((1, 1, 2, 10), INT8)()
    total = ir.SumChannels(Requant.of(0.3, 0, INT8))(ir.narrow(x, 3, 0, 7))
    wide = ir.narrow(ir.Rescale(0, Requant.of(9, 0, INT32))(x), 2, 1, 1)
    assert_exact([x], total, ir.Rescale(0, Requant.of(0.1, 0, INT8))(wide), target=target)


def test_two_operands_that_both_broadcast_after_a_reshape():
    a, b = ir.Input((1, 1, 5, 4), INT8)(), ir.Input((1, 1, 1, 12), INT8)()
    assert_exact([a, b], ir.Clamp(0, 9)(a), ir.Maximum()(ir.reshape(a, 1, 1, 20, 1), b))


def test_a_product_that_is_joined_to_another_tensor():
    a, b = ir.Input((1, 5, 16), INT8)(), ir.Input((1, 5, 16), INT8)()
    other = ir.Input((1, 1, 5, 5), INT8)()
    product = ir.MatMul((24, 1), 0, Requant.of(0.002, 1, INT8))(a, b)
    joined = ir.concat([ir.reshape(product, 1, 1, 5, 5), other], 1)
    assert_exact([a, b, other], joined, target="ethos-u55-256")


def test_a_rescale_to_int32_that_is_joined_to_another_tensor():
    x, other = ir.Input((1, 1, 1, 188), INT8)(), ir.Input((1, 1, 1, 188), INT8)()
    parts = [ir.Rescale(0, Requant.unit(INT32))(part) for part in (x, other)]
    assert_exact([x, other], ir.SumChannels(Requant.of(0.02, 0, INT8))(ir.concat(parts, 3)))


def test_an_unscaled_product_that_is_then_widened():
    x = ir.Input((1, 1, 1, 53), INT8)()
    square = ir.Mul((0, 0), Requant.unit(INT8))(x, x)
    assert_exact([x], ir.Rescale(0, Requant.of(128, 0, INT16))(square))


def test_a_widened_tensor_that_is_reshaped_and_read_twice():
    x = ir.Input((1, 1, 1, 48), INT8)()
    a, b = (ir.Input((1, 1, 2, 24), INT8)() for _ in range(2))
    widen = ir.Rescale(-5, Requant.of(128, 0, INT16))
    wide = ir.reshape(widen(x), 1, 1, 2, 24)
    multiply = ir.Mul((0, 0), Requant.of(2.0**-22, 0, INT8))
    assert_exact([x, a, b], multiply(wide, widen(a)), multiply(wide, widen(b)))


def test_a_widened_tensor_that_is_reshaped_and_sliced_twice():
    x, y = ir.Input((1, 1, 1, 9), INT8)(), ir.Input((1, 1, 8, 3), INT8)()
    widen = ir.Rescale(-128, Requant.of(128, 0, INT16))
    wide = ir.reshape(widen(x), 1, 1, 3, 3)
    multiply = ir.Mul((0, 0), Requant.of(2.0**-23, 0, INT8))
    assert_exact([x, y], *(multiply(widen(y), ir.narrow(wide, 2, row, 1)) for row in (0, 1)))


def test_a_rescale_that_is_reshaped_and_joined_to_itself():
    x = ir.Input((1, 1, 1, 3360), INT8)()
    part = ir.reshape(ir.Rescale(0, Requant.of(0.9, 13, INT8))(x), 1, 1, 21, 160)
    assert_exact([x], ir.concat([part] * 3, 3), target="ethos-u55-32")


def test_a_narrowed_tensor_that_is_padded():
    x = ir.Input((1, 19, 3, 16), INT8)()
    wide = ir.Maximum()(w := ir.Rescale(0, Requant.of(300, 0, INT32))(x), ir.scalar(0, w))
    assert_exact([x], ir.pad(ir.Rescale(0, Requant.of(0.003, -128, INT8))(wide), 2, 2, 2, -128))


def test_a_scaled_sum_in_int32_of_a_concat_that_is_padded():
    a, b = ir.Input((1, 2, 3, 19), INT8)(), ir.Input((1, 2, 1, 19), INT8)()
    gains, _ = ir.add_gains(1, 0.3, INT8)
    total = ir.Add(gains, (0, 0), Requant.of(0.0006, 0, INT32))(a, ir.concat([b] * 3, 2))
    assert_exact([a, b], ir.pad(total, 2, 2, 0, 5))


@pytest.mark.parametrize("then", [ir.Clamp(-64, 100), ir.Table(np.arange(256).astype(np.int8))])
def test_an_activation_after_a_transpose_that_is_joined_to_another_tensor(then):
    x, other = ir.Input((1, 2, 3, 24), INT8)(), ir.Input((1, 3, 16, 24), INT8)()
    assert_exact([x, other], ir.concat([other, then(ir.transpose(x, 0, 2, 1, 3))], 2))


def test_an_unscaled_convolution_that_is_then_widened():
    x, ones = ir.Input((1, 8, 1, 4), INT8)(), np.ones((4, 8, 1, 4), np.int8)
    total = ir.Conv(ir.Span(8), ir.Span(), ones, np.zeros(4, int), 1, 0, Requant.unit(INT8))(x)
    assert_exact([x], ir.Rescale(0, Requant.of(100, 0, INT16))(total))
    gains, _ = ir.add_gains(0.6, 1, INT8)
    assert_exact([x], ir.Add(gains, (0, 0), Requant.of(0.001, 0, INT32))(total, x))


def test_a_sum_of_two_rescales_to_int32():
    a, b = ir.Input((1, 2, 3, 19), INT8)(), ir.Input((1, 2, 3, 19), INT8)()
    terms = (ir.Rescale(0, Requant.of(gain, 0, INT32))(x) for gain, x in ((3, a), (700, b)))
    total = ir.Add((1, 1), (0, 0), Requant.unit(INT32))(*terms)
    assert_exact([a, b], ir.Rescale(0, Requant.of(0.001, 0, INT8))(total))


def test_an_output_that_is_also_the_second_operand_of_a_product():
    a, b = ir.Input((1, 5, 16), INT8)(), ir.Input((1, 4, 16), INT8)()
    keys = ir.Clamp(0, 100)(b)
    assert_exact([a, b], keys, ir.MatMul((0, 0), 0, Requant.of(0.002, 0, INT8))(a, keys))


def test_a_cast_to_int16_before_a_convolution_on_the_u85():
    x, weights = ir.Input((1, 4, 4, 8), INT8)(), np.ones((5, 1, 1, 8), np.int8)
    scale = Requant.of(0.5, 0, INT16, ir.conv_multiplier_bits(INT16))
    conv = ir.Conv(ir.Span(), ir.Span(), weights, np.arange(5), 1, 0, scale)
    assert_exact([x], conv(ir.Rescale(0, Requant.unit(INT16))(x)), target=U85)


def convolved(x, span):
    weights = np.random.default_rng(0).integers(-9, 9, (8, span.kernel, 1, x.shape[3]), np.int8)
    return ir.Conv(span, Span(), weights, np.zeros(8, int), 1, 3, Requant.of(0.01, 0, INT8))(x)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("first", [1, 2, 7, 12])
def test_a_slice_from_a_later_row_moves_before_a_cascade(first, rows):
    x, y = ir.Input((1, 39, 19, 8), INT8)(), ir.Input((1, 1, 19, 8), INT8)()
    whole = ir.Maximum()(convolved(convolved(x, Span(3, 1, 1, 1, 1)), Span(3, 2, 1, 1, 1)), y)
    result = convolved(ir.narrow(whole, 1, first, rows), Span(3, 1, 1, 1, 1))
    compiled = assert_exact([x, y], result, schedule=SMALL)
    assert compiled.schedule == SMALL
    slices = [node for node in compiled.graph.nodes if node.match(ir.Slice)]
    assert [node.inputs for node in slices] == [compiled.graph.inputs[:1]]


def test_a_slice_moves_through_a_very_long_run():
    x = y = ir.Input((1, 6, 4, 16), INT8)()
    for index in range(300):
        y = ir.Mul((0, 0), Requant.of(1.01 if index % 2 else 0.99, 0, INT8))(y, ir.scalar(1, y))
    assert assert_exact([x], ir.narrow(y, 1, 2, 3), schedule=SMALL).schedule == SMALL


def test_a_product_that_vela_would_round_twice_has_no_form():
    x = ir.Input((1, 1, 4, 16), INT32)()
    square = ir.Mul((0, 0), Requant((2**30,), (62,), 0, INT32))(x, x)
    with pytest.raises(NoForm, match="cannot do this Mul"):
        legalize(graph_of([square]), vela_for(U85).target.limits)


@pytest.mark.parametrize(
    ("shape", "other", "poolings"),
    [
        ((1, 6, 9, 32), (1, 6, 9, 32), 0),
        ((1, 8, 8, 32), (1, 1, 1, 32), 0),
        ((1, 1, 1, 64), (1, 1, 1, 64), 0),
        ((1, 1, 1, 37), (1, 1, 1, 37), 1),
        ((1, 1, 1, 5), (1, 1, 1, 5), 1),
    ],
)
def test_only_the_chain_with_two_tables_is_broken(shape, other, poolings):
    x, y = ir.Input(shape, INT16)(), ir.Input(other, INT16)()
    first, second = (ir.Table(np.arange(513, dtype=np.int16) * gain) for gain in (50, -31))
    multiply = ir.Mul((0, 0), Requant.of(2.0**-14, 0, INT16))
    start = multiply(multiply(x, ir.scalar(9001, x)), ir.scalar(20011, x))
    compiled = assert_exact([x, y], second(multiply(first(start), y)), target=U85)
    lines = sim.listing(compiled.payload)
    assert sum("pool" in line for line in lines) == poolings
    assert any("chain0" in line for line in lines)
