"""Takes images as a camera gives them, and returns maps in the layout that was asked for.

All of it happens on the NPU, and whatever can be is folded into the first layer's weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ethosc.errors import InputError
from ethosc.graph.expand.arithmetic import affine
from ethosc.graph.expand.layers import each_axis
from ethosc.graph.expand.shapes import cat
from ethosc.graph.fold import fold
from ethosc.graph.layers import Layer
from ethosc.graph.layouts import CHANNEL_AXES, input_channel_axis, output_channel_axis
from ethosc.graph.model import Call, Model, apply, aten, map_leaves
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    InputFormat,
    Signature,
    TensorSpec,
)
from ethosc.graph.traits import Trait
from ethosc.ir import INT8, Shape, postorder

# An int8 pixel is its byte less 128, and stands for a brightness from 0 to 1.
_SIGNED_PIXEL = QParams(1 / 255, -128, INT8)


def adapted(
    model: Model, signature: Signature, given: InputFormat, output_layout: str
) -> tuple[Model, Signature]:
    """The model and its signature, with the inputs and outputs that the user asked for."""
    signature = with_input_format(model, signature, given)
    if output_layout != "model":
        signature = _with_output_layout(model, signature, output_layout)
        outputs = signature.as_given_out(model.outputs)
        for new, old in zip(outputs, model.outputs, strict=True):
            if isinstance(new, Call):
                new.attribute(old.scope)
        model = Model(model.inputs, tuple(outputs))
    if signature.images:
        # A model's own scaling of its input goes into its first layer before the camera's does.
        model = _take_images(fold(model), signature)
    return model, signature


def with_input_format(model: Model, signature: Signature, given: InputFormat) -> Signature:
    """Images are the float inputs of four axes that are not state, and of those, the ones with at
    most four channels if there are any."""
    signature = replace(signature, input_format=given)
    held = {tie.input for tie in signature.state}
    axes = {
        index: input_channel_axis(model, model.inputs[index], 3 if signature.is_nhwc else 1)
        for index, spec in enumerate(signature.inputs)
        if spec.is_float and len(spec.shape) == 4 and index not in held
    }
    axes = {i: axis for i, axis in axes.items() if signature.inputs[i].shape[axis] <= 4} or axes
    if given.resize and not any(len(spec.shape) in (3, 4) for spec in signature.arguments):
        raise InputError("resize is for pictures, and the model has no input that takes one")
    if not axes and (given.pixels or given.bgr or given.layout == "nhwc"):
        raise InputError("the model has no float input of four axes to take as an image")
    if given.bgr and all(signature.inputs[i].shape[axis] != 3 for i, axis in axes.items()):
        raise InputError("bgr is for an image of three channels, and the model takes none")
    if not (given.pixels or given.bgr or any(_order(given, axis) for axis in axes.values())):
        return signature
    inputs, outputs = list(signature.inputs), signature.outputs
    for index, axis in axes.items():
        inputs[index] = _as_given(inputs[index], given, axis)
    if not any(spec.channels_last for spec in inputs):
        outputs = tuple(replace(spec, channels_last=False) for spec in outputs)
    return replace(
        signature, inputs=tuple(inputs), outputs=outputs, images=tuple(axes),
        channel_axes=tuple(axes.values()),
    )  # fmt: skip


def as_camera_gives(inputs: Sequence[Tensor], signature: Signature) -> list[Tensor]:
    """From the inputs of the model as it was to those of the one that `adapted` makes."""
    converted, given = list(inputs), signature.input_format
    for index, axis in zip(signature.images, signature.channel_axes, strict=True):
        x = converted[index]
        if given.pixels:
            gain, mean = (_along(c, axis) for c in _constants(given, x.shape, axis))
            x = (x / gain + mean).round().clamp(0, 255)
            x = x.float() / 255 if given.pixel_type == "int8" else x.to(torch.uint8)
        if given.bgr and x.shape[axis] == 3:
            x = x.flip(axis)
        converted[index] = x.permute(order).contiguous() if (order := _order(given, axis)) else x
    return converted


def _order(given: InputFormat, axis: int) -> Shape | None:
    """The model's axes as the caller has them, unless the two are the same."""
    if CHANNEL_AXES.get(given.layout, axis) == axis:
        return None
    return CHANNELS_LAST if axis == 1 else CHANNELS_FIRST


def _as_given(spec: TensorSpec, given: InputFormat, axis: int) -> TensorSpec:
    if given.pixels and spec.quant:
        raise InputError(
            f"input {spec.name} is already quantized, and keeps its type. To read images for it, "
            "give mean and std without pixels"
        )
    if given.pixels and given.pixel_type == "int8":
        spec = replace(spec, dtype=torch.float32, integer=INT8, quant=_SIGNED_PIXEL)
    elif given.pixels:
        spec = replace(spec, dtype=torch.uint8, integer=None)
    return _permuted(spec, order) if (order := _order(given, axis)) else spec


def _permuted(spec: TensorSpec, order: Shape) -> TensorSpec:
    return replace(spec, shape=tuple(spec.shape[axis] for axis in order), channels_last=False)


def _with_output_layout(model: Model, signature: Signature, layout: str) -> Signature:
    """For every output of four axes but state, which must stay as its input is."""
    held, outputs = {tie.output for tie in signature.state}, list(signature.outputs)
    maps = [i for i, spec in enumerate(outputs) if len(spec.shape) == 4 and i not in held]
    if not maps and layout == "nhwc":
        raise InputError("the model has no output of four axes to give as NHWC")
    usual = 3 if signature.is_nhwc else 1
    moved = [
        i for i in maps if output_channel_axis(model.outputs[i], usual) != CHANNEL_AXES[layout]
    ]
    for index in moved:
        outputs[index] = _permuted(
            outputs[index], CHANNELS_LAST if layout == "nhwc" else CHANNELS_FIRST
        )
    nhwc, nchw = (tuple(moved), ()) if layout == "nhwc" else ((), tuple(moved))
    return replace(signature, outputs=tuple(outputs), nhwc_outputs=nhwc, nchw_outputs=nchw)


def _constants(given: InputFormat, shape: Sequence[int], axis: int) -> tuple[Tensor, Tensor]:
    """For each channel, what one step of a byte is worth, and the mean as a byte."""
    assert given.pixels
    mean, std = (torch.tensor(values, dtype=torch.float32) for values in given.pixels)
    if counts := {len(mean), len(std)} - {1, shape[axis]}:
        raise InputError(
            f"mean or std has {max(counts)} values, but the input has shape {tuple(shape)}"
        )
    return (1 / (255 * std)).expand(shape[axis]), (255 * mean).expand(shape[axis])


def _along(values: Tensor, axis: int) -> Tensor:
    return values.reshape(-1, *[1] * (3 - axis))


@dataclass(frozen=True)
class _Image:
    """The model's own input is (raw - border) * gain, after any swap of red and blue."""

    old: Call
    raw: Call
    """The caller's values, in the model's order of axes. Their zero is the level that pads."""
    axis: int
    gain: Tensor
    border: Tensor
    step: float
    """What one level of `raw` is worth, if it is pixels."""
    swaps: bool

    @property
    def has_level_border(self) -> bool:
        """Whether padding `raw` with zeros is, to within half a level, what the model does."""
        return bool((self.border.abs() <= 0.51 * self.step).all())


def _take_images(model: Model, signature: Signature) -> Model:
    inputs, given = list(model.inputs), signature.input_format
    entries: dict[Call, Call] = {}
    layers: dict[Call, Call] = {}
    for index, axis in zip(signature.images, signature.channel_axes, strict=True):
        old, spec = inputs[index], signature.inputs[index]
        inputs[index] = replace(old, shape=spec.shape, dtype=spec.dtype)
        if given.pixels:
            inputs[index].quant = spec.quant
        image = _image(old, inputs[index], given, axis)
        x = apply(aten.flip.default, image.raw, [axis]) if image.swaps else image.raw
        if given.pixels:
            gain, shift = (_along(c, axis) for c in (image.gain, -image.border * image.gain))
            x = replace(affine(x, gain, shift), quant=old.quant)
        entries[old] = x
        if given.pixels or image.swaps:
            layers |= _first_layers(model, image)
    rewritten = model.rewrite(lambda old, call: entries.get(old) or layers.get(old))
    return Model(tuple(inputs), rewritten.outputs)


def _image(old: Call, x: Call, given: InputFormat, axis: int) -> _Image:
    gain, border, step = torch.ones(old.shape[axis]), torch.zeros(old.shape[axis]), 0.0
    if given.pixels:
        gain, mean = _constants(given, old.shape, axis)
        # Zero is the level that pads, so it is made to stand for the mean pixel.
        base, step = int(mean.mean().round().clamp(0, 255)), x.quant.scale if x.quant else 1.0
        x = x if x.dtype == old.dtype else apply(aten._to_copy.default, x, dtype=old.dtype)
        x = replace(x - base * step, quant=QParams(step, base - 128, INT8))
        gain, border = gain / step, (mean - base) * step
    if order := _order(given, axis):
        x = x.permute(*map(order.index, range(4)))
    swaps = given.bgr and old.shape[axis] == 3
    return _Image(old, x, axis, gain.to(old.dtype), border.to(old.dtype), step, swaps)


def _first_layers(model: Model, image: _Image) -> dict[Call, Call]:
    """Each convolution that reads the image, or only a rearrangement of it, on the raw values."""
    raw = {image.old: image.raw}
    found = {}
    for call in model.calls:
        if not call.inputs or not all(x in raw for x in call.inputs):
            continue
        if _only_rearranges(call):
            args, kwargs = map_leaves(
                lambda x: raw[x] if isinstance(x, Call) else x, (call.args, call.kwargs)
            )
            raw[call] = replace(call, args=args, kwargs=kwargs)
            if image.step:
                raw[call].quant = None
        elif (layer := Layer.of(call)) and (folded := _folded(layer, raw, image)):
            found[call] = folded
    return found


def _only_rearranges(call: Call) -> bool:
    if call.op is aten.cat.default:
        return all(isinstance(part, Call) for part in call.args[0])
    return call.has(Trait.MOVES) or (call.op is aten.constant_pad_nd.default and not call.args[2])


def _folded(layer: Layer, raw: dict[Call, Call], image: _Image) -> Call | None:
    """None unless each channel that the layer reads holds one colour."""
    source, old = layer.call.args[0], image.old
    if layer.call.op is not aten.conv2d.default:
        return None
    rows, columns = each_axis(layer.call.args[4], 2)
    widths = [columns, columns, rows, rows]
    if not image.has_level_border:
        # The colours' means differ, so the padding has to be written out.
        if source.op is aten.constant_pad_nd.default and not any(source.args[1][4:]):
            more = [*source.args[1], 0, 0][:4]
            widths, source = [a + b for a, b in zip(widths, more, strict=True)], source.args[0]
        steps = postorder([source], lambda call: call.inputs)
        if min(widths) < 0 or any(x.op is aten.constant_pad_nd.default for x in steps):
            return None

    def by_channel(values: Tensor) -> Tensor:
        moved = Model((old,), (source,)).run([values.expand(old.shape)])[0]
        return moved.transpose(0, 1).flatten(1)

    count = old.shape[image.axis]
    held = by_channel(_along(torch.arange(1, count + 1), image.axis))
    colours = held.amax(1)
    if source.ndim != 4 or not bool(((held == colours[:, None]) | (held == 0)).all()):
        return None
    # A channel that is only padding holds no colour, and takes no gain.
    gain, border = (torch.cat([c.new_zeros(1), c])[colours] for c in (image.gain, image.border))
    x, layer = raw[source], layer.scale_inputs(raw[source], gain, -border * gain)
    if image.swaps:
        places = torch.arange(1, old.numel() + 1).reshape(old.shape)
        plain, swapped = by_channel(places), by_channel(places.flip(image.axis))
        order = (plain.amax(1)[:, None] == swapped.amax(1)).int().argmax(1)
        is_shuffle = len(set(order.tolist())) == len(order) and torch.equal(swapped[order], plain)
        if layer.groups > 1 or not is_shuffle:
            return None
        layer, border = layer.with_constants(layer.weight[:, order], layer.bias), border[order]
    if image.has_level_border or not any(widths):
        return layer.call
    args = _with_border(x, border, widths, image), *layer.call.args[1:4], [0, 0]
    return replace(layer.call, args=(*args, *layer.call.args[5:]))


def _with_border(x: Any, border: Tensor, widths: Sequence[int], image: _Image) -> Call:
    """`widths` are the left, right, top and bottom."""
    levels = _along((border / image.step).round() * image.step, 1)
    for dim, sides in (2, widths[2:]), (3, widths[:2]):
        before, after = (levels.expand(*x.shape[:dim], n, *x.shape[dim + 1 :]) for n in sides)
        x = cat([before, x, after], dim)
        x.quant = image.raw.quant or image.raw.inputs[0].quant
    return x
