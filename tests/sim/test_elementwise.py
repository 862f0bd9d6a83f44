"""Elementwise arithmetic, rescaling and tables, against the TOSA reference model."""

import itertools

import numpy as np
import pytest
from tosa_graphs import PROPAGATE, U55_32, U65_512, U85_128, U85_2048, Graph
from tosa_graphs import assert_exact as assert_exact_on

SHAPE = (1, 6, 9, 19)
WIDTHS = ["int8", "int16", "int32"]
ROUNDINGS = ["SINGLE_ROUND", "DOUBLE_ROUND"]
BINARY = {"ADD": (), "SUB": (), "MINIMUM": (PROPAGATE,), "MAXIMUM": (PROPAGATE,)}


def assert_exact(g, *outputs):
    """Elementwise work is the same throughout a family, so the extremes stand for all."""
    assert_exact_on(g, *outputs, systems=[U55_32, U65_512, U85_128, U85_2048])


def wide(g, shape=SHAPE, bits=30):
    return g.input(shape, "int32", -(1 << bits), (1 << bits) - 1)


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("other", [SHAPE, (1, 1, 9, 19), (1, 6, 1, 1), (1, 1, 1, 1)])
def test_int32_with_either_operand_broadcast(name, other):
    g = Graph()
    a, b = wide(g), wide(g, other)
    assert_exact(g, g.op(name, [a, b], *BINARY[name]), g.op(name, [b, a], *BINARY[name]))


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_narrow_operands_and_scalars(name, dtype):
    g = Graph()
    zero = 9 if dtype == "int8" else 0
    operands = [g.input(SHAPE, dtype), g.input(SHAPE, dtype), g.const([[[[-77]]]], dtype)]

    def combine(*pair):
        widened = [g.rescale(x, "int32", zero_in=zero) for x in pair]
        return g.rescale(g.op(name, widened, *BINARY[name]), dtype, zero_out=zero)

    assert_exact(g, *(combine(*pair) for pair in itertools.permutations(operands, 2)))


@pytest.mark.parametrize("name", ["ADD", "SUB"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("dtype", "larger"), [("int8", 2.0**19), ("int16", 2.0**14)])
@pytest.mark.parametrize("swap", [False, True])
def test_operand_scaling(name, rounding, dtype, larger, swap):
    g = Graph()
    a = g.rescale(g.input(SHAPE, dtype), "int32", larger, rounding=rounding)
    b = g.rescale(g.input((1, 1, 9, 19), dtype), "int32", larger * 0.0137, rounding=rounding)
    total = g.op(name, [b, a] if swap else [a, b])
    assert_exact(g, g.rescale(total, dtype, 0.61 / larger, rounding=rounding))


@pytest.mark.parametrize(("dtype", "larger"), [("int8", 2.0**19), ("int16", 2.0**14)])
def test_operand_rounding_is_visible_in_an_unscaled_sum(dtype, larger):
    g = Graph()
    nothing = g.rescale(g.input(SHAPE, dtype, 0, 0), "int32", larger)
    # A multiplier just under 0.7 puts some results just under a tie.
    other = g.rescale(g.input(SHAPE, dtype, -128, 127), "int32", 0.7)
    assert_exact(g, g.rescale(g.op("ADD", [nothing, other]), dtype))


def test_integer_operand_scales():
    g = Graph()
    a, b = (g.rescale(g.input(SHAPE), "int32", scale, zero_in=-5) for scale in (7001.0, 7001.0))
    assert_exact(g, g.rescale(g.op("SUB", [a, b]), "int8", 1 / 9000))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_narrow_products(dtype):
    g = Graph()
    a, b = g.input(SHAPE, dtype), g.input((1, 1, 1, 19), dtype)
    scaled = g.rescale(g.mul(a, b), dtype, 1.3 / np.iinfo(dtype).max)
    assert_exact(g, g.mul(b, a), scaled, g.mul(a, g.const([[[[-3]]]], dtype)))


@pytest.mark.parametrize(("bits", "shift"), [(15, 0), (20, 11), (30, 31), (31, 62)])
def test_int32_products_with_a_shift(bits, shift):
    g = Graph()
    assert_exact(g, g.mul(wide(g, bits=bits), wide(g, bits=bits), shift))


@pytest.mark.parametrize("name", ["ADD", "MUL", "ABS"])
@pytest.mark.parametrize("scale", [2.0**-9, 0.0013])
@pytest.mark.parametrize("dtype", WIDTHS)
def test_int32_then_rescale(name, scale, dtype):
    g = Graph()
    a = wide(g, bits=8 if name == "MUL" else 16)
    result = (
        g.mul(a, wide(g, bits=8)) if name == "MUL" else g.op(name, [a, a][: 1 + (name == "ADD")])
    )
    assert_exact(g, g.rescale(result, dtype, scale))


def test_absolute_value_and_leading_zeros():
    g = Graph()
    x = g.op("ARITHMETIC_RIGHT_SHIFT", [wide(g), g.input(SHAPE, "int32", 0, 31)], True)
    assert_exact(g, g.op("ABS", [x]), g.op("CLZ", [x]))


def test_right_shift():
    g = Graph()
    operands = [wide(g, bits=31), g.input(SHAPE, "int32", 0, 31)]
    assert_exact(g, g.op("ARITHMETIC_RIGHT_SHIFT", operands, True))


def test_left_shift_drops_high_bits():
    g = Graph()
    assert_exact(g, g.op("LOGICAL_LEFT_SHIFT", [wide(g), g.input(SHAPE, "int32", 0, 31)]))


@pytest.mark.parametrize("dtype", WIDTHS)
def test_negate(dtype):
    g = Graph()
    x = wide(g) if dtype == "int32" else g.input(SHAPE, dtype)
    assert_exact(g, g.op("NEGATE", [x, g.const(0, dtype), g.const(0, dtype)]))


@pytest.mark.parametrize(("source", "result"), list(itertools.product(WIDTHS, WIDTHS)))
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("per_channel", [False, True])
def test_rescale(source, result, rounding, per_channel):
    g = Graph()
    bits = {"int8": 7, "int16": 15, "int32": 20}
    x = wide(g, bits=20) if source == "int32" else g.input(SHAPE, source)
    scale = g.random.uniform(0.05, 1.2, 19) if per_channel else 0.11
    scale *= 2.0 ** (bits[result] - bits[source])
    zeros = (-11 * (source == "int8"), 20 * (result == "int8"))
    assert_exact(g, g.rescale(x, result, scale, *zeros, rounding))


@pytest.mark.parametrize(("source", "result"), list(itertools.combinations(WIDTHS, 2)))
def test_widening_cast(source, result):
    g = Graph()
    assert_exact(g, g.op("CAST", [g.input(SHAPE, source)], dtype=result))


def test_more_int8_tables_than_slots():
    g = Graph()
    x = g.input(SHAPE)
    assert_exact(g, *(g.table(x, g.integers(256, "int8")) for _ in range(10)))


@pytest.mark.parametrize("narrowed", [False, True])
def test_int16_table(narrowed):
    g = Graph()
    result = g.table(g.input(SHAPE, "int16"), g.integers(513, "int16", -16000, 16000))
    assert_exact(g, g.rescale(result, "int16", 2.0**-7) if narrowed else result)
