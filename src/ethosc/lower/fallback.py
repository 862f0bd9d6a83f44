"""Decides which calls fall back to the CPU. Lowering and Vela only say what they refuse."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from ethosc.graph.model import Call

T = TypeVar("T")
Reasons = Mapping[Call, str]
"""The calls that cannot run on the NPU, and why."""


class Refused(Exception):
    def __init__(self, reasons: Reasons) -> None:
        self.reasons = reasons


def falling_back(attempt: Callable[[Reasons], T], reasons: Reasons) -> T:
    """Repeats `attempt`, with all the calls that it has `Refused` so far left to the CPU."""
    while True:
        try:
            return attempt(reasons)
        except Refused as refusal:
            if refusal.reasons.keys() <= reasons.keys():
                raise AssertionError("a call was refused that is on the CPU already") from refusal
            reasons = {**reasons, **refusal.reasons}
