"""The layers that lose most, each with what to try."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ethosc.graph.model import INPUT, Call
from ethosc.graph.qparams import QParams
from ethosc.ir import INT16, Origin
from ethosc.quantize.sensitivity import Noise


@dataclass(frozen=True)
class Loss:
    origin: Origin
    share: float
    advice: str


def blame(noise: Noise, quants: Mapping[Call, QParams]) -> Iterator[Loss]:
    """Largest share first."""
    causes: dict[Origin, Counter[str]] = {}
    calls: dict[Origin, Call] = {}
    for cause, amounts in vars(noise).items():
        for call, amount in amounts.items():
            causes.setdefault(call.origin, Counter())[cause] += amount
            calls[call.origin] = call
    total = noise.total
    for origin, amounts in sorted(causes.items(), key=lambda item: -item[1].total()):
        if amounts.total() > 0:
            call, cause = calls[origin], amounts.most_common(1)[0][0]
            is_wide = call in quants and quants[call].dtype is INT16
            yield Loss(origin, amounts.total() / total, _advice(call, cause, is_wide))


def _advice(call: Call, cause: str, is_wide: bool) -> str:
    if cause == "clipping":
        return "values fall outside its range: calibrate with more varied data"
    if cause == "weights":
        return "its weights lose most: train with QAT, or without outliers among them"
    if is_wide:
        return "it is int16 already: its values span too many magnitudes for one range"
    if call.op == INPUT:
        return "rounding the input loses most: try --min-sqnr, or --io int16"
    if module := call.origin.module:
        return f"rounding its result loses most: try --int16 {module}, or --min-sqnr"
    return "rounding its result loses most: try --min-sqnr, or --precision int16"
