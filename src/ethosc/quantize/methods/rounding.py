"""Rounds weights to the nearest level, in one int8 part or in two."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.structure import Structure
from ethosc.graph.weights import Weights


def rounded_layers(model: Model) -> list[Layer]:
    """The layers with int8 weights. Those that weigh a sum of squares are lowered in int32,
    from their float weights."""
    exact = Structure(model).squares
    return [layer for layer in map(Layer.of, model.calls) if layer and layer.call not in exact]


def own_layers(model: Model) -> list[Layer]:
    """The layers whose constants may be fitted to the data.

    Weights that several calls share must stay the same in all, and so are left out. So is an audio
    front end, where a bias that corrects the loud frames would drown the quiet ones.
    """
    front_ends = Structure(model).front_ends
    layers = [layer for layer in rounded_layers(model) if layer.call not in front_ends]
    uses = Counter(layer.call.args[1].data_ptr() for layer in layers)
    own = (layer for layer in layers if uses[layer.call.args[1].data_ptr()] == 1)
    return [layer for layer in own if not layer.is_transposed and layer.weight.isfinite().all()]


def nearest_weights(model: Model) -> dict[Call, Weights]:
    """For every layer whose constants are finite. Layers that share theirs share the result."""
    rounded: dict[Hashable, Weights] = {}
    found = {}
    for layer in rounded_layers(model):
        constants = [x for x in layer.call.args[1:3] if x is not None]
        key = layer.call.op, layer.groups, *((x.data_ptr(), x.shape, x.stride()) for x in constants)
        if key not in rounded and all(x.isfinite().all() for x in constants):
            rounded[key] = Weights.nearest(layer.weight.float().numpy(), layer.bias.float().numpy())
        if key in rounded:
            found[layer.call] = rounded[key]
    return found


def split_weights(layer: Layer) -> Weights:
    """The weights in two int8 parts, which together have about 16 bits."""
    real = layer.weight.float().numpy()
    first = Weights.nearest(real, layer.bias.float().numpy())
    return replace(first, remainder=Weights.nearest(real - first.real))
