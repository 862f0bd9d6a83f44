"""A compile's settings, checked once and early."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

from ethosc.backend.schedule import Schedule
from ethosc.errors import InputError
from ethosc.graph.signature import InputFormat
from ethosc.ir import INT8, INT16, DType
from ethosc.quantize.config import QuantConfig
from ethosc.target import Target
from ethosc.target.runtimes import Runtime
from ethosc.tune import Goal

T = TypeVar("T")
Progress = Callable[[str, int, int | None], None]
"""Called with a stage's name, how many steps of it are done, and how many there are if known."""

PRECISIONS = {"int8": INT8, "int16": INT16}


@dataclass(frozen=True)
class Options:
    target: Target
    goal: Goal = field(default_factory=Goal)
    schedule: Schedule = field(default_factory=Schedule)
    io: DType | None = None
    quant: QuantConfig = field(default_factory=QuantConfig)
    input_format: InputFormat = field(default_factory=InputFormat)
    output_layout: str = "model"
    split_outputs: bool = False
    state: Mapping[str | int, str | int] = field(default_factory=dict)
    runtimes: tuple[Runtime, ...] = ()
    """The runtimes that will run the model, if the user named any."""
    counts_arena: bool = True
    """If false, the report and the budget count only the NPU's own memory."""
    require_npu: bool = False
    verify: bool = True
    progress: Progress = lambda stage, done, total: None


def choice(name: str, value: object, allowed: Mapping[str, T]) -> T:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return allowed[value.lower()]


def number(name: str, value: Any, least: float = -math.inf) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real) or not math.isfinite(value) or value < least:
        limit = f" of at least {least:g}" if math.isfinite(least) else ""
        raise InputError(f"{name} must be a number{limit}, not {value!r}")
    return float(value)


def named_ranges(ranges: Any) -> dict[str, tuple[float, float]]:
    try:
        pairs = {name: (float(low), float(high)) for name, (low, high) in (ranges or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"ranges must map names to pairs, such as {{'output0': (-8, 8)}}, not {ranges!r}"
        ) from None
    for name, (low, high) in pairs.items():
        if not -math.inf < low < high < math.inf:
            raise InputError(
                f"the range of {name} must be two finite numbers, the lower one first, "
                f"not ({low:g}, {high:g})"
            )
    return pairs
