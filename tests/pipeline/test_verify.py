"""The compile's own check, on bytes that are known to be wrong; and Vela's ways of failing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from witness import Fn, built, samples_for

from ethosc import ir
from ethosc.backend.schedule import Schedule
from ethosc.backend.tosa_writer import Writer, tosa_type
from ethosc.backend.vela import Vela
from ethosc.errors import VelaError
from ethosc.pipeline.evaluator import IntegerEvaluator
from ethosc.pipeline.verify import Mismatch, check, verify
from ethosc.sim import Simulator
from ethosc.target import resolve
from ethosc.tune import Goal, Tuner


@pytest.fixture
def vela():
    with Vela(resolve()) as running:
        yield running


def shipping(region, payload):
    trial = replace(region.trial, compiled=replace(region.compiled, payload=payload))
    return replace(region, trial=trial)


def with_node(graph, change):
    new = {}
    for node in graph.nodes:
        new[node] = (
            change(replace(node, inputs=tuple(new[x] for x in node.inputs)))
            if node.inputs
            else node
        )
    return ir.Graph(graph.inputs, tuple(new[node] for node in graph.outputs))


def test_a_changed_weight_is_caught_and_its_layer_named(vela):
    torch.manual_seed(0)
    result = built(nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), samples_for((4, 16)))
    (region,) = result.plan.regions

    def change(node):
        if not node.match(ir.Conv) or node.origin.module != "1":
            return node
        weights = node.op.weights.copy()
        weights[3, 0, 0, 5] //= -2
        return replace(node, op=replace(node.op, weights=weights))

    damaged = vela.compile(with_node(region.compiled.graph, change), region.compiled.schedule)
    with pytest.raises(Mismatch, match=r"first to differ is operation \d+.*linear in 1 "):
        check(shipping(region, damaged.payload), result.artifact.program.regions[0].test_inputs)


def test_the_pad_before_convolution_miscompile_is_caught(vela):
    torch.manual_seed(0)
    conv = nn.Conv2d(16, 16, 3)
    samples = [(torch.rand(1, 6, 6, 16) * 255 - 28,) for _ in range(4)]
    module = Fn(
        lambda m, x: m(F.pad(x.permute(0, 3, 1, 2), (1, 1, 1, 1), value=100.0)).permute(0, 2, 3, 1),
        conv,
    )
    result = built(module, samples)
    (region,) = result.plan.regions
    op = next(node.op for node in region.compiled.graph.nodes if node.match(ir.Conv))
    pad = next(node.op for node in region.region.graph.nodes if node.match(ir.Pad))
    assert (pad.value, op.zero_point) == (0, -100)

    # What Vela makes of a TOSA PAD with level 0 here: it pads with the zero point instead.
    w = Writer()
    x = w.tensor((1, 6, 6, 16), ir.INT8)
    widths, zero = w.shape([0, 0, 1, 1, 1, 1, 0, 0]), w.number(0, ir.INT8)
    padded = w.op("PAD", [x, widths, zero], (1, 8, 8, 16), ir.INT8)
    inputs = [
        padded,
        w.const(op.weights),
        w.const(op.bias.astype(np.int32)),
        w.number(-100, ir.INT8),
        zero,
    ]
    total = w.op(
        "CONV2D",
        inputs,
        (1, 6, 6, 16),
        ir.INT32,
        [0] * 4,
        [1, 1],
        [1, 1],
        False,
        tosa_type(ir.INT32),
    )
    plain = vela.compile(region.compiled.graph, data=w.finish([x], [w.rescale(total, 0, op.out)]))
    with pytest.raises(Mismatch, match="gives a wrong result"):
        check(shipping(region, plain.payload), result.artifact.program.regions[0].test_inputs)


def test_no_verify_says_so():
    assert built(nn.Tanh(), samples_for((4, 16)), verify=False).report.check is None


def never_ending():
    """A slice of five axes before a product with a batch axis, which Vela splits up for ever."""
    w = Writer()
    x = w.tensor((3, 4, 4, 64, 4), ir.INT8)
    part = w.op(
        "SLICE", [x, w.shape([1, 0, 0, 0, 0]), w.shape([1, 4, 4, 64, 4])], (1, 4, 4, 64, 4), ir.INT8
    )
    operands = [
        w.widen(w.reshape(part, (4, 4, 64, 4))),
        w.widen(w.const(np.full((1,) * 4, 5, np.int8))),
    ]
    product = w.op("MUL", [*operands, w.number(0, ir.INT8)], (4, 4, 64, 4), ir.INT32)
    return w.finish([x], [w.rescale(product, 0, ir.Requant.of(0.1, 0, ir.INT8))])


def empty():
    w = Writer()
    x = w.tensor((1, 0, 4, 4), ir.INT8)
    return w.finish([x], [w.rescale(x, 0, ir.Requant.of(0.5, 0, ir.INT8))])


@pytest.mark.parametrize(
    ("make", "message"), [(never_ending, "did not finish|crashed"), (empty, "crashed")]
)
def test_a_crash_or_a_hang_is_an_error_and_the_next_compile_works(make, message):
    x = ir.Input((1, 1, 4, 4), ir.INT8)()
    graph = ir.Graph((x,), (ir.Clamp(0, 5)(x),))
    with Vela(resolve(), time_limit=3) as vela:
        with pytest.raises(VelaError, match=message):
            vela.compile(graph, data=make())
        vela.time_limit = 600
        assert vela.compile(graph).cycles > 0


def test_descriptors_that_do_not_match_the_call_are_refused(vela):
    used, unused = (ir.Input((1, 1, 4, 4), ir.INT8)() for _ in range(2))
    with pytest.raises(VelaError, match="describes the inputs"):
        vela.compile(ir.Graph((unused, used), (ir.Clamp(0, 5)(used),)))


class VelaThatCascadesWrongly(Vela):
    """Drops every clamp, unless `safe` says that the schedule avoids its fault."""

    def __init__(self, safe):
        super().__init__(resolve())
        self.safe = safe

    def compile(self, graph, schedule=None, **options):
        compiled = super().compile(graph, schedule, **options)
        if self.safe(compiled.schedule):
            return compiled
        wrong = with_node(graph, lambda x: replace(x, op=ir.Copy()) if x.match(ir.Clamp) else x)
        return replace(compiled, payload=super().compile(wrong, schedule).payload)


def verified(safe):
    result = built(Fn(lambda a, b: (y := a + b, y.clamp(-1, 1))), samples_for((4, 64), (4, 64)))
    inputs, notes = [result.artifact.program.regions[0].test_inputs], []
    with VelaThatCascadesWrongly(safe) as vela:
        tuner = Tuner(vela, Goal(), Schedule())
        plan = IntegerEvaluator(None, result.plan.signature, tuner).plan(result.candidate)
        (region,) = verify(plan, inputs, tuner, lambda *_: None, notes).regions
    return region, inputs[0], notes


def test_a_wrong_compile_is_replaced_by_a_right_one_and_noted():
    region, inputs, (note,) = verified(lambda schedule: "cascading" in schedule.disabled)
    actual = Simulator(region.compiled.payload).run(inputs)
    for ours, wanted in zip(actual, region.evaluate(inputs), strict=True):
        np.testing.assert_array_equal(ours.ravel(), wanted.ravel())
    assert "fault in Vela" in note


def test_nothing_ships_if_every_way_is_wrong():
    with pytest.raises(Mismatch, match="No other form or schedule"):
        verified(lambda schedule: False)
