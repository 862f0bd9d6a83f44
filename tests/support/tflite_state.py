"""Small .tflite models that keep state from call to call."""

import numpy as np
from tflite_nets import Net


def with_resource_variable():
    net = Net()
    start, main = net.subgraph(), net.graph

    def handle():
        options = {"container": "", "sharedName": "window"}
        return net.op("VAR_HANDLE", dtype="resource", options=options)

    net.graph = start
    net.op(
        "ASSIGN_VARIABLE", handle(), net.constant(np.full((1, 12), 40), "int8", 0.05, 3), count=0
    )
    net.graph = main
    net.op("CALL_ONCE", count=0, options={"initSubgraphIndex": 1})
    old = net.op("READ_VARIABLE", variable := handle(), shape=(1, 12))
    window = net.op("CONCATENATION", old, net.input(1, 4), shape=(1, 16), options={"axis": 1})
    net.op(
        "ASSIGN_VARIABLE",
        variable,
        net.op("SLICE", window, [0, 4], [1, 12], shape=(1, 12)),
        count=0,
    )
    return net.finish(net.dense(window, 16, 6, shape=(1, 6)), infer=False)


def with_lstm():
    net, units = Net(), 8
    x = net.input(1, 3, 5)
    weights = [net.weights(units, size) for size in (5, units) for _ in range(4)]
    biases = [net.bias(x, each, units) for each in weights[:4]]
    unit = {"scale": 1 / 128, "zero_point": 0}
    state = net.variable(1, units, **unit), net.variable(1, units, dtype="int16", scale=1 / 16)
    operands = x, *weights, *[-1] * 3, *biases, -1, -1, *state, *[-1] * 4
    options = {"fusedActivationFunction": 4, "cellClip": 10.0}
    y = net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, options=options, **unit)
    net.graph.operators[-1].intermediates = [net.tensor((0,), **unit) for _ in range(5)]
    return net.finish(y)


def with_svdf():
    net = Net()
    x, state = net.input(1, 6), net.variable(1, 8 * 5, dtype="int16", scale=0.1)
    taps = net.constant(net.random.integers(-9000, 9000, (8, 5)), "int16", 5e-5)
    bias = net.constant(net.random.integers(-(10**7), 10**7, 4), "int32", 5e-5 * 0.1 / 256)
    options = {"rank": 2, "fusedActivationFunction": 1}
    return net.finish(
        net.op("SVDF", x, net.weights(8, 6), taps, bias, state, options=options, scale=0.03)
    )


def with_narrow_svdf():
    """Its taps and state are int8, which only TFLite Micro runs."""
    net = Net()
    x, state = net.input(1, 6), net.variable(1, 8 * 5, scale=0.02, zero_point=-50)
    bias = net.constant(net.random.integers(-3000, 3000, 8), "int32", 0.02 * 0.004)
    operands = x, net.weights(8, 6), net.weights(8, 5), bias, state
    options = {"rank": 1, "fusedActivationFunction": 1}
    return net.finish(net.op("SVDF", *operands, options=options, shape=(1, 8)), infer=False)
