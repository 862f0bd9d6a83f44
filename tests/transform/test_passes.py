"""The check that follows the passes."""

import pytest

from ethosc import ir
from ethosc.target import resolve
from ethosc.transform.legalize import run_passes


def summed(graph):
    """A sum over rows is not one operation of any chip."""
    return ir.Graph(graph.inputs, (ir.Sum((1,), 0, ir.Requant.unit(ir.INT8))(*graph.outputs),))


def clamped(graph):
    return ir.Graph(graph.inputs, (ir.Clamp(0, 9)(*graph.outputs),))


def test_an_illegal_result_names_the_pass_that_made_it():
    x = ir.Input((1, 4, 4, 16), ir.INT8)()
    graph, limits = ir.Graph((x,), (x,)), resolve().limits
    assert run_passes(graph, {"first": clamped}, limits).outputs[0].match(ir.Clamp)
    with pytest.raises(ir.InvalidGraph, match=r"from the pass 'second' on: .* Sum"):
        run_passes(graph, {"first": clamped, "second": summed, "third": clamped}, limits)
