"""The check that ends every compile stops a U85 program that Vela got wrong."""

from dataclasses import replace

import numpy as np
import pytest
from witness import U85, built, samples_for, vela_for

from ethosc.pipeline.regions import prepared
from ethosc.pipeline.verify import Mismatch, check
from ethosc.sim.registers import Opcode
from ethosc.sim.stream import open_stream
from ethosc.transform.legalize import legalize
from ethosc.transform.vela.workarounds import WORKAROUNDS
from ethosc.tune.forms import FormRanking

HEADER_WORDS = 8
MODELS = {
    "keep_long_multiplier": (lambda x: x.mean(1), [(1, 1000, 96)], False),
    "widen_as_product": (lambda x: x.softmax(-1), [(1, 10)], False),
    "break_chain": (lambda a, b: (a.sigmoid() * b).tanh(), [(1, 32)] * 2, True),
}


def region_and_sample(name):
    function, shapes, wide = MODELS[name]
    result = built(function, samples_for(*shapes), U85, wide)
    return result.plan.regions[0], result.artifact.program.regions[0].test_inputs


def shipping(region, compiled):
    return replace(region, trial=replace(region.trial, compiled=compiled))


@pytest.mark.parametrize("name", MODELS)
def test_it_catches_the_fault_that_a_workaround_avoids(name):
    (region, sample), vela = region_and_sample(name), vela_for(U85)
    graph, fastest = prepared(region.region.graph), FormRanking(vela, 100).choose

    def compiled_with(workarounds):
        legal = legalize(graph, vela.target.limits, fastest, workarounds)
        return shipping(region, vela.compile(legal.graph, profile=True))

    check(compiled_with(WORKAROUNDS), sample)
    with pytest.raises(Mismatch, match="gives a wrong result"):
        check(compiled_with([each for each in WORKAROUNDS if each.name != name]), sample)


def test_it_catches_a_removed_wait():
    region, sample = region_and_sample("break_chain")
    payload = region.compiled.payload
    offset = next(at for at, code, _ in open_stream(payload.commands)[1] if code == Opcode.DMA_WAIT)
    words = np.frombuffer(payload.commands, "<u4").copy()
    words[HEADER_WORDS + offset // 4] = Opcode.PMU_MASK
    hasty = replace(region.compiled, payload=replace(payload, commands=words.tobytes()))
    with pytest.raises(Mismatch, match="no wait between them"):
        check(shipping(region, hasty), sample)
