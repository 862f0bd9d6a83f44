"""The timing model, on streams whose time can be counted by hand."""

from dataclasses import replace

import numpy as np
import pytest
from witness import U55, U65, U85, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.stream import time_stream
from ethosc.stream.operations import DMA_WAIT, KERNEL_WAIT, read, rewritten
from ethosc.target import resolve

UNBUFFERED = Schedule(disabled=("buffering",))


def compiled(shape, function, target=U55, schedule=None):
    x = ir.Input(shape, ir.INT8)()
    return vela_for(target).compile(ir.Graph((x,), (function(x),)), schedule, profile=True)


def pointwise(outputs, inputs, seed=0):
    weights = np.random.default_rng(seed).integers(-99, 99, (outputs, inputs))
    return ir.Conv.pointwise(weights, 0, ir.Requant.of(0.001, 0, ir.INT8))


def test_moving_the_channels_writes_every_element_alone():
    """Eight writes are under way at a time, and each holds its place for 32 + 4 cycles."""
    moved = compiled((1, 1, 64, 48), ir.Transpose((0, 1, 3, 2)))
    assert 4.5 * 64 * 48 < moved.cycles < 1.2 * 4.5 * 64 * 48


@pytest.mark.parametrize(("target", "macs"), [(U55, 128), ("ethos-u55-32", 32), (U85, 256)])
def test_a_large_convolution_fills_the_macs(target, macs):
    result = compiled((1, 64, 64, 128), pointwise(128, 128), target)
    assert 1 < result.cycles / (64 * 64 * 128 * 128 / macs) < 1.25


def test_a_fully_connected_layer_takes_a_cycle_for_each_byte_of_flash():
    result = compiled((1, 1, 1, 512), pointwise(256, 512))
    flash = len(result.payload.weights) + len(result.payload.commands)
    assert result.cycles == pytest.approx(flash, rel=0.01)
    (step,) = result.profile.steps
    assert step.waiting_cycles > 0.8 * step.cycles
    in_sram = time_stream(result.payload, resolve(U55, memory_mode="Sram_Only"))
    assert in_sram.cycles == pytest.approx(flash / 8, rel=0.1)
    assert not any(share.waiting_cycles for share in in_sram.shares)


def test_the_beats_are_the_bytes_that_move():
    result = compiled((1, 1, 1, 512), pointwise(32, 512), schedule=UNBUFFERED)
    beats, payload = time_stream(result.payload, resolve(U55)).beats, result.payload
    assert (beats.sram_read, beats.sram_written, beats.external_written) == (512 / 8, 32 / 8, 0)
    assert beats.external_read == pytest.approx(
        (len(payload.weights) + len(payload.commands)) / 8, abs=5
    )


def test_weights_that_were_copied_to_sram_are_read_from_flash_once():
    result = compiled((1, 64, 64, 16), pointwise(72, 16))
    (step,) = result.profile.steps
    assert step.constant_cycles == len(result.payload.weights)
    assert step.waiting_cycles < 0.02 * step.cycles


def test_a_transfer_is_hidden_behind_a_kernel_unless_the_stream_waits():
    def layers(x):
        return pointwise(128, 128, 1)(pointwise(128, 32)(x))

    payload, target = compiled((1, 16, 16, 32), layers).payload, resolve(U55)
    serial = [replace(x, waits=((DMA_WAIT, 0), (KERNEL_WAIT, 0))) for x in read(payload.commands)]
    hidden, waited = (time_stream(x, target) for x in (payload, rewritten(payload, serial).payload))
    assert waited.cycles - hidden.cycles > 128 * 128 * 0.9


@pytest.mark.parametrize("target", [U55, U65, U85])
def test_no_kernel_is_free_and_the_steps_add_up(target):
    def pools(x):
        for _ in range(20):
            x = ir.MaxPool(ir.Span(2), ir.Span())(x)
        return x

    result = compiled((1, 21, 2, 8), pools, target)
    assert len(sim.listing(result.payload)) == 20
    assert result.corrected_cycles >= max(2000, result.cycles)
    assert sum(step.cycles for step in result.profile.steps) == result.cycles
    assert sum(step.corrected_cycles for step in result.profile.steps) == result.corrected_cycles


@pytest.mark.parametrize("envelope", ["COP1", "COP2"])
def test_a_stream_is_written_back_as_it_was_read(envelope):
    def layers(x):
        return pointwise(24, 128, 1)(pointwise(128, 32)(x))

    payload = compiled((1, 16, 16, 32), layers, schedule=Schedule(cop_format=envelope)).payload
    operations = read(payload.commands)
    shorter = rewritten(payload, operations[:-1]).payload
    assert sim.listing(shorter) == sim.listing(payload)[:-1]
    again = rewritten(shorter, operations).payload
    assert read(again.commands) == operations and len(again.commands) == len(payload.commands)
