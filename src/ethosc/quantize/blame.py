"""The layers that lose most, each with what could still be done about it."""

from __future__ import annotations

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


def blame(
    noise: Noise, candidate: Candidate, signature: Signature, *, wide_edges: bool
) -> Iterator[Loss]:
    """Largest share first. Without `wide_edges`, the firmware takes no int16 input or output."""
    causes: dict[Origin, dict[tuple[str, Call], float]] = {}
    for cause in "rounding", "clipping", "weights":
        for call, amount in getattr(noise, cause).items():
            causes.setdefault(call.origin, {})[cause, call] = amount
    owner, held = range_owners(candidate.storage.structure), {}
    for call, spec in candidate.model.edges(signature):
        if not wide_edges and spec in (*signature.arguments, *signature.results):
            held[owner.get(call)] = "the board's firmware takes only 8 bits there"
        elif spec.integer is INT8:
            held[owner.get(call)] = "--io int8 holds it to int8: try --io int16, or leave --io out"
    for origin, amounts in sorted(causes.items(), key=lambda item: -sum(item[1].values())):
        if (lost := sum(amounts.values())) > 0:
            cause, call = max(amounts, key=amounts.__getitem__)
            advice = _advice(call, cause, candidate, held.get(call), wide_edges=wide_edges)
            yield Loss(origin, lost / noise.total, advice)


def _advice(
    call: Call, cause: str, candidate: Candidate, held: str | None, *, wide_edges: bool
) -> str:
    """A range that ethosc chose clips only what would make every other value round worse."""
    if candidate.statistics is None or call.quant:
        if cause == "clipping":
            return "values fall outside its range: calibrate with more varied data"
        return "it came quantized: only quantizing the float model again can change it"
    if cause == "weights":
        return "rounding its weights loses most: --min-sqnr gives them a second part"
    if candidate.quants[call].dtype is INT16:
        return "it is int16 already: its values span too many magnitudes for one range"
    if held:
        return held
    if not wide_edges:
        # The other ways to ask for int16 would change the inputs and outputs too.
        return f"{cause} its result loses most: try --min-sqnr"
    if call.op == INPUT:
        return f"{cause} the input loses most: try --min-sqnr, or --io int16"
    if module := call.origin.module:
        return f"{cause} its result loses most: try --int16 {module}, or --min-sqnr"
    return f"{cause} its result loses most: try --min-sqnr, or --precision int16"
