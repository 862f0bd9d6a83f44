"""Each builtin alone, compiled and simulated, against TFLite's reference kernels."""

import numpy as np
import pytest
from tflite_micro_runtime import run_micro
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


def wide_weights(net):
    """They reach -128 in int8. In uint8 they pass int8's range once their zero point is off."""
    is_unsigned = net.dtype == "uint8"
    levels = net.random.integers(-128, 128, (5, 3, 3, 4)) + 128 * is_unsigned
    levels[0, 0, 0, :2] = levels.min(), levels.max()
    x, weights = net.input(*IMAGE), net.constant(levels, net.dtype, 0.002, 90 * is_unsigned)
    return net.op(
        "CONV_2D", x, weights, net.bias(x, weights, 5), options={"strideH": 1, "strideW": 1}
    )


def swish(net):
    x = net.input(1, 256)
    return net.op("MUL", x, net.op("LOGISTIC", x, **PROBABILITY), scale=0.03)


def through_floats(net):
    x = net.op("DEQUANTIZE", net.input(1, 256), dtype="float32")
    return net.op("QUANTIZE", net.op("SQUARE", x, dtype="float32"), scale=0.07)


def gather_in_batches(net):
    indices = net.constant([[2, 0, 1], [4, 4, 3]])
    return net.op("GATHER", net.input(2, 5, 6), indices, options={"axis": 1, "batchDims": 1})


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
    "CONV_2D with wide weights": wide_weights,
    "swish": swish,
    "through floats": through_floats,
    "GATHER in batches": gather_in_batches,
    "ARG_MAX int64": one("ARG_MAX", [3], dtype="int64", options={"outputType": 4}),
    "BILINEAR alignCorners 4": one("RESIZE_BILINEAR", [21, 29], options={"alignCorners": True}),
    "BILINEAR by 3": one("RESIZE_BILINEAR", [18, 24], options={"halfPixelCenters": True}),
    "LOGISTIC int16": one("LOGISTIC", scale=1 / 128, zero_point=0),
    "SOFTMAX int16": one("SOFTMAX", options={"beta": 1.0}, **UNIT),
    "SOFTMAX of two": one("SOFTMAX", shape=(300, 2), options={"beta": 0.4}, **PROBABILITY),
    "SOFTMAX of many": one("SOFTMAX", shape=(2, 1001), options={"beta": 2.0}, **PROBABILITY),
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
ROUNDING = [
    "ADD", "MUL", "SQUARED_DIFFERENCE", "HARD_SWISH", "LESS", "MEAN", "AVERAGE 3 2 0",
    "BILINEAR halfPixelCenters", "CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL",
    "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "PRELU",
]  # fmt: skip
UINT8 = [
    "CONV_2D", "CONV_2D with wide weights", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MEAN",
    "AVERAGE 3 2 0", "BILINEAR alignCorners 4", "SOFTMAX", "L2_NORMALIZATION",
]  # fmt: skip
INT16 = [
    "CONV_2D", "FULLY_CONNECTED", "ADD", "MUL", "MAX 3 2 0", "AVERAGE 3 2 0", "MEAN", "REDUCE_MIN",
    "LEAKY_RELU", "ABS", "LOG", "TANH", "LOGISTIC int16", "SOFTMAX int16", "BILINEAR ",
]  # fmt: skip


def check(name, dtype="int8", target=U55, exact=True, levels=0):
    """Of ethosc's own program, even where Vela's file would ship in its place."""
    net = Net(dtype)
    content = net.finish(*np.ravel(CASES[name](net)).tolist())
    result, reference = ethosc.compile(content, target=target, exact=exact), Reference(content)
    own, inputs = result._artifact.files.tflite, reference.noise(1)
    assert operators(own) == ["ethos-u"], result.report.fallbacks
    assert ports(own) == ports(content)
    # LiteRT rounds a signed dense layer once, and TFLite Micro twice.
    is_disputed = name == "FULLY_CONNECTED" and dtype != "uint8"
    witnessed = run_micro(content, [inputs])[0] if is_disputed else reference.run(inputs)
    for actual, wanted in zip(ethosc.simulate(own, inputs), witnessed, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        allowed = 0 if wanted.dtype in (bool, np.int32, np.int64) else levels
        assert np.abs(actual.astype(int) - wanted).max() <= allowed


@pytest.mark.parametrize("name", [name for name in CASES if "int16" not in name])
def test_int8_gives_the_kernels_bytes(name):
    check(name, target=U85 if len(name) % 3 == 0 else U55)


@pytest.mark.parametrize("name", ROUNDING)
def test_int8_is_within_one_level_if_it_need_not_be_exact(name):
    check(name, target=U55 if len(name) % 3 == 0 else U85, exact=False, levels=1)


@pytest.mark.parametrize("name", UINT8)
def test_uint8_gives_the_kernels_bytes(name):
    check(name, "uint8")


@pytest.mark.parametrize("name", INT16)
def test_int16_gives_the_kernels_bytes(name):
    check(name, "int16", U85 if len(name) % 3 == 0 else U55)
