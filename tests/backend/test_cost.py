"""The corrected cost, on programs whose extra time can be counted by hand."""

import numpy as np
import pytest
from witness import U55, U65, U85, vela_for

from ethosc import ir, sim
from ethosc.backend import cost
from ethosc.target import resolve


def compiled(shape, function, target=U55):
    x = ir.Input(shape, ir.INT8)()
    return vela_for(target).compile(ir.Graph((x,), (function(x),)), profile=True)


def test_moving_the_channels_writes_every_element_alone():
    moved = compiled((1, 1, 64, 48), ir.Transpose((0, 1, 3, 2)))
    assert moved.cycles < 64 * 48
    assert moved.corrected_cycles == pytest.approx(4.5 * 64 * 48, rel=0.1)


def test_moving_whole_pixels_is_a_write_for_each():
    moved = compiled((1, 32, 24, 4), ir.Transpose((0, 2, 1, 3)))
    assert moved.corrected_cycles == 4.5 * 32 * 24


@pytest.mark.parametrize("target", [U55, U65, U85])
def test_a_large_convolution_costs_what_vela_says(target):
    weights = np.random.default_rng(0).integers(-99, 99, (32, 32))
    conv = ir.Conv.pointwise(weights, 0, ir.Requant.of(0.001, 0, ir.INT8))
    result = compiled((1, 64, 64, 32), conv, target)
    assert result.corrected_cycles == pytest.approx(result.cycles, rel=0.02)


def test_no_kernel_is_free():
    def copies(x):
        for _ in range(20):
            x = ir.Copy()(x)
        return x

    result = compiled((1, 2, 2, 8), copies)
    assert len(sim.listing(result.payload)) == 20
    assert result.corrected_cycles >= 2000 > result.cycles
    assert sum(step.corrected_cycles for step in result.profile.steps) == result.corrected_cycles


def test_commands_come_at_the_rate_of_the_constants_memory():
    assert cost.fetch_rate(resolve(U55)) == 1
    assert cost.fetch_rate(resolve(U55, memory_mode="Sram_Only")) == 8
