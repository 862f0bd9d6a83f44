"""The .tflite writer against Vela's own container and LiteRT's schema; the reader on both."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from sample_files import HOSTILE_NAME, logical, sample
from tflite_models import pack, single_operator, structure, tensor, unpack
from tosa_graphs import U55_128, U65_512, vela

from ethosc.errors import InputError
from ethosc.export import tflite as tflite_writer
from ethosc.formats import tflite_reader
from ethosc.runtime import simulate

each_memory_mode = pytest.mark.parametrize("system", [U55_128, U65_512], ids=str)


@each_memory_mode
def test_structure_is_what_vela_writes(system):
    model = sample(system)
    theirs = bytes(vela(model.tosa, system, "TFLite").model)
    ours, theirs = structure(model.tflite), structure(theirs)
    if not model.payload.fast_scratch_size:
        # Vela's file names its scratch twice. A driver with less fast memory than that refuses it.
        assert ours["buffers"].pop()[1] == 16 < theirs["buffers"].pop()[1]
        assert ours.pop("plan")[2] == theirs.pop("plan")[2] + 1
    else:
        # Vela lays the fast scratch over the scratch, which is wrong where there is no fast memory.
        (*same, offset), (*velas, _) = ours["buffers"].pop(), theirs["buffers"].pop()
        assert same == velas and offset >= ours["buffers"][-1][1]
    assert ours == theirs


@each_memory_mode
def test_velas_own_file_runs(system):
    model = sample(system)
    results = simulate(bytes(vela(model.tosa, system, "TFLite").model), model.inputs)
    for got, want in zip(results, model.outputs, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_litert_verifies_it_and_sees_the_ports():
    interpreter = Interpreter(model_content=sample().tflite)
    details = [*interpreter.get_input_details(), *interpreter.get_output_details()]
    seen = [(d["name"], list(d["shape"]), d["dtype"], d["quantization"]) for d in details]
    assert seen == [
        ("image", [1, 6, 4, 3], np.int8, (np.float32(0.02), -3)),
        (HOSTILE_NAME, [5], np.int16, (np.float32(0.001), 0)),
        ("features", [1, 3, 2, 5], np.int8, (0.125, 3)),
        ("sums", [3, 2], np.int32, (0, 0)),
    ]


@pytest.mark.parametrize("extra", [0, 1, 7])
def test_the_drivers_buffers_are_aligned(extra):
    model = sample()
    payload = replace(model.payload, weights=model.payload.weights + bytes(extra))
    data = tflite_writer.write(payload, model.metadata)
    assert data.index(payload.commands) % 16 == data.index(payload.weights) % 16 == 0


@each_memory_mode
def test_integers_in_give_integers_out_in_pytorchs_shape(system):
    model = sample(system)
    results = simulate(model.tflite, logical(model.inputs, model.metadata.inputs))
    for got, want in zip(results, logical(model.outputs, model.metadata.outputs), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_floats_in_give_floats_out():
    model = sample()
    image, bias = logical(model.inputs, model.metadata.inputs)
    features, sums = simulate(model.tflite, [(image + 3.3) * 0.02, bias * 0.001])
    levels, expected_sums = logical(model.outputs, model.metadata.outputs)
    np.testing.assert_array_equal(features, (levels.astype(np.float32) - 3) / 8, strict=True)
    np.testing.assert_array_equal(sums, expected_sums, strict=True)


def test_metadata_must_describe_the_payload():
    model = sample()
    with pytest.raises(InputError, match="does not match"):
        tflite_writer.write(model.payload, replace(model.metadata, inputs=()))


def test_a_model_that_vela_has_not_compiled():
    x, y = (tensor(name, (4,), "int8", 0.1) for name in "xy")
    with pytest.raises(InputError, match="no ethos-u operator: compile it first"):
        tflite_reader.read(single_operator("ABS", [x], y))


def test_cpu_operators_are_named():
    x, y = (tensor(name, (4,), "int8", 0.1) for name in "xy")
    model, other = unpack(sample().tflite), unpack(single_operator("CUMSUM", [x], y))
    other.subgraphs[0].operators[0].opcodeIndex = 1
    model.operatorCodes += other.operatorCodes
    model.subgraphs[0].operators += other.subgraphs[0].operators
    _, on_cpu = tflite_reader.read(pack(model)).steps
    assert on_cpu.operator == "CUMSUM"
