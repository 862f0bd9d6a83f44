"""What a model takes and returns: names, layout, pixels, integer types and state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ethosc.errors import InputError
from ethosc.graph.qparams import QParams
from ethosc.ir import DType, Shape

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
Pixels = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and standard deviation that turn pixels of 0 to 1 into a model's input."""


def output_name(index: int) -> str:
    return f"output{index}"


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output."""

    name: str
    shape: Shape
    dtype: torch.dtype | None
    """None for an output that is no tensor."""
    channels_last: bool = False
    """Of the strides in memory. `shape` is in the model's own order."""
    integer: DType | None = None
    """If the caller gives or gets a float tensor as levels, their type."""
    quant: QParams | None = None
    """How it must be stored, once that is decided."""
    unsigned: bool = False
    """If its levels have 8 bits, they are handed over as uint8, each 128 higher."""

    @classmethod
    def of(cls, name: str, value: Any) -> TensorSpec:
        """For a call, a tensor or any other constant."""
        return cls(name, tuple(getattr(value, "shape", ())), getattr(value, "dtype", None))

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """That of what the caller gives or gets."""
        if not (self.integer and self.quant):
            return self.dtype
        quant = self.quant.as_unsigned() if self.unsigned else self.quant
        return torch.uint8 if quant.unsigned else getattr(torch, quant.dtype.name)

    @property
    def order(self) -> Shape:
        """The axes in memory, outermost first. It is the usual order if the bytes are the same."""
        if self.channels_last and self.shape[1] > 1 and self.shape[2:] != (1, 1):
            return CHANNELS_LAST
        return tuple(range(len(self.shape)))


@dataclass(frozen=True)
class State:
    """An input that is given what an output returned last time, so the two are stored alike."""

    input: int
    output: int
    initial: Tensor | None = field(default=None, compare=False)
    """Its first value, if the state is the model's own. The caller then sees neither end."""


@dataclass(frozen=True)
class InputFormat:
    """How pictures and sounds reach the compiled model."""

    layout: str = "model"
    """Of the images that the caller gives: "nchw", "nhwc", or the model's own."""
    pixels: Pixels | None = None
    """Images arrive as bytes, and the model wants (byte / 255 - mean) / std."""
    pixel_type: str = "uint8"
    """With "int8", each byte arrives less 128."""
    bgr: bool = False
    """The model wants blue first. The caller gives red first all the same."""
    resize: str | None = None
    """How a picture of another size is fitted: "letterbox", "stretch", or by default "crop"."""
    sample_rate: int | None = None
    normalisation: Pixels | None = None
    """Without `pixels`, the mean and standard deviation that the caller applies."""


class Split(NamedTuple):
    """One of the original's outputs, which is returned as parts of these sizes along an axis."""

    output: int
    axis: int
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """By position, since a model's calls change as it is rewritten."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: tuple[State, ...] = ()
    images: tuple[int, ...] = ()
    """The positions of the inputs that come from a camera."""
    channel_axes: tuple[int, ...] = ()
    """Where the model itself has the channels of each of those."""
    input_format: InputFormat = InputFormat()
    nhwc_outputs: tuple[int, ...] = ()
    """The positions of the outputs that the model makes as NCHW, and that leave as NHWC."""
    nchw_outputs: tuple[int, ...] = ()
    """The same, the other way round."""
    is_nhwc: bool = False
    """Where the graph does not show it, the model is taken to have its channels last."""
    end_at: tuple[str, ...] = ()
    """The names at which the original was cut, if it was."""
    splits: tuple[Split, ...] = ()

    @property
    def own_state(self) -> tuple[State, ...]:
        """Its ends are the last inputs and the last outputs, in this order."""
        return tuple(tie for tie in self.state if tie.initial is not None)

    @property
    def arguments(self) -> tuple[TensorSpec, ...]:
        """The inputs that the caller gives."""
        return self.inputs[: len(self.inputs) - len(self.own_state)]

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        """The outputs that the caller gets."""
        return self.outputs[: len(self.outputs) - len(self.own_state)]

    def with_stored_state(self, quants: Sequence[QParams | None]) -> Signature:
        """With each of the model's own states kept as levels, if it has an entry."""
        inputs, outputs = list(self.inputs), list(self.outputs)
        for tie, quant in zip(self.own_state, quants, strict=True):
            if quant and inputs[tie.input].is_float:
                inputs[tie.input] = replace(inputs[tie.input], integer=quant.dtype, quant=quant)
                outputs[tie.output] = replace(outputs[tie.output], integer=quant.dtype, quant=quant)
        return replace(self, inputs=tuple(inputs), outputs=tuple(outputs))

    @property
    def initial_state(self) -> list[Tensor]:
        return [tie.initial for tie in self.state if tie.initial is not None]

    @property
    def stored_initial_state(self) -> list[Tensor]:
        """As levels, where the state is quantized."""
        quants = (self.inputs[tie.input].quant for tie in self.own_state)
        return [
            torch.as_tensor(quant.quantize(x.double().numpy())) if quant else x.contiguous()
            for x, quant in zip(self.initial_state, quants, strict=True)
        ]

    def fed_back(self, inputs: Sequence[Tensor], last: Sequence[Any] | None) -> list[Tensor]:
        """All inputs of the next call: `inputs`, with any state as the `last` outputs left it."""
        following = [*inputs[: len(self.arguments)], *self.initial_state]
        for tie in self.state:
            if last is not None and tie.output < len(last):
                following[tie.input] = last[tie.output]
        return following

    def with_state(self, pairs: Mapping[str | int, str | int]) -> Signature:
        """Ties inputs to outputs, each given by name or by position."""
        state, outputs = list(self.state), list(self.outputs)
        for source, result in pairs.items():
            tie = State(
                _find(source, self.arguments, "input"), _find(result, self.results, "output")
            )
            given, made = self.inputs[tie.input], outputs[tie.output]
            if given.shape != made.shape or not (given.is_float and made.is_float):
                raise InputError(
                    f"input {given.name} and {made.name} cannot hold one state: "
                    "they must be float tensors of one shape"
                )
            outputs[tie.output] = replace(made, channels_last=given.channels_last)
            state.append(tie)
        return replace(self, outputs=tuple(outputs), state=tuple(state))

    def unsplit_positions(self, count: int) -> list[int]:
        """For each output, which of the original's `count` outputs it is, or is a part of."""
        parts = {split.output: len(split.sizes) for split in self.splits}
        return [index for index in range(count) for _ in range(parts.get(index, 1))]

    def as_given_out(self, outputs: Sequence[Any]) -> list[Any]:
        """From the model's own outputs, which may be tensors or calls."""
        return self._moved(outputs, CHANNELS_LAST, CHANNELS_FIRST)

    def as_model_gives(self, outputs: Sequence[Any]) -> list[Any]:
        """The reverse of `as_given_out`."""
        return self._moved(outputs, CHANNELS_FIRST, CHANNELS_LAST)

    def _moved(self, outputs: Sequence[Any], nhwc: Shape, nchw: Shape) -> list[Any]:
        orders = dict.fromkeys(self.nhwc_outputs, nhwc) | dict.fromkeys(self.nchw_outputs, nchw)
        return [
            x.permute(*orders[index]) if index in orders and x.ndim == 4 else x
            for index, x in enumerate(outputs)
        ]

    def with_integers(self, dtype: DType | None) -> Signature:
        """With a type, the caller gives and gets every float tensor as levels."""
        for spec in (*self.arguments, *self.results) if dtype else ():
            if spec.quant and (spec.unsigned or spec.integer is not dtype):
                raise InputError(f"{spec.name} is already quantized, and stays {spec.stored_dtype}")
        inputs, outputs = (
            (
                *(replace(x, integer=dtype) if x.is_float and dtype else x for x in seen),
                *every[len(seen) :],
            )
            for seen, every in ((self.arguments, self.inputs), (self.results, self.outputs))
        )
        return replace(self, inputs=inputs, outputs=outputs)


def _find(key: str | int, specs: Sequence[TensorSpec], role: str) -> int:
    names = [spec.name for spec in specs]
    if key in names:
        return names.index(str(key))
    if str(key).isdigit() and int(key) < len(names):
        return int(key)
    raise InputError(f"the model has no {role} {key!r}; its {role}s are {', '.join(names)}")
