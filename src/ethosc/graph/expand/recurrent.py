"""Recurrent layers, unrolled.

The input's share of every gate is computed for all steps at once. Everything inside a cell is
int16, since rounding errors there add up from step to step. Each value in the cell has one range
for all steps, so that the steps are the same operations and their weights are stored once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.expand.registry import expands
from ethosc.graph.expand.shapes import cat, stack
from ethosc.graph.model import Call, apply, aten


class _Cell:
    """One direction of one layer."""

    def __init__(self, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any, w_hr: Any = None) -> None:
        self.inputs, self.hidden = self.parts(w_ih, b_ih), self.parts(w_hh, b_hh)
        self.w_hr = w_hr
        self._identity = object()

    def held(self, role: str, x: Any) -> Any:
        if isinstance(x, Call) and x.scope is None and x.group is None:
            x.wide, x.group = True, (self._identity, role)
        return x

    def project(self, x: Any) -> list[Any]:
        return [
            self.held(f"input {i}", apply(aten.linear.default, x, *part))
            for i, part in enumerate(self.inputs)
        ]

    def recur(self, h: Any, part: int = 0) -> Any:
        return self.held(f"hidden {part}", apply(aten.linear.default, h, *self.hidden[part]))

    def parts(self, weight: Any, bias: Any) -> list[tuple[Any, Any]]:
        """The gates that are computed together."""
        return [(weight, bias)]

    def step(self, projected: Any, state: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError


def _is_zero(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.any()


class _Lstm(_Cell):
    def __init__(self, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any, w_hr: Any = None) -> None:
        # tanh(x) = 2 sigmoid(2x) - 1, so one table serves all four gates.
        gain = torch.tensor([1, 1, 2, 1], dtype=w_ih.dtype).repeat_interleave(w_ih.shape[0] // 4)
        bias = None if b_ih is None else (b_ih + b_hh) * gain
        super().__init__(w_ih * gain[:, None], w_hh * gain[:, None], bias, None, w_hr)

    def step(self, projected: Any, state: Sequence[Any]) -> Sequence[Any]:
        h, c = state
        total = projected[0] if _is_zero(h) else self.held("total", projected[0] + self.recur(h))
        gates, size = self.held("gates", apply(aten.sigmoid.default, total)), c.shape[-1]
        keep, forget, candidate, show = (gates.narrow(-1, i * size, size) for i in range(4))
        new = keep * self.held("candidate", candidate * 2 - 1)
        if not _is_zero(c):
            new = self.held("kept", new) + self.held("remembered", forget * c)
        c = self.held("cell", new)
        h = show * self.held("squashed", apply(aten.tanh.default, c))
        if self.w_hr is not None:
            h = apply(aten.linear.default, self.held("unprojected", h), self.w_hr)
        return self.held("state", h), c


class _Gru(_Cell):
    def parts(self, weight: Any, bias: Any) -> list[tuple[Any, Any]]:
        """The candidate comes apart from the two gates, so that less is in SRAM at once."""
        size = weight.shape[0] // 3
        return [
            (weight.narrow(0, *rows), None if bias is None else bias.narrow(0, *rows))
            for rows in ((0, 2 * size), (2 * size, size))
        ]

    def step(self, projected: Any, state: Sequence[Any]) -> Sequence[Any]:
        (h,), size = state, state[0].shape[-1]
        total = self.held("total", projected[0] + self.recur(h))
        gates = self.held("gates", apply(aten.sigmoid.default, total))
        mixed = self.held("mixed", self.reset(gates.narrow(-1, 0, size), h) + projected[1])
        new = self.held("new", apply(aten.tanh.default, mixed))
        change = self.held("change", apply(aten.sub.Tensor, h, new))
        return (self.held("state", new + self.held("kept", gates.narrow(-1, size, size) * change)),)

    def reset(self, gate: Any, h: Any) -> Any:
        return self.held("reset", gate * self.recur(h, 1))


class ResetFirstGru(_Gru):
    """The GRU that resets its state before weighing it. ONNX has it, and PyTorch does not."""

    def reset(self, gate: Any, h: Any) -> Any:
        return self.recur(self.held("reset", gate * h), 1)


class _Tanh(_Cell):
    activation = aten.tanh.default

    def step(self, projected: Any, state: Sequence[Any]) -> Sequence[Any]:
        total = self.held("total", projected[0] + self.recur(state[0]))
        return (self.held("state", apply(self.activation, total)),)


class _Relu(_Tanh):
    activation = aten.relu.default


_CELLS: dict[Any, Callable[..., _Cell]] = {
    aten.lstm_cell.default: _Lstm,
    aten.gru_cell.default: _Gru,
    aten.rnn_tanh_cell.default: _Tanh,
    aten.rnn_relu_cell.default: _Relu,
}
_LAYERS: dict[Any, Callable[..., _Cell]] = {
    aten.lstm.input: _Lstm,
    aten.gru.input: _Gru,
    aten.rnn_tanh.input: _Tanh,
    aten.rnn_relu.input: _Relu,
}


@expands(*_CELLS)
def _cell(op: Any, x: Any, state: Any, *weights: Any) -> Any:
    cell = _CELLS[op](*weights)
    several = isinstance(state, list | tuple)
    results = cell.step(cell.project(x), state if several else [state])
    results[0].wide = False
    return results if several else results[0]


@expands(*_LAYERS)
def _layer(op: Any, *args: Any) -> Any:
    """Stacked, bidirectional or projected, with or without a state. Not packed sequences."""
    return unrolled(_LAYERS[op], *args)


def unrolled(
    kind: Callable[..., _Cell], x: Any, state: Any, weights: list[Any], has_biases: bool,
    layers: int, dropout: float, train: bool, bidirectional: bool, batch_first: bool,
) -> Any:  # fmt: skip
    """A layer of this kind of cell, given the arguments of `aten.gru.input`."""
    states = state if isinstance(state, list | tuple) else [state]
    directions, time = 1 + bidirectional, int(batch_first)
    count = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer and train and dropout:
            x = apply(aten.dropout.default, x, dropout, True)
        sequences = []
        for backward in range(directions):
            index = layer * directions + backward
            own = weights[index * count : (index + 1) * count]
            cell = kind(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            current = [s.narrow(0, index, 1).reshape(*s.shape[1:]) for s in states]
            projected, outputs = cell.project(x), {}
            for t in range(x.shape[time])[:: -1 if backward else 1]:
                now = [part.narrow(time, t, 1).reshape(-1, part.shape[-1]) for part in projected]
                current = list(cell.step(now, current))
                outputs[t] = current[0]
            sequences.append(stack([outputs[t] for t in sorted(outputs)], time))
            finals.append(current)
        x = cat(sequences, 2)
    return x, *(stack(list(column), 0) for column in zip(*finals, strict=True))
