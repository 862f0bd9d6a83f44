"""Each builtin alone, compiled and simulated, against LiteRT's reference kernels."""

import numpy as np
import pytest
from tflite_nets import SCALE, Net, Reference, operators, ports
from witness import U55, U85

import ethosc

IMAGE = 1, 6, 8, 4
PROBABILITY = {"scale": 1 / 256, "zero_point": -128}
UNIT = {"scale": 1 / 128, "zero_point": 0}


def one(name, *constants, shape=IMAGE, **how):
    return lambda net: net.op(name, net.input(*shape), *constants, **how)


def two(name, first=IMAGE, second=(1, 1, 8, 4), **how):
    return lambda net: net.op(name, net.input(*first), net.input(*second, scale=0.04), **how)


def alike(name, **how):
    return lambda net: net.op(name, net.input(*IMAGE), net.input(*IMAGE), **how)


def positive(name, **how):
    return lambda net: net.op(name, net.op("EXP", net.input(*IMAGE, scale=0.008)), **how)


def pool(name, size, stride, padding):
    sizes = {"filterHeight": size, "filterWidth": size, "strideH": stride, "strideW": stride}
    return one(name, table="pool2d", options={**sizes, "padding": padding})


def depthwise(net):
    x, weights = net.input(*IMAGE), net.weights(1, 3, 2, 8, axis=3)
    options = {"strideH": 2, "strideW": 1, "depthMultiplier": 2, "fusedActivationFunction": 3}
    return net.op("DEPTHWISE_CONV_2D", x, weights, net.bias(x, weights, 8), options=options)


def transposed(net):
    x, weights = net.input(*IMAGE), net.weights(5, 3, 3, 4, axis=0)
    operands = [1, 12, 16, 5], weights, x, net.bias(x, weights, 5)
    return net.op("TRANSPOSE_CONV", *operands, options={"strideH": 2, "strideW": 2})


def prelu(net):
    return net.op("PRELU", net.input(*IMAGE), net.constant([[[9, -40, 70, 127]]], "int8", 0.004))


def select(net):
    a, b = net.input(*IMAGE), net.input(*IMAGE)
    return net.op("SELECT_V2", net.op("GREATER", a, b, dtype="bool"), b, a)


def split(net):
    return net.op("SPLIT", net.constant(3), net.input(*IMAGE), count=2, options={"numSplits": 2})


CASES = {
    **{name: one(name) for name in ("ABS", "ELU", "GELU", "HARD_SWISH", "RELU", "RELU6")},
    **{name: one(name, scale=0.01) for name in ("RELU_N1_TO_1", "RELU_0_TO_1")},
    **{name: two(name, scale=0.1) for name in ("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE")},
    **{name: alike(name) for name in ("MAXIMUM", "MINIMUM", "CONCATENATION")},
    **{name: alike(name, dtype="bool") for name in ("EQUAL", "GREATER_EQUAL", "LESS")},
    **{name: positive(name, scale=0.02) for name in ("LOG", "RSQRT")},
    **{
        name: one(name, [1, 2], table="reducer", options={"keepDims": name == "SUM"})
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    },
    **{
        f"{name} {size} {stride} {padding}": pool(f"{name}_POOL_2D", size, stride, padding)
        for name in ("MAX", "AVERAGE")
        for size, stride, padding in [(3, 2, 0), (2, 1, 0), (3, 2, 1)]
    },
    **{
        f"{name} {option}": one(
            f"RESIZE_{name}", [12, 16], options={option: True} if option else {}
        )
        for name in ("BILINEAR", "NEAREST_NEIGHBOR")
        for option in ("", "alignCorners", "halfPixelCenters")
    },
    **{
        name: one(name, [3], dtype="int32", options={"outputType": 2})
        for name in ("ARG_MAX", "ARG_MIN")
    },
    "CONV_2D": lambda net: net.conv(net.input(*IMAGE), 4, 6, stride=2),
    "CONV_2D dilated": lambda net: net.conv(net.input(*IMAGE), 4, 6, dilationHFactor=2, padding=1),
    "DEPTHWISE_CONV_2D": depthwise,
    "TRANSPOSE_CONV": transposed,
    "FULLY_CONNECTED": lambda net: net.dense(net.input(*IMAGE), 32, 7),
    "BATCH_MATMUL": two("BATCH_MATMUL", (2, 5, 9), (2, 7, 9), scale=0.2, options={"adjY": True}),
    "LOGISTIC": one("LOGISTIC", **PROBABILITY),
    "TANH": one("TANH", **UNIT),
    "SOFTMAX": one("SOFTMAX", options={"beta": 0.5}, **PROBABILITY),
    "LOG_SOFTMAX": one("LOG_SOFTMAX", scale=1 / 16, zero_point=127),
    "L2_NORMALIZATION": one("L2_NORMALIZATION", table="l2norm", **UNIT),
    "LEAKY_RELU": one("LEAKY_RELU", options={"alpha": 0.2}),
    "PRELU": prelu,
    "SELECT_V2": select,
    "QUANTIZE": one("QUANTIZE", scale=SCALE / 3, zero_point=-20),
    "RESHAPE": one("RESHAPE", [4, -1]),
    "SQUEEZE": one("SQUEEZE"),
    "EXPAND_DIMS": one("EXPAND_DIMS", [1], shape=(5, 7)),
    "TRANSPOSE": one("TRANSPOSE", [0, 3, 1, 2]),
    "PACK": alike("PACK", options={"valuesCount": 2, "axis": 2}),
    "UNPACK": one("UNPACK", count=4, options={"num": 4, "axis": -1}),
    "SPLIT": split,
    "SPLIT_V": one("SPLIT_V", [3, -1], [2], count=2, options={"numSplits": 2}),
    "SLICE": one("SLICE", [0, 1, 2, 0], [1, 3, -1, 2]),
    "STRIDED_SLICE": one(
        "STRIDED_SLICE", [0, 5, 1], [1, 0, 7], [1, -2, 3], options={"shrinkAxisMask": 1}
    ),
    "PAD": one("PAD", [[0, 0], [1, 2], [0, 1], [2, 0]]),
    "MIRROR_PAD": one("MIRROR_PAD", [[0, 0], [1, 2], [3, 1], [0, 0]], options={"mode": 1}),
    "REVERSE_V2": one("REVERSE_V2", [2]),
    "TILE": one("TILE", [1, 2, 1, 3]),
    "GATHER": one("GATHER", [5, 0, 0, 2], options={"axis": 1}),
    "GATHER_ND": one("GATHER_ND", [[0, 4], [0, 1]]),
    "DEPTH_TO_SPACE": one("DEPTH_TO_SPACE", options={"blockSize": 2}),
    "SPACE_TO_DEPTH": one("SPACE_TO_DEPTH", options={"blockSize": 2}),
    "SPACE_TO_BATCH_ND": one("SPACE_TO_BATCH_ND", [2, 3], [[0, 0], [1, 0]]),
    "BATCH_TO_SPACE_ND": one("BATCH_TO_SPACE_ND", [2, 2], [[0, 1], [1, 0]], shape=(4, 3, 3, 2)),
}


def check(name, dtype="int8", target=U55, levels=1):
    net = Net(dtype)
    content = net.finish(*np.ravel(CASES[name](net)).tolist())
    result, reference = ethosc.compile(content, target=target), Reference(content)
    assert operators(result.tflite) == ["ethos-u"], result.report.fallbacks
    assert ports(result.tflite) == ports(content)
    inputs = reference.noise(1)
    for actual, wanted in zip(
        ethosc.simulate(result.tflite, inputs), reference.run(inputs), strict=True
    ):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        is_exact = wanted.dtype in (bool, np.int32)
        assert np.abs(actual.astype(int) - wanted).max() <= (0 if is_exact else levels)


@pytest.mark.parametrize("name", CASES)
def test_int8_is_within_one_level(name):
    check(name, target=U85 if len(name) % 3 == 0 else U55)


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"])
def test_convolutions_round_as_the_reference_kernels_do(name, target):
    check(name, target=target, levels=0)


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MEAN", "AVERAGE 3 2 0"])
def test_uint8_with_weights_that_have_a_zero_point(name):
    check(name, "uint8")


@pytest.mark.parametrize("name", ["CONV_2D", "FULLY_CONNECTED", "MUL", "MAX 3 2 0", "LEAKY_RELU"])
def test_int16_activations(name):
    check(name, "int16", levels=2)
