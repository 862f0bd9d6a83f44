"""Seeded random models: a few ops from every family, wired with branches and broadcasts.

A step is drawn by a function of a random source and the tensors at hand. It returns a module or a
function, and the tensors to call it on. A draw that PyTorch rejects is simply drawn again.
"""

import copy
import math
import random
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn
from witness import CHIPS, Fn

MAX_ELEMENTS = 12_000
FAMILIES = {}


def family(draw):
    FAMILIES[draw.__name__] = draw
    return draw


def ints(r, count, *choices):
    return tuple(r.choice(choices) for _ in range(count))


def some_axes(r, x):
    return tuple(r.sample(range(x.ndim), r.randint(1, x.ndim)))


def with_space(r, x):
    """How many spatial axes x has as (batch, channels, *space)."""
    if not 3 <= x.ndim <= 5:
        raise ValueError
    return x.ndim - 2


def randomized(module):
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    return module


@family
def convolution(r, x, y):
    rank, channels = with_space(r, x), x.shape[1]
    groups = r.choice(
        [1, 1, channels, r.choice([g for g in range(1, channels + 1) if channels % g == 0])]
    )
    kernel = ints(r, rank, 1, 1, 2, 3, 3, 3, 4, 5, 9)
    stride, dilation = ints(r, rank, 1, 1, 1, 2, 2, 3, 4, 5, 8), ints(r, rank, 1, 1, 1, 1, 2, 3, 4)
    padding = r.choice([ints(r, rank, 0, 0, 1, 1, 2, 5), tuple(k // 2 for k in kernel), "same"])
    mode = r.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"])
    outputs = groups * r.choice([1, 1, 2, 3] if groups > 1 else [1, 3, 8, 16, 17])
    kind = getattr(nn, f"Conv{rank}d")
    return kind(
        channels, outputs, kernel, stride, padding, dilation, groups, r.random() < 0.7, mode
    ), x


@family
def transposed_convolution(r, x, y):
    rank, channels = with_space(r, x), x.shape[1]
    groups = r.choice([1, 1, r.choice([g for g in range(1, channels + 1) if channels % g == 0])])
    stride = ints(r, rank, 1, 2, 2, 3, 4, 5)
    extra = tuple(r.randrange(s) for s in stride)
    kind = getattr(nn, f"ConvTranspose{rank}d")
    geometry = ints(r, rank, 1, 2, 3, 4, 5), stride, ints(r, rank, 0, 0, 1, 2), extra, groups
    return kind(
        channels,
        groups * r.choice([1, 2, 4]),
        *geometry,
        r.random() < 0.7,
        ints(r, rank, 1, 1, 1, 2),
    ), x


@family
def pooling(r, x, y):
    rank, kind = with_space(r, x), r.choice(["Max", "Avg", "AdaptiveMax", "AdaptiveAvg"])
    layer = getattr(nn, f"{kind}Pool{rank}d")
    if kind.startswith("Adaptive"):
        return layer(ints(r, rank, 1, 1, 2, 3, 5, 7)), x
    kernel = ints(r, rank, 1, 2, 2, 3, 3, 4, 5, 9)
    stride = r.choice([kernel, ints(r, rank, 1, 1, 2, 3, 4, 6)])
    padding, ceil_mode = (
        tuple(r.choice([0, r.randint(0, k // 2)]) for k in kernel),
        r.random() < 0.3,
    )
    if kind == "Max":
        return layer(kernel, stride, padding, ints(r, rank, 1, 1, 1, 2, 3), ceil_mode=ceil_mode), x
    return layer(kernel, stride, padding, ceil_mode, r.random() < 0.5), x


@family
def resizing(r, x, y):
    rank = with_space(r, x)
    if rank == 2 and r.random() < 0.3:
        return r.choice([nn.PixelShuffle, nn.PixelUnshuffle, nn.ChannelShuffle])(
            r.choice([2, 3])
        ), x
    mode = r.choice(
        ["nearest", "nearest-exact", *[["linear", "bilinear", "trilinear"][rank - 1]] * 2]
    )
    how = r.choice(
        [
            {"scale_factor": r.choice([2, 2, 3, 4, 0.5, 1.5, 0.3])},
            {"size": ints(r, rank, 1, 4, 7, 12, 19)},
        ]
    )
    corners = None if mode.startswith("nearest") else r.random() < 0.5
    return nn.Upsample(**how, mode=mode, align_corners=corners), x


@family
def reduction(r, x, y):
    axes, axis, keep = some_axes(r, x), r.randrange(x.ndim), r.random() < 0.6
    return r.choice(
        [
            lambda x: x.mean(axes, keep),
            lambda x: x.sum(axes, keep),
            lambda x: x.amax(axes, keep),
            lambda x: x.amin(axes, keep),
            lambda x: x.max(axis, keep).values,
            lambda x: x.var(axes, keepdim=keep),
            lambda x: x.std(axes, correction=0, keepdim=keep),
            lambda x: torch.linalg.vector_norm(x, dim=axes, keepdim=keep),
            lambda x: torch.linalg.vector_norm(x, 1, axes, keep),
            lambda x: x.logsumexp(axes, keep),
            lambda x: x.cumsum(axis),
        ]
    ), x


@family
def normalization(r, x, y):
    axis, last = r.randrange(x.ndim), x.shape[-r.randint(1, min(x.ndim, 2)) :]
    channels = x.shape[min(1, x.ndim - 1)]
    groups = r.choice([g for g in range(1, channels + 1) if channels % g == 0])
    choice = r.randrange(8)
    if choice < 3:
        return [nn.Softmax(axis), nn.LogSoftmax(axis), Fn(lambda x: F.normalize(x, dim=axis))][
            choice
        ], x
    if choice == 3:
        return randomized(r.choice([nn.LayerNorm, nn.RMSNorm])(last, 1e-5, r.random() < 0.7)), x
    if choice == 4:
        return randomized(nn.GroupNorm(groups, channels)), x
    if choice == 5:
        return (lambda a, b: F.cosine_similarity(a, b, axis)), x, y
    kind = getattr(nn, f"{'Instance' if choice == 6 else 'Batch'}Norm{with_space(r, x)}d")
    return randomized(kind(channels, affine=r.random() < 0.7)), x


@family
def products(r, x, y):
    width, matrix = x.shape[-1], torch.randn(r.choice([1, 5, 16]), x.shape[-2])
    heads, causal = r.choice([h for h in (1, 2, 4) if width % h == 0]), r.random() < 0.5
    mask = torch.rand(x.shape[-2], x.shape[-2]).add(torch.eye(x.shape[-2])) > 0.4
    if max(x.shape[-2:]) > 40:
        return nn.Linear(width, r.choice([1, 7, 32])), x
    return r.choice(
        [
            (nn.Linear(width, r.choice([1, 7, 16, 33]), r.random() < 0.7), x),
            (nn.Linear(width, r.choice([4, 16])), x),
            (lambda x: matrix @ x, x),
            (lambda a, b: a @ b.transpose(-1, -2), x, y),
            (lambda a, b: torch.einsum("...ij,...ik->...kj", a, b), x, y),
            (lambda a, b: F.scaled_dot_product_attention(a, b, b, is_causal=causal), x, y),
            (lambda x: F.scaled_dot_product_attention(x, x, x, mask), x),
            (
                Fn(
                    lambda m, x: m(x, x, x)[0],
                    nn.MultiheadAttention(width, heads, batch_first=causal),
                ),
                x,
            ),
            (nn.TransformerEncoderLayer(width, heads, 8, batch_first=True, norm_first=causal), x),
        ]
    )


@family
def recurrence(r, x, y):
    width, size = x.shape[-1], r.choice([3, 8, 16])
    if x.ndim == 2:
        cell = r.choice([nn.LSTMCell, nn.GRUCell, nn.RNNCell])(width, size, r.random() < 0.8)
        first = nn.Linear(width, size)
        if isinstance(cell, nn.LSTMCell):
            return Fn(lambda m, f, x: m(x, (f(x).tanh(), f(x)))[1], cell, first), x
        return Fn(lambda m, f, x: m(x, f(x)), cell, first), x
    if x.ndim != 3 or x.shape[1] > 5:
        raise ValueError
    options = {"batch_first": True, "bidirectional": r.random() < 0.3, "bias": r.random() < 0.8}
    layer = r.choice([nn.LSTM, nn.GRU, nn.RNN])(width, size, r.choice([1, 1, 2]), **options)
    pick = r.choice([lambda y: y[0], lambda y: y[0][:, -1], lambda y: y[1][-1]])
    return Fn(lambda m, x: pick(m(x)), layer), x


@family
def pointwise(r, x, y):
    gain = r.choice([-2.0, 0.125, 3.0])
    return r.choice(
        [
            *(
                kind()
                for kind in (nn.ReLU, nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
            ),
            *(kind() for kind in (nn.Hardswish, nn.ELU, nn.Softplus, nn.LeakyReLU, nn.Mish)),
            lambda x: x * gain + 1,
            lambda x: (x.abs() + 0.1).log(),
            lambda x: x.clamp(-0.5, gain),
            lambda x: (x * 1.5).relu_(),
            lambda x: x.clone().mul_(gain).add_(x.tanh()),
            lambda x: x.square().add(0.01).sqrt(),
        ]
    ), x


@family
def arithmetic(r, x, y):
    constant = torch.randn([r.choice([1, n]) for n in x.shape[r.randrange(x.ndim) :]])
    axes = some_axes(r, x)
    return r.choice(
        [
            *(
                (op, x, y)
                for op in (torch.add, torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum)
            ),
            (lambda a, b: a / (b.abs() + 0.5), x, y),
            (lambda x: x * x.mean(axes, True).sigmoid(), x),
            (lambda x: x.amax(axes, True) - x, x),
            (lambda x: x * constant, x),
            (lambda x: constant - x, x),
            (lambda x: x * constant + constant, x),
            (lambda x: torch.maximum(x, constant), x),
            (nn.GLU(r.randrange(x.ndim)), x),
            (randomized(nn.PReLU(x.shape[min(1, x.ndim - 1)])), x),
        ]
    )


@family
def masking(r, x, y):
    compare, fixed = (
        r.choice([torch.gt, torch.ge, torch.lt, torch.le]),
        torch.rand(x.shape[-1]) > 0.5,
    )
    logic = r.choice([torch.logical_and, torch.logical_or, torch.logical_xor, torch.bitwise_and])
    return r.choice(
        [
            (lambda a, b: torch.where(compare(a, b), a, -b), x, y),
            (lambda a, b: a.masked_fill(compare(b, 0.3), -1.0), x, y),
            (lambda a, b: logic(a > 0.1, ~compare(a, b)).float() * b, x, y),
            (lambda a, b: torch.where(fixed, a, b), x, y),
            (lambda x: x.masked_fill(fixed, 0), x),
        ]
    )


@family
def spectra(r, x, y):
    size = r.choice([8, 12, 16, 30])
    hop, window, centred = (
        r.choice([size // 4, size // 2]),
        torch.hann_window(size),
        r.random() < 0.5,
    )
    bands, axis = torch.randint(1, 100, (r.choice([3, 8]), size // 2 + 1)) / 99, r.randrange(x.ndim)
    if x.shape[axis] > 64:
        raise ValueError

    def stft(x):
        rows = x.flatten(0, -2) if x.ndim > 1 else x
        return torch.stft(rows, size, hop, window=window, center=centred, return_complex=True)

    return r.choice(
        [
            lambda x: stft(x).abs(),
            lambda x: (bands @ stft(x).abs().square() + 0.1).log(),
            lambda x: torch.view_as_real(torch.fft.rfft(x, dim=axis)),
            lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=axis) * (0.5 + 0.3j), size, axis),
        ]
    ), x


@family
def lookups(r, x, y):
    """At positions that the model computes. The greatest of a column is always a valid one."""
    axis = r.randrange(x.ndim)
    if x.shape != y.shape or not 1 < x.shape[axis] <= 40:
        raise ValueError
    before = (slice(None),) * axis

    def places(b):
        return b.movedim(axis, 0).reshape(b.shape[axis], -1)[:, :3].argmax(0)

    return (
        r.choice(
            [
                lambda a, b: a.gather(axis, b.argmax(axis, keepdim=True)),
                lambda a, b: a.index_select(axis, places(b)),
                lambda a, b: a[(*before, places(b))],
                lambda a, b: a.index_copy(axis, places(b)[:1], b.narrow(axis, 0, 1)),
            ]
        ),
        x,
        y,
    )


class Remembering(nn.Module):
    """Keeps `update(state, x)` in a buffer, and returns `read(old state, new state)`."""

    def __init__(self, first, update, read):
        super().__init__()
        self.function, self.read = update, read
        self.register_buffer("state", first)

    def forward(self, x):
        new = self.function(self.state, x)
        result = self.read(self.state, new).clone()
        self.state.copy_(new)
        return result


@family
def memory(r, x, y):
    axis = r.randrange(x.ndim)
    update = r.choice(
        [
            lambda state, x: x,
            lambda state, x: 0.7 * state + 0.3 * x,
            lambda state, x: (state + x).tanh(),
            lambda state, x: torch.cat([state, x], axis).narrow(axis, 1, x.shape[axis]),
        ]
    )
    read = r.choice([lambda old, new: new, lambda old, new: old - new, lambda old, new: old * new])
    return Remembering(torch.randn(x.shape), update, read), x


def assigned(x, axis):
    x = x * 2
    x.narrow(axis, 0, 1).mul_(-1)
    return x


@family
def rearrangement(r, x, y):
    axis, order, axes = r.randrange(x.ndim), r.sample(range(x.ndim), x.ndim), some_axes(r, x)
    size, step = x.shape[axis], r.choice([1, 1, 2, 3])
    start, picks = r.randrange(size), [r.randrange(size) for _ in range(r.randint(1, 12))]
    before = (slice(None),) * axis
    factor = r.choice([d for d in range(1, size + 1) if size % d == 0])
    widths, value = (
        ints(r, 2 * r.randint(1, min(x.ndim, 2)), 0, 1, 2, -1),
        r.choice([0.0, 0.0, 1.5]),
    )
    return r.choice(
        [
            (lambda x: x.permute(order), x),
            (lambda x: x.permute(order), x),
            (lambda x: x.flatten(max(axis - 1, 0), axis), x),
            (lambda x: x.unflatten(axis, (factor, -1)), x),
            (lambda x: x.reshape(x.shape[::-1]), x),
            (lambda x: x.unsqueeze(axis), x),
            (lambda x: x[(*before, slice(start, None, step))], x),
            (lambda x: x[(*before, picks)], x),
            (lambda x: x.select(axis, start), x),
            (lambda x: x.flip(axes), x),
            (lambda x: x.roll(start + 1, axis), x),
            (lambda x: x.unfold(axis, start + 1, step), x),
            (lambda x: x.repeat([1 + (i in axes) for i in range(x.ndim)]), x),
            (lambda x: x.repeat_interleave(step + 1, axis), x),
            (lambda x: torch.cat(x.split(start + 1, axis)[::-1][:3], axis), x),
            (lambda x: F.pad(x, widths, value=value), x),
            (lambda x: assigned(x, axis), x),
            (lambda a, b: torch.cat([a, b], axis), x, y),
            (lambda a, b: torch.cat([a, b, a], axis), x, y),
            (lambda a, b: torch.stack([a, b], axis), x, y),
        ]
    )


class Network(nn.Module):
    """Steps read earlier values by number: the inputs first, then each step's result."""

    def __init__(self, steps, outputs):
        super().__init__()
        self.layers = nn.ModuleList(
            step if isinstance(step, nn.Module) else Fn(step) for step, _ in steps
        )
        self.sources, self.outputs = [sources for _, sources in steps], outputs

    def forward(self, *inputs):
        values = list(inputs)
        for layer, sources in zip(self.layers, self.sources, strict=True):
            values.append(layer(*(values[index] for index in sources)))
        return tuple(values[x] if isinstance(x, int) else x(values) for x in self.outputs)


@dataclass(frozen=True)
class Case:
    steps: list
    outputs: list
    samples: list
    target: str
    wide: bool | None
    """None leaves the precision to the compiler."""

    @property
    def module(self):
        return Network(self.steps, self.outputs).eval()

    def simpler(self):
        """Cases with one output less, or with one step's result as the only output."""
        inputs = len(self.samples[0])
        for count in range(1, len(self.steps)):
            yield replace(self, steps=self.steps[:count], outputs=[inputs + count - 1])
        for index in range(len(self.outputs) if len(self.outputs) > 1 else 0):
            yield replace(self, outputs=self.outputs[:index] + self.outputs[index + 1 :])

    def __str__(self):
        def name(step):
            code = getattr(getattr(step, "function", step), "__code__", None)
            layers = " ".join(" ".join(map(str, getattr(step, "layers", []))).split())
            return (
                f"line {code.co_firstlineno} {layers[:200]}"
                if code
                else " ".join(str(step).split())[:200]
            )

        shapes = [tuple(x.shape) for x in self.samples[0]]
        lines = (
            f"  {len(shapes) + i} = {name(step)} {sources}"
            for i, (step, sources) in enumerate(self.steps)
        )
        return "\n".join([f"{self.target} wide={self.wide} {shapes} -> {self.outputs}", *lines])


def _shape(r):
    rank = r.choice([2, 3, 3, 4, 4, 4, 5])
    longest = {2: 300, 3: 60, 4: 24, 5: 9}[rank]
    space = (r.randint(1, longest) for _ in range(max(rank - 2, 1)))
    channels = [r.choice([1, 2, 3, 4, 8, 12, 16, 17, 32])] if rank > 2 else []
    return (r.choice([1, 1, 1, 2, 3]), *channels, *space)


def _is_usable(value):
    """Large enough to vary, and neither constant nor wild."""
    sized = (
        isinstance(value, torch.Tensor)
        and 0 < value.ndim <= 6
        and 1 < value.numel() <= MAX_ELEMENTS
    )
    return sized and value.std() > 1e-3 and value.abs().max() < 1e4


@torch.no_grad()
def draw_case(seed, families=None, length=None):
    r = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        shapes = [_shape(r)] * r.choice([1, 2, 2])
        shapes += [_shape(r)] * (r.random() < 0.1)
        if not all(1 < math.prod(shape) <= MAX_ELEMENTS for shape in shapes):
            continue
        offset, gain = r.choice([0, 0, 0.5, -1, 3]), r.choice([1, 1, 0.2, 5])
        samples = [tuple((torch.randn(s) + offset) * gain for s in shapes) for _ in range(2)]
        values, steps, count = list(samples[0]), [], length or r.randint(2, 12)
        nudged = [x * (1 + 3e-7 * torch.randn_like(x)) for x in values]
        for _ in range(30 * count):
            if len(steps) < count:
                _add_step(r, families or list(FAMILIES), values, nudged, steps)
        if len(steps) == count:
            break
    read = {index for _, sources in steps for index in sources}
    outputs = [index for index in range(len(shapes), len(values)) if index not in read]
    last, axis = len(values) - 1, r.randrange(values[-1].ndim)
    extras = [
        r.randrange(len(values)),
        last,
        lambda values: torch.ones(2),
        lambda values: values[last] > 0.1,
        lambda values: values[last].argmax(axis).int(),
        lambda values: values[last].argmin().int(),
    ]
    outputs += [r.choice(extras)] * (r.random() < 0.35 and not length)
    return Case(steps, outputs, samples, r.choice(CHIPS), r.choice([False, False, True, None]))


def _add_step(r, families, values, nudged, steps):
    """`nudged` are the values for inputs that differ in their last bits. A step whose result then
    changes much is only magnifying rounding noise, and so has no one right answer."""
    x = values[-1] if r.random() < 0.75 else r.choice(values)
    y = r.choice([v for v in values if v.shape == x.shape and v is not x] or [r.choice(values)])
    try:
        step, *arguments = FAMILIES[r.choice(families)](r, x, y)
        step = step.eval() if isinstance(step, nn.Module) else step
        sources = [next(i for i, v in enumerate(values) if v is a) for a in arguments]
        result = copy.deepcopy(step)(*arguments)
        other = copy.deepcopy(step)(*(nudged[index] for index in sources))
    except (RuntimeError, ValueError, IndexError, AssertionError, NotImplementedError):
        return
    is_new = _is_usable(result) and all(result is not value for value in values)
    if is_new and (other - result).abs().max() < 1e-3 * result.std():
        steps.append((step, sources))
        values.append(result)
        nudged.append(other)
