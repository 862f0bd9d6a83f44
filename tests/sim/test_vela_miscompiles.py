"""Valid TOSA that Vela compiles, without a warning, to a stream that computes something else.

Each test shows that the simulator sees the difference. If one fails after an upgrade of Vela,
that form has become safe: move it to the exact tests, and out of docs/vela-faults.md.
"""

import numpy as np
import pytest
from tosa_graphs import U55_32, U55_128, Graph, assert_exact, payload_of, reference, vela

from ethosc.errors import SimulationError
from ethosc.sim import Simulator

SHAPE = (1, 8, 16, 16)


def largest_error(g, output, system=U55_128):
    tosa, inputs = g.finish(output), g.sample()
    (got,) = Simulator(payload_of(vela(tosa, system))).run(inputs)
    return np.abs(got.ravel().astype(np.int64) - reference(tosa, inputs)[0].ravel()).max()


def test_pad_before_a_convolution_loses_the_zero_point():
    g = Graph()
    operands = [g.input(SHAPE), g.shape([0, 0, 1, 1, 1, 1, 0, 0]), g.const(0, "int8")]
    padded = g.op("PAD", operands, shape=(1, 10, 18, 16))
    assert largest_error(g, g.layer(padded, 8, (3, 3), zero=-100)) > 10


@pytest.mark.parametrize("scales", [(1.0, 2.0), (300.0, 7001.0)])
def test_addition_with_unequal_integer_scales(scales):
    g = Graph()
    operands = [g.rescale(g.input(SHAPE), "int32", scale) for scale in scales]
    assert largest_error(g, g.rescale(g.op("ADD", operands), "int8", 0.5 / scales[1])) > 100


def test_double_rounding_of_an_operand_of_an_addition():
    g = Graph()
    nothing = g.rescale(g.input(SHAPE, "int8", 0, 0), "int32", 2.0**19, rounding="DOUBLE_ROUND")
    other = g.rescale(g.input(SHAPE), "int32", 0.11, rounding="DOUBLE_ROUND")
    assert largest_error(g, g.rescale(g.op("ADD", [nothing, other]), "int8")) == 1


def test_right_shift_rounds_when_asked_not_to():
    g = Graph()
    operands = [g.input(SHAPE, "int32"), g.input(SHAPE, "int32", 0, 31)]
    assert largest_error(g, g.op("ARITHMETIC_RIGHT_SHIFT", operands, False)) == 1


def test_product_shifted_by_more_than_31_rounds_twice():
    g = Graph()
    assert largest_error(g, g.mul(g.input(SHAPE, "int32"), g.input(SHAPE, "int32"), 33)) == 1


def test_overflowing_product_saturates():
    g = Graph()
    assert largest_error(g, g.mul(g.input(SHAPE, "int32"), g.input(SHAPE, "int32"))) > 1 << 30


def test_narrowing_cast_saturates():
    g = Graph()
    assert largest_error(g, g.op("CAST", [g.input(SHAPE, "int16")], dtype="int8")) == 255


def test_reversal_of_int32_is_a_pooling_of_int32():
    g = Graph()
    with pytest.raises(SimulationError, match="pooling of 32-bit input"):
        largest_error(g, g.op("REVERSE", [g.input(SHAPE, "int32")], 1))


def test_small_chips_reuse_a_table_that_a_matmul_overwrote():
    def build():
        g = Graph()
        entries, zero = g.const(g.integers(256, "int8"), "int8"), g.const(0, "int8")
        x = g.op("TABLE", [g.input((1, 8, 8)), entries], shape=(1, 8, 8))
        x = g.op("MATMUL", [x, g.input((1, 8, 8)), zero, zero], shape=(1, 8, 8), dtype="int32")
        return g, g.op("TABLE", [g.rescale(x, "int8", 0.001), entries], shape=(1, 8, 8))

    assert_exact(*build(), systems=[U55_128])
    with pytest.raises(SimulationError, match=r"reads shram\+0x3800"):
        largest_error(*build(), U55_32)
