"""Evens out the channels of the tensors between layers, so that one range suits them all better.

A small channel is scaled up where it is made, by a layer or a norm's affine map, and down in the
layers that read it (cross-layer equalization, and SmoothQuant). A layer has a step for every output
channel, so the first loses nothing by it. The float function does not change.

Each made channel has a label, which follows its elements through moves, homogeneous functions,
one side of a product, and attention's values. A sum ties the labels of its terms to one gain.
Whatever else reads a label pins its gain to 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model, aten, map_leaves
from ethosc.graph.traits import Trait

MAX_GAIN = 16.0
_PINNED = 0


@dataclass(frozen=True)
class _Maker:
    """A call whose constants can scale each channel of its result."""

    axis: int
    labels: Tensor


def equalize(model: Model, samples: Sequence[Sequence[Tensor]]) -> Model | None:
    """None if there is nothing to even out."""
    flow = _Flow(model)
    classes = flow.classes()
    if not classes.any():
        return None
    gains = _gains(flow, classes, samples)[classes]

    def rule(old: Call, call: Call) -> Call | None:
        if old in flow.readers and (layer := Layer.of(call)):
            call = layer.scale_inputs(call.args[0], _like(call, 1 / gains[flow.readers[old]])).call
        if (maker := flow.makers.get(old)) is None or not classes[maker.labels].any():
            return call
        gain = _like(call, gains[maker.labels])
        if layer := Layer.of(call):
            return layer.scale_outputs(gain).call
        gain = gain.reshape(-1, *[1] * (call.ndim - 1 - maker.axis))
        return replace(call, args=tuple(x if isinstance(x, Call) else x * gain for x in call.args))

    return model.rewrite(rule) if bool((gains > 1).any()) else None


def _like(call: Call, values: Tensor) -> Tensor:
    return values.to(call.dtype)


class _Flow:
    """Where each label goes. A tensor of labels has size 1 along the axes where they are equal."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.labels: dict[Call, Tensor] = {}
        self.makers: dict[Call, _Maker] = {}
        self.readers: dict[Call, Tensor] = {}
        """The label of each input channel of a layer."""
        self._count = 1
        self._ties: list[Tensor] = []
        for call in model.calls:
            self._follow(call)
        for call in model.results:
            self._pin(call)

    def classes(self) -> Tensor:
        """For each label, the least that it is tied to."""
        least = torch.arange(self._count)
        pairs = torch.cat([torch.zeros(2, 1, dtype=torch.long), *self._ties], 1)
        while bool((least[pairs[0]] != least[pairs[1]]).any()):
            least = least.scatter_reduce(
                0, least[pairs].flatten(), least[pairs].amin(0).repeat(2), "amin"
            )
            least = least[least]
        return least

    def _follow(self, call: Call) -> None:
        # Shared ranges and stated ones would have to be scaled too.
        is_free = call.is_float and not (call.group or call.quant)
        if is_free and (layer := Layer.of(call)):
            labels = self._of(call.args[0])
            if labels.numel() == labels.shape[layer.input_axis] > 1:
                self.readers[call] = labels.flatten()
            else:
                self._pin(call.args[0])
            self._make(call, layer.output_axis)
        elif is_free and (axis := _affine_axis(call)) is not None:
            self._pin(call.inputs[0])
            self._make(call, axis)
        elif not any(x in self.labels for x in call.inputs):
            return
        elif is_free and (carried := self._carried(call)) is not None:
            self.labels[call] = _compact(
                carried.reshape([1] * (call.ndim - carried.ndim) + list(carried.shape))
            )
        else:
            for x in call.inputs:
                self._pin(x)

    def _carried(self, call: Call) -> Tensor | None:
        first = self._of(call.inputs[0])
        if call.has(Trait.MOVES) or call.op is aten.cat.default:
            args = map_leaves(
                lambda x: self._of(x).expand(x.shape) if isinstance(x, Call | Tensor) else x,
                call.args,
            )
            return call.op(*args)
        if call.has(Trait.HOMOGENEOUS):
            window = int(call.op.__name__.partition("d.")[0][-1]) if call.has(Trait.POOLS) else 0
            return first if all(n == 1 for n in first.shape[first.ndim - window :]) else None
        if call.op in (aten.mean.dim, aten.sum.dim_IntList):
            dims = call.args[1] or range(first.ndim)
            return (
                first.amax(list(dims), call.args[2])
                if all(first.shape[d] == 1 for d in dims)
                else None
            )
        if call.op in (aten.add.Tensor, aten.sub.Tensor):
            terms = torch.broadcast_tensors(*map(self._of, call.args))
            self._ties.append(torch.stack(terms).reshape(2, -1))
            return terms[0]
        if call.op is aten.mul.Tensor and call.args[0] is not call.args[1]:
            # Of a gate and what it lets through, the gate comes from a function and has no label.
            passed, other = sorted(call.args, key=lambda x: not self._of(x).any())
            self._pin(other)
            return self._of(passed)
        if call.op is aten.matmul.default and (values := self._of(call.args[1])).shape[-2] == 1:
            self._pin(call.args[0])
            return values
        return None

    def _of(self, x: object) -> Tensor:
        if isinstance(x, Call) and x in self.labels:
            return self.labels[x]
        return torch.full([1] * getattr(x, "ndim", 0), _PINNED)

    def _make(self, call: Call, axis: int) -> None:
        labels = torch.arange(self._count, self._count + call.shape[axis])
        self._count += len(labels)
        self.makers[call] = _Maker(axis, labels)
        self.labels[call] = labels.reshape([-1 if a == axis else 1 for a in range(call.ndim)])

    def _pin(self, x: object) -> None:
        labels = self._of(x).flatten()
        self._ties.append(torch.stack([labels, torch.full_like(labels, _PINNED)]))


def _affine_axis(call: Call) -> int | None:
    """The axis of the channels, if the call scales them by constants and may shift them."""
    if call.op not in (aten.addcmul.default, aten.mul.Tensor) or len(call.inputs) != 1:
        return None
    constants = [x for x in call.args if isinstance(x, Tensor)]
    axes = {call.ndim - x.ndim + a for x in constants for a, n in enumerate(x.shape) if n > 1}
    return axes.pop() if len(axes) == 1 and call.inputs[0].shape == call.shape else None


def _compact(labels: Tensor) -> Tensor:
    for axis in range(labels.ndim):
        first = labels.narrow(axis, 0, min(labels.shape[axis], 1))
        if labels.stride(axis) == 0 or bool((labels == first).all()):
            labels = first
    return labels.clone()


def _gains(flow: _Flow, classes: Tensor, samples: Sequence[Sequence[Tensor]]) -> Tensor:
    """For each class: half way to the largest channel in the logarithm, which leaves room for what
    the samples did not show."""
    room = torch.full([len(classes)], MAX_GAIN**2)
    rooms: dict[Call, Tensor] = {}
    for call, peaks in _peaks(flow, classes, samples):
        rooms[call] = torch.where(peaks > 0, peaks.max() / peaks, 1)
        room.scatter_reduce_(0, classes[flow.labels[call]].flatten(), rooms[call].flatten(), "amin")
    for call, labels in flow.readers.items():
        if (layer := Layer(call)).groups == 1 and call.args[0] in rooms:
            # Smaller weights lose precision beside the rest of their row, so large ones go first.
            columns = layer.weight.float().abs().transpose(0, 1).flatten(1).amax(1)
            limit = rooms[call.args[0]].flatten() * columns / columns.max()
            room.scatter_reduce_(0, classes[labels], limit.nan_to_num(1), "amin")
    room[_PINNED] = 1
    return room.nan_to_num(1).sqrt().clamp(1, MAX_GAIN)


def _peaks(
    flow: _Flow, classes: Tensor, samples: Sequence[Sequence[Tensor]]
) -> Iterator[tuple[Call, Tensor]]:
    """The largest magnitude under each label, for each tensor that has a range of its own."""
    model, peaks = flow.model, dict[Call, Tensor]()
    watched = {
        call
        for call, labels in flow.labels.items()
        if classes[labels].any() and call.numel()
        and not ((user := model.only_user(call)) and user.has(Trait.HOMOGENEOUS))
    }  # fmt: skip
    for inputs in samples:
        for call, value in model.trace(inputs):
            if call in watched:
                axes = [axis for axis, size in enumerate(flow.labels[call].shape) if size == 1]
                peak = value.float().abs().nan_to_num(0, 0, 0)
                peak = peak.amax(axes, keepdim=True) if axes else peak
                peaks[call] = torch.maximum(peaks.get(call, peak), peak)
    return iter(peaks.items())
