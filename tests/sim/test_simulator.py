"""The simulator's interface, and what it says about streams that are wrong."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ethosu.vela.ethos_u55_regs.ethos_u55_regs import cmd0, cmd1
from tosa_graphs import SYSTEMS, U65_512, U85_128, Graph, payload_of, reference, vela

from ethosc import sim
from ethosc.errors import InputError, SimulationError
from ethosc.sim import Simulator
from ethosc.sim.scaling import Rounding, scale
from ethosc.sim.u55 import REGISTER_NAMES

HEADER_BYTES = 32


@pytest.fixture(scope="module")
def network():
    g = Graph()
    x = g.layer(g.input((1, 8, 8, 4)), 16, (3, 3), pad=(1, 1, 1, 1))
    tosa = g.finish(g.transpose(g.pool("MAX_POOL2D", x, (2, 2), (2, 2)), (0, 1, 3, 2)))
    return tosa, g.sample()


@pytest.fixture(scope="module")
def payload(network):
    return payload_of(vela(network[0]))


def with_command(payload, operation, command, parameter):
    """The payload with one more command just before an operation."""
    words = np.frombuffer(payload.commands, "<u4").copy()
    words[HEADER_BYTES // 4 - 1] += 1 << 16
    words = np.insert(words, (HEADER_BYTES + operation.offset) // 4, command | parameter << 16)
    return replace(payload, commands=words.tobytes())


def first(payload, word):
    return next(op for op in Simulator(payload).operations if word in str(op))


def test_register_codes_are_those_of_vela():
    theirs = {c.value: c.name for c in cmd0} | {c.value | 0x4000: c.name for c in cmd1}
    setters = {code: name[8:] for code, name in theirs.items() if name.startswith("NPU_SET_")}
    assert setters == REGISTER_NAMES


def test_needs_neither_torch_nor_the_ir():
    code = "import sys, ethosc.sim, ethosc.runtime; print({'torch', 'ethosc.ir'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_names_each_chip(network):
    for system in SYSTEMS:
        payload = payload_of(vela(network[0], system))
        assert sim.chip_name(payload) == f"ethos-{system.product.lower()}-{system.macs}"


def test_refuses_an_unknown_chip(payload):
    unknown = replace(payload, commands=payload.commands[:11] + b"\x70" + payload.commands[12:])
    with pytest.raises(SimulationError, match="does not model ethos-unknown-128"):
        Simulator(unknown)


def test_runs_are_independent(network, payload):
    tosa, (x,) = network
    simulator = Simulator(payload)
    results = [simulator.run([each])[0] for each in (x, ~x)]
    for each, got in zip((x, ~x), results, strict=True):
        np.testing.assert_array_equal(got.ravel(), reference(tosa, [each])[0].ravel())


def test_finds_the_fast_scratch_size_when_it_is_not_recorded(network):
    recorded = payload_of(vela(network[0], U65_512))
    simulator = Simulator(replace(recorded, fast_scratch_size=None))
    assert 0 < simulator.fast_scratch_size <= recorded.fast_scratch_size
    np.testing.assert_array_equal(
        simulator.run(network[1])[0].ravel(), reference(*network)[0].ravel()
    )


def test_observer_sees_what_each_operation_wrote(network, payload):
    seen = []
    Simulator(payload).run(network[1], observe=lambda *each: seen.append(each))
    pooled = next(array for operation, array in seen if "max_pool 2x2" in str(operation))
    np.testing.assert_array_equal(pooled.transpose(0, 2, 1), reference(*network)[0][0])


def test_offsets_match_the_debug_database(network):
    result = vela(network[0])
    queue = result.opt_database.tables["queue"]
    rows = [int(row[queue.header.index("offset")]) for row in queue.data]
    operations = Simulator(payload_of(result)).operations
    offsets = [op.offset for op in operations if "dma" not in str(op)]
    # The convolution and the pooling are one operation each; the transpose is one for each row.
    assert len(offsets) > len(rows)
    assert rows == [*offsets[: len(rows) - 1], offsets[-1]]


def test_listing(payload):
    (line,) = [line for line in sim.listing(payload) if " conv " in line]
    assert "conv 3x3 pad=1,1,1,1" in line
    assert "int8[8,8,4] scratch+" in line


def test_a_changed_weight_never_passes_unnoticed(network, payload):
    (expected,) = reference(*network)
    outcomes = set()
    for position in range(300, 700, 40):
        weights = bytearray(payload.weights)
        weights[position] ^= 0x10
        try:
            (got,) = Simulator(replace(payload, weights=bytes(weights))).run(network[1])
            outcomes.add("same" if np.array_equal(got.ravel(), expected.ravel()) else "differs")
        except SimulationError:
            outcomes.add("refused")
    assert "differs" in outcomes
    assert "same" not in outcomes


def test_a_damaged_weight_stream_does_not_end_the_process(network, payload):
    # A slice header that promises 1,024 weights, and then runs out of bits.
    damaged = payload.weights[:160] + b"\xfe\x1f\x80".ljust(len(payload.weights) - 160, b"\xff")
    index = first(payload, "conv").index
    with pytest.raises(SimulationError, match=f"operation {index} .*weight stream is damaged"):
        Simulator(replace(payload, weights=damaged)).run(network[1])


def test_a_read_of_unwritten_memory(network, payload):
    elsewhere = replace(payload.inputs[0], offset=payload.scratch_size)
    moved = replace(payload, inputs=(elsewhere,), scratch_size=2 * payload.scratch_size)
    index = first(payload, "conv").index
    with pytest.raises(SimulationError, match=f"operation {index} .*holds no written value"):
        Simulator(moved).run(network[1])


@pytest.mark.parametrize(
    ("command", "parameter", "message"),
    [
        (cmd0.NPU_SET_OFM_REGION.value, 0, "read-only"),
        (cmd0.NPU_SET_IFM_REGION.value, 5, "outside that region's 0 bytes"),
        (cmd0.NPU_SET_OFM_HEIGHT_M1.value, 4000, "outside that region"),
        (cmd0.NPU_SET_ACTIVATION.value, 3, "tanh is not modelled"),
        (cmd0.NPU_SET_ACTIVATION.value, 16, "reads shram"),
        (cmd0.NPU_SET_IFM_PRECISION.value, 13, "not modelled"),
        (cmd0.NPU_SET_OFM_BLK_DEPTH_M1.value, 2, "weight stream holds"),
        (0x3FF, 0, "command 0x03ff is not modelled"),
    ],
)
def test_a_fault_names_its_operation(network, payload, command, parameter, message):
    operation = first(payload, "conv")
    with pytest.raises(SimulationError, match=f"operation {operation.index} .*{message}"):
        Simulator(with_command(payload, operation, command, parameter)).run(network[1])


def test_an_overflowing_accumulator():
    g = Graph()
    x = g.input((1, 1, 1, 16), "int32", low=1 << 30)
    payload = payload_of(vela(g.finish(g.op("REDUCE_SUM", [x], 3, shape=(1, 1, 1, 1)))))
    with pytest.raises(SimulationError, match="overflows its 32-bit accumulator"):
        Simulator(payload).run(g.sample())


def test_a_huge_scratch_is_refused(network, payload):
    with pytest.raises(SimulationError, match="limit is 512 MiB"):
        Simulator(replace(payload, scratch_size=1 << 31)).run(network[1])


def test_inputs_must_fit_their_slots(network, payload):
    (x,) = network[1]
    for inputs in ([], [x[:, 1:]], [x.astype(np.int16)], [x.astype(np.float16)]):
        with pytest.raises(InputError):
            Simulator(payload).run(inputs)


def test_scaling_is_exact_past_63_bits():
    values, multiplier = [(1 << 39) - 1, -(1 << 39), 12345], (1 << 32) - 1
    for shift in (40, 63):
        got = scale(np.array(values), multiplier, shift, Rounding.NATURAL)
        assert got.tolist() == [(v * multiplier + (1 << shift - 1)) >> shift for v in values]


@pytest.mark.parametrize(
    ("command", "parameter", "message"),
    [
        (0x105, 0x4001, "3x1 tiles are not modelled"),
        (0x105, 0x8001, "its IFM must be in memory"),
        (0x114, 0x2001, "OFM_PRECISION 0x2001 is not modelled"),
        (0x122, 0x20, "4x4 kernel decomposition is not modelled"),
        (0x124, 0x500, "ethos-u85-128 has no micro-block of 4x4"),
        (0x124, 0x110, "continues sums that the previous operation did not leave"),
        (0x125, 10, "tanh is not modelled"),
        (0x125, 8, "its table gives int16, but its output is int8"),
        (0x12E, 0x02, "weight format 0x2 is not modelled"),
        (0x12E, 0x01, "weight stream holds"),
    ],
)
def test_a_u85_fault_names_its_operation(network, command, parameter, message):
    payload = payload_of(vela(network[0], U85_128))
    operation = first(payload, "conv")
    with pytest.raises(SimulationError, match=f"operation {operation.index} .*({message})"):
        Simulator(with_command(payload, operation, command, parameter)).run(network[1])


@pytest.mark.parametrize("index", [-1, 11])
def test_an_index_outside_the_rows(index):
    g = Graph()
    y = g.op(
        "GATHER", [g.input((1, 11, 5)), g.input((1, 2), "int32", index, index)], shape=(1, 2, 5)
    )
    with pytest.raises(SimulationError, match="an index outside 0 to 10"):
        Simulator(payload_of(vela(g.finish(y), U85_128))).run(g.sample())


def test_a_32_bit_overflow_on_the_u85_is_refused():
    g = Graph()
    x = g.input((1, 1, 1, 16), "int32", low=1 << 30)
    with pytest.raises(SimulationError, match="its result overflows int32"):
        Simulator(payload_of(vela(g.finish(g.op("ADD", [x, x])), U85_128))).run(g.sample())
