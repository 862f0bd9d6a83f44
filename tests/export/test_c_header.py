"""Headers that wrap a file, judged by what a C and a C++ compiler make of them."""

import functools
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from executorch.exir.scalar_type import ScalarType
from executorch.runtime import Runtime
from firmware import COMPILERS, STRICT, arrays, build, constants
from sample_files import HOSTILE_NAME, logical, sample
from torch import nn
from tosa_graphs import U65_512
from witness import Fn, samples_for

import ethosc
from ethosc.errors import InputError
from ethosc.export import c_header, c_source, container_header

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.errors.CompileWarning")

PROGRAM = """
#include <stdio.h>
#include "model.h"
#include "model.h"
#define DUMP(x) fwrite(&(x), 1, sizeof(x), stdout)
int main(void) {
    const int32_t shape[MY_NET_INPUT0_RANK] = MY_NET_INPUT0_SHAPE;
    const int32_t numbers[] = {
        MY_NET_DATA_SIZE, MY_NET_SCRATCH_SIZE, MY_NET_FAST_SCRATCH_SIZE,
        1 - MY_NET_INPUT0_ZERO_POINT, MY_NET_OUTPUT1_BYTES, (int32_t)((uintptr_t)my_net_data % 16)};
    const float scale = MY_NET_INPUT0_SCALE;
    DUMP(my_net_data); DUMP(shape); DUMP(numbers); DUMP(scale);
    DUMP(my_net_test_input0); DUMP(my_net_test_input1);
    DUMP(my_net_test_output0); DUMP(my_net_test_output1);
    fputs(MY_NET_INPUT0_LAYOUT MY_NET_INPUT1_NAME, stdout);
    return 0;
}
"""


def header(model, name, section=None):
    names = [port.name for port in model.metadata.inputs]
    inputs = logical(model.inputs, model.metadata.inputs)
    return c_header.write(container_header.describe(model.tflite, names, [], inputs), name, section)


@pytest.mark.parametrize("language", COMPILERS)
def test_a_program_sees_the_same_bytes_and_constants(language, tmp_path):
    model = sample(U65_512)
    (tmp_path / "model.h").write_text(header(model, "my-net", ".network_model"))
    (tmp_path / "main").write_text(PROGRAM)
    subprocess.run([*COMPILERS[language], *STRICT, "main", "-o", "run"], cwd=tmp_path, check=True)

    sizes = [len(model.tflite), model.payload.scratch_size, model.payload.fast_scratch_size]
    expected = [
        model.tflite,
        np.array([1, 6, 4, 3, *sizes, 4, 24, 0], np.int32).tobytes(),
        np.float32(0.02).tobytes(),
        *(array.tobytes() for array in (*model.inputs, *model.outputs)),
        b"channels_last" + HOSTILE_NAME.encode(),
    ]
    assert subprocess.check_output([tmp_path / "run"]) == b"".join(expected)
    assert b".network_model\0" in (tmp_path / "run").read_bytes()


@pytest.mark.parametrize("name", ["2 fast", "", "模型", "int", HOSTILE_NAME])
def test_any_name_compiles(name):
    command = [*COMPILERS["c99"], *STRICT, "-fsyntax-only", "-"]
    assert subprocess.run(command, input=header(sample(), name), text=True).returncode == 0


def test_a_section_cannot_carry_code():
    with pytest.raises(InputError, match="not a section name"):
        header(sample(), "net", 'a"))); evil(("')


def test_the_arena_holds_the_larger_scratch():
    model = sample(U65_512)
    model = replace(model, metadata=replace(model.metadata, fast_scratch_size=100_000))
    assert 101_240 < int(constants(header(model, "model"))["ARENA_SIZE"]) < 110_000


@pytest.mark.parametrize("language", COMPILERS)
def test_large_arrays_are_compact_and_exact(language, tmp_path):
    every_pair = np.arange(1 << 16, dtype="<u2").tobytes()
    data = every_pair + b'??/??"' + np.random.default_rng(0).bytes(100_000) + b"\0"
    numbers = np.array([np.nan, -np.inf, 1e-45, 0.1], np.float32), np.array([-(2**63), 2**63 - 1])
    lines = c_source.byte_array("data", data)
    assert len("\n".join(lines)) < 3 * len(data)
    lines += [*c_source.array("reals", numbers[0]), *c_source.array("wide", numbers[1])]
    text = "\n".join(["#pragma once", "#include <stdint.h>", *lines])
    found = arrays(tmp_path, text, ["data", "reals", "wide"], language)
    assert found == [data, *(each.tobytes() for each in numbers)]


@functools.cache
def with_a_method_unlike_its_delegate(io):
    def forward(layer, a, unused, c):
        scores = layer(a) + c
        return scores.argmax(1), scores > 0, scores.sort().values

    torch.manual_seed(0)
    samples = samples_for((1, 7), (1, 3), (1, 5), count=8)
    return ethosc.compile(Fn(forward, nn.Linear(7, 5)), samples, io=io, precision="int8")


@pytest.mark.parametrize("io", ["float", "int8"])
def test_a_pte_header_describes_the_method(io, tmp_path):
    result = with_a_method_unlike_its_delegate(io)
    text = result.header("model", test_vector=True)
    macros, method = constants(text), Runtime.get().load_program(result.pte).metadata("forward")
    types = {"FLOAT": "float", "CHAR": "int8_t", "LONG": "int64_t", "BOOL": "uint8_t"}
    assert (macros["INPUT_COUNT"], macros["OUTPUT_COUNT"]) == ("3", "3")
    for side, meta in ("INPUT", method.input_tensor_meta), ("OUTPUT", method.output_tensor_meta):
        for index in range(3):
            assert macros[f"{side}{index}_TYPE"] == types[ScalarType(meta(index).dtype()).name]
            assert macros[f"{side}{index}_BYTES"] == str(meta(index).nbytes())
    assert int(macros["ARENA_SIZE"]) >= result.report.scratch_bytes + 1024

    names = [f"model_test_{side}{index}" for side in ("input", "output") for index in range(3)]
    vectors = arrays(tmp_path, text, names, "c++17")
    inputs = [np.frombuffer(x, "float32" if io == "float" else io) for x in vectors[:3]]
    outputs = ethosc.simulate(result.pte, inputs)
    assert [each.tobytes() for each in outputs] == vectors[3:]
    assert outputs[2].any()


@pytest.mark.parametrize("wrap", ["pte", "tflite", "driver"])
def test_pixels_say_how_they_are_normalized(wrap, tmp_path):
    macros = constants(text := camera().header("model", wrap=wrap))
    assert (macros["INPUT0_TYPE"], macros["INPUT0_MEANING"]) == ("uint8_t", '"pixels"')
    source = """
    int white_blue(void) {
        const float mean[] = MODEL_INPUT0_MEAN, std[] = MODEL_INPUT0_STD;
        const float real = (255 - MODEL_INPUT0_ZERO_POINT) * MODEL_INPUT0_SCALE;
        return (int)(1000 * (real - mean[2]) / std[0] + 0.5f);
    }"""
    assert build(tmp_path, text, source).white_blue() == 2800


@functools.cache
def camera():
    torch.manual_seed(0)
    frames = list(torch.randint(256, (8, 1, 8, 8, 3), dtype=torch.uint8))
    options = {"input_layout": "nhwc", "pixels": True, "mean": (0.5, 0.4, 0.3), "std": 0.25}
    example = torch.zeros(1, 3, 8, 8)
    return ethosc.compile(nn.Conv2d(3, 4, 3).eval(), frames, example_inputs=example, **options)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.linspace(-1, 1, 8).reshape(1, 8))

    def forward(self, x):
        self.mean.mul_(0.5).add_(x)
        return self.mean.relu()


def test_a_header_says_what_to_do_with_state(tmp_path):
    result = ethosc.compile(Average().eval(), samples_for((1, 8), count=16), precision="int8")
    in_pte = constants(result.header("model"))
    assert [in_pte[key] for key in ("INPUT_COUNT", "STATE_COUNT", "STATE0_INPUT")] == [
        "1",
        "1",
        "-1",
    ]

    macros = constants(text := result.header("model", wrap="tflite", test_vector=True))
    given, made = f"INPUT{macros['STATE0_INPUT']}", f"OUTPUT{macros['STATE0_OUTPUT']}"
    assert macros[f"{given}_SCALE"] == macros[f"{made}_SCALE"]
    names = ["model_state0_initial", f"model_test_{given.lower()}"]
    initial, tested = arrays(tmp_path, text, names)
    scale, zero = float(macros[f"{given}_SCALE"][:-1]), int(macros[f"{given}_ZERO_POINT"][1:-1])
    real = (np.frombuffer(initial, macros[f"{given}_TYPE"][:-2]).astype(int) - zero) * scale
    np.testing.assert_allclose(real, np.linspace(-1, 1, 8), atol=scale)
    assert tested == initial
