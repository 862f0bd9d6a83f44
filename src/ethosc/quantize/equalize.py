"""Evens out the channels between two layers, so that one range suits them all better.

A small channel is scaled up in the layer that makes it, and down in the layers that read it. Each
layer has a step for every output channel, so the first loses nothing by it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model, aten
from ethosc.graph.traits import Trait

MAX_GAIN = 16.0


def equalize(model: Model, samples: Sequence[Sequence[Tensor]]) -> Model:
    """The same model if there is nothing to even out."""
    links = dict(filter(None, (_link(model, call) for call in model.calls)))
    peaks: dict[Call, Tensor] = {}
    for inputs in samples if links else ():
        for call, value in model.trace(inputs):
            if call in links:
                peak = value.abs().movedim(links[call].output_axis, 0)
                peak = peak.reshape(call.shape[links[call].output_axis], -1).amax(1)
                peaks[call] = torch.maximum(peaks.get(call, peak), peak)
    gains = {call: _gains(peak, model.users[call]) for call, peak in peaks.items()}
    made = {links[call].call: gain for call, gain in gains.items()}

    def rule(old: Call, call: Call) -> Call | None:
        if not (layer := Layer.of(call)):
            return None
        if old.args[0] in gains:
            layer = layer.scale_inputs(call.args[0], 1 / gains[old.args[0]])
        return (layer.scale_outputs(made[old]) if old in made else layer).call

    return model.rewrite(rule) if gains else model


def _link(model: Model, call: Call) -> tuple[Call, Layer] | None:
    """The tensor that only other layers read, after this layer and what commutes with a scale."""
    layer, end = Layer.of(call), call
    if layer is None or call.group is not None or call.quant:
        return None
    while (user := model.only_user(end)) and _commutes(user, layer):
        end = user
    readers = [Layer.of(user) for user in model.users[end]]
    if end in model.results or not all(x and x.input_axis == layer.output_axis for x in readers):
        return None
    return None if any(user.group for user in model.users[end]) else (end, layer)


def _commutes(call: Call, layer: Layer) -> bool:
    """ReLU6 does not: a channel that is scaled up would reach its ceiling sooner."""
    has_channels = layer.call.op is not aten.linear.default and layer.output_axis == 1
    return call.has(Trait.HOMOGENEOUS) and (has_channels or not call.has(Trait.POOLS))


def _gains(peaks: Tensor, users: list[Call]) -> Tensor:
    """Half way in the logarithm, which leaves room for what the samples did not show."""
    room = peaks.max() / peaks
    gains = room.sqrt()
    for layer in map(Layer, users):
        if layer.groups == 1:
            # Smaller weights lose precision beside the rest of their row, so large ones go first.
            columns = layer.weight.abs().transpose(0, 1).flatten(1).amax(1)
            gains = torch.minimum(gains, (room * columns / columns.max()).sqrt())
    return torch.where(peaks > 0, gains, 1).nan_to_num(1).clamp(1, MAX_GAIN)
