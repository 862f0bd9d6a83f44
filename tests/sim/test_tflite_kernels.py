"""Features that only TFLite input draws from Vela, against TFLite's reference kernels."""

import numpy as np
import pytest
from ethosu.vela.vela import main as vela_command
from tflite_models import run_reference, single_operator, tensor
from tosa_graphs import U55_128, U85_128, vela

from ethosc.runtime import simulate

SHAPE = (1, 8, 12, 10)


def full_range(dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, SHAPE, dtype, True)


def assert_exact(model, *inputs, systems=(U55_128, U85_128)):
    (wanted,) = run_reference(model, list(inputs))
    for system in systems:
        (got,) = simulate(bytes(vela(model, system, "TFLite").model), inputs)
        np.testing.assert_array_equal(got, wanted, str(system), strict=True)


@pytest.mark.parametrize("name", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 140), ("int8", -9), ("int16", 0)])
def test_arithmetic(name, dtype, zero):
    inputs = [tensor("a", SHAPE, dtype, 0.013, zero), tensor("b", SHAPE, dtype, 0.007, zero)]
    scale = 3.1 if (name, dtype) == ("Mul", "int16") else 0.017
    output = tensor("y", SHAPE, dtype, scale, zero)
    model = single_operator(name.upper(), inputs, output, f"{name}Options")
    assert_exact(model, full_range(dtype), full_range(dtype, 1))


@pytest.mark.parametrize("scale", [0.02, 0.2, 1.0])
def test_softmax(scale):
    x, y = tensor("x", SHAPE, "int8", scale), tensor("y", SHAPE, "int8", 1 / 256, -128)
    assert_exact(single_operator("SOFTMAX", [x], y, "SoftmaxOptions", beta=1.0), full_range("int8"))


def test_int32_results_saturate(tmp_path):
    """The softmax of Vela's older compiler doubles 2**30 when one input dominates."""
    x, y = tensor("x", SHAPE, "int8", 1.0), tensor("y", SHAPE, "int8", 1 / 256, -128)
    model, inputs = (
        single_operator("SOFTMAX", [x], y, "SoftmaxOptions", beta=1.0),
        [full_range("int8")],
    )
    (tmp_path / "m.tflite").write_bytes(model)
    flags = ["--debug-force-legacy-core", "--accelerator-config=ethos-u55-128"]
    vela_command([str(tmp_path / "m.tflite"), *flags, f"--output-dir={tmp_path}"])
    (got,) = simulate(tmp_path / "m_vela.tflite", inputs)
    np.testing.assert_array_equal(got, run_reference(model, inputs)[0])


def test_leaky_relu():
    x, y = (tensor(name, SHAPE, "int16", 0.001) for name in "xy")
    model = single_operator("LEAKY_RELU", [x], y, "LeakyReluOptions", alpha=0.1)
    assert_exact(model, full_range("int16"))


def test_the_built_in_tanh():
    x, y = tensor("x", SHAPE, "int16", 2**-12), tensor("y", SHAPE, "int16", 2**-15)
    assert_exact(single_operator("TANH", [x], y), full_range("int16"), systems=[U55_128])
