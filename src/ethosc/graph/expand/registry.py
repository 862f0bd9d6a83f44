"""The ops that are computed with simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ethosc.graph.model import Call, apply, complete, leaves
from ethosc.graph.traits import overloads

Function = TypeVar("Function", bound=Callable[..., Any])
EXPANSIONS: dict[Any, Callable[..., Any]] = {}


def expands(*ops: Any) -> Callable[[Function], Function]:
    """Registers `function(op, *the op's arguments)`, which computes the op with simpler ones.

    It runs before calibration, so what it makes gets ranges of its own. Tensors arrive as `Call`s,
    or as themselves if constant. It returns `NotImplemented` to leave a call as it is.
    """

    def register(function: Function) -> Function:
        EXPANSIONS.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def expanded(op: Any, *args: Any, **kwargs: Any) -> Any:
    """`apply`, for an op that may have an expansion itself."""
    args, kwargs = complete(op, args, kwargs)
    if op in EXPANSIONS and any(isinstance(leaf, Call) for leaf in leaves((args, kwargs))):
        result = EXPANSIONS[op](op, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return apply(op, *args, **kwargs)


def widened(x: Any) -> Any:
    """x as int16, if it is a step of the expansion at hand. What the op was given is left alone."""
    if isinstance(x, Call) and x.scope is None and x.is_float:
        x.wide = True
    return x
