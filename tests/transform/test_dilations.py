import pytest
from random_graphs import graph_of
from small_graphs import ZERO_POINT, assert_exact, convolutions, cycles, layer, tensor, tuned

from ethosc import ir
from ethosc.ir import Span
from ethosc.pipeline.regions import prepared


def in_blocks(x, op, down, across):
    """SPACE_TO_BATCH, `op` and a ReLU, and BATCH_TO_SPACE, as TensorFlow writes a dilation."""
    n, height, width, _ = x.shape
    for axis, gap in (1, down), (2, across):
        half = op.span(axis).kernel // 2 * gap
        x = ir.pad(x, axis, half, half + -x.shape[axis] % gap, ZERO_POINT)
    _, rows, columns, c = x.shape
    x = ir.reshape(x, n, rows // down, down, columns // across, across, c)
    x = ir.reshape(ir.transpose(x, 2, 4, 0, 1, 3, 5), -1, rows // down, columns // across, c)
    y = ir.Clamp(ZERO_POINT, 127)(op(x))
    _, rows, columns, c = y.shape
    y = ir.transpose(ir.reshape(y, down, across, n, rows, columns, c), 2, 3, 0, 4, 1, 5)
    y = ir.reshape(y, n, rows * down, columns * across, c)
    return ir.narrow(ir.narrow(y, 1, 0, height), 2, 0, width)


@pytest.mark.parametrize(
    ("shape", "gaps", "groups"),
    [
        ((1, 12, 12, 16), (2, 2), 1),
        ((1, 13, 11, 8), (3, 4), 8),
        ((2, 10, 9, 8), (2, 3), 1),
        ((1, 1, 100, 16), (1, 8), 1),
        ((1, 50, 1, 16), (4, 1), 16),
    ],
)
def test_a_convolution_in_blocks_is_one_dilated_convolution(shape, gaps, groups):
    op = layer(shape[3], shape[3], *(Span(3 if gap > 1 else 1) for gap in gaps), groups)
    y = in_blocks(tensor(*shape), op, *gaps)
    graph = graph_of([y])
    after = prepared(graph)
    assert_exact(graph, after)
    assert {type(node.op) for node in after.nodes} <= {ir.Input, ir.Conv, ir.Clamp, ir.Reshape}
    (conv,) = convolutions(after)
    assert (conv.rows.dilation, conv.columns.dilation) == gaps
    tuned(y)


def test_a_wide_dilation_costs_less_than_twice_a_plain_convolution():
    x = tensor(1, 36, 36, 16)
    wide, plain = (layer(16, 16, Span(3, 1, gap, gap, gap))(x) for gap in (3, 1))
    assert cycles(wide) < 2 * cycles(plain)


def test_a_dilation_longer_than_its_input_is_right():
    compiled = tuned(layer(8, 8, Span(3, 1, 6, 6, 6))(tensor(1, 5, 13, 8)))
    assert all(conv.rows.dilation <= 2 for conv in convolutions(compiled.graph))
