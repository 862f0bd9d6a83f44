"""The check of hazards, on Vela's streams with one register or one wait changed."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz_streams import convolution
from random_graphs import graph_of
from witness import U55, U65, U85, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.sim.registers import Opcode
from ethosc.sim.stream import open_stream
from ethosc.stream import made_safe
from ethosc.stream.hazards import Cause, HazardError, find_hazards
from ethosc.stream.operations import REGISTER_NAMES, encode, read, repacked
from ethosc.target import resolve
from ethosc.tune import Goal, Tuner

SMALL = "ethos-u55-32"
FAMILIES = [SMALL, U55, U65, U85]


def payload_of(target, *outputs, schedule=None):
    return vela_for(target).compile(graph_of(list(outputs)), schedule).payload


def chain(target, shape=(1, 4, 4, 16)):
    """The first job of the second kernel reads what the last job of the first one writes."""
    x = ir.Input(shape, ir.INT8)()
    return payload_of(target, convolution(convolution(x, 16, 3), 16, 3))


def mutated(payload, kernel, **changes):
    """One kernel sees other values in some registers. The kernels after it see their own."""
    hardware, commands = open_stream(payload.commands)
    codes = {name: code for code, name in REGISTER_NAMES[hardware.family].items()}
    operation, words = [x for x in read(payload.commands) if not x.is_transfer][kernel], []
    for offset, code, value in commands:
        is_here = offset == operation.offset
        words += encode((codes[name], new) for name, new in changes.items() if is_here)
        words += encode([(code, value)])
        words += encode((codes[name], operation.registers[name]) for name in changes if is_here)
    return replace(payload, commands=repacked(payload.commands, words))


def causes(payload, strict=False):
    return {hazard.cause for hazard in find_hazards(payload, strict=strict)}


def run(payload):
    chance = np.random.default_rng(0)
    feed = [chance.integers(-128, 128, slot.shape, np.int8) for slot in payload.inputs]
    return [x.tobytes() for x in sim.Simulator(payload).run(feed)]


@pytest.mark.parametrize("target", FAMILIES)
def test_a_raised_blockdep_is_found_and_mended_though_the_simulator_misses_it(target):
    payload = chain(target)
    raised = mutated(payload, 1, BLOCKDEP=3)
    assert not causes(payload) and causes(raised) == {Cause.BLOCKDEP}
    mended = made_safe(raised, resolve(target)).payload
    assert not causes(mended) and run(payload) == run(raised) == run(mended)


@pytest.mark.parametrize("target", [U55, U65, U85])
def test_a_blockdep_is_safe_where_the_first_jobs_read_early_results(target):
    x = ir.Input((1, 96, 96, 16), ir.INT8)()
    payload = payload_of(target, convolution(convolution(x, 16), 16))
    assert not causes(mutated(payload, 1, BLOCKDEP=3))


@pytest.mark.parametrize("target", [U55, U65])
def test_the_tuner_mends_a_product_of_two_halves_of_one_result(target):
    wide = convolution(ir.Input((1, 1, 1, 32), ir.INT8)(), 256)
    first, second = (ir.narrow(wide, 3, start, 128) for start in (0, 128))
    graph = graph_of([ir.Mul((0, 0), ir.Requant.of(0.02, 0, ir.INT8))(second, first)])
    tuner = Tuner(vela_for(target), Goal(tunes=False), Schedule())
    velas, shipped = tuner.untuned(graph).compiled.payload, tuner.tune(graph).compiled.payload
    assert causes(velas) == {Cause.BLOCKDEP}
    assert not causes(shipped) and run(shipped) == run(velas)


@pytest.mark.parametrize("target", FAMILIES)
def test_missing_waits_are_put_back(target):
    x = ir.Input((1, 24, 24, 16), ir.INT8)()
    table = ir.Table(np.random.default_rng(0).permutation(256).astype(np.int8))
    payload = payload_of(target, table(convolution(convolution(x, 32, 3), 32, 3)))
    commands = (each[1:] for each in open_stream(payload.commands)[1])
    words = encode(x for x in commands if x[0] not in (Opcode.DMA_WAIT, Opcode.KERNEL_WAIT))
    hasty = replace(payload, commands=repacked(payload.commands, words))
    assert Cause.WAIT in causes(hasty)
    assert run(made_safe(hasty, resolve(target)).payload) == run(payload)


@pytest.mark.parametrize("target", [SMALL, U55, U65])
@pytest.mark.parametrize(
    "change",
    [
        lambda r: {"IFM_IB_END": 3},
        lambda r: {"IFM_IB_END": r["AB_START"] + 1},
        lambda r: {"AB_START": 2 * r["AB_START"] + 8},
        lambda r: {"OFM_BLK_HEIGHT_M1": 31, "OFM_BLK_WIDTH_M1": 31},
        lambda r: {"OFM_BLK_WIDTH_M1": 64},
    ],
    ids=["no_input", "crossed", "no_accumulators", "large_block", "illegal_block"],
)
def test_a_bad_layout_of_the_internal_ram_is_refused(target, change):
    payload = chain(target, (1, 32, 32, 16))
    first = next(x for x in read(payload.commands) if not x.is_transfer)
    broken = mutated(payload, 0, **change(first.registers))
    assert not causes(payload) and Cause.INTERNAL_RAM in causes(broken)
    with pytest.raises(HazardError, match="does not fit the internal RAM"):
        made_safe(broken, resolve(target))


def test_a_u85_block_must_fit_its_buffers():
    payload = chain(U85, (1, 64, 64, 16))
    broken = mutated(payload, 0, OFM_BLK_HEIGHT_M1=63, OFM_BLK_WIDTH_M1=63)
    assert not causes(payload) and Cause.INTERNAL_RAM in causes(broken)


def test_the_second_operand_needs_room_of_its_own():
    a, b = (ir.Input((1, 16, 16, 16), ir.INT8)() for _ in range(2))
    payload = payload_of(U55, ir.Maximum()(a, b))
    assert not causes(payload)
    assert causes(mutated(payload, 0, IFM2_IB_START=21)) == {Cause.INTERNAL_RAM}


@pytest.mark.parametrize("target", [SMALL, U55])
def test_an_operand_of_one_element_gets_the_banks_that_vela_leaves_out(target):
    a, b = ir.Input((1, 64, 64, 48), ir.INT8)(), ir.Input((1, 1, 1, 1), ir.INT8)()
    payload = payload_of(target, convolution(ir.Maximum()(a, b), 16))
    mended = made_safe(payload, resolve(target)).payload
    assert causes(payload) == {Cause.INTERNAL_RAM} and not causes(mended)
    assert run(mended) == run(payload)


def test_a_small_chip_must_finish_with_a_table_before_it_lends_those_banks():
    x = ir.Input((1, 32, 32, 16), ir.INT8)()
    table = ir.Table(np.random.default_rng(0).permutation(256).astype(np.int8))
    payload = payload_of(SMALL, convolution(table(convolution(x, 16)), 16))
    assert not causes(payload) and causes(mutated(payload, 1, BLOCKDEP=1)) == {Cause.BLOCKDEP}
    (hazard, *_) = find_hazards(mutated(payload, 0, AB_START=15))
    assert hazard.cause is Cause.INTERNAL_RAM


@pytest.mark.parametrize("target", [U55, U85])
def test_a_window_may_not_overwrite_its_own_input(target):
    payload = chain(target)
    last = read(payload.commands)[-1].registers
    assert Cause.OVERLAP in causes(mutated(payload, 1, OFM_BASE0=last["IFM_BASE0"]))


def test_only_the_strict_check_refuses_to_overwrite_what_the_last_kernel_reads():
    x = ir.Input((1, 96, 96, 16), ir.INT8)()
    schedule = Schedule(disabled=("buffering",))
    payload = payload_of(U55, convolution(convolution(x, 16), 16), schedule=schedule)
    first = read(payload.commands)[0].registers
    reusing = mutated(payload, 1, OFM_BASE0=first["IFM_BASE0"], BLOCKDEP=1)
    assert not causes(reusing) and causes(reusing, strict=True) == {Cause.BLOCKDEP}
