"""Spreads a residual stream's massive activations over all of its channels.

A trained transformer may put a value ten thousand times the usual into one channel of a few tokens,
and then even int16 leaves the other tokens a step or two. Equalization cannot help, since a norm
reads the channels together. But a norm commutes with an orthogonal map (as QuaRot and SliceGPT
use), so such a map folds into the layers that write the stream and into those that read its norms.
The one here is the reflection that makes the highest row flat, which lowers that row's peak by up
to the root of the width. The float function does not change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ethosc.graph.fold import as_affine
from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model, aten

# A stream is left alone unless its peak would fall by this factor, which is two bits.
MIN_GAIN = 4.0
_NORMS = (aten.rms_norm.default, aten.layer_norm.default)


@dataclass
class _Stream:
    """Tensors whose rows must all be mapped alike."""

    members: set[Call] = field(default_factory=set)
    readers: set[Call] = field(default_factory=set)
    """Linear layers that read a member, directly or through constant scales and shifts."""
    is_closed: bool = True
    """Whether nothing else writes or reads it."""


def rotate(model: Model, samples: Sequence[Sequence[Tensor]]) -> Model | None:
    """None if no stream has much to gain."""
    streams = _streams(model)
    mirrors: dict[Call, Tensor] = {}
    readers: dict[Call, Tensor] = {}
    for stream, rows in zip(streams, _highest_rows(model, streams, samples), strict=True):
        centres = any(call.op is aten.layer_norm.default for call in stream.members)
        if (mirror := _mirror(rows, centres=centres)) is not None:
            mirrors |= dict.fromkeys(stream.members, mirror)
            readers |= dict.fromkeys(stream.readers, mirror)

    def rule(old: Call, call: Call) -> Call | None:
        if old in readers:
            call = _reading(Layer(call), old.args[0], mirrors, readers[old])
        return _writing(call, mirrors[old]) if old in mirrors else call

    return model.rewrite(rule) if mirrors else None


def _streams(model: Model) -> list[_Stream]:
    streams, seen = [], set[Call]()
    for call in model.calls:
        if call.op in _NORMS and call not in seen:
            streams.append(_stream_of(model, call))
            seen |= streams[-1].members
    return [stream for stream in streams if stream.is_closed]


def _stream_of(model: Model, norm: Call) -> _Stream:
    stream, pending = _Stream(), [norm]
    while pending:
        if (call := pending.pop()) in stream.members:
            continue
        stream.members.add(call)
        if _carries(call):
            pending += call.inputs
        elif not _writes(call):
            stream.is_closed = False
        stream.is_closed &= _is_free(model, call)
        for user in model.users[call]:
            if _carries(user):
                pending.append(user)
            else:
                _add_readers(model, user, stream)
    return stream


def _add_readers(model: Model, call: Call, stream: _Stream) -> None:
    if _is_linear(call):
        stream.readers.add(call)
    elif _is_free(model, call) and _is_by_channel(call) and all(map(_is_linear, model.users[call])):
        stream.readers.update(model.users[call])
    else:
        stream.is_closed = False


def _is_free(model: Model, call: Call) -> bool:
    """Shared ranges and stated ones would have to be mapped too."""
    return call.is_float and not (call.group or call.quant) and call not in model.results


def _is_linear(call: Call) -> bool:
    return call.op is aten.linear.default and Layer.of(call) is not None


def _is_by_channel(call: Call) -> bool:
    parts = as_affine(call)
    return parts is not None and all(x.shape[:-1].numel() == 1 for x in parts[1:])


def _writes(call: Call) -> bool:
    is_table = call.op is aten.embedding.default and isinstance(call.args[0], Tensor)
    return is_table or _is_linear(call)


def _carries(call: Call) -> bool:
    """Whether mapping the rows of all of the call's arguments maps those of its result."""
    if not call.ndim or any(x.shape[-1:] != call.shape[-1:] for x in call.inputs):
        return False
    if call.op in _NORMS:
        return len(call.args[1]) == 1
    if call.op is aten.mul.Tensor:
        return (parts := as_affine(call)) is not None and parts[1].numel() == 1
    if call.op in (aten.slice.Tensor, aten.select.int):
        return call.args[1] % call.args[0].ndim < call.args[0].ndim - 1
    return call.op in (aten.add.Tensor, aten.sub.Tensor, aten.reshape.default)


def _highest_rows(
    model: Model, streams: list[_Stream], samples: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    """For each stream, the row with the highest peak of each of its members."""
    watched, rows = set[Call]().union(*(x.members for x in streams)), dict[Call, Tensor]()
    for inputs in samples if watched else ():
        for call, value in model.trace(inputs):
            if call in watched:
                flat = value.float().nan_to_num(0, 0, 0).reshape(-1, call.shape[-1])
                flat = torch.cat([rows.get(call, flat.new_zeros(call.shape[-1]))[None], flat])
                rows[call] = flat[flat.abs().amax(1).argmax()].clone()
    return [torch.stack([rows[x] for x in model.calls if x in s.members]) for s in streams]


def _mirror(rows: Tensor, *, centres: bool) -> Tensor | None:
    """The unit normal of the reflection. A norm that `centres` needs the mean to be kept."""
    row = rows[rows.abs().amax(1).argmax()]
    flat = 1.0 - 2 * (torch.arange(len(row)) % 2)
    if centres:
        row, flat = row - row.mean(), flat - flat.mean()
    normal = torch.nn.functional.normalize(row - flat * row.norm() / flat.norm(), dim=0)
    pays = rows.abs().max() > MIN_GAIN * _reflected(rows, normal).abs().max()
    return normal if pays else None


def _reflected(rows: Tensor, normal: Tensor) -> Tensor:
    exact = rows.float()
    return torch.addcmul(exact, (exact @ normal)[..., None], normal, value=-2).to(rows.dtype)


def _reading(layer: Layer, source: Call, members: dict[Call, Tensor], normal: Tensor) -> Call:
    """`source` is what the layer read in the old model."""
    if source not in members and (parts := as_affine(layer.call.args[0])):
        x, *constants = parts
        layer = layer.scale_inputs(x, *(c.flatten().expand(len(normal)) for c in constants))
    return layer.with_constants(_reflected(layer.weight, normal), layer.bias).call


def _writing(call: Call, normal: Tensor) -> Call:
    if layer := Layer.of(call):
        weight = _reflected(layer.weight.T, normal).T.contiguous()
        return layer.with_constants(weight, _reflected(layer.bias, normal)).call
    if call.op is aten.embedding.default:
        return replace(call, args=(_reflected(call.args[0], normal), *call.args[1:]))
    if call.op not in (aten.add.Tensor, aten.sub.Tensor):
        return call
    ones = torch.ones(len(normal), dtype=call.dtype)
    terms = (x if isinstance(x, Call) else _reflected(x * ones, normal) for x in call.args)
    return replace(call, args=tuple(terms))
