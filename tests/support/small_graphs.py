"""Small IR graphs for the tests of rewrites, and the check that each rewrite goes through."""

import numpy as np
from fuzz_graphs import assert_same
from random_graphs import graph_of
from witness import U55, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.ir import INT8, Requant, Span
from ethosc.pipeline.regions import prepared
from ethosc.tune import Goal, Tuner

ZERO_POINT = -7
SAME = Span(3, before=1, after=1)


def tensor(*shape, dtype=INT8):
    return ir.Input(shape, dtype)()


def layer(inputs, outputs, rows=Span(), columns=None, groups=1):  # noqa: B008
    """A convolution with random weights, scaled so that its results fill their range."""
    columns = columns or rows
    shape = outputs, rows.kernel, columns.kernel, inputs // groups
    random = np.random.default_rng(shape)
    weights = random.integers(-127, 128, shape, np.int8)
    scales = random.uniform(0.5, 1, outputs) / 80 / np.sqrt(weights[0].size)
    out = Requant.of(scales, ZERO_POINT, INT8)
    bias = random.integers(-999, 999, outputs)
    return ir.Conv(rows, columns, weights, bias, groups, ZERO_POINT, out)


def feed_for(graph):
    random = np.random.default_rng(0)
    return [
        random.integers(x.dtype.min, x.dtype.max, x.shape, x.dtype.numpy, endpoint=True)
        for x in graph.inputs
    ]


def assert_exact(before, after):
    feed = feed_for(before)
    assert_same(after.verify().evaluate(feed), before.evaluate(feed))


def tuned(*outputs, target=U55):
    """What the tuner makes of a graph. Its IR and its bytes must give the graph's own values."""
    graph = graph_of(outputs)
    trial = Tuner(vela_for(target), Goal(), Schedule()).tune(prepared(graph))
    feed, compiled = feed_for(graph), trial.compiled
    kept, wanted = [feed[index] for index in trial.kept], graph.evaluate(feed)
    assert_same(compiled.graph.evaluate(kept), wanted)
    assert_same(sim.Simulator(compiled.payload).run(kept), wanted)
    return compiled


def cycles(*outputs, target=U55):
    return tuned(*outputs, target=target).mean_cycles


def convolutions(graph):
    return [node.op for node in graph.nodes if node.match(ir.Conv)]
