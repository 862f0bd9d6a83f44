"""Which ATen ops have a rule. Registering a function is what makes an op supported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ethosc.graph.expand.registry import Function
from ethosc.graph.qparams import QParams
from ethosc.graph.traits import Trait, has_trait, overloads
from ethosc.graph.weights import Weights
from ethosc.ir import Shape
from ethosc.lower.value import Unsupported, Value
from ethosc.target import Limits


@dataclass(frozen=True)
class Context:
    """What a rule knows of the call that it lowers."""

    op: Any
    shape: Shape
    dtype: torch.dtype | None
    quant: QParams | None
    limits: Limits
    weights: Weights | None = None
    """For a layer, if the quantizer has chosen them. They stand for its weight and its bias."""
    double_round: bool = False

    @property
    def out(self) -> QParams:
        """How the result should be quantized. A rule may return another that loses little."""
        if self.quant is None:
            raise Unsupported("its result is not quantized")
        return self.quant


@dataclass(frozen=True)
class LoweringRule:
    lower: Callable[..., Value]
    needs: str
    """The field of `Limits` that a chip must have, if any."""


RULES: dict[Any, LoweringRule] = {}


def lowers(*ops: Any, needs: str = "") -> Callable[[Function], Function]:
    """Registers `function(ctx, *the op's arguments) -> Value`.

    Computed tensors arrive as `Value`s and constant ones as NumPy arrays. The first line of the
    docstring, if there is one, states the op's limits to users.
    """

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(overloads(*ops), LoweringRule(function, needs)))
        return function

    return register


def is_supported(op: Any) -> bool:
    return op in RULES or has_trait(op, Trait.POINTWISE)
