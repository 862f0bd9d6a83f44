"""What only the U85 does, against the TOSA reference model."""

import numpy as np
import pytest
import tosa_serializer as ts
from tosa_graphs import PROPAGATE, U85_128, U85_2048, U85_SYSTEMS, Graph, assert_exact

from ethosc import sim

SHAPE = (1, 5, 6, 19)
EXTREMES = [U85_128, U85_2048]


def listed(g, *outputs, systems=EXTREMES):
    """For each system, the listing of a stream that has proved exact."""
    simulators = assert_exact(g, *outputs, systems=systems)
    return ["\n".join(sim.listing(simulator.payload)) for simulator in simulators]


def convolution(g, x, weights):
    wide = "int48" if x.dtype == "int16" else "int32"
    zero = g.const(0, x.dtype), g.const(0, "int8")
    operands = [x, g.const(weights, "int8"), g.const([0] * len(weights), wide), *zero]
    sizes = zip(x.shape[1:3], weights.shape[1:3], strict=True)
    shape = (1, *(size - kernel + 1 for size, kernel in sizes), len(weights))
    geometry = [0] * 4, [1, 1], [1, 1], False, getattr(ts.DType, wide.upper())
    return g.rescale(g.op("CONV2D", operands, *geometry, shape=shape, dtype=wide), "int32", 0.7)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(("depth", "kernel"), [(16, 3), (200, 1), (136, 3)])
def test_sparse_weights(dtype, depth, kernel):
    g = Graph()
    weights = g.integers((40, kernel, kernel, depth // 4, 4), "int8", -127)
    weights *= g.random.permuted(np.broadcast_to(np.int8([1, 1, 0, 0]), weights.shape), axis=-1)
    y = convolution(g, g.input((1, 10, 10, depth), dtype), weights.reshape(40, kernel, kernel, -1))
    assert any(" sparse" in text for text in listed(g, y, systems=U85_SYSTEMS))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("levels", [3, 13, 200], ids=["small palette", "palette", "raw"])
def test_fast_weights(dtype, levels):
    """Vela takes the fast decoder where few pixels share each weight."""
    g = Graph()
    palette = np.setdiff1d(g.integers(levels, "int8", -127), [0])
    y = convolution(g, g.input((1, 1, 2, 520), dtype), g.random.choice(palette, (300, 1, 1, 520)))
    assert any(" fast" in text for text in listed(g, y, systems=U85_SYSTEMS))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("channels", [9, None])
def test_a_long_stride_keeps_the_accumulators(channels, dtype):
    g = Graph()
    y = g.layer(g.input((1, 7, 9, 5), dtype), channels, (5, 6), stride=(4, 5), pad=(1, 1, 1, 1))
    assert all("-> accumulators" in text for text in listed(g, y, systems=U85_SYSTEMS))


def test_a_3d_kernel_preloads_the_accumulators():
    g = Graph()
    weights, zero = g.const(g.integers((6, 2, 3, 3, 4), "int8", -127), "int8"), g.const(0, "int8")
    operands = [g.input((1, 3, 5, 5, 4)), weights, g.const(range(6), "int32"), zero, zero]
    geometry = [0] * 6, [1] * 3, [1] * 3, False, ts.DType.INT32
    y = g.op("CONV3D", operands, *geometry, shape=(1, 2, 3, 3, 6), dtype="int32")
    assert all("sums int32" in text for text in listed(g, y))


def test_a_chain_with_tables():
    g = Graph()
    x = g.table(g.layer(g.input(SHAPE), 19, (1, 1)), g.integers(256, "int8"))
    for _ in range(3):
        x = g.table(g.rescale(g.mul(x, g.input(SHAPE)), "int8", 0.01), g.integers(256, "int8"))
    assert all("chain1" in text for text in listed(g, x))


def test_int16_matmul():
    g = Graph()
    zero = g.const(0, "int16")
    operands = [g.input((2, 5, 18), "int16"), g.input((2, 18, 7), "int16"), zero, zero]
    product = g.op("MATMUL", operands, shape=(2, 5, 7), dtype="int48")
    assert all("matmul" in text for text in listed(g, g.rescale(product, "int16", 2.1e-5)))


@pytest.mark.parametrize("mode", ["BILINEAR", "NEAREST"])
@pytest.mark.parametrize(
    ("rows", "columns"),
    [((4, 2, -1, 1), (8, 2, -3, 3)), ((3, 2, 0, 0), (2, 5, 0, 0)), ((7, 4, -2, 2), (1, 1, 0, 0))],
)
def test_resize(mode, rows, columns):
    """Each axis has a numerator, a denominator, an offset and a border."""
    g = Graph()
    axes = zip(SHAPE[1:3], (rows, columns), strict=True)
    sizes = [((size - 1) * n - offset + border) // d + 1 for size, (n, d, offset, border) in axes]
    geometry = [[*rows[:2], *columns[:2]], [rows[2], columns[2]], [rows[3], columns[3]]]
    operands = [g.input(SHAPE), *map(g.shape, geometry)]
    dtype = "int32" if mode == "BILINEAR" else "int8"
    y = g.op("RESIZE", operands, getattr(ts.ResizeMode, mode), shape=(1, *sizes, 19), dtype=dtype)
    assert all(f"resize {mode.lower()}" in text for text in listed(g, y))


@pytest.mark.parametrize("dtype", ["int8", "int32"])
@pytest.mark.parametrize(("batches", "count"), [(1, 1), (1, 7), (3, 7)])
def test_gather(dtype, batches, count):
    g = Graph()
    operands = [g.input((batches, 11, 5), dtype), g.input((batches, count), "int32", 0, 10)]
    y = g.op("GATHER", operands, shape=(batches, count, 5))
    assert all("gather" in text for text in listed(g, y))


def test_scatter():
    g = Graph()
    indices = g.const([g.random.permutation(11)[:4] for _ in range(2)], "int32")
    y = g.op("SCATTER", [g.input((2, 11, 5)), indices, g.input((2, 4, 5))], shape=(2, 11, 5))
    assert all("scatter" in text for text in listed(g, y))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_reverse(dtype, axis):
    g = Graph()
    assert_exact(g, g.op("REVERSE", [g.input(SHAPE, dtype)], axis), systems=EXTREMES)


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_argmax_and_extremes_of_int32(axis):
    g = Graph()
    rest = [size for i, size in enumerate(SHAPE) if i != axis]
    index = g.op(
        "ARGMAX", [g.input(SHAPE, "int8", -3, 3)], axis, PROPAGATE, shape=rest, dtype="int32"
    )
    x, shape = g.input(SHAPE, "int32"), (*rest[:axis], 1, *rest[axis:])
    extremes = [
        g.op(name, [x], axis, PROPAGATE, shape=shape) for name in ("REDUCE_MAX", "REDUCE_MIN")
    ]
    assert_exact(g, index, *extremes, systems=EXTREMES)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_bitwise_operations_and_shifts(dtype):
    g = Graph()
    a, b = g.input(SHAPE, dtype), g.input((1, 1, 6, 19), dtype)
    places = g.input(SHAPE, dtype, 0, np.iinfo(dtype).bits - 1)
    outputs = [g.op(f"BITWISE_{name}", [a, b]) for name in ("AND", "OR", "XOR")]
    outputs += [g.op(f"LOGICAL_{side}_SHIFT", [a, places]) for side in ("LEFT", "RIGHT")]
    outputs += [g.op("ARITHMETIC_RIGHT_SHIFT", [a, places], rounds) for rounds in (False, True)]
    assert_exact(g, g.op("BITWISE_NOT", [a]), *outputs, systems=EXTREMES)


@pytest.mark.parametrize("name", ["EQUAL", "GREATER", "GREATER_EQUAL"])
def test_comparison_and_select(name):
    g = Graph()
    a, b = (g.input(SHAPE, "int32", -2, 2) for _ in "ab")
    operands = [g.op(name, [a, b], dtype="bool"), g.input(SHAPE), g.input(SHAPE)]
    assert_exact(g, g.op("SELECT", operands, dtype="int8"), systems=EXTREMES)


def test_division_truncates():
    g = Graph()
    a = g.input(SHAPE, "int32", -1000, 1000)
    divisors = [g.input(SHAPE, "int32", *ends) for ends in ((1, 9), (-9, -1))]
    assert_exact(g, *(g.op("INTDIV", [a, b]) for b in divisors), systems=EXTREMES)


def test_a_narrowing_cast_wraps():
    g = Graph()
    casts = (g.op("CAST", [g.input(SHAPE, wide)], dtype="int8") for wide in ("int16", "int32"))
    assert_exact(g, *casts, systems=EXTREMES)
