"""Which calls get a range of their own, and which need int16. Both doors quantize by this plan.

Tensors are rounded at the edges of what the NPU fuses, never inside it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ethosc.graph.model import INPUT, Call, aten, is_dynamic
from ethosc.graph.squares import is_steep
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait
from ethosc.lower.registry import is_supported

# A score below this is a mask, not a value that the range must hold.
MASKED = -1e3
# A masked score is stored this far below the lowest real one, where its softmax is nothing.
MASK_MARGIN = 12.0
# A mask that is added to scores must outweigh them too, whatever their spread.
TERM_MARGIN = 256.0


@dataclass(frozen=True)
class RangeSpec:
    wide: bool = False
    """Must be int16."""
    margin: float = 0.0
    """If it goes to a softmax, how far below its other values a masked one must be stored."""
    whole_range: bool = False
    """Its extremes matter more than the rest, so none may be clipped."""
    divides: bool = False
    """Is wide only because it is a reciprocal, which may span many magnitudes."""


def plan(structure: Structure) -> dict[Call, RangeSpec]:
    model, owner = structure.model, range_owners(structure)
    wide = {call for call in model.calls if call.wide}
    margins: dict[Call, float] = {}
    whole: set[Call] = set()
    for call in model.calls:
        if call in structure.front_ends:
            wide.update([call, *_before(call, lambda x: x.has(Trait.LINEAR), structure)])
        elif is_steep(call):
            wide |= _before(call, lambda x: x.has(Trait.LINEAR | Trait.CLAMPS), structure)
        elif call.has(Trait.SOFTMAX):
            earlier = _before(
                call, lambda x: x.has(Trait.LINEAR) and x.op is not aten.sum.dim_IntList, structure
            )
            for x, margin in _margins(call, earlier, structure).items():
                margins[owner.get(x, x)] = max(margin, margins.get(owner.get(x, x), 0))
            if any(x.op is aten.matmul.default or _has_mask(x) for x in earlier):
                wide |= earlier
        elif call.has(Trait.EXTREME):
            whole |= _before(call, lambda x: False, structure)
        elif call.has(Trait.NORM) and _is_scaled_next(call, structure):
            wide.add(call)
    # The CPU does not round these. A quantized program must, and int16 costs it nothing there.
    wide |= {call for call in _moved_on_cpu(structure) if owner.get(call) is call}
    inverses = {call for call in model.calls if call.has(Trait.INVERTS)}
    wide, whole, inverses = (
        {owner[x] for x in calls if x in owner} for calls in (wide, whole, inverses)
    )
    return {
        call: RangeSpec(
            wide=(call in wide or call in inverses) and call.op != INPUT,
            margin=margins.get(call, 0.0),
            whole_range=call in whole or call in margins,
            divides=call in inverses and call not in wide,
        )
        for call in model.calls
        if owner.get(call) is call
    }


def range_owners(structure: Structure) -> dict[Call, Call]:
    """For each float call that is stored, the call whose range it is stored in."""
    model = structure.model
    owner: dict[Call, Call] = {}
    waiting: dict[Call, list[Call]] = {}
    on_cpu = _moved_on_cpu(structure)
    for call in model.calls:
        if not call.is_float or call.is_static or structure.is_unrounded(call):
            continue
        if structure.angles.issuperset([call, *model.users[call]]) and call not in model.results:
            continue
        sharers = [x for source in dict.fromkeys(call.inputs) for x in waiting.pop(source, [])]
        user = model.only_user(call)
        if not sharers and _keeps_range(call) and call.inputs[0] in owner:
            owner[call] = owner[call.inputs[0]]
        elif call.quant:
            owner.update(dict.fromkeys([*sharers, call], call))
        elif not sharers and structure.is_inside_table(call):
            continue
        elif user and _defers(call, user, structure, on_cpu):
            waiting[call] = [*sharers, call]
        else:
            owner.update(dict.fromkeys([*sharers, call], call))
    return owner


def _moved_on_cpu(structure: Structure) -> set[Call]:
    """As far as can be told before lowering: what only moves the results of ops with no rule."""
    computed = {
        call
        for call in structure.model.calls
        if call.inputs
        and not call.is_static
        and (not is_supported(call.op) or (call.scope and call.scope.stays_float))
    }
    moved = structure.moved_on_cpu(computed) if computed else set()
    return {call for call in moved if call.is_float}


def _keeps_range(call: Call) -> bool:
    selects = call.has(Trait.SELECTS) or call.op is aten.dropout.default
    return selects and is_dynamic(call.args[0]) and not (call.scope and call.scope.stays_float)


def _defers(call: Call, user: Call, structure: Structure, on_cpu: set[Call]) -> bool:
    """An input keeps the range that the user's data has, unless it is only joined to others."""
    if call.group is not None or not structure.passes_range(call, user):
        return False
    if user in on_cpu and user.has(Trait.JOINS):
        return False
    return call.op != INPUT or (user.has(Trait.JOINS) and len(user.inputs) > 1)


def _before(call: Call, through: Callable[[Call], bool], structure: Structure) -> set[Call]:
    """The call's inputs, and theirs in turn for moves and for the calls that `through` accepts."""
    found: set[Call] = set()
    pending = list(call.inputs)
    while pending:
        if (x := pending.pop()) not in found and x.is_float and not x.is_static:
            found.add(x)
            squares = x.op is aten.mul.Tensor and x.args[0] is x.args[1]
            shared = len(structure.model.users[x]) > 1 and not x.has(Trait.SELECTS | Trait.JOINS)
            if (
                (through(x) or _keeps_range(x))
                and not squares
                and not shared
                and not x.has(Trait.WEIGHTED)
            ):
                pending += x.inputs
    return found


def _margins(softmax: Call, earlier: set[Call], structure: Structure) -> dict[Call, float]:
    """In each earlier call's own units, since a temperature may come after the mask."""
    margins = dict.fromkeys(softmax.inputs, MASK_MARGIN)
    for call in reversed(structure.model.calls):
        if call in margins and call in earlier:
            margin = margins[call]
            if call.op is aten.mul.Tensor and len(call.inputs) == 1:
                factor = call.args[call.args[0] is call.inputs[0]]
                margin /= max(float(torch.as_tensor(factor).abs().min()), 1e-3)
            elif call.op in (aten.add.Tensor, aten.sub.Tensor) and len(call.inputs) > 1:
                margin = max(margin, TERM_MARGIN)
            for x in earlier.intersection(call.inputs):
                margins[x] = max(margin, margins.get(x, 0))
    return margins


def _is_scaled_next(call: Call, structure: Structure) -> bool:
    """Whether a per-channel affine map follows, before which the result should not be rounded."""
    *_, last = structure.range_sharers(call)
    user = structure.model.only_user(last)
    scales = user is not None and user.op in (aten.addcmul.default, aten.mul.Tensor)
    return scales and user not in structure.source


def _has_mask(call: Call) -> bool:
    constants = (torch.as_tensor(x) for x in call.args if isinstance(x, Tensor | float))
    return call.op is aten.where.self or any(bool((x.float() <= MASKED).any()) for x in constants)
