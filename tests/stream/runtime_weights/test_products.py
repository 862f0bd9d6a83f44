"""Patched command streams compute what the TOSA says, and Vela's decoder reads their weights."""

import atexit
import functools
import random
from dataclasses import replace

import numpy as np
import pytest
from ethosu import mlw_codec
from random_graphs import graph_of

from ethosc import ir, sim
from ethosc.backend.products import vela_for
from ethosc.backend.vela import Vela
from ethosc.errors import SimulationError
from ethosc.formats.payload import CONSTANTS
from ethosc.ir import INT8, INT16, Requant
from ethosc.sim import weight_codec
from ethosc.sim.kernels import KernelCache
from ethosc.sim.memory import Memory
from ethosc.sim.operation import Machine
from ethosc.sim.ordering import require_no_race
from ethosc.sim.stream import open_stream
from ethosc.sim.u55.convolution import U55Convolution
from ethosc.stream.runtime_weights.weight_stream import LARGEST, taps_for
from ethosc.target import resolve
from ethosc.transform.legalize import legalize

SYSTEMS = [
    ("ethos-u55-128", None),
    ("ethos-u55-32", None),
    ("ethos-u65-512", None),
    ("ethos-u55-64", "Sram_Only"),
    ("ethos-u55-256", None),
    ("ethos-u65-256", "Shared_Sram"),
]


@functools.cache
def patching(chip, mode=None):
    vela = vela_for(replace(resolve(chip, None, mode), runtime_weights=True))
    atexit.register(vela.__exit__)
    return vela


def product(heads, rows, depth, columns, zero_points=(3, -5), dtype=INT8, before=lambda x: x):
    a, b = (before(ir.Input((heads, n, depth), INT8)()) for n in (rows, columns))
    out = Requant.of((0.01 if dtype is INT8 else 1.7) / (depth * 1.01), 7 * (dtype is INT8), dtype)
    return ir.MatMul(zero_points, 0, out)(a, b)


def checked(vela, *outputs):
    """The compiled graph, which is exact on noise that includes the extreme levels."""
    graph = legalize(graph_of(list(outputs)), vela.target.limits).graph
    compiled, chance = vela.compile(graph), np.random.default_rng(0)
    feed = [chance.integers(-140, 140, x.shape).clip(-128, 127).astype("i1") for x in graph.inputs]
    actual = sim.Simulator(compiled.payload).run(feed)
    for witness in vela.run_reference(compiled, feed), graph.evaluate(feed):
        for ours, theirs in zip(actual, witness, strict=True):
            np.testing.assert_array_equal(np.ravel(ours), np.ravel(theirs))
    return compiled, feed


def convolutions(payload):
    """Those whose weights the NPU wrote."""
    return [
        x
        for x in sim.Simulator(payload).operations
        if isinstance(x.work, U55Convolution) and x.work.weight_streams[0].region != CONSTANTS
    ]


def written_streams(payload, feed):
    """Each weight stream, as it is in memory when its convolution starts."""
    memory = Memory(
        payload.weights,
        {1: payload.scratch_size, 2: 1 << 20, 0x100: open_stream(payload.commands)[0].shram_size},
    )
    for slot, array in zip(payload.inputs, feed, strict=True):
        memory.write_bytes(sim.memory.ByteRange(1, slot.offset, slot.nbytes), array.tobytes())
    machine, wanted = Machine(memory, KernelCache()), {x.index for x in convolutions(payload)}
    for operation in sim.Simulator(payload).operations:
        if operation.index in wanted:
            yield from map(memory.read_bytes, operation.work.weight_streams)
        operation.work.execute(machine)


@pytest.mark.parametrize("seed", range(24))
def test_random_products(seed):
    r, vela = random.Random(seed), patching(*SYSTEMS[seed % len(SYSTEMS)])
    rows, depth, columns = (
        r.randint(40, 90),
        r.choice([16, 32, 64, r.randint(9, 80)]),
        r.randint(24, 140),
    )
    zero_points = [r.choice([-128, 0, 127, r.randint(-128, 127)]) for _ in range(2)]
    node = product(
        r.randint(1, 5), rows, depth, columns, tuple(zero_points), r.choice([INT8, INT16])
    )
    compiled, feed = checked(vela, ir.Clamp(-90, 100)(node) if r.random() < 0.3 else node)
    streams = list(written_streams(compiled.payload, feed))
    assert streams
    for stream in streams:
        theirs = mlw_codec.decode(bytearray(stream))
        assert weight_codec.decode(stream, len(theirs)).tolist() == list(theirs)


def test_the_taps_add_up_to_every_weight():
    levels = np.arange(-128, 128)
    for zero_point in range(-128, 128):
        taps = taps_for(zero_point)
        terms = np.array([np.clip(levels - x.zero_point, x.low, x.high) for x in taps])
        assert (terms.sum(0) == levels - zero_point).all() and abs(terms).max() <= LARGEST
        assert all(-128 <= tap.zero_point <= 127 for tap in taps)


def test_it_is_faster_in_the_same_sram():
    vela = patching("ethos-u55-128")
    patched, _ = checked(vela, product(2, 64, 64, 64))
    plain = Vela.compile(vela, patched.graph)
    assert patched.cycles < plain.cycles / 4 and patched.corrected_cycles < plain.cycles / 4
    assert (patched.sram, patched.tosa) == (plain.sram, plain.tosa)


def test_weights_beyond_one_slice_take_several_streams():
    compiled, _ = checked(patching("ethos-u55-128"), product(1, 48, 700, 40))
    assert len(convolutions(compiled.payload)) > 1


@pytest.mark.parametrize("shape", [(1, 1, 64, 40), (2, 3, 2, 3), (1, 9, 2100, 9)])
def test_a_product_with_no_room_or_no_gain_is_left_alone(shape):
    vela = patching("ethos-u55-128")
    compiled, _ = checked(vela, product(*shape))
    assert compiled.payload == Vela.compile(vela, compiled.graph).payload


@pytest.mark.parametrize("system", SYSTEMS[:3])
@pytest.mark.parametrize("rows", [2, 60], ids=["left_alone", "patched"])
def test_a_table_from_before_a_product_is_there_after_it(system, rows):
    table = ir.Table(np.random.default_rng(1).permutation(256).astype(np.int8))
    compiled, _ = checked(patching(*system), table(product(2, rows, 24, 30, before=table)))
    assert bool(convolutions(compiled.payload)) == (rows == 60)


def test_the_check_catches_weights_that_are_read_too_soon():
    payload = checked(patching("ethos-u55-128"), product(1, 64, 32, 16))[0].payload
    operations, (last,) = sim.Simulator(payload).operations, convolutions(payload)
    operations[last.index] = replace(last, waits=last.waits._replace(operations=None))
    with pytest.raises(SimulationError, match=r"it reads scratch.* writes, with no wait"):
        require_no_race(operations, open_stream(payload.commands)[0])
