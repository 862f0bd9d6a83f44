"""Seeded random .tflite files of quantized operators, with the scales that converters write."""

import math

import numpy as np
from tflite_nets import Net

STEPS = {}
DTYPES = "int8", "uint8", "int16"
BYTES = DTYPES[:2]
SIGNED = "int8", "int16"


class RandomNet(Net):
    def __init__(self, seed, dtype):
        super().__init__(dtype)
        self.random, self.made = np.random.default_rng(seed), []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def shape(self, x):
        return list(self.graph.tensors[x].shape)

    def step(self, x):
        """The scale that an int8 tensor of the same range would have."""
        return float(self.scale(x)[0]) * (256 if self.dtype == "int16" else 1)

    def like(self, x):
        zero_point = int(self.graph.tensors[x].quantization.zeroPoint[0])
        return {"scale": self.step(x), "zero_point": zero_point - 128 * (self.dtype == "uint8")}

    def about(self, step):
        """A range of about this step. One in five is a power of two, where roundings tie."""
        step *= self.random.uniform(0.6, 1.5)
        if self.random.random() < 0.2:
            step = 2.0 ** round(math.log2(step))
        return {"scale": step, "zero_point": self.pick(-128, 0, *self.random.integers(-60, 60, 3))}

    def probability(self):
        return {"scale": 1 / 128 if self.dtype == "int16" else 1 / 256, "zero_point": -128}

    def levels(self, shape, how):
        """A constant of the activations' type."""
        limits = np.iinfo(self.dtype)
        index = self.constant(self.random.integers(limits.min, limits.max, shape), self.dtype)
        self.graph.tensors[index].quantization = self.graph.tensors[self.tensor(**how)].quantization
        self.graph.tensors.pop()
        return index

    def filters(self, *shape, axis=None, terms):
        """Weights over the whole of their type, scaled so that a sum is as large as its terms."""
        scale = 1 / 74 / terms**0.5 * self.random.uniform(0.7, 1.4)
        levels = self.random.integers(-127 - (self.random.random() < 0.2), 128, shape)
        if self.dtype == "uint8":
            return self.constant(levels + 128, "uint8", scale, self.between(90, 165))
        if axis is not None and self.random.random() < 0.8:
            scale = scale * self.random.uniform(0.3, 1.5, shape[axis])
        return self.constant(levels, "int8", scale, axis=axis or 0)

    def partner(self, x, how=None):
        """A second operand: an earlier result, an input or a constant, which may broadcast."""
        shape, kind = self.shape(x), self.random.random()
        alike = [y for y in self.made if self.shape(y) == shape and y != x]
        if alike and kind < 0.5 and not how:
            return self.pick(*alike)
        how = how or self.about(self.step(x))
        sizes = self.pick(shape, shape, [1] * (len(shape) - 1) + shape[-1:], [1] * len(shape))
        return self.input(*sizes, **how) if kind < 0.75 else self.levels(sizes, how)

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 1, 2, 3)}


def step(*names, dtypes=DTYPES, image=False):
    """Registers `function(net, name, x)`. With `image`, x has four axes."""

    def register(function):
        STEPS.update(dict.fromkeys(names, (function, dtypes, image)))
        return function

    return register


def _window(net, x, largest=3):
    _, height, width, _ = net.shape(x)
    kernel = [net.between(1, min(size, largest)) for size in (height, width)]
    strides = {f"stride{axis}": net.pick(1, 1, 2, 3) for axis in "HW"}
    return kernel, {**strides, "padding": net.between(0, 1), **net.activation()}


@step("CONV_2D", "DEPTHWISE_CONV_2D", image=True)
def convolution(net, name, x):
    (kernel, options), channels = _window(net, x, net.pick(3, 3, 5)), net.shape(x)[3]
    if not options["padding"] and net.random.random() < 0.2:
        options |= {"strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3}
    if name == "CONV_2D":
        count = net.between(1, 40)
        terms = math.prod(kernel) * channels
        weights = net.filters(count, *kernel, channels, axis=0, terms=terms)
    else:
        options["depthMultiplier"] = net.pick(1, 1, 1, 2)
        count = channels * options["depthMultiplier"]
        weights = net.filters(1, *kernel, count, axis=3, terms=math.prod(kernel))
    bias = net.bias(x, weights, count)
    return net.op(name, x, weights, bias, options=options, **net.about(net.step(x)))


@step("TRANSPOSE_CONV", image=True)
def transposed_convolution(net, name, x):
    (_, height, width, channels), size, count = net.shape(x), net.between(2, 4), net.between(1, 12)
    stride, is_valid = net.between(1, 2), net.between(0, 1)
    sizes = [n * stride + is_valid * (size - stride) for n in (height, width)]
    weights = net.filters(count, size, size, channels, axis=0, terms=size * channels)
    operands = [1, *sizes, count], weights, x, net.bias(x, weights, count)
    options = {"strideH": stride, "strideW": stride, "padding": is_valid}
    return net.op(name, *operands, options=options, **net.about(net.step(x)))


@step("FULLY_CONNECTED")
def dense(net, name, x):
    terms, count = net.shape(x)[-1], net.between(1, 40)
    weights = net.filters(count, terms, axis=net.pick(None, 0), terms=terms)
    options = {"keepNumDims": True, **net.activation()}
    bias = net.bias(x, weights, count)
    return net.op(name, x, weights, bias, options=options, **net.about(net.step(x)))


@step("BATCH_MATMUL", dtypes=SIGNED)
def matmul(net, name, x):
    *batch, _, terms = net.shape(x)
    shape, how = [*batch, net.between(1, 12), terms], net.about(0.01)
    y = net.input(*shape, **how) if net.random.random() < 0.7 else net.levels(shape, how)
    return net.op(name, x, y, options={"adjY": True}, **net.about(net.step(x) * terms**0.5))


@step("ADD", "SUB", "MUL")
def arithmetic(net, name, x):
    y = net.partner(x, net.like(x) if net.random.random() < 0.15 else None)
    scale = net.step(x) * net.step(y) * 60 if name == "MUL" else net.step(x) + net.step(y) / 2
    operands = net.pick((x, y), (y, x))
    return net.op(name, *operands, options=net.activation(), **net.about(scale))


@step("SQUARED_DIFFERENCE", dtypes=["int8"])
def squared_difference(net, name, x):
    return net.op(name, x, net.partner(x), **net.about(net.step(x) ** 2 * 100))


@step("MAXIMUM", "MINIMUM")
def extreme(net, name, x):
    return net.op(name, x, net.partner(x, net.like(x)), **net.like(x))


@step("PRELU", dtypes=BYTES)
def prelu(net, name, x):
    slopes = net.levels(net.shape(x)[-1:], net.about(0.005))
    return net.op(name, x, slopes, **net.about(net.step(x)))


@step("RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE")
def rescaled(net, name, x):
    return net.op(name, x, **net.pick(net.like(x), net.about(net.step(x))))


@step("ABS", "EXP", dtypes=SIGNED)
@step("ELU", "GELU", dtypes=["int8"])
@step("HARD_SWISH", dtypes=BYTES)
def function(net, name, x):
    return net.op(name, x, **net.about(net.step(x)))


@step("LEAKY_RELU")
def leaky_relu(net, name, x):
    options = {"alpha": net.pick(0.01, 0.1, 0.25, 1.5)}
    return net.op(name, x, options=options, **net.pick(net.like(x), net.about(net.step(x))))


@step("LOGISTIC")
def sigmoid(net, name, x):
    return net.op(name, x, **net.probability())


@step("TANH")
def tanh(net, name, x):
    return net.op(name, x, scale=1 / 128, zero_point=0)


@step("RSQRT", "LOG", dtypes=SIGNED)
def of_positive(net, name, x):
    positive = net.op("RELU", x, scale=net.step(x), zero_point=-128)
    return net.op(name, positive, **net.about(0.03))


@step("SOFTMAX")
def softmax(net, name, x):
    return net.op(name, x, options={"beta": net.pick(1.0, 1.0, 0.5)}, **net.probability())


@step("LOG_SOFTMAX", dtypes=["int8"])
def log_softmax(net, name, x):
    return net.op(name, x, scale=1 / 16, zero_point=127)


@step("L2_NORMALIZATION", dtypes=BYTES)
def l2_normalize(net, name, x):
    return net.op(name, x, table="l2norm", scale=1 / 128, zero_point=0)


@step("MAX_POOL_2D", "AVERAGE_POOL_2D", image=True)
def pool(net, name, x):
    kernel, options = _window(net, x, net.pick(2, 3, 8))
    if net.random.random() < 0.2:
        kernel, options["padding"] = net.shape(x)[1:3], 1
    options |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    return net.op(name, x, table="pool2d", options=options, **net.like(x))


@step("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def reduce(net, name, x):
    rank = len(net.shape(x))
    axes = net.pick([rank - 1], [net.between(0, rank - 1)], [1, 2][: rank - 1])
    count = math.prod(net.shape(x)[axis] for axis in axes)
    how = net.about(net.step(x) * (count if name == "SUM" else 1) ** 0.5)
    how = net.like(x) if "REDUCE" in name or net.random.random() < 0.3 else how
    return net.op(name, x, axes, table="reducer", options={"keepDims": True}, **how)


@step("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", image=True)
def resize(net, name, x):
    sizes, factor = net.shape(x)[1:3], net.pick(2, 2, 4, 3)
    option = net.pick("", "alignCorners", "halfPixelCenters")
    corner = option == "alignCorners"
    sizes = [(size - corner) * factor + corner for size in sizes]
    return net.op(name, x, sizes, options={option: True} if option else {}, **net.like(x))


@step("CONCATENATION")
def concatenation(net, name, x):
    how = net.about(net.step(x)) if net.dtype == "uint8" else net.like(x)
    y, options = net.input(*net.shape(x), **how), {"axis": net.between(1, len(net.shape(x)) - 1)}
    return net.op(name, x, y, options=options, **net.like(x))


@step("PAD", "MIRROR_PAD")
def pad(net, name, x):
    widths = [[net.between(0, min(2, n - 1)) for _ in range(2)] for n in net.shape(x)]
    return net.op(name, x, widths, **net.like(x))


@step("TRANSPOSE")
def transpose(net, name, x):
    order = [0, *(1 + net.random.permutation(len(net.shape(x)) - 1))]
    return net.op(name, x, order, **net.like(x))


@step("RESHAPE")
def reshape(net, name, x):
    shape = net.shape(x)
    return net.op(name, x, net.pick([-1, shape[-1]], [1, -1, 1, shape[-1]]), **net.like(x))


@step("SLICE")
def slice_(net, name, x):
    starts = [net.between(0, size // 2) for size in net.shape(x)]
    return net.op(name, x, starts, [-1] * len(starts), **net.like(x))


def random_file(seed, names=None, dtype=None, length=None):
    """The file, and the names of the operators that were chosen for it."""
    dtype = dtype or np.random.default_rng(seed).choice(DTYPES, p=(0.7, 0.15, 0.15))
    net, chosen = RandomNet(seed, str(dtype)), []
    sizes = net.between(2, 12), net.between(2, 12), net.pick(1, 3, 8, 16, net.between(2, 40))
    x = net.input(1, *sizes, **net.about(0.04))
    for _ in range(length or net.between(1, 6)):
        shape = net.shape(x)
        if math.prod(shape) > 20_000:
            break
        is_image = len(shape) == 4 and shape[0] == 1
        possible = [
            name
            for name, (_, dtypes, needs_image) in STEPS.items()
            if dtype in dtypes and (is_image or not needs_image) and name in (names or STEPS)
        ]
        chosen.append(name := net.pick(*possible))
        net.made.append(x)
        x = STEPS[name][0](net, name, x)
        content = net.finish(x)
    return content, chosen
