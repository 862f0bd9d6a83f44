"""The header, judged by what a C and a C++ compiler make of it."""

import subprocess

import numpy as np
import pytest
from sample_files import HOSTILE_NAME, sample
from tosa_graphs import U65_512

from ethosc.errors import InputError
from ethosc.export import c_header

COMPILERS = {"c99": ["cc", "-x", "c", "-std=c99"], "c++17": ["c++", "-x", "c++", "-std=c++17"]}
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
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


def header(model, **options):
    return c_header.write(model.tflite, model.payload, model.metadata, **options)


@pytest.mark.parametrize("language", COMPILERS)
def test_a_program_sees_the_same_bytes_and_constants(language, tmp_path):
    model = sample(U65_512)
    vectors = {"test_inputs": model.inputs, "test_outputs": model.outputs}
    text = header(model, name="my-net", section=".network_model", **vectors)
    (tmp_path / "model.h").write_text(text)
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
    result = subprocess.run(command, input=header(sample(), name=name), text=True, check=False)
    assert result.returncode == 0


def test_a_section_cannot_carry_code():
    with pytest.raises(InputError, match="not a section name"):
        header(sample(), name="net", section='a"))); evil(("')


def test_a_test_vector_must_fit():
    model = sample()
    with pytest.raises(InputError, match="'image' must be 72 int8"):
        header(model, name="net", test_inputs=[x.astype(np.float32) for x in model.inputs])
