"""Ranks the int8 tensors by the error that int16 would remove, for the cycles that it would add."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ethosc.graph.model import Call
from ethosc.graph.signature import Signature
from ethosc.graph.traits import Trait
from ethosc.ir import INT8, INT16
from ethosc.quantize.candidate import Candidate, Cost, Evaluator
from ethosc.quantize.config import QuantConfig, ranges_around, setting_for
from ethosc.quantize.plan import range_owners
from ethosc.quantize.samples import Samples
from ethosc.quantize.sensitivity import Noise, estimate_noise

# An operation that moves or rescales a tensor takes about this long for each element.
CYCLES_PER_ELEMENT = 0.25


@dataclass(frozen=True)
class Promotable:
    """Ranges that become int16 together, such as the two ends of a state."""

    calls: tuple[Call, ...]
    noise: float
    price: float
    is_edge: bool
    """The caller sees it, so firmware would have to change."""
    is_state: bool


class Promoter:
    def __init__(
        self,
        base: Candidate,
        signature: Signature,
        config: QuantConfig,
        samples: Samples,
        evaluator: Evaluator,
    ) -> None:
        self.base, self.signature, self.config = base, signature, config
        self.samples, self.evaluator = samples, evaluator

    def widened(self, chosen: Iterable[Promotable], start: Candidate | None = None) -> Candidate:
        start = start or self.base
        wide = {call: INT16 for each in chosen for call in each.calls}
        return replace(start, dtypes={**start.dtypes, **wide})

    @cached_property
    def noise(self) -> Noise:
        return estimate_noise(self.base.model, self.base.quants, self.samples, centred=True)

    @cached_property
    def ranked(self) -> list[Promotable]:
        """The best buy first. What the user has set to int8 is not among them."""
        base, model, signature = self.base, self.base.model, self.signature
        structure, costs = base.storage.structure, self.evaluator.costs(base)
        owner = range_owners(structure)
        sharers: dict[Call, list[Call]] = {}
        for call, own in owner.items():
            sharers.setdefault(own, []).append(call)
        seen = [*model.inputs[: len(signature.arguments)], *model.outputs[: len(signature.results)]]
        edges = {owner.get(x) for x in seen if isinstance(x, Call)}
        ends = (
            (owner.get(model.inputs[tie.input]), owner.get(model.outputs[tie.output]))
            for tie in signature.state
        )
        state = {call: pair[0] for pair in ends for call in pair if call}
        pinned = ranges_around(
            structure, lambda call: setting_for(call, self.config.by_module, None) is INT8
        )
        groups: dict[object, list[Call]] = {}
        for call, quant in base.quants.items():
            if quant.dtype is INT8 and not (call.quant or call in base.dtypes or call in pinned):
                groups.setdefault(state.get(call) or call.group or call, []).append(call)
        found = [
            Promotable(
                tuple(calls),
                sum(self.noise.rounding[x] + self.noise.clipping[x] for x in calls),
                sum(self._price(sharers.get(x, [x]), costs) for x in calls),
                not edges.isdisjoint(calls),
                any(x in state for x in calls),
            )
            for calls in groups.values()
        ]
        # The error in a state adds up from call to call, which one call's gradient cannot show.
        return sorted(found, key=lambda x: (not x.is_state, -x.noise / x.price))

    def _price(self, stored: Sequence[Call], costs: dict[Call, Cost]) -> float:
        """A layer takes twice the arithmetic, unless it waits for its weights all the same."""
        price = CYCLES_PER_ELEMENT * stored[-1].numel()
        for user in dict.fromkeys(x for call in stored for x in self.base.model.users[call]):
            cost = costs.get(user, Cost())
            if not user.has(Trait.WEIGHTED):
                price += cost.cycles / 2
            elif cost.constant_cycles > cost.cycles / 2:
                price += max(2 * cost.least_cycles - cost.cycles, 0)
            else:
                price += cost.cycles
        return price
