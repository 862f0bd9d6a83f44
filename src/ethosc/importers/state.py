"""Makes a model's own state its last inputs and outputs, whatever format it came in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ethosc.graph.model import INPUT, Call, Model, aten


def with_state(
    inputs: Sequence[Call], outputs: Sequence[Any], updates: Mapping[Call, Any]
) -> Model:
    """The model, with the old and new values of `updates` as its last inputs and outputs.

    State that no output ever depends on, such as a count of batches, is left out.
    """
    live: dict[Call, Any] = {}
    while True:
        read = set(Model((), (*outputs, *live.values())).calls)
        found = {old: new for old, new in updates.items() if old in read}
        if len(found) == len(live):
            break
        live = found
    # A constant becomes a call, so that it is stored as the old value was.
    new = (
        x if isinstance(x, Call) else (old * 0 + x).attribute(old.scope) for old, x in live.items()
    )
    return Model((*inputs, *live), (*outputs, *new))


def separated(model: Model, count: int) -> Model:
    """Gives each of the last `count` outputs, which are state, a tensor that no other edge has.

    State may then be stored more finely than what the caller sees, and be written in any order.
    """
    outputs, first = list(model.outputs), len(model.outputs) - count
    for index in reversed(range(len(outputs)) if count else ()):
        x = outputs[index]
        is_state_input = (
            x in model.inputs[len(model.inputs) - count :] if isinstance(x, Call) else False
        )
        is_new_state = any(x is other for other in model.outputs[max(first, index + 1) :])
        is_given = index >= first and x.op == INPUT
        if is_state_input or is_given or (is_new_state and x.is_float and not model.is_quantized):
            copy = Call(aten.clone.default, (x,), {}, x.shape, x.dtype, quant=x.quant)
            outputs[index] = copy.attribute(x.scope)
    return Model(model.inputs, tuple(outputs))
