"""The ops that are computed with simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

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
