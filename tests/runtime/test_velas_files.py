"""The simulator on what the `vela` command writes, against TFLite Micro on the original."""

import numpy as np
import pytest
from tflite_micro_runtime import run_micro, run_vela
from tflite_nets import Net, Reference, operators
from tflite_state import with_lstm, with_resource_variable
from witness import U55, U85

import ethosc
from ethosc.runtime import LoadedModel


def on_the_cpu(net, x):
    real = net.op("FLOOR", net.op("DEQUANTIZE", x, dtype="float32"), dtype="float32")
    return net.op("QUANTIZE", real)


def sharing_weights():
    net = Net()
    x = net.input(1, 128)
    for _ in range(16):
        x = on_the_cpu(net, net.dense(x, 128, 128))
    return net.finish(x)


def joined_in_parts():
    net = Net()
    first = net.dense(net.input(1, 16), 16, 16)
    second = net.dense(on_the_cpu(net, first), 16, 16)
    return net.finish(net.op("CONCATENATION", first, second, options={"axis": 1}))


def one(name, dtype, *constants, shape=(1, 8, 8, 16), **how):
    net = Net(dtype)
    return net.finish(net.op(name, net.input(*shape), *constants, **how))


def average():
    window = {"filterHeight": 2, "filterWidth": 3, "strideH": 1, "strideW": 1, "padding": 1}
    return one("AVERAGE_POOL_2D", "int8", table="pool2d", options=window)


FILES = {
    "shared weights": sharing_weights,
    "a concatenation in parts": joined_in_parts,
    "tanh": lambda: one("TANH", "int16", scale=1 / 128),
    "sigmoid": lambda: one("LOGISTIC", "int16", scale=1 / 128),
    "resize": lambda: one("RESIZE_BILINEAR", "int8", [16, 16], options={"halfPixelCenters": True}),
    "mirrored corners": lambda: one("MIRROR_PAD", "int8", [[0, 0], [2, 1], [1, 2], [0, 0]]),
    "an LSTM": with_lstm,
    "resource variables": with_resource_variable,
}


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", FILES)
def test_it_gives_the_originals_bytes(name, target):
    content = FILES[name]()
    velas, feeds = run_vela(content, target), [Reference(content).noise(n) for n in range(6)]
    loaded, order = LoadedModel(velas), operators(velas)
    actual, wanted = [loaded.run(feed) for feed in feeds], run_micro(content, feeds)
    # Vela may read a variable before it has its first value. That lasts for four calls here.
    is_early = "READ_VARIABLE" in order and order.index("READ_VARIABLE") < order.index("CALL_ONCE")
    np.testing.assert_array_equal(actual[4 * is_early :], wanted[4 * is_early :])


def test_an_average_may_have_the_scale_that_vela_4_5_gives_it():
    velas, inputs = run_vela(content := average(), U85), Reference(content).noise(0)

    def scaled(multiplier, shift):
        one, other = (
            np.array([0x20004024 | places << 16, factor], "<u4").tobytes()
            for factor, places in ((1 << 30, 30), (multiplier, shift))
        )
        assert velas.count(one) == 1
        return ethosc.simulate(velas.replace(one, other), inputs)

    np.testing.assert_array_equal(scaled(2**33 // 6 + 1, 33), run_micro(content, [inputs])[0])
    with pytest.raises(ethosc.Error, match="not modelled"):
        scaled(1 << 30, 31)
