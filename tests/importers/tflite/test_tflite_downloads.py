"""What published .tflite files hold: custom operators, sparse and dynamic-range weights, and IF."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from tflite_models import pack, run_reference
from tflite_nets import Net
from witness import sqnr

import ethosc

pytestmark = pytest.mark.filterwarnings("ignore::ethosc.errors.CompileWarning")


def finished(net, *outputs):
    net.graph.outputs = list(outputs)
    return pack(net.model)


def added(net, name, inputs, shapes, options=None):
    """An operator whose results' shapes are given, since LiteRT may not know it."""
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    if isinstance(options, list):
        code.customCode, operator.customOptions = name, np.array(options, "<i4").view(np.uint8)
    elif options:
        operator.builtinOptions = options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
    operator.opcodeIndex, operator.inputs = len(net.model.operatorCodes), inputs
    operator.outputs = [net.tensor(shape) for shape in shapes]
    net.model.operatorCodes.append(code)
    net.graph.operators.append(operator)
    return operator.outputs


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def check(file, shape, wanted, scale=1.0):
    samples = list(np.random.default_rng(1).normal(size=(8, *shape)).astype("f4") * scale)
    result = ethosc.compile(file, samples, precision="int16", require_npu=True)
    for x in samples[:4]:
        assert sqnr(wanted(x), ethosc.simulate(result.tflite, [x])[0]) > 30


def planar(x):
    return torch.tensor(x).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("kernel", "padding", "size"), [(2, 1, 8), (4, 1, 8), (3, 2, 9)])
def test_mediapipes_transposed_convolution(kernel, padding, size):
    net = Net("float32")
    weight, bias = net.random.normal(size=(2, kernel, kernel, 3)).astype("f4"), np.float32([1, -1])
    inputs = [net.input(1, 4, 4, 3), net.constant(weight, "float32"), net.constant(bias, "float32")]
    y = added(net, "Convolution2DTransposeBias", inputs, [(1, size, size, 2)], [padding, 2, 2])

    def wanted(x):
        kernels, cut = torch.tensor(weight).permute(3, 0, 1, 2), int(kernel == 4)
        return F.conv_transpose2d(planar(x), kernels, torch.tensor(bias), 2, cut).permute(
            0, 2, 3, 1
        )

    check(finished(net, *y), (1, 4, 4, 3), wanted)


def test_mediapipes_pooling_and_unpooling():
    net, options = Net("float32"), [1, 2, 2, 2, 2, 0, 0, 0, 0, 0]
    x = net.input(1, 6, 8, 3)
    pooled, indices = added(net, "MaxPoolingWithArgmax2D", [x], [(1, 3, 4, 3)] * 2, options)
    (squashed,) = added(net, "TANH", [pooled], [(1, 3, 4, 3)])
    y = added(net, "MaxUnpooling2D", [squashed, indices], [(1, 6, 8, 3)], options)

    def wanted(x):
        values, places = F.max_pool2d(planar(x), 2, return_indices=True)
        return F.max_unpool2d(values.tanh(), places, 2).permute(0, 2, 3, 1)

    check(finished(net, *y), (1, 6, 8, 3), wanted)


@pytest.mark.parametrize("densified", [False, True])
def test_sparse_weights(densified):
    net = Net("float32")
    weight = (net.random.normal(size=(4, 8)) * (net.random.random((4, 8)) < 0.4)).astype("f4")
    rows, columns = weight.nonzero()
    w = net.constant(weight[rows, columns], "float32")
    kind = schema.SparseIndexVector.Int32Vector
    compressed = table(
        "DimensionMetadata", format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=kind, arrayIndicesType=kind,
        arraySegments=table("Int32Vector", values=np.searchsorted(rows, range(5)).tolist()),
        arrayIndices=table("Int32Vector", values=columns.tolist()),
    )  # fmt: skip
    axes = [table("DimensionMetadata", denseSize=4), compressed]
    net.graph.tensors[w].shape = [4, 8]
    net.graph.tensors[w].sparsity = table(
        "SparsityParameters", traversalOrder=[0, 1], dimMetadata=axes
    )
    if densified:
        (w,) = added(net, "DENSIFY", [w], [(4, 8)])
    y = added(
        net, "FULLY_CONNECTED", [net.input(1, 8), w, -1], [(1, 4)], table("FullyConnectedOptions")
    )
    check(finished(net, *y), (1, 8), lambda x: x @ weight.T)


def test_a_dynamic_range_convolution_keeps_its_small_channels():
    """LiteRT would round the input to the steps of its largest channel, which no weight reads."""
    net = Net("float32")
    levels, scales = net.random.integers(-127, 128, (8, 1, 1, 4)), net.random.uniform(0.01, 0.02, 8)
    levels[..., 0] = 0
    inputs = [
        net.input(1, 4, 4, 4),
        net.constant(levels, "int8", scales),
        net.constant([0] * 8, "float32"),
    ]
    y = added(net, "CONV_2D", inputs, [(1, 4, 4, 8)], table("Conv2DOptions", strideH=1, strideW=1))
    weight = levels[:, 0, 0].T * scales
    check(finished(net, *y), (1, 4, 4, 4), lambda x: x @ weight, np.float32([10, 0.1, 0.1, 0.1]))


def test_both_branches_of_an_if_are_computed():
    net = Net("float32")
    main = net.graph
    for name in "TANH", "ABS":
        net.graph = net.subgraph()
        net.graph.outputs = added(net, name, [net.input(1, 8)], [(1, 8)])
    net.graph = main
    x = net.input(1, 8)
    (total,) = added(net, "SUM", [x, net.constant([1])], [(1,)], table("ReducerOptions"))
    (chosen,) = added(net, "GREATER", [total, net.constant([0], "float32")], [(1,)])
    main.tensors[chosen].type = schema.TensorType.BOOL
    options = table("IfOptions", thenSubgraphIndex=1, elseSubgraphIndex=2)
    file = finished(net, *added(net, "IF", [chosen, x], [(1, 8)], options))
    check(file, (1, 8), lambda x: run_reference(file, [x])[0])
