"""Rescheduled streams compute the same bytes, sooner or in less SRAM."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz_graphs import assert_same
from fuzz_streams import TARGETS, check, convolution, draw_network
from random_graphs import graph_of
from witness import U55, U85, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.stream import Figures, Rescheduler, require_no_hazard, time_stream
from ethosc.stream.blocks import layout_of
from ethosc.stream.geometry import block_of, geometry_of
from ethosc.stream.operations import read
from ethosc.stream.system import system_of
from ethosc.tune import Goal, Tuner

UNBUFFERED = Schedule(disabled=("buffering",))


def fastest(figures):
    return figures.mean_cycles


def smallest(figures):
    return figures.sram, figures.mean_cycles


def rescheduled(graph, rank, schedule=UNBUFFERED, **options):
    """The new payload, which is checked, with its figures and those of Vela's usual stream."""
    vela = vela_for(U55)
    rescheduler = Rescheduler.of(vela.compile(graph, schedule).payload, vela.target, **options)
    new = rescheduler.finish(rescheduler.search(rank))
    payload, chance = new.change.payload, np.random.default_rng(0)
    feed = [chance.integers(-128, 128, x.shape).astype(x.dtype.numpy) for x in graph.inputs]
    assert_same(sim.Simulator(payload).run(feed), graph.evaluate(feed))
    require_no_hazard(payload, strict=True)
    return payload, Figures.of(payload, vela.target), vela.compile(graph).figures


def heavy_tail():
    """Five layers that hardly use the flash, and then three that only wait for it."""
    x = ir.Input((1, 24, 24, 16), ir.INT8)()
    for seed in range(5):
        x = convolution(x, 16, 3, seed=seed)
    x = ir.MaxPool(ir.Span(6, 3), ir.Span(6, 3))(x)
    x = ir.reshape(x, 1, 1, 1, -1)
    for seed, outputs in enumerate((32, 256, 64)):
        x = convolution(x, outputs, seed=seed)
    return graph_of([x])


@pytest.mark.parametrize("seed", range(48))
def test_random_graphs_keep_their_outputs_and_have_no_hazard(seed):
    assert check(seed)["right"]


def test_weights_arrive_while_much_earlier_layers_run():
    payload, ours, velas = rescheduled(heavy_tail(), fastest)
    assert ours.cycles < velas.cycles - 20_000
    waiting = sum(x.waiting_cycles for x in time_stream(payload, vela_for(U55).target).shares)
    assert waiting < 0.15 * len(payload.weights)


def test_a_layer_whose_weights_do_not_fit_is_cut_into_slices():
    graph = graph_of([convolution(ir.Input((1, 12, 12, 128), ir.INT8)(), 256, 3)])
    tensors = 12 * 12 * (128 + 256)

    payload, ours, _ = rescheduled(graph, fastest, most_sram=tensors + 64_000)
    kernels = [x for x in read(payload.commands) if not x.is_transfer]
    assert len(kernels) > 4 and sum(x.registers["OFM_DEPTH_M1"] + 1 for x in kernels) == 256
    # Its 290 KB of weights are read from flash once, and while the MACs work.
    assert ours.sram <= tensors + 64_000 and ours.cycles < 1.3 * 12 * 12 * 128 * 256 * 9 / 128


def test_a_result_overlaps_its_input():
    x = ir.Input((1, 64, 32, 16), ir.INT8)()
    graph = graph_of([convolution(convolution(x, 16, 3), 16, 3, depthwise=True)])
    _, ours, velas = rescheduled(graph, smallest)
    assert velas.sram >= 2 * x.size and ours.sram < 1.15 * x.size


def test_weights_that_every_step_reads_stay_in_sram():
    x = ir.Input((1, 1, 1, 64), ir.INT8)()
    steps = [convolution(x, 64, seed=seed).op for seed in range(3)]
    for step in 8 * steps:
        x = step(x)
    payload, ours, velas = rescheduled(graph_of([x]), fastest)
    assert ours.cycles < velas.cycles / 3 and len(payload.weights) < 4 * 64 * 64


def test_inputs_and_outputs_keep_their_alignment():
    x = ir.Input((1, 23, 7, 24), ir.INT8)()
    graph = graph_of([convolution(convolution(x, 24, 3), 24, 3)])
    schedule = replace(UNBUFFERED, alignment=256)
    payload, *_ = rescheduled(graph, smallest, schedule, port_alignment=256)
    assert not any(slot.offset % 256 for slot in (*payload.inputs, *payload.outputs))


def test_velas_stream_stays_if_little_can_be_gained():
    graph = graph_of([convolution(ir.Input((1, 1, 1, 512), ir.INT8)(), 256)])
    for vela in vela_for(U55), vela_for(U85):
        shipped = Tuner(vela, Goal(), Schedule()).tune(graph).compiled
        assert shipped.payload == vela.compile(shipped.graph, shipped.schedule).payload


@pytest.mark.parametrize("seed", range(1, 4 * len(TARGETS), 2))
def test_the_layout_of_the_internal_ram_is_velas(seed):
    graph, _, vela, schedule = draw_network(seed)
    for kernel in read(vela.compile(graph, schedule).payload.commands):
        if not kernel.is_transfer and (geometry := geometry_of(kernel)).has_weights:
            layout = layout_of(geometry, block_of(kernel.registers), system_of(vela.target))
            assert layout[:2] == (kernel.registers["IFM_IB_END"], kernel.registers["AB_START"])


def test_the_tuner_reschedules_unless_it_is_told_not_to():
    vela, graph = vela_for(U55), heavy_tail()
    new, plain = (
        Tuner(vela, Goal(sram_budget=100_000), Schedule.parse(x)).tune(graph).compiled
        for x in ([], ["--no-reschedule"])
    )
    assert plain.payload == vela.compile(plain.graph, plain.schedule).payload
    assert new.cycles < 0.8 * plain.cycles
    assert new.figures == Figures.of(new.payload, vela.target)
    assert sum(step.cycles for step in new.profile.steps) == new.cycles
    assert 0.5 * new.sram < max(step.sram for step in new.profile.steps) <= new.sram


def test_a_budget_is_spent_on_speed_and_an_arena_size_is_kept():
    vela, graph = vela_for(U55), heavy_tail()
    usual, roomy = (
        Tuner(vela, Goal(sram_budget=x), Schedule()).tune(graph).compiled for x in (None, 200_000)
    )
    assert roomy.cycles < usual.cycles and usual.sram < roomy.sram <= 200_000
    assert (
        Tuner(vela, Goal(sram_budget=200_000), Schedule(arena=30_000)).tune(graph).compiled.sram
        <= 30_000
    )


def test_a_stream_that_reads_what_an_earlier_run_left_is_not_rescheduled():
    vela = vela_for(U55)
    payload = vela.compile(heavy_tail()).payload
    assert Rescheduler.of(payload, vela.target)
    assert not Rescheduler.of(replace(payload, inputs=()), vela.target)
