"""What passes need to know about an op. An op that is not listed here has no special trait."""

from __future__ import annotations

import enum
import functools
import operator
from typing import Any

import torch

from ethosc import torch_private


class Trait(enum.Flag):
    NONE = 0
    SELECTS = enum.auto()
    """Returns values of its first argument, so either range serves for both."""
    JOINS = enum.auto()
    """Returns values of several arguments, so its range serves for all of theirs."""
    MOVES = enum.auto()
    """Is a view, and so never looks at the bytes that it selects."""
    POINTWISE = enum.auto()
    CLAMPS = enum.auto()
    STEEP = enum.auto()
    """Near zero, it turns a small rounding error into a large one."""
    LOGARITHM = enum.auto()
    INVERTS = enum.auto()
    """Its result may span many magnitudes."""
    HOMOGENEOUS = enum.auto()
    """f(g * x) = g * f(x) for any g > 0, in each channel alone."""
    POOLS = enum.auto()
    """Slides a window over the axes after the channels."""
    WEIGHTED = enum.auto()
    """Takes an input, a weight and a bias."""
    LINEAR = enum.auto()
    """An error in any one input goes through in proportion."""
    SOFTMAX = enum.auto()
    """Reads scores, of which only the differences matter, and some of which may be masks."""
    EXTREME = enum.auto()
    """Picks the greatest or least value, which therefore must not be clipped."""
    NORM = enum.auto()
    INTEGERS = enum.auto()
    """Takes integer tensors too."""
    COUNTS = enum.auto()
    """May make integers of tensors that are not."""
    LOOKS_UP = enum.auto()
    """Its arguments after the first are positions, so int32 holds them."""
    RANDOM = enum.auto()


def overloads(*ops: Any) -> list[Any]:
    """A packet, such as `aten.flip`, stands for all of its overloads that change no argument."""
    found = []
    for op in ops:
        if torch_private.is_packet(op):
            members = (getattr(op, name) for name in op.overloads())
            found += [member for member in members if not torch_private.is_mutable(member)]
        else:
            found.append(op)
    return found


_REARRANGES = Trait.SELECTS | Trait.INTEGERS
# ATen ops by name. A name without an overload stands for all of that op's overloads.
_OPS = {
    _REARRANGES | Trait.MOVES: "reshape.default permute.default slice.Tensor",
    _REARRANGES: """
        expand.default flip.default roll.default repeat.default tile.default rot90.default
        repeat_interleave.self_int unfold.default unfold_copy.default diagonal.default
        diagonal_copy.default pad.default
        reflection_pad1d.default reflection_pad2d.default reflection_pad3d.default
        replication_pad1d.default replication_pad2d.default replication_pad3d.default
        upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """,
    _REARRANGES | Trait.LOOKS_UP: "index_select.default gather.default index.Tensor take.default",
    Trait.INTEGERS | Trait.LOOKS_UP: "embedding.default",
    Trait.JOINS | Trait.INTEGERS: "cat.default constant_pad_nd.default",
    Trait.JOINS | Trait.INTEGERS | Trait.LOOKS_UP: (
        "index_copy.default scatter.src index_put.default"
    ),
    Trait.JOINS: "maximum.default minimum.default",
    Trait.SELECTS | Trait.POOLS | Trait.HOMOGENEOUS: (
        "max_pool1d.default max_pool2d.default max_pool3d.default"
    ),
    Trait.SELECTS | Trait.EXTREME: "amax.default amin.default",
    Trait.EXTREME | Trait.COUNTS: "argmax.default argmin.default",
    Trait.WEIGHTED: """
        linear.default conv1d.default conv2d.default conv3d.default
        conv_transpose1d.default conv_transpose2d.input conv_transpose3d.input
    """,
    Trait.LINEAR: "add.Tensor sub.Tensor mul.Tensor addcmul.default where.self",
    Trait.LINEAR | Trait.COUNTS: "sum.dim_IntList mean.dim",
    Trait.SOFTMAX: "softmax.int log_softmax.int logsumexp.default",
    Trait.NORM: "layer_norm.default rms_norm.default",
    # Not every release of PyTorch tags these as pointwise.
    Trait.POINTWISE: """
        celu.default elu.default hardshrink.default hardsigmoid.default hardswish.default
        leaky_relu.default log_sigmoid.default mish.default selu.default softplus.default
        softshrink.default threshold.default
    """,
    Trait.POINTWISE | Trait.INTEGERS: "_to_copy.default",
    Trait.POINTWISE | Trait.CLAMPS: """
        relu.default relu6.default hardtanh.default clamp.default clamp_min.default
        clamp_max.default
    """,
    Trait.HOMOGENEOUS: "relu.default leaky_relu.default",
    Trait.STEEP: "sqrt.default",
    Trait.STEEP | Trait.LOGARITHM: "log.default log2.default log10.default log1p.default",
    Trait.STEEP | Trait.INVERTS: "reciprocal.default rsqrt.default",
}


@functools.cache
def _listed() -> dict[Any, Trait]:
    found: dict[Any, Trait] = {}
    for traits, names in _OPS.items():
        for op in overloads(*(operator.attrgetter(x)(torch.ops.aten) for x in names.split())):
            found[op] = found.get(op, Trait.NONE) | traits
    return found


@functools.cache
def has_trait(op: Any, traits: Trait) -> bool:
    """Whether the op has any of `traits`, as listed here or as PyTorch tags it."""
    tags, found = getattr(op, "tags", ()), _listed().get(op, Trait.NONE)
    if torch.Tag.nondeterministic_seeded in tags:
        found |= Trait.RANDOM
    elif torch.Tag.pointwise in tags:
        found |= Trait.POINTWISE
    return bool(found & traits)
