"""Folds constant scales and shifts into each other, and into the weights of their neighbours."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.arithmetic import affine
from ethosc.graph.expand.layers import CONVS, TRANSPOSED_CONVS
from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model, aten

# Folding a per-channel scale into the next layer's weights uses up part of their range, so the
# largest scale may be at most this many times the median.
MAX_INPUT_SPREAD = 4.0


def fold(model: Model) -> Model:
    def rule(old: Call, call: Call) -> Call | None:
        if parts := as_affine(call):
            source = as_affine(old)
            alone = source is not None and model.only_user(source[0]) is old
            return _fold_affine(call, *parts, alone=alone)
        if (layer := Layer.of(call)) and all(map(Layer.of, model.users[old.args[0]])):
            return _fold_input(layer) if old.args[0] not in model.results else None
        return None

    return model.rewrite(rule)


def as_affine(call: Call) -> tuple[Call, Tensor, Tensor] | None:
    """(x, scale, shift), if the call is x * scale + shift and does not broadcast x."""
    if len(call.inputs) != 1 or not call.is_float:
        return None
    x = call.inputs[0]
    if (x.shape, x.dtype) != (call.shape, call.dtype):
        return None
    if call.op in (aten.add.Tensor, aten.sub.Tensor):
        gain = call.kwargs.get("alpha", 1) * (1 if call.op is aten.add.Tensor else -1)
        first, second = call.args
        scale, shift = (1, second * gain) if first is x else (gain, first)
    elif call.op is aten.mul.Tensor:
        scale, shift = call.args[call.args[0] is x], 0
    elif call.op is aten.addcmul.default:
        shift, _, scale = call.args
    else:
        return None
    scale, shift = _compact(scale, call.dtype), _compact(shift, call.dtype)
    return (x, scale, shift) if bool(scale.isfinite().all() & shift.isfinite().all()) else None


def _compact(constant: Any, dtype: torch.dtype | None) -> Tensor:
    """Shrinks the constant to size 1 along every axis on which it does not vary."""
    tensor = torch.as_tensor(constant, dtype=dtype)
    for dim in range(tensor.ndim):
        if bool((tensor == tensor.narrow(dim, 0, 1)).all()):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _along(constant: Tensor, x: Call, axis: int) -> Tensor | None:
    """The constant as a vector along this axis of x, or None if it varies along another axis."""
    sizes = (1,) * (x.ndim - constant.ndim) + tuple(constant.shape)
    return constant.flatten().expand(x.shape[axis]) if sizes[axis] == constant.numel() else None


def _fold_affine(call: Call, x: Call, scale: Tensor, shift: Tensor, *, alone: bool) -> Call | None:
    """`alone` says that nothing else reads x."""
    foldable = alone and x.quant is None and x.group is None
    if foldable and (layer := Layer.of(x)):
        gain, offset = (_along(c, x, layer.output_axis) for c in (scale, shift))
        if gain is not None and offset is not None:
            return _in_place_of(call, layer.scale_outputs(gain, offset).call)
    if foldable and (inner := as_affine(x)):
        x, scale, shift = inner[0], inner[1] * scale, inner[2] * scale + shift
    result = affine(x, None if bool((scale == 1).all()) else scale, shift if shift.any() else None)
    if result is x:
        return x if call.quant is None else None
    return _in_place_of(call, result)


def _in_place_of(old: Call, new: Call) -> Call:
    return replace(new, quant=old.quant, wide=old.wide or new.wide, group=old.group)


def _fold_input(layer: Layer) -> Call | None:
    source = layer.call.args[0]
    parts = as_affine(source)
    if not parts or source.quant or source.group or layer.call.op in TRANSPOSED_CONVS.values():
        return None
    x, scale, shift = parts
    gain, offset = (_along(c, x, layer.input_axis) for c in (scale, shift))
    if gain is None or offset is None or gain.abs().max() > MAX_INPUT_SPREAD * gain.abs().median():
        return None
    if offset.any() and layer.call.op in CONVS.values() and any(layer.call.args[4]):
        return None
    return layer.scale_inputs(x, gain, offset).call
