"""Takes an image as a camera gives it, and returns maps interleaved, with no work for the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ethosc.errors import InputError
from ethosc.graph.expand.arithmetic import affine
from ethosc.graph.expand.layers import each_axis
from ethosc.graph.expand.shapes import cat
from ethosc.graph.layers import Layer
from ethosc.graph.model import INPUT, Call, Model, apply, aten
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import Signature
from ethosc.ir import INT8


def take_images(model: Model, signature: Signature) -> Model:
    """The model, with its images as `signature` says that they arrive."""
    images = [model.inputs[index] for index in signature.images]
    entries, inputs, folds = {}, {}, {}
    for old in images:
        shape = tuple(old.shape[axis] for axis in (0, 2, 3, 1)) if signature.nhwc else old.shape
        dtype = torch.uint8 if signature.pixels else old.dtype
        x = inputs[old] = Call(INPUT, shape=shape, dtype=dtype, name=old.name, scope=old.scope)
        x.quant = None if signature.pixels else old.quant
        if signature.pixels:
            gain, mean = (c.to(old.dtype) for c in _constants(signature, old.shape))
            # Zero is the level that pads, so it stands for the mean pixel.
            base = int(mean.mean().round().clamp(0, 255))
            x = apply(aten._to_copy.default, x, dtype=old.dtype) - base
            x.quant = QParams(1.0, base - 128, INT8)
        x = x.permute(0, 3, 1, 2) if signature.nhwc else x
        entries[old] = affine(x, gain, (base - mean) * gain) if signature.pixels else x
        if signature.pixels:
            folds[old] = x, gain, mean - base

    def rule(old: Call, call: Call) -> Call | None:
        if call.op is aten.conv2d.default and old.args[0] in folds and (layer := Layer.of(call)):
            return _folded(layer, *folds[old.args[0]])
        return entries.get(old)

    outputs = model.rewrite(rule).outputs
    return Model(tuple(inputs.get(call, call) for call in model.inputs), outputs)


def give_outputs(model: Model, signature: Signature) -> Model:
    """The model, with its outputs in the layout that `signature` says that they leave in."""
    outputs = signature.as_given_out(model.outputs)
    for new, old in zip(outputs, model.outputs, strict=True):
        if isinstance(new, Call):
            new.attribute(old.scope)
    return Model(model.inputs, tuple(outputs))


def as_camera_gives(inputs: Sequence[Tensor], signature: Signature) -> list[Tensor]:
    """From the inputs of the model as it was to those of the one that `take_images` makes."""
    converted = []
    for index, x in enumerate(inputs):
        if index in signature.images:
            if signature.pixels:
                gain, mean = _constants(signature, x.shape)
                x = (x / gain + mean).round().clamp(0, 255).to(torch.uint8)
            x = x.permute(0, 2, 3, 1).contiguous() if signature.nhwc else x
        converted.append(x)
    return converted


def _constants(signature: Signature, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """What one step of a byte is worth, and the mean as a byte, shaped to broadcast."""
    assert signature.pixels
    mean, std = (torch.tensor(values, dtype=torch.float32).flatten() for values in signature.pixels)
    count = max(len(mean), len(std))
    first = signature.nhwc or shape[1] == count or count == 1
    if count > 1 and shape[1 if first else 3] != count:
        raise InputError(f"there are {count} means, but the input has shape {tuple(shape)}")
    form = (-1, 1, 1) if first else (-1,)
    return (1 / (255 * std)).expand(count).reshape(form), (255 * mean).expand(count).reshape(form)


def _folded(layer: Layer, x: Call, gain: Tensor, border: Tensor) -> Call | None:
    """The layer on raw pixels. Where the channels' means differ, its padding is written out."""
    if gain.ndim == 1:
        return None
    gain, border = (c.flatten().expand(x.shape[1]) for c in (gain, border))
    if border.round().any():
        for dim, width in enumerate(each_axis(layer.call.args[4], 2), 2):
            shape = (*x.shape[:dim], width, *x.shape[dim + 1 :])
            edge = border.round().reshape(-1, 1, 1).expand(shape)
            quant = x.quant or x.inputs[0].quant
            x = cat([edge, x, edge], dim)
            x.quant = quant
        layer = Layer(
            replace(layer.call, args=(*layer.call.args[:4], [0, 0], *layer.call.args[5:]))
        )
    return layer.scale_inputs(x, gain, -border * gain).call
