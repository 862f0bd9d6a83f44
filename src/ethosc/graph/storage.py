"""How each call's result is stored, given the calls that have a range of their own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from ethosc.graph.model import Call
from ethosc.graph.qparams import INDEX, MASK, QParams
from ethosc.graph.signature import Signature
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait
from ethosc.graph.weights import Weights

# A uint8 is on the NPU as its bits, which only tables and moves can read.
_EXACT: dict[torch.dtype | None, QParams] = {
    torch.bool: MASK,
    torch.uint8: MASK,
    torch.int32: INDEX,
    torch.int64: INDEX,
}


@dataclass(frozen=True)
class Storage:
    structure: Structure
    stated: Mapping[Call, QParams]
    weights: Mapping[Call, Weights] = field(default_factory=dict)
    """A layer that has none here gets its own, rounded to the nearest."""
    is_calibrated: bool = False
    """ethosc chose the ranges, so no other tool's low bits need be kept."""

    def owner(self, call: Call) -> Call | None:
        return next((x for x in self.structure.range_sharers(call) if x in self.stated), None)

    def of(self, call: Call) -> QParams | None:
        if not call.is_float:
            return _EXACT.get(call.dtype)
        owner = self.owner(call)
        return self.stated[owner] if owner else None

    def entering(self, call: Call) -> QParams | None:
        """For a result that comes to the NPU from elsewhere, and may have no range of its own."""
        source = call
        while not (quant := self.of(source)) and source.has(Trait.SELECTS):
            source = source.inputs[0]
        users = self.structure.model.users[call]
        later = (self._through(user) for user in users if self.structure.passes_range(call, user))
        return quant or max(filter(None, later), key=lambda q: q.high - q.low, default=None)

    def _through(self, user: Call) -> QParams | None:
        return self.of(user) if len(self.structure.model.users[user.inputs[0]]) == 1 else None

    def required_by(self, signature: Signature) -> dict[Call, QParams]:
        """The inputs and outputs that must be stored just so, to be as `signature` says."""
        model, required = self.structure.model, {}
        for call, spec in model.edges(signature):
            if spec.quant:
                required[call] = spec.quant
            elif spec.integer and (quant := self.entering(call)) and quant.dtype != spec.integer:
                required[call] = QParams.covering(quant.low, quant.high, spec.integer)
        groups: list[list[Call]] = []
        for tie in signature.state:
            pair = model.inputs[tie.input], model.outputs[tie.output]
            tied = [call for call in pair if isinstance(call, Call)]
            # A delay line returns one state as the next, so that all of its stages are tied.
            for other in [group for group in groups if not set(group).isdisjoint(tied)]:
                groups.remove(other)
                tied += other
            groups.append(tied)
        for tied in groups:
            if known := [q for call in tied if (q := required.get(call) or self.entering(call))]:
                required |= dict.fromkeys(tied, QParams.covering_all(known))
        return required

    def described(self, signature: Signature, stored: Mapping[Call, QParams]) -> Signature:
        """`signature` with the scale of each integer edge. `stored` has those of regions' edges."""
        model = self.structure.model
        inputs, outputs = list(signature.inputs), list(signature.outputs)
        for specs, calls in (inputs, model.inputs), (outputs, model.outputs):
            for index, (spec, call) in enumerate(zip(specs, calls, strict=True)):
                if not isinstance(call, Call):
                    specs[index] = replace(spec, integer=None)
                elif spec.integer:
                    unused = QParams.covering(0, 1, spec.integer)
                    quant = stored.get(call) or self.entering(call) or unused
                    quant = quant.as_unsigned() if spec.unsigned else quant
                    specs[index] = replace(spec, quant=quant)
        return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))
