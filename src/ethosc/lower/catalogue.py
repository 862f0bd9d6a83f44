"""Every supported op with its limits, read from the registries."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ethosc import torch_private
from ethosc.graph.expand.complex import COMPLEX
from ethosc.graph.expand.registry import EXPANSIONS
from ethosc.graph.model import aten
from ethosc.graph.traits import Trait, has_trait
from ethosc.lower.integers import INTEGER_RULES
from ethosc.lower.registry import RULES
from ethosc.target.limits import LIMITS

_TABLE = "As a function of one tensor and of constants that are single numbers."
_FOURIER = "Of up to 4,096 points along each axis."
_TOPICS = {
    "arithmetic": "elementwise",
    "binary": "elementwise",
    "layers": "convolution",
    "shapes": "movement",
}
# These work on integers or complex numbers, or only serve training.
_NOT_TABLES = ("backward", "bitwise", "shift", "conj", "gcd", "lcm", "frexp", "foreach", "equal")


@dataclass(frozen=True)
class Entry:
    name: str
    topic: str
    limits: str
    families: tuple[str, ...]


def catalogue() -> list[Entry]:
    """By topic and name. An op that PyTorch defines in terms of these is supported as well."""
    entries = {name: Entry(name, "pointwise", _TABLE, tuple(LIMITS)) for name in _table_ops()}
    entries |= {name: Entry(name, "fourier", _FOURIER, tuple(LIMITS)) for name in _transforms()}
    functions = [*EXPANSIONS.items(), *((op, rule.lower) for op, rule in RULES.items())]
    for op, function in [*functions, *COMPLEX.items(), *INTEGER_RULES.items()]:
        if not torch_private.is_overload(op):
            continue
        name = op.overloadpacket.__name__
        is_twin = name.endswith("_copy") and op is not aten.index_copy.default
        if name.startswith("_") or is_twin or op.namespace != "aten":
            continue
        # An op is listed by what it does with floats, if it takes any.
        if name in entries and function in (COMPLEX.get(op), INTEGER_RULES.get(op)):
            continue
        needs = RULES[op].needs if op in RULES else ""
        families = tuple(
            family for family, limits in LIMITS.items() if not needs or getattr(limits, needs)
        )
        topic = function.__module__.rpartition(".")[2]
        earlier = (
            entries[name].limits if name in entries and entries[name].topic != "pointwise" else ""
        )
        entries[name] = Entry(
            name, _TOPICS.get(topic, topic), _limits(function) or earlier, families
        )
    return sorted(entries.values(), key=lambda entry: (entry.topic, entry.name))


def _limits(function: Callable[..., Any]) -> str:
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())


def _transforms() -> list[str]:
    return [f"fft_{name}" for name in dir(torch.fft) if re.fullmatch("i?[rh]?fft[2n]?", name)]


def _table_ops() -> set[str]:
    names = {name for name in (*dir(torch), *dir(torch.nn.functional)) if not name.startswith("_")}
    names |= {f"special_{name}" for name in dir(torch.special)} | {"log_sigmoid"}
    packets = ((name, getattr(aten, name, aten)) for name in names if not name.endswith("_"))
    return {
        name
        for name, packet in packets
        if torch_private.is_packet(packet)
        and not any(word in name for word in _NOT_TABLES)
        and any(has_trait(getattr(packet, each), Trait.POINTWISE) for each in packet.overloads())
    }
