"""What the graph says about how an output should be judged."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.model import Call, Model, aten, map_leaves
from ethosc.graph.signature import Signature, State
from ethosc.graph.traits import Trait
from ethosc.ir import postorder
from ethosc.metrics import MAX_COLUMNS, Meter

PROBABILITIES = (aten.sigmoid.default, aten.hardsigmoid.default, aten.softmax.int)
AVERAGES = (aten.mean.dim, aten.avg_pool1d.default, aten.avg_pool2d.default)


@dataclass(frozen=True)
class Slices:
    parts: dict[str, np.ndarray]
    """A mask for each tensor that was joined into the output, since one range must serve them."""
    probabilities: frozenset[str]
    """The names of the parts that are probabilities, with "" if the whole output is one."""
    logits: tuple[Call, ...]
    """What those are computed from. A probability's error hangs on the rare sample that is near a
    decision, so a few samples cannot tell which of two candidates is better. Its logits can."""
    is_state: bool = False

    def meter(self, name: str, limits: tuple[float, float] | None = None) -> Meter:
        return Meter(name, self.parts, limits, self.probabilities, is_state=self.is_state)


WHOLE = Slices({}, frozenset(), (), is_state=True)


def slices_of_results(model: Model, signature: Signature) -> list[Slices]:
    """A state matters only through the other outputs, so beside those it is judged as a whole."""
    count, states = len(signature.results), {tie.output for tie in signature.state}
    fed_back = states if not states.issuperset(range(count)) else set()
    following = states_of(model, signature.state)
    return [
        WHOLE if index in fed_back else slices_of(x, following)
        for index, x in enumerate(model.outputs[:count])
    ]


def states_of(model: Model, state: Iterable[State]) -> dict[Call, Call]:
    """For each input that is a state, the call that gives its next value."""
    pairs = ((model.inputs[tie.input], model.outputs[tie.output]) for tie in state)
    return {old: new for old, new in pairs if isinstance(new, Call)}


def when_certain(output: Call, states: Mapping[Call, Call]) -> dict[Call, Tensor]:
    """The value of each call between some probabilities and the output, when they are all 1.

    The result is empty unless the output is then 1 too, as their average is and their sum is not.
    `states` has the next value of each state, which is how smoothing is followed.
    """

    def read(call: Call) -> list[Call]:
        return call.inputs if _averages(call) else []

    ends = [output]
    while True:
        calls = postorder(ends, read)
        if not (updates := [states[x] for x in calls if x in states and states[x] not in calls]):
            break
        ends += updates
    sources = [call for call in calls if not read(call) and call not in states]
    if not sources or any(x.op not in PROBABILITIES or not x.numel() for x in sources):
        return {}
    # Beside a sigmoid, a softmax is the weights of attention pooling.
    attends = any(x.op is not aten.softmax.int for x in sources)
    values: dict[Call, Tensor] = {}
    for call in calls:
        if read(call):
            values[call] = call.compute(values.__getitem__)
        elif attends and call.op is aten.softmax.int:
            values[call] = torch.ones(call.shape).softmax(call.args[1])
        else:
            values[call] = torch.ones(call.shape)
    peaks = (float(values[x].max()) if x.numel() else 0 for x in ends)
    return values if all(math.isclose(x, 1, rel_tol=1e-5) for x in peaks) else {}


def _averages(call: Call) -> bool:
    """Whether the call only pools, weighs or moves its inputs, which are all floats."""
    if not all(x.is_float for x in call.inputs):
        return False
    if call.op is aten.add.Tensor:
        return all(isinstance(x, Call) for x in call.args)
    pools = call.op in (aten.sum.dim_IntList, aten.mul.Tensor, aten.maximum.default, *AVERAGES)
    return pools or call.has(Trait.SELECTS) or _only_moves(call)


def slices_of(output: Any, states: Mapping[Call, Call] | None = None) -> Slices:
    """Follows the output back through every move and concatenation, however they are nested."""
    if not isinstance(output, Call) or not output.is_float:
        return Slices({}, frozenset(), ())
    calls = postorder([output], lambda call: call.inputs if _only_moves(call) else [])
    chances = [call for call in calls if call.op in PROBABILITIES]
    has_joins = any(call.op is aten.cat.default for call in calls)
    pieces = _pieces(output, calls) if has_joins else []
    parts, probabilities = {}, set()
    for number, (source, mask) in enumerate(pieces, 1):
        parts[name := f"part {number}, from {source.origin}"] = mask
        probabilities |= {name} if source in chances else set()
    if all(call in chances or _only_moves(call) for call in calls):
        probabilities.add("")
    elif averaged := [x for x in when_certain(output, states or {}) if x.op in PROBABILITIES]:
        chances, probabilities = averaged, probabilities | {""}
    return Slices(parts, frozenset(probabilities), tuple(map(_logits, chances)))


def _only_moves(call: Call) -> bool:
    """A clamp counts, since a stated range adds one. So does a copy, which a quantized program
    has wherever it rounds again."""
    rearranges = call.has(Trait.SELECTS) and not call.has(Trait.POOLS | Trait.EXTREME)
    alone = rearranges or call.has(Trait.CLAMPS) or call.op is aten.constant_pad_nd.default
    return call.op in (aten.cat.default, aten.clone.default) or (alone and len(call.inputs) == 1)


def _pieces(output: Call, calls: list[Call]) -> list[tuple[Call, np.ndarray]]:
    """Each operand of an innermost concatenation gets a number, which is moved as its values are.

    The steps of a recurrent layer are one piece. Where there are very many pieces, as from a loop,
    so are all that come from one place in the model.
    """
    sources: list[Call] = []
    numbered: dict[Call, Tensor] = {}
    moved_from: dict[Call, Call] = {}

    def numbers(x: Call | Tensor) -> Tensor:
        if isinstance(x, Call) and x not in numbered:
            sources.append(moved_from[x])
            return torch.full(x.shape, float(len(sources)))
        return numbered[x] if isinstance(x, Call) else torch.zeros(x.shape)

    for call in calls:
        source = call.inputs[0] if _only_moves(call) else None
        if call.op is aten.cat.default:
            numbered[call] = torch.cat(map_leaves(numbers, call.args[0]), call.args[1])
        elif source not in numbered:
            moved_from[call] = moved_from[source] if source else call
        elif call.has(Trait.CLAMPS) or call.op is aten.constant_pad_nd.default:
            widths = [] if call.has(Trait.CLAMPS) else call.args[1]
            numbered[call] = torch.nn.functional.pad(numbered[source], widths)
        else:
            numbered[call] = call.compute(numbered.__getitem__)

    labels = numbered[output].numpy()
    groups: dict[Hashable, list[int]] = {}
    for number in map(int, np.unique(labels[labels > 0])):
        source = sources[number - 1]
        key = source.origin if len(sources) > MAX_COLUMNS else source.group or number
        groups.setdefault(key, []).append(number)
    pieces = [(sources[each[0] - 1], np.isin(labels, each)) for each in groups.values()]
    return [x for x in pieces if not x[1].all()] if len(pieces) <= MAX_COLUMNS else []


def _logits(probability: Call) -> Call:
    """The steps of a table before a sigmoid are never stored, so they are passed over."""
    x = probability.inputs[0]
    is_table = probability.has(Trait.POINTWISE)
    while is_table and x.has(Trait.POINTWISE) and len(x.inputs) == 1 and _has_only_scalars(x):
        x = x.inputs[0]
    return x


def _has_only_scalars(call: Call) -> bool:
    return call.inputs[0].is_float and all(
        x.numel() == 1 for x in call.args if isinstance(x, Tensor)
    )


def unknown_calls(model: Model) -> set[Call]:
    """The calls whose values nobody knows: an operator that cannot be run, and all after it."""
    found: set[Call] = set()
    for call in model.calls:
        if (call.scope and call.scope.is_opaque) or not found.isdisjoint(call.inputs):
            found.add(call)
    return found


def calls_before(calls: Iterable[Call]) -> set[Call]:
    """These calls, and all that they depend on."""
    return set(postorder(calls, lambda call: call.inputs))
