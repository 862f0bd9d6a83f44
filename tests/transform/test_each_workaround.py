"""For each workaround, a legal graph that Vela gets right with it and wrong without it.

If one is right without it after an upgrade of Vela, that workaround may be obsolete.
"""

from dataclasses import dataclass, field

import numpy as np
import pytest
from fuzz_graphs import check_bytes
from random_graphs import graph_of
from witness import U55, U85, vela_for

from ethosc import ir
from ethosc.backend.schedule import Schedule
from ethosc.errors import SimulationError, VelaError
from ethosc.ir import INT8, INT16, INT32, Requant, Span
from ethosc.target.activations import SIGMOID_KNOTS
from ethosc.transform.simplify import simplify
from ethosc.transform.vela.workarounds import WORKAROUNDS, work_around

WRONG_RESULT = AssertionError, "not equal"
RACE = SimulationError, "no wait between them"
CRASH = VelaError, "crashed"
BAD_ACCESS = SimulationError, "outside that region|holds no written value"
LOST_OUTPUT = VelaError, "describes the outputs"
WIDE_OPERAND = (SimulationError, VelaError), "OFM_PRECISION .* is not modelled|crashed"
SMALL = Schedule(optimise="Size")
CASES = {}


@dataclass
class Case:
    outputs: list
    target: str = U55
    symptom: tuple = WRONG_RESULT
    schedule: Schedule = field(default_factory=Schedule)

    def run(self, rewrite):
        """Indices, the only inputs of int32 here, are valid for eight rows."""
        graph, vela, random = (
            graph_of(self.outputs),
            vela_for(self.target),
            np.random.default_rng(0),
        )
        ranges = {INT8: (-128, 128), INT16: (-9000, 9000), INT32: (0, 8)}
        feed = [random.integers(*ranges[x.dtype], x.shape, x.dtype.numpy) for x in graph.inputs]
        rewritten = rewrite(graph, vela.target.limits)
        for ours, theirs in zip(rewritten.evaluate(feed), graph.evaluate(feed), strict=True):
            np.testing.assert_equal(ours.tolist(), theirs.tolist(), "the rewrite is not exact")
        check_bytes(rewritten, feed, vela, self.schedule)


def case(build):
    """The function has the name of the workaround."""
    CASES[build.__name__] = build
    return build


def tensor(*shape, dtype=INT8):
    return ir.Input(shape, dtype)()


def rescale(x, scale, dtype=INT8):
    return ir.Rescale(0, Requant.of(scale, 0, dtype))(x)


def times_one(x, scale):
    return ir.Mul((0, 0), Requant.of(scale, 0, x.dtype))(x, ir.scalar(1, x))


def summed(x, scale, dtype, bias=0, zero_point=0, span=Span()):  # noqa: B008
    weights = np.ones((8, span.kernel, span.kernel, x.shape[3]), np.int8)
    out = Requant.of(scale, 0, dtype, ir.conv_multiplier_bits(x.dtype))
    return ir.Conv(span, span, weights, np.full(8, bias), 1, zero_point, out)(x)


def product(a, b):
    return ir.MatMul((0, 0), 0, Requant.of(0.002, 0, INT8))(a, b)


@case
def keep_outputs():
    keys = ir.Clamp(0, 100)(tensor(1, 1, 4, 16))
    return Case([keys, product(tensor(1, 5, 16), ir.reshape(keys, 1, 4, 16))], symptom=LOST_OUTPUT)


@case
def wait_before_gather():
    """A cascade writes the rows in stripes, and the last ones are still under way."""
    wide = ir.Conv.pointwise(np.ones((64, 2)), 0, Requant.of(0.5, 0, INT8))(tensor(1, 8, 8, 2))
    rows = ir.reshape(summed(wide, 0.01, INT8), 8, 64)
    return Case([ir.Gather()(rows, tensor(1, dtype=INT32))], U85, RACE, SMALL)


@case
def wait_after_gather():
    x = tensor(1, 1, 8, 19)
    later = times_one(ir.concat([x] * 3, 2), 0.7)
    return Case([later, ir.Gather()(ir.reshape(x, 8, 19), tensor(200, dtype=INT32))], U85, RACE)


@case
def merge_through_int32():
    wide = rescale(ir.Copy()(tensor(1, 1, 2, 24, dtype=INT16)), 1, INT32)
    return Case([rescale(wide, 9, INT32)], U85)


@case
def widen_as_product():
    pooled = ir.MaxPool(Span(2), Span(2))(tensor(1, 4, 4, 16))
    return Case([rescale(pooled, 100, INT16)], U85)


@case
def copy_repeated_outputs():
    joined = ir.concat([tensor(1, 1, n, 1880, dtype=INT32) for n in (1, 1, 4, 6, 6)], 2)
    half = ir.narrow(ir.reshape(joined, 1, 1, 1, -1), 3, 0, joined.size // 2)
    doubled = ir.Add((1, 1), (0, 0), Requant.unit(INT32))(half, half)
    return Case([joined, joined, ir.concat([doubled, tensor(*half.shape, dtype=INT32)], 3)])


@case
def copy_slices():
    return Case(
        [product(ir.narrow(tensor(1, 8, 24), 2, 8, 8), tensor(1, 8, 8))], symptom=BAD_ACCESS
    )


@case
def copy_before_rescale():
    return Case([rescale(ir.narrow(tensor(1, 1, 4, 10), 2, 1, 1), 9, INT32)], symptom=BAD_ACCESS)


@case
def copy_joined():
    parts = [tensor(1, 8, 2, 2, dtype=INT32), rescale(tensor(1, 8, 2, 16), 3, INT32)]
    return Case([ir.concat(parts, 3)], symptom=BAD_ACCESS)


@case
def keep_saturation():
    return Case([rescale(summed(tensor(1, 4, 4, 16), 1, INT8), 0.3)])


@case
def isolate_sigmoid():
    sigmoid = ir.Sigmoid(Requant.of(3, 0, INT32), False, SIGMOID_KNOTS - (1 << 15))
    total = times_one(tensor(1, 4, 4, 16, dtype=INT16), 1)
    return Case([sigmoid(total)], symptom=(VelaError, "joined a built-in sigmoid"))


@case
def keep_table_narrowing():
    table = ir.Table(np.arange(-256, 257, dtype=np.int16))
    wide = ir.reshape(table(tensor(1, 21, 41, 8, dtype=INT16)), 1, 41, 21, 8)
    shared = ir.Rescale(0, Requant.unit(INT8, 63))(wide)
    difference = ir.Add((1, -1), (0, 91), Requant.of(0.8, 0, INT8))(shared, shared)
    return Case([difference], symptom=BAD_ACCESS)


@case
def separate_shared_rescale():
    shared = ir.reshape(rescale(tensor(1, 1, 1, 48), 128, INT16), 1, 1, 2, 24)
    multiply = ir.Mul((0, 0), Requant.of(2.0**-14, 0, INT16))
    products = [multiply(shared, tensor(1, 1, 2, 24, dtype=INT16)) for _ in range(2)]
    return Case(products, symptom=(SimulationError, "holds only padding"))


@case
def keep_operand_scales():
    terms = (rescale(tensor(1, 2, 3, 19), gain, INT32) for gain in (3, 700))
    return Case([rescale(ir.Add((1, 1), (0, 0), Requant.unit(INT32))(*terms), 0.001)])


@case
def cast_as_product():
    return Case([summed(rescale(tensor(1, 4, 4, 8), 1, INT16), 0.5, INT16, bias=5)], U85, CRASH)


@case
def unfuse_table():
    table = ir.Table(np.arange(256).astype(np.int8))
    return Case([table(ir.transpose(tensor(1, 3, 8, 19), 0, 1, 3, 2))], "ethos-u55-32", BAD_ACCESS)


@case
def keep_long_multiplier():
    return Case([rescale(summed(tensor(1, 4, 4, 16, dtype=INT16), 1, INT32), 0.0013)], U85)


@case
def keep_operands_narrow():
    sums = (summed(tensor(1, 1, 11, 3, dtype=INT16), 1, INT16, bias) for bias in (0, 7))
    return Case([ir.Add((1, 1), (0, 0), Requant.of(0.5, 0, INT16))(*sums)], U85, WIDE_OPERAND)


@case
def rescale_in_final_shape():
    x = tensor(1, 4, 5, 20)
    scaled = ir.reshape(rescale(ir.reshape(x, 1, 1, 25, 16), 0.7), *x.shape)
    return Case([ir.Minimum()(scaled, tensor(*x.shape)), ir.Clamp(0, 50)(x)], U85)


@case
def copy_rescaled_parts():
    joined = ir.concat([tensor(1, 4, 8, 16), tensor(1, 4, 1, 16)], 2)
    padded = ir.Pad(((0, 0), (0, 0), (2, 0), (0, 0)), 7)(rescale(joined, 1.4))
    return Case([padded], U85, BAD_ACCESS)


@case
def chain_in_written_shape():
    def part(x):
        return ir.reshape(ir.narrow(x, 2, 0, 1), 1, 1, 1, 24)

    x, y = tensor(1, 8, 3, 3), tensor(1, 8, 3, 3)
    table = ir.Table(np.arange(127, -129, -1).astype(np.int8))
    return Case([ir.Minimum()(table(part(times_one(x, 0.9))), part(y))], U85, BAD_ACCESS)


def test_a_chain_keeps_the_written_shape_through_a_table():
    def part(x, gain):
        table = ir.Table(np.arange(513, dtype=np.int16) * gain)
        return table(ir.reshape(ir.narrow(x, 3, 1, 1), 1, 1, 1, 192))

    x = ir.reshape(ir.Copy()(tensor(1, 1, 1, 384, dtype=INT16)), 1, 12, 16, 2)
    add = ir.Add((1, 1), (0, 0), Requant.unit(INT16))
    total = add(part(x, 20), part(tensor(1, 12, 16, 2, dtype=INT16), -31))
    joined = ir.concat([ir.reshape(total, 1, 12, 16, 1), tensor(1, 12, 16, 1, dtype=INT16)], 3)
    Case([joined], U85).run(work_around)


@case
def break_chain():
    first, second = (ir.Table(np.arange(513, dtype=np.int16) * gain) for gain in (50, -31))
    x = first(times_one(tensor(1, 2, 3, 32, dtype=INT16), 0.9))
    return Case([second(times_one(x, 0.7))], U85)


@case
def copy_dilated_slice():
    rows = ir.narrow(tensor(1, 14, 12, 8), 1, 2, 12)
    return Case([summed(rows, 0.005, INT8, span=Span(3, dilation=3))])


@case
def copy_shared_slice():
    part = ir.narrow(tensor(1, 1, 8, 5), 3, 0, 3)
    product = ir.MatMul((0, 0), 0, Requant.of(0.005, 0, INT8))
    return Case([ir.Copy()(part), product(tensor(1, 4, 3), ir.reshape(part, 1, 8, 3))])


@case
def copy_broadcast_slice():
    part = ir.narrow(tensor(1, 1, 1, 32), 3, 16, 16)
    product = ir.Mul((0, 0), Requant.of(0.01, 0, INT8))
    return Case([product(rescale(tensor(1, 1, 2, 16), 0.7), part)], U85)


@case
def copy_single_slice():
    part, chained = ir.narrow(tensor(1, 1, 2, 1), 2, 1, 1), ir.Clamp(0, 100)(tensor(1, 1, 1, 1))
    product = ir.Mul((0, 0), Requant.of(0.01, 0, INT8))(part, chained)
    return Case([ir.concat([tensor(1, 1, 1, 1), product], 2)], U85, BAD_ACCESS)


@case
def keep_sliced_whole():
    whole = times_one(ir.Copy()(tensor(1, 20, 19, 8)), 0.9)
    return Case([times_one(ir.narrow(whole, 1, 1, 8), 0.9)], schedule=SMALL)


@case
def pad_zeros_by_concat():
    padded = ir.Pad(((0, 0), (1, 1), (1, 1), (0, 0)), 0)(tensor(1, 6, 6, 16))
    return Case([summed(padded, 0.005, INT8, zero_point=-100, span=Span(3))])


@case
def distinguish_weights():
    x = tensor(1, 4, 4, 16)
    return Case([summed(x, 0.05, INT8, bias) for bias in (0, 300, -500)])


@pytest.mark.parametrize("workaround", WORKAROUNDS, ids=lambda each: each.name)
def test_it_is_enough_and_it_is_needed(workaround):
    example = CASES[workaround.name]()
    example.run(work_around)
    others = [each for each in WORKAROUNDS if each is not workaround]
    with pytest.raises(example.symptom[0], match=example.symptom[1]):
        example.run(lambda graph, limits: work_around(graph, limits, others))


def test_rescale_each_part():
    """This one is a rule of the simplifier, and needs no copy."""
    a, b, c = (tensor(1, 4, 4, 16) for _ in range(3))
    example = Case(
        [ir.concat([rescale(ir.concat([a, b], 3), 1.1), c][::-1], 3)], symptom=BAD_ACCESS
    )
    others = [each for each in WORKAROUNDS if each.name != "copy_rescaled_parts"]
    example.run(lambda graph, limits: work_around(simplify(graph), limits, others))
    with pytest.raises(example.symptom[0], match=example.symptom[1]):
        example.run(lambda graph, limits: work_around(graph, limits, others))


@pytest.mark.parametrize("target", [U55, U85])
def test_an_operand_may_equal_a_depthwise_kernel(target):
    """The writer avoids this one: it shares constants, but never weights with data."""
    out = Requant.of(0.3, 0, INT8)
    conv = ir.Conv(Span(), Span(), np.full((2, 1, 1, 1), 3, np.int8), np.zeros(2, int), 2, 0, out)
    x = conv(tensor(1, 4, 2, 2))
    scaled = ir.Mul((0, 0), out)(x, ir.Const(conv.tosa_weights)())
    Case([scaled], target).run(work_around)


def test_a_sum_reads_its_cast_in_the_shape_that_was_written():
    x, other = tensor(1, 2, 2, 2, dtype=INT16), tensor(1, 2, 2, 1, dtype=INT32)
    cast = rescale(ir.reshape(ir.Copy()(x), 1, 1, 1, 8), 1, INT32)
    sums = ir.SumChannels(Requant.unit(INT32))(ir.reshape(cast, *x.shape))
    Case([ir.Add((1, 1), (0, 0), Requant.unit(INT32))(sums, other)], U85).run(work_around)


def test_equal_weights_that_leave_no_room_for_a_zero_point():
    x, out = tensor(1, 4, 4, 2), Requant.of(0.005, 0, INT8)
    weights = np.array([-128, 127], np.int8).reshape(1, 1, 1, 2)
    convs = [ir.Conv(Span(), Span(), weights, np.full(1, n), 1, 0, out)(x) for n in (0, 999, -999)]
    Case(convs).run(work_around)


def test_operands_that_are_widened_to_int16_keep_their_scales():
    a, b = rescale(tensor(1, 1, 1, 8), 32, INT16), rescale(tensor(1, 1, 1, 1), 64, INT16)
    Case([ir.Add((1, -1), (0, 0), Requant.unit(INT16))(a, b)]).run(work_around)
