"""Vela's process, its flags, and the envelopes and regions that those ask for."""

import numpy as np
import pytest
from fuzz_graphs import assert_same
from random_graphs import draw_graph
from witness import U55, U65, U85, vela_for

from ethosc import ir, sim
from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela, VelaUnavailable
from ethosc.errors import InputError, VelaError
from ethosc.formats import blob
from ethosc.runtime.delegate import invoke
from ethosc.target import resolve
from ethosc.transform.layout import lay_out
from ethosc.transform.legalize import legalize

COP2, SEPARATE = "--cop-format=COP2", "--separate-io-regions"


def clamp():
    x = ir.Input((1, 1, 4, 4), ir.INT8)()
    return ir.Graph((x,), (ir.Clamp(0, 5)(x),))


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("raise ImportError('libregor.so is missing')", "libregor.so is missing"),
        ("import os; os.write(2, b'illegal instruction'); os.abort()", "illegal instruction"),
    ],
)
def test_a_broken_installation_shows_its_stderr(tmp_path, monkeypatch, source, shown):
    (tmp_path / "ethosu").mkdir()
    (tmp_path / "ethosu/__init__.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Vela(resolve()) as vela, pytest.raises(VelaUnavailable, match=shown) as caught:
        vela.compile(clamp())
    assert not isinstance(caught.value, VelaError)


def test_a_python_that_cannot_start_shows_its_stderr(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    with Vela(resolve()) as vela, pytest.raises(VelaUnavailable, match="Fatal Python error"):
        vela.compile(clamp())


def test_a_rejected_graph_is_a_vela_error():
    with pytest.raises(VelaError, match="Vela"):
        vela_for(U55).compile(clamp(), data=b"not TOSA")


def test_flags_come_back_as_they_were_given():
    schedule = Schedule.parse([f"{SEPARATE} {COP2}", "--config=a.ini", "--config b.ini"])
    assert schedule.flags == (COP2, SEPARATE)
    assert Schedule.parse(schedule.flags) == schedule


def test_separate_regions_need_cop2():
    with pytest.raises(InputError, match="needs --cop-format=COP2"):
        Schedule.parse([SEPARATE])


@pytest.mark.parametrize("flags", [[COP2], [COP2, SEPARATE]], ids=["cop2", "separate"])
@pytest.mark.parametrize("target", [U55, U65, U85])
def test_cop2_streams_run_from_their_blob(target, flags):
    vela = vela_for(target)
    for seed in range(15):
        graph, feed = draw_graph(seed, vela.target.limits)
        legal = legalize(lay_out(graph), vela.target.limits)
        payload = blob.unpack(blob.pack(vela.compile(legal.graph, Schedule.parse(flags)).payload))
        assert (payload.commands[:4], sim.chip_name(payload)) == (b"COP2", target)
        regions = [{slot.region for slot in slots} for slots in (payload.inputs, payload.outputs)]
        assert regions[1] == {4 if SEPARATE in flags else 1}
        assert regions[0] <= {3 if SEPARATE in flags else 1}
        results = [np.empty(x.shape, x.dtype.numpy) for x in graph.outputs]
        invoke(sim.Simulator(payload), [*(feed[i] for i in legal.kept), *results])
        assert_same(results, graph.evaluate(feed))
