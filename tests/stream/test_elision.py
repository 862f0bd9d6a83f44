import numpy as np
import pytest
from fuzz_graphs import assert_same
from random_graphs import graph_of
from small_graphs import SAME, feed_for, layer, tensor
from witness import U55, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.stream import require_no_hazard
from ethosc.stream.copies import only_copies
from ethosc.stream.geometry import geometry_of
from ethosc.stream.operations import read
from ethosc.stream.search import Rescheduler
from ethosc.transform.legalize import legalize


def elements_written(*outputs, only=lambda geometry, registers: True):
    """By the kernels of Vela's stream, and of the rescheduled one, which must be right."""
    vela = vela_for(U55)
    graph = legalize(graph_of(outputs), vela.target.limits).graph
    before = vela.compile(graph, Schedule(disabled=("buffering",), reschedule=False)).payload
    rescheduler = Rescheduler.of(before, vela.target)
    after = rescheduler.finish(rescheduler.search(lambda x: x.mean_cycles)).change.payload
    require_no_hazard(after, strict=True)
    feed = feed_for(graph)
    assert_same(sim.Simulator(after).run(feed), graph.evaluate(feed))

    def count(payload):
        kernels = [x for x in read(payload.commands) if not x.is_transfer]
        shapes = [shape for x in kernels if only(shape := geometry_of(x), x.registers)]
        return sum(shape.y.outputs * shape.x.outputs * shape.depth for shape in shapes)

    return count(before), count(after)


def copied(*outputs):
    return elements_written(*outputs, only=only_copies)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("channels", [16, 24])
def test_a_skip_connection_is_written_straight_into_its_concatenation(axis, channels):
    x = layer(8, channels)(tensor(1, 12, 10, 8))
    joined = ir.concat([x, layer(channels, channels, SAME)(x)], axis)
    assert copied(layer(joined.shape[3], 8)(joined)) == (x.size, 0)


def test_padding_by_reflection_copies_only_the_edges():
    y = x = layer(8, 16)(tensor(1, 12, 10, 8))
    for axis in 1, 2:
        y = ir.take(y, axis, np.pad(np.arange(y.shape[axis]), 1, "reflect"))
    before, after = copied(layer(16, 16, ir.Span(3))(y))
    assert before > 2 * x.size
    assert after == y.size - x.size


def test_an_input_that_is_also_an_output_is_still_copied():
    x = tensor(1, 12, 10, 16)
    assert copied(ir.concat([x, layer(16, 16)(x)], 3)) == (x.size, x.size)


def test_a_copy_that_clamps_stays():
    x = layer(8, 16)(tensor(1, 12, 10, 8))
    joined = ir.concat([ir.Clamp(0, 50)(x), layer(16, 16, SAME)(x)], 3)
    before, after = elements_written(layer(32, 8)(joined))
    assert after == before


def test_a_copy_stays_if_its_result_is_changed_in_place_while_its_source_is_still_read():
    x = layer(8, 16)(tensor(1, 12, 10, 8))
    joined = ir.concat([x, layer(16, 16, SAME)(x)], 3)
    squared = ir.Mul((0, 0), ir.Requant.of(0.01, 0, ir.INT8))(joined, joined)
    assert copied(ir.Maximum()(x, layer(32, 16)(squared)))[0] == x.size
