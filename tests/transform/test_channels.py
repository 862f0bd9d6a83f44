from dataclasses import replace

import numpy as np
import pytest
from random_graphs import graph_of
from small_graphs import SAME, ZERO_POINT, assert_exact, convolutions, cycles, layer, tensor, tuned

from ethosc import ir
from ethosc.ir import INT8, Requant
from ethosc.pipeline.regions import prepared
from ethosc.transform.channels import order_channels, pick_by_weights

RELU = ir.Clamp(ZERO_POINT, 127)
ODD = np.s_[1::2]


def ignoring(op, inputs):
    weights = op.weights.copy()
    weights[..., inputs] = 0
    return replace(op, weights=weights)


def with_constant_outputs(op, outputs, bias):
    weights, biases = op.weights.copy(), op.bias.copy()
    weights[outputs], biases[outputs] = 0, bias
    return replace(op, weights=weights, bias=biases)


def added(a, b):
    gains, step = ir.add_gains(0.7, 0.4, INT8)
    out = replace(Requant.of(step, ZERO_POINT, INT8), double_round=True)
    return ir.Add(gains, (ZERO_POINT, ZERO_POINT), out)(a, b)


def widths(*outputs):
    """How many channels each convolution makes, once the graph is pruned."""
    graph = graph_of(outputs)
    assert_exact(graph, pruned := prepared(graph))
    tuned(*outputs)
    return [len(op.weights) for op in convolutions(pruned)]


def test_channels_that_only_zero_weights_read_are_never_computed():
    def block(last):
        y = RELU(layer(8, 64)(tensor(1, 16, 16, 8)))
        y = ir.MaxPool(SAME, SAME)(layer(64, 64, SAME, groups=64)(y))
        return last(y)

    whole, sparse = block(layer(64, 8)), block(ignoring(layer(64, 8), ODD))
    assert widths(sparse) == [32, 32, 8]
    assert cycles(sparse) < 0.65 * cycles(whole)


def test_a_channel_is_dropped_if_only_dropped_channels_read_it():
    weights = layer(16, 12).weights.copy()
    weights[:6, ..., 8:] = 0
    y = replace(layer(16, 12), weights=weights)(layer(4, 16)(tensor(1, 4, 4, 4)))
    assert widths(ignoring(layer(12, 5), np.s_[6:])(y)) == [8, 6, 5]


def test_a_residual_keeps_what_any_of_its_readers_needs():
    x = layer(4, 16)(tensor(1, 4, 4, 4))
    y = added(x, layer(8, 16)(ignoring(layer(16, 8), np.s_[4:])(x)))
    assert widths(ignoring(layer(16, 5), np.s_[:10])(y)) == [10, 8, 10, 5]


def test_an_output_keeps_all_its_channels():
    y = layer(4, 16)(tensor(1, 4, 4, 4))
    assert widths(y, ignoring(layer(16, 5), ODD)(y)) == [16, 5]


def test_the_parts_of_a_concatenation_stay_whole_bricks():
    x = tensor(1, 4, 4, 4)
    y = ir.concat([layer(4, 48)(x), layer(4, 10)(x)], 3)
    assert widths(ignoring(layer(58, 5), ODD)(y)) == [32, 5, 5]


def test_a_layer_with_no_weights_at_all_still_runs():
    y = layer(4, 16)(tensor(1, 4, 4, 4))
    assert widths(ignoring(layer(16, 5), np.s_[:])(y)) == [1, 5]


@pytest.mark.parametrize(
    ("bias", "span", "width"),
    [(9000, ir.Span(), 8), (9000, SAME, 16), (-9000, SAME, 8)],
    ids=["into the bias", "not beside padding", "at the zero point"],
)
def test_constant_channels(bias, span, width):
    y = RELU(with_constant_outputs(layer(4, 16), ODD, bias)(tensor(1, 5, 5, 4)))
    assert widths(layer(16, 5, span)(y)) == [width, 5]


def test_a_channel_that_can_never_pass_its_relu_is_constant():
    op = layer(4, 16)
    lowest = -255 * np.abs(op.weights, dtype=int).sum((1, 2, 3))
    op = replace(op, bias=np.where(np.arange(16) % 2, lowest, op.bias))
    assert widths(layer(16, 5, SAME)(RELU(op(tensor(1, 5, 5, 4))))) == [8, 5]


def shuffled(x):
    return ir.reshape(ir.transpose(ir.reshape(x, -1, 2, x.shape[3] // 2), 0, 2, 1), *x.shape)


def halves(x):
    size = x.shape[3] // 2
    return ir.narrow(x, 3, 0, size), ir.narrow(x, 3, size, size)


def even_and_odd(x):
    pairs = ir.reshape(x, *x.shape[:3], -1, 2)
    return (ir.reshape(ir.narrow(pairs, 4, i, 1), *x.shape[:3], -1) for i in (0, 1))


def units(split, keep):
    x = RELU(layer(8, 64)(tensor(1, 16, 16, 8)))
    for _ in range(2):
        kept, taken = split(x)
        x = ir.concat([keep(kept), RELU(layer(32, 32)(taken))], 3)
    return layer(64, 8)(x)


@pytest.mark.parametrize("split", [even_and_odd, lambda x: halves(shuffled(x))])
@pytest.mark.parametrize("scale", [1.0, 0.9])
def test_a_shuffled_split_costs_about_what_a_plain_one_does(split, scale):
    keep = ir.Rescale(ZERO_POINT, replace(Requant.of(scale, ZERO_POINT, INT8), double_round=True))
    graph = prepared(graph_of([y := units(split, keep)]))
    assert_exact(graph_of([y]), graph)
    assert_exact(graph, order_channels(graph, narrow=True))
    assert all(node.shape[-1] > 1 for node in graph.nodes)
    assert cycles(y) < 1.5 * cycles(units(halves, keep))


def test_any_order_goes_through_depthwise_layers_and_adds_into_the_weights():
    x, random = layer(8, 32)(tensor(1, 6, 6, 8)), np.random.default_rng(0)
    y = layer(32, 32, SAME, groups=32)(ir.take(x, 3, random.permutation(32)))
    y = added(y, shuffled(layer(32, 32)(x)))
    graph = prepared(graph_of([y := ir.take(y, 3, random.permutation(32))]))
    assert_exact(graph, ordered := order_channels(graph))
    assert {type(node.op) for node in ordered.nodes} == {ir.Input, ir.Conv, ir.Add}
    tuned(y)


def test_a_graph_without_a_shuffle_is_left_alone():
    graph = prepared(graph_of([units(halves, RELU)]))
    assert pick_by_weights(graph) is order_channels(graph, narrow=True) is graph
