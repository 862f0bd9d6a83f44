"""The U85's own resize, and when the general lowering takes its place."""

import pytest
import torch
import torch.nn.functional as F
from witness import U55, U85, check, check_each_op, samples_for

from ethosc import ir


def resize(**arguments):
    return lambda x: F.interpolate(x.permute(0, 3, 1, 2), **arguments).permute(0, 2, 3, 1)


def smooth(*shape):
    """Images that interpolation leaves their whole range."""
    return [(torch.sigmoid(9 * x.cumsum(1).cumsum(2)),) for (x,) in samples_for(shape)]


def upscalings(result):
    nodes = result.plan.regions[0].compiled.graph.nodes
    return [node.op for node in nodes if isinstance(node.op, ir.Upscale)]


@pytest.mark.parametrize("factors", [(2, 2), (8, 4), (2, 64)])
def test_bilinear_by_powers_of_two_is_one_operation(factors):
    samples = smooth(1, 5, 7, 19)
    result = check(
        resize(scale_factor=factors, mode="bilinear"), samples=samples, target=U85, db=48
    )
    assert upscalings(result) == [ir.Interpolate(*factors)]
    check_each_op(result, U85, samples[0])


@pytest.mark.parametrize("wide", [False, True])
def test_nearest_by_whole_factors_is_one_operation(wide):
    result = check(resize(scale_factor=(3, 2)), (1, 5, 7, 19), target=U85, wide=wide, db=38)
    assert upscalings(result) == [ir.Repeat(3, 2)]


def test_a_skip_connection_gives_its_range_before_the_tensor_grows():
    grow = resize(scale_factor=2, mode="bilinear")
    shapes = (1, 4, 6, 16), (1, 8, 12, 16)
    result = check(lambda x, y: torch.cat([grow(x.tanh()), y], 3), *shapes, target=U85, db=36)
    assert upscalings(result) == [ir.Interpolate(2, 2)]


OTHERS = {
    "another chip": ({"target": U55}, {}, smooth(1, 5, 7, 8)),
    "int16": ({"wide": True}, {}, smooth(1, 5, 7, 8)),
    "a batch": ({}, {}, smooth(2, 5, 7, 8)),
    "one row": ({}, {}, smooth(1, 1, 7, 8)),
    "aligned corners": ({}, {"align_corners": True}, smooth(1, 5, 7, 8)),
    "threefold": ({}, {"scale_factor": 3}, smooth(1, 5, 7, 8)),
    "bicubic": ({}, {"mode": "bicubic"}, smooth(1, 5, 7, 8)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_resizes_are_not_taken_for_it(name):
    options, arguments, samples = OTHERS[name]
    function = resize(**{"scale_factor": 2, "mode": "bilinear"} | arguments)
    result = check(function, samples=samples, db=35, **{"target": U85} | options)
    assert not any(isinstance(op, ir.Interpolate) for op in upscalings(result))
