"""Finds the sums of squares that feed a root or a logarithm.

Squaring doubles the bits that a tensor needs, and the root halves them again. So the tensors in
between are never quantized to a calibrated range. They stay in int32: see `lower.squares`.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ethosc.graph.model import Call, Model, aten, is_dynamic
from ethosc.graph.traits import Trait
from ethosc.ir import postorder

_TOTALS = (aten.sum.dim_IntList, aten.mean.dim)
_FILTERS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default)
_SCALES = Trait.SELECTS | Trait.JOINS | Trait.LINEAR | Trait.CLAMPS | Trait.WEIGHTED


def squared(call: object) -> Call | None:
    """Returns x if the call computes x * x, and None otherwise."""
    if not isinstance(call, Call) or not call.is_float or not call.args:
        return None
    is_square = (
        call.op is aten.square.default
        or (call.op is aten.pow.Tensor_Scalar and call.args[1] == 2)
        or (call.op is aten.mul.Tensor and call.args[0] is call.args[1])
    )
    return call.args[0] if is_square and is_dynamic(call.args[0]) else None


def is_steep(call: Call) -> bool:
    return call.has(Trait.STEEP) or (call.op is aten.pow.Tensor_Scalar and call.args[1] < 1)


def sums_of_squares(model: Model, wanted: Iterable[Call]) -> set[Call]:
    """The calls in `wanted` that are sums of squares, and all calls from the squares up to them."""
    adds_up: dict[Call, bool] = {}
    for call in model.calls:
        if not call.is_float or call.quant or (call.scope and call.scope.stays_float):
            continue
        if (x := squared(call)) is not None:
            if x.is_float:
                adds_up[call] = False
        elif call.inputs and all(x in adds_up for x in call.inputs) and _stays_positive(call):
            combines = len(call.inputs) > 1 or call.op in (*_TOTALS, *_FILTERS)
            adds_up[call] = combines or adds_up[call.inputs[0]]
    totals = (call for call in wanted if adds_up.get(call))
    return set(postorder(totals, lambda call: [] if squared(call) else call.inputs))


def front_end(logarithm: Call) -> set[Call]:
    """For the logarithm of a spectrum, the calls before it, back to the Fourier transform's layer.

    These values all scale with the signal's level. They need extra precision, because after the
    logarithm a quiet signal matters as much as a loud one.
    """

    def inputs(call: Call) -> list[Call]:
        is_transform = call.has(Trait.WEIGHTED) and not _is_filter(call)
        scales = call.has(_SCALES) or squared(call) is not None or is_steep(call)
        passes = call is logarithm or (scales and not is_transform)
        return [x for x in call.inputs if x.is_float and not x.is_static] if passes else []

    found = postorder([logarithm], inputs)[:-1]
    is_spectrum = any(map(squared, found)) and not any(x.has(Trait.LOGARITHM) for x in found)
    return set(found) if is_spectrum else set()


def _is_filter(layer: Call) -> bool:
    return not isinstance(layer.args[1], Call) and bool((layer.args[1] >= 0).all())


def _stays_positive(call: Call) -> bool:
    """Whether the call keeps non-negative inputs non-negative.

    An added constant may have either sign, because it is tracked separately from the sum.
    """
    if call.op in _TOTALS or call.has(Trait.MOVES):
        return True
    if call.op is aten.add.Tensor:
        gain = call.kwargs.get("alpha", 1)
    elif len(call.inputs) > 1:
        return False
    elif call.op in _FILTERS and call.args[0] is call.inputs[0]:
        gain = call.args[1]
    elif call.op in (aten.mul.Tensor, aten.addcmul.default):
        gain = next(x for x in call.args[::-1] if not isinstance(x, Call))
    else:
        return False
    broadcasts = call.op not in _FILTERS and len(call.inputs) == 1
    if broadcasts and call.shape != call.inputs[0].shape:
        return False
    constants = (x for x in call.args[:3] if x is not None and not isinstance(x, Call))
    finite = all(bool(torch.as_tensor(x).isfinite().all()) for x in constants)
    return finite and bool((torch.as_tensor(gain) >= 0).all())
