"""The layers that lose most, each with what could still be done about it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ethosc.graph.model import INPUT, Call
from ethosc.graph.signature import Signature
from ethosc.ir import INT8, INT16, Origin
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.plan import range_owners
from ethosc.quantize.sensitivity import Noise


@dataclass(frozen=True)
class Loss:
    origin: Origin
    share: float
    advice: str


def blame(noise: Noise, candidate: Candidate, signature: Signature) -> Iterator[Loss]:
    """Largest share first."""
    causes: dict[Origin, Counter[tuple[str, Call]]] = {}
    for cause in "rounding", "clipping", "weights":
        for call, amount in getattr(noise, cause).items():
            if cause != "weights" or call not in candidate.split:
                causes.setdefault(call.origin, Counter())[cause, call] += amount
    owner, edges = range_owners(candidate.storage.structure), candidate.model.edges(signature)
    held = {owner.get(call) for call, spec in edges if spec.integer is INT8}
    total = sum(amounts.total() for amounts in causes.values())
    for origin, amounts in sorted(causes.items(), key=lambda item: -item[1].total()):
        if amounts.total() > 0:
            cause, call = amounts.most_common(1)[0][0]
            advice = _advice(call, cause, candidate, is_held=call in held)
            yield Loss(origin, amounts.total() / total, advice)


def _advice(call: Call, cause: str, candidate: Candidate, *, is_held: bool) -> str:
    """A range that ethosc chose clips only what would make every other value round worse."""
    if candidate.statistics is None or call.quant:
        if cause == "clipping":
            return "values fall outside its range: calibrate with more varied data"
        return "it came quantized: only quantizing the float model again can change it"
    if cause == "weights":
        return "rounding its weights loses most: --min-sqnr gives them a second part"
    if candidate.quants[call].dtype is INT16:
        return "it is int16 already: its values span too many magnitudes for one range"
    if is_held:
        return "--io int8 holds it to int8: try --io int16, or leave --io out"
    if call.op == INPUT:
        return f"{cause} the input loses most: try --min-sqnr, or --io int16"
    if module := call.origin.module:
        return f"{cause} its result loses most: try --int16 {module}, or --min-sqnr"
    return f"{cause} its result loses most: try --min-sqnr, or --precision int16"
