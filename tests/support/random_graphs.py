"""Seeded random IR graphs. Most of Vela's faults lie in how it fuses a few neighbouring ops.

A graph takes a hundredth of a model's time, and puts together ops that models seldom do.
"""

import math
import random
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.ir import INT8, INT16, INT32, Requant, Span
from ethosc.target.activations import SIGMOID_KNOTS

MAX_ELEMENTS = 40_000
STEPS = []


def step(weight):
    def register(draw):
        STEPS.extend([draw] * weight)
        return draw

    return register


class Drawing:
    """A graph in the making, with each node's value so that scales can be made to fit."""

    def __init__(self, seed, limits):
        self.limits = limits
        self.r, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.values, self.nodes = {}, []

    def value(self, node):
        if node not in self.values:
            self.values[node] = np.asarray(node.op.evaluate(*map(self.value, node.inputs)))
        return self.values[node]

    def levels(self, shape, dtype):
        reach = min(dtype.max, 30_000)
        return self.numbers.integers(-reach, reach, shape, dtype.numpy, endpoint=True)

    def input(self, shape, dtype):
        if dtype is INT32:
            return ir.Rescale(0, Requant.of(3, 0, INT32))(self.input(shape, INT16))
        node = ir.Input(tuple(shape), dtype)()
        self.values[node] = self.levels(shape, dtype)
        return node

    def like(self, shape, dtype, constant=0.15):
        """An earlier tensor of this size and type, a constant, or a new input."""
        same = [x for x in self.nodes if (x.size, x.dtype) == (math.prod(shape), dtype)]
        if self.r.random() < constant:
            return ir.Const(self.levels(shape, dtype))()
        if same and self.r.random() < 0.6:
            return ir.reshape(self.r.choice(same), *shape)
        return self.input(shape, dtype)

    def zero_point(self, dtype):
        return self.r.choice([0, -128, self.r.randint(-128, 127)]) if dtype is INT8 else 0

    def scaled(self, make, source, *, channels=1, bits=31, plain=False):
        """`make` takes a Requant. This gives it one under which the result fills its type."""
        dtype = self.r.choice([source, source, source, INT8, INT16, INT32])
        peak = np.abs(self.value(make(Requant.unit(INT32, bits=bits))), dtype=np.int64).max()
        scale = min(dtype.max, 100_000) / max(peak, 100) * self.numbers.uniform(0.6, 1.4, channels)
        # TOSA leaves a rescale to 2**30 or more undefined, so a unit scale must stay below that.
        if plain and self.r.random() < 0.3 and peak < 2**29:
            scale = self.r.choice([1.0, 2.0 ** round(math.log2(scale[0]))])
        return make(Requant.of(scale, self.zero_point(dtype), dtype, bits))

    def span(self, size):
        kernel = self.r.choice([1, 1, 2, 3, 3, min(size, 9)])
        before, after = (self.r.choice([0, kernel // 2]) for _ in range(2))
        dilation = self.r.choice([1, 1, 1, 2, 3]) if kernel > 1 else 1
        return Span(kernel, self.r.choice([1, 1, 1, 2, 3, 4]), dilation, before, after)


def pixels(x):
    return ir.reshape(x, -1, *(1, 1, 1, *x.shape)[-3:])


@step(3)
def transpose(d, x):
    return ir.transpose(x, *d.r.sample(range(x.rank), x.rank))


@step(3)
def reshape(d, x):
    shape, rest = [], x.size
    for _ in range(d.r.randrange(4)):
        shape.append(d.r.choice([n for n in range(1, min(rest, 40) + 1) if rest % n == 0]))
        rest //= shape[-1]
    return ir.reshape(x, *shape, rest)


@step(3)
def narrow(d, x):
    axis = d.r.randrange(x.rank)
    start = d.r.choice([0, d.r.randrange(x.shape[axis])])
    return ir.narrow(x, axis, start, d.r.randint(1, x.shape[axis] - start))


@step(3)
def concat(d, x):
    axis = d.r.randrange(x.rank)
    sizes = (d.r.choice([x.shape[axis], 1, 16]) for _ in range(d.r.randint(1, 2)))
    parts = [x, *(d.like(ir.resized(x.shape, axis, n), x.dtype) for n in sizes)]
    return ir.concat(d.r.sample(parts, len(parts)), axis)


@step(2)
def pad(d, x):
    level = d.r.choice([0, -128, 5])
    return ir.pad(x, d.r.randrange(x.rank), d.r.randrange(3), d.r.randrange(3), level)


@step(2)
def take(d, x):
    axis = d.r.randrange(x.rank)
    every = np.arange(x.shape[axis])
    choices = every[::-1], every[::2], every.repeat(2), every.repeat(3), d.numbers.choice(every, 4)
    return ir.take(x, axis, d.r.choice(choices))


@step(1)
def shuffle(d, x):
    """Channels in groups: interleaved, or one of each group, or a run of them."""
    ir.require(x.shape[-1] % (groups := d.r.choice([2, 2, 3, 4])) == 0, "the groups are unequal")
    split = ir.reshape(x, -1, *d.r.sample([groups, x.shape[-1] // groups], 2))
    axis = d.r.choice([1, 2])
    one = ir.narrow(split, axis, d.r.randrange(split.shape[axis]), 1)
    return ir.reshape(d.r.choice([ir.transpose(split, 0, 2, 1), one]), *x.shape[:-1], -1)


@step(1)
def join_channels(d, x):
    others = [y for y in d.nodes if (y.shape[:-1], y.dtype) == (x.shape[:-1], x.dtype)]
    return ir.concat(d.r.sample([x, d.r.choice(others)], 2), x.rank - 1)


@step(1)
def pointwise(d, x):
    return convolution(d, x, (Span(), Span()))


@step(3)
def clamp(d, x):
    if x.dtype is INT32:
        return ir.Maximum()(x, ir.scalar(0, x))
    return ir.Clamp(d.r.choice([0, x.dtype.min // 2]), d.r.choice([x.dtype.max, 100]))(x)


@step(3)
def table(d, x):
    if x.dtype is INT8:
        entries = d.levels(256, d.r.choice([INT8, INT8, INT8, INT16]))
        return ir.Table(np.sort(entries) if d.r.random() < 0.3 else entries)(x)
    return ir.Table(d.levels(513, INT16) // 2)(x)


@step(1)
def flip_sign(d, x):
    """Of a new input, as for a camera's pixels."""
    flipped = ir.Table(np.arange(256).astype(np.int8))(d.input(x.shape, INT8))
    return d.r.choice([convolution, max_pool, binary])(d, flipped)


@step(2)
def sigmoid(d, x):
    scaling = Requant.of(d.r.choice([1, 3, 0.75, 5.3]), 0, INT32)
    return ir.Sigmoid(scaling, d.r.random() < 0.5, SIGMOID_KNOTS - (1 << 15))(x)


@step(3)
def rescale(d, x):
    zero_point = d.zero_point(x.dtype)
    return d.scaled(lambda out: ir.Rescale(zero_point, out)(x), x.dtype, plain=True)


@step(1)
def round_trip(d, x):
    """A rescale in another shape, which Vela fuses across both reshapes."""
    return ir.reshape(rescale(d, reshape(d, x)), *x.shape)


@step(5)
def binary(d, x):
    shape = d.r.choice([x.shape, [d.r.choice([1, n]) for n in x.shape]])
    a, b = d.r.sample([x, d.like(shape, x.dtype, constant=0.3)], 2)
    zero_points, kind = (d.zero_point(x.dtype), d.zero_point(x.dtype)), d.r.randrange(3)
    if kind == 0:
        return d.r.choice([ir.Maximum, ir.Minimum])()(a, b)
    if x.dtype is INT32:
        peaks = (int(np.abs(d.value(operand), dtype=np.int64).max()) for operand in (a, b))
        ir.require(max(peaks) < 2**23, "TOSA leaves an overflow undefined")
        add = ir.Add((1, d.r.choice([1, -1])), (0, 0), Requant.unit(INT32))
        return add(a, b) if kind == 1 else ir.Mul((0, 0), Requant.of(2**-17, 0, INT32))(a, b)
    if kind == 1:
        return d.scaled(lambda out: ir.Mul(zero_points, out)(a, b), x.dtype, plain=True)
    gains, _ = ir.add_gains(1, d.r.choice([1, -1, 0.3, -1.7]), x.dtype)
    return d.scaled(lambda out: ir.Add(gains, zero_points, out)(a, b), x.dtype)


@step(3)
def convolution(d, x, spans=None):
    x = pixels(x)
    spans = spans or d.r.choice([(Span(), Span()), tuple(map(d.span, x.shape[1:3]))])
    groups = d.r.choice([1, 1, x.shape[3]])
    outputs = groups if groups > 1 else d.r.choice([1, 5, 16, 24])
    weights = d.levels((outputs, *(s.kernel for s in spans), x.shape[3] // groups), INT8)
    if d.r.random() < 0.3:
        # Pruning leaves outputs that are constant, and inputs that nothing reads.
        weights[d.numbers.random(outputs) < 0.3] = 0
        weights[..., d.numbers.random(weights.shape[3]) < 0.4] = 0
    fixed = *spans, weights, d.levels(outputs, INT16).astype(int), groups, d.zero_point(x.dtype)
    bits = ir.conv_multiplier_bits(x.dtype)
    twice = d.r.random() < 0.3

    def make(out):
        out = replace(out, double_round=twice and x.dtype is out.dtype is INT8)
        return ir.Conv(*fixed, out)(x)

    return d.scaled(make, x.dtype, channels=outputs, bits=bits, plain=True)


@step(1)
def dilated(d, x):
    """With no stride, Vela can be left to split a wide dilation."""
    spans = []
    for _ in range(2):
        kernel, dilation = d.r.choice([2, 3, 3]), d.r.choice([1, 2, 3, 4, 6])
        widths = (d.r.choice([0, 1, dilation, dilation]) for _ in range(2))
        spans.append(Span(kernel, 1, dilation, *widths))
    return convolution(d, x, spans)


@step(1)
def in_blocks(d, x):
    """SPACE_TO_BATCH, a window, and BATCH_TO_SPACE."""
    x, (down, across) = pixels(x), (d.r.choice([1, 2, 3]) for _ in range(2))
    for axis, size in (1, down), (2, across):
        x = ir.pad(x, axis, 0, -x.shape[axis] % size, 0)
    n, height, width, c = x.shape
    x = ir.reshape(x, n, height // down, down, width // across, across, c)
    x = ir.reshape(ir.transpose(x, 2, 4, 0, 1, 3, 5), -1, height // down, width // across, c)
    y = d.r.choice([convolution, convolution, max_pool])(d, x)
    _, height, width, c = y.shape
    y = ir.transpose(ir.reshape(y, down, across, n, height, width, c), 2, 3, 0, 4, 1, 5)
    return ir.reshape(y, n, height * down, width * across, c)


@step(1)
def max_pool(d, x):
    x = pixels(x)
    return ir.MaxPool(*map(d.span, x.shape[1:3]))(x)


@step(2)
def reduction(d, x):
    axes, offset = (d.r.randrange(x.rank),), d.r.choice([0, 77])
    if d.r.random() < 0.4:
        return ir.Max(axes)(x)
    return d.scaled(lambda out: ir.Sum(axes, offset, out)(x), x.dtype, plain=True)


@step(1)
def product(d, x):
    ir.require(x.dtype is INT8, "int16 products are made of other ops")
    x = ir.reshape(x, -1, *(1, *x.shape)[-2:])
    other = d.like((x.shape[0], d.r.choice([1, 4, x.shape[1]]), x.shape[2]), INT8, constant=0)
    operands, zero_points = d.r.sample([x, other], 2), (d.zero_point(INT8), d.zero_point(INT8))
    ir.require(x.shape[0] * operands[1].shape[1] < 100, "too many NPU operations to be quick")
    return d.scaled(lambda out: ir.MatMul(zero_points, 0, out)(*operands), INT8)


@step(1)
def gather(d, x):
    ir.require(d.limits.gather and x.dtype is not INT32, "the chip cannot")
    rows = ir.reshape(x, -1, x.shape[-1])
    parts = []
    for _ in range(d.r.choice([1, 1, 1, 2])):
        parts.append(ir.Input((d.r.choice([1, 3, 16, 50]),), INT32)())
        d.values[parts[-1]] = d.numbers.integers(0, rows.shape[0], parts[-1].shape, np.int32)
    return ir.Gather()(rows, ir.concat(parts, 0))


@step(1)
def interpolate(d, x):
    x, factors = pixels(x), [d.r.choice([2, 2, 4]) for _ in range(2)]
    ir.require(d.limits.upscales(x.shape, *factors) and min(x.shape[1:3]) > 1, "the chip cannot")
    return ir.Interpolate(*factors)(x)


@step(1)
def upsample(d, x):
    x, factor = pixels(x), d.r.choice([2, 2, 2, 4, 8])
    for axis in 2, 1:
        x = ir.take(x, axis, np.arange(x.shape[axis]).repeat(factor))
    return x


THEMES = [
    [binary, binary, binary, table, table, table, rescale, clamp, reshape],
    [binary, binary, rescale, round_trip, reshape, convolution, max_pool],
    [rescale, rescale, rescale, reshape, binary, table, max_pool, narrow, concat],
    [convolution, convolution, binary, table, max_pool, narrow, narrow],
    [dilated, dilated, in_blocks, convolution, narrow, concat, table, pad, rescale, binary],
    [pointwise, pointwise, pointwise, shuffle, shuffle, join_channels, rescale, binary, clamp],
    [pointwise, pointwise, convolution, take, narrow, join_channels, table, reduction, pad],
    [upsample, upsample, narrow, concat, convolution, table, rescale, max_pool, binary, pad],
    [sigmoid, sigmoid, flip_sign, binary, rescale, clamp, table, narrow, concat, reshape, pad],
    [gather, binary, convolution, concat, reshape, table],
]


def graph_of(outputs):
    nodes = ir.postorder(outputs, lambda node: node.inputs)
    return ir.Graph(tuple(node for node in nodes if node.match(ir.Input)), tuple(outputs))


def draw_graph(seed, limits):
    """A graph, and values for its inputs."""
    d = Drawing(seed, limits)
    shape = [d.r.choice([1, 2, 3, 5, 8, 16, 19]) for _ in range(d.r.choice([2, 3, 3]))]
    shape = [d.r.choice([1, 1, 1, 2])] * d.r.randrange(2) + shape
    if d.r.random() < 0.15:
        # Only a tall tensor is computed in stripes.
        shape = [1, d.r.randint(20, 48), d.r.randint(8, 24), d.r.choice([3, 8, 16, 20])]
    d.nodes.append(d.input(shape, d.r.choice([INT8, INT8, INT16])))
    count = d.r.randint(3, 9)
    steps = STEPS
    if d.r.random() < 0.3:
        # Long runs of a few kinds of op make the chains and cascades that a wide mix seldom does.
        steps = d.r.choice(THEMES)
    while len(d.nodes) <= count:
        x = d.nodes[-1] if d.r.random() < 0.8 else d.r.choice(d.nodes)
        try:
            node = d.r.choice(steps)(d, x)
            if node not in d.nodes and 0 < min(node.shape) <= node.size <= MAX_ELEMENTS:
                d.value(node)
                d.nodes.append(node)
        except (ir.InvalidGraph, ValueError):
            continue
    computed = [node for node in d.nodes if node.inputs]
    read = {x for node in graph_of(computed).nodes for x in node.inputs}
    outputs = [node for node in computed if node not in read or d.r.random() < 0.1]
    graph = graph_of(outputs)
    return graph, [d.values[node] for node in graph.inputs]
