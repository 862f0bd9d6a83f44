"""Races between DMA and other operations, made by taking waits out of Vela's streams."""

from dataclasses import replace

import numpy as np
import pytest
from tosa_graphs import U55_32, U55_128, U65_512, U85_128, U85_2048, Graph, payload_of, vela

from ethosc.errors import SimulationError
from ethosc.sim import Simulator
from ethosc.sim.registers import Opcode
from ethosc.sim.stream import open_stream

HEADER_WORDS = 8


def waits(payload, opcode):
    """The place of each such command among the stream's words."""
    commands = open_stream(payload.commands)[1]
    return [HEADER_WORDS + offset // 4 for offset, code, _ in commands if code == opcode]


def with_word(payload, place, word):
    words = np.frombuffer(payload.commands, "<u4").copy()
    words[place] = word
    return replace(payload, commands=words.tobytes())


def tables(system):
    """Each int16 table fills the table RAM, so loading it must wait for the one before."""
    g = Graph()
    x = g.input((1, 4, 4, 16), "int16")
    outputs = [g.table(x, g.integers(513, "int16", -16000, 16000)) for _ in range(3)]
    return payload_of(vela(g.finish(*outputs), system)), g.sample()


@pytest.mark.parametrize("system", [U55_32, U55_128, U65_512, U85_128], ids=str)
@pytest.mark.parametrize(
    ("opcode", "message"),
    [
        (Opcode.DMA_WAIT, r"it reads shram\+0x\w+, which operation \d+ at \w+ writes"),
        (Opcode.KERNEL_WAIT, r"it writes shram\+0x\w+, which operation \d+ at \w+ (reads|writes)"),
    ],
    ids=["dma", "kernel"],
)
def test_every_removed_wait_is_reported(system, opcode, message):
    payload, inputs = tables(system)
    Simulator(payload).run(inputs)
    places = waits(payload, opcode)
    assert len(places) >= 2
    for place in places:
        # The performance counters' mask stands in for a command that does nothing.
        with pytest.raises(SimulationError, match=f"{message}, with no wait between them"):
            Simulator(with_word(payload, place, Opcode.PMU_MASK)).run(inputs)


@pytest.mark.parametrize("system", [U55_128, U65_512, U85_2048], ids=str)
def test_a_wait_for_weights_that_leaves_too_many_transfers_running(system):
    g = Graph()
    y = g.layer(g.layer(g.input((1, 24, 24, 16)), 32, (3, 3)), 32, (3, 3))
    payload, inputs = payload_of(vela(g.finish(y), system)), g.sample()
    Simulator(payload).run(inputs)
    lax = with_word(payload, waits(payload, Opcode.DMA_WAIT)[0], Opcode.DMA_WAIT | 3 << 16)
    with pytest.raises(SimulationError, match=r"no wait between them\n  conv .*\n  dma"):
        Simulator(lax).run(inputs)
