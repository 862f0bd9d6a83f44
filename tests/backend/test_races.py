import numpy as np
import pytest
from fuzz_graphs import check_bytes
from random_graphs import graph_of
from witness import vela_for

from ethosc import ir
from ethosc.backend.schedule import Schedule
from ethosc.ir import INT8, INT16, INT32, Requant, Span


@pytest.mark.parametrize("batch", [2, 3])
def test_weights_are_fetched_ahead_unless_that_races_with_a_second_item(batch):
    x = ir.Input((batch, 11, 20, 12), INT8)()
    pooled = ir.reshape(ir.MaxPool(Span(3), Span(2, 3))(x), 1, 1, 21, 36 * batch)
    squares = ir.Mul((-18, -18), Requant.of(1.0, 0, INT16))(pooled, pooled)
    weights, out = np.ones((12, 1, 7, 1), np.int8), Requant.of(1.0, 0, INT32, 15)
    sums = ir.Conv(Span(), Span(7), weights, np.zeros(12, np.int64), 12, 0, out)
    graph, vela = graph_of([sums(ir.reshape(squares, 1, -1, 7, 12))]), vela_for("ethos-u85-1024")
    feed = [np.random.default_rng(0).integers(-128, 128, x.shape, np.int8)]
    check_bytes(graph, feed, vela, Schedule())
    assert vela.compile(graph).schedule.flags == (("--disable-buffering",) if batch == 2 else ())
