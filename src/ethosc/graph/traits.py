"""What passes need to know about an op. Each op's traits are declared where it is registered."""

from __future__ import annotations

import enum
import functools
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


_DECLARED: dict[Any, Trait] = {}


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


def declare(traits: Trait, *ops: Any) -> None:
    for op in overloads(*ops):
        _DECLARED[op] = _DECLARED.get(op, Trait.NONE) | traits
    has_trait.cache_clear()


@functools.cache
def has_trait(op: Any, traits: Trait) -> bool:
    """Whether the op has any of `traits`, as declared here or as PyTorch tags it."""
    tags, found = getattr(op, "tags", ()), _DECLARED.get(op, Trait.NONE)
    if torch.Tag.nondeterministic_seeded in tags:
        found |= Trait.RANDOM
    elif torch.Tag.pointwise in tags:
        found |= Trait.POINTWISE
    return bool(found & traits)
