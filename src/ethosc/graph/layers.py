"""A common interface to the calls that have weights: linear layers and all convolutions."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ethosc.graph.expand.layers import TRANSPOSED_CONVS
from ethosc.graph.model import Call, aten
from ethosc.graph.traits import Trait


@dataclass(frozen=True)
class Layer:
    call: Call

    @classmethod
    def of(cls, call: Call) -> Layer | None:
        """The layer, if the call is one and its weights are constant."""
        return cls(call) if call.has(Trait.WEIGHTED) and call.inputs == [call.args[0]] else None

    @property
    def is_transposed(self) -> bool:
        return self.call.op in TRANSPOSED_CONVS.values()

    @property
    def groups(self) -> int:
        return 1 if self.call.op is aten.linear.default else self.call.args[6]

    @property
    def input_axis(self) -> int:
        return self.call.ndim - (self.call.args[1].ndim - 1)

    output_axis = input_axis

    @property
    def weight(self) -> Tensor:
        """The weights, shaped as (output channels, input channels per group, *kernel)."""
        return self.by_output(self.call.args[1])

    @property
    def bias(self) -> Tensor:
        bias = self.call.args[2]
        return torch.zeros(len(self.weight), dtype=self.call.dtype) if bias is None else bias

    def by_output(self, weight: Tensor) -> Tensor:
        """Converts weights from the op's own axis order to that of `self.weight`, or back."""
        if not self.is_transposed:
            return weight
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)

    def with_constants(self, weight: Tensor, bias: Tensor, x: Call | None = None) -> Layer:
        args = (x or self.call.args[0], self.by_output(weight), bias, *self.call.args[3:])
        return Layer(replace(self.call, args=args))

    def by_input(self, values: Tensor) -> Tensor:
        """Reshapes one value per input channel so that it broadcasts over `weight`."""
        outputs, inputs, *kernel = self.weight.shape
        rows = values.reshape(self.groups, inputs).repeat_interleave(outputs // self.groups, 0)
        return rows.reshape(outputs, inputs, *[1] * len(kernel))

    def scale_outputs(self, gain: Tensor, offset: Tensor | float = 0.0) -> Layer:
        weight = self.weight
        column = gain.reshape(-1, *[1] * (weight.ndim - 1))
        return self.with_constants(weight * column, self.bias * gain + offset)

    def scale_inputs(self, x: Call, gain: Tensor, offset: Tensor | None = None) -> Layer:
        """A layer on x that is equivalent to this layer applied to x * gain + offset."""
        weight, bias = self.weight, self.bias
        if offset is not None:
            bias = bias + (weight * self.by_input(offset)).flatten(1).sum(1)
        return self.with_constants(weight * self.by_input(gain), bias, x)
