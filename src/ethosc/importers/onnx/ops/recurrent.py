"""LSTM, GRU and RNN, as PyTorch's layers of one direction."""

from __future__ import annotations

from typing import Any

import torch

from ethosc.graph.expand.recurrent import ResetFirstGru, unrolled
from ethosc.graph.model import aten
from ethosc.importers.builder import MAX_NODES, call
from ethosc.importers.onnx.ops.common import move, narrow, reshape
from ethosc.importers.onnx.registry import OnnxNode, converts, known, numbers
from ethosc.importers.onnx.values import UnsupportedNodeError

_LAYERS = {
    ("LSTM", "sigmoid", "tanh", "tanh"): aten.lstm.input,
    ("GRU", "sigmoid", "tanh"): aten.gru.input,
    ("RNN", "tanh"): aten.rnn_tanh.input,
    ("RNN", "relu"): aten.rnn_relu.input,
}
# Where each of PyTorch's gates is in ONNX's weights.
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}


@converts(*_GATES)
def recurrent(
    node: OnnxNode, x: Any, w: Any, r: Any, b: Any = None, lengths: Any = None, h: Any = None,
    c: Any = None, peepholes: Any = None, *, hidden_size: int = 0, direction: str = "forward",
    layout: int = 0, activations: Any = None, activation_alpha: Any = None,
    activation_beta: Any = None, clip: float | None = None, input_forget: int = 0,
    linear_before_reset: int = 0,
) -> Any:  # fmt: skip
    """Whole sequences, with the usual activations, and without peepholes or clipping."""
    x = move(x, 0, 1) if layout else x
    (steps, batch, _), (directions, _, size), gates = x.shape, r.shape, _GATES[node.op]
    if steps > MAX_NODES // 10:
        raise UnsupportedNodeError(f"{steps:,} steps are too many to unroll")
    if clip or input_forget or (peepholes is not None and known(peepholes).any()):
        raise UnsupportedNodeError("peepholes, clip and input_forget are not supported")
    if set(numbers(lengths)) - {steps}:
        raise UnsupportedNodeError("its sequences must all have the input's full length")
    zeros = torch.zeros(directions, batch, size)
    states = [zeros if s is None else move(s, 0, 1) if layout else s for s in (h, c)]
    b = torch.zeros(directions, 2 * len(gates) * size) if b is None else b
    biases = [narrow(b, 1, half * len(gates) * size, len(gates) * size) for half in (0, 1)]
    rows = (torch.tensor(gates)[:, None] * size + torch.arange(size)).flatten()
    results = []
    for index in range(directions):
        op = _layer(node.op, activations, index)
        own = (call(aten.select.int, each, 0, index) for each in (w, r, *biases))
        weights = [call(aten.index_select.default, each, 0, rows) for each in own]
        first = [narrow(state, 0, index, 1) for state in states]
        backward = index == 1 or direction == "reverse"
        given = call(aten.flip.default, x, [0]) if backward else x
        state = first if node.op == "LSTM" else first[0]
        arguments = given, state, weights, True, 1, 0.0, False, False, False
        resets_first = node.op == "GRU" and not linear_before_reset
        y, *last = unrolled(ResetFirstGru, *arguments) if resets_first else call(op, *arguments)
        y = call(aten.flip.default, y, [0]) if backward else y
        results.append([reshape(y, steps, 1, batch, size), *last])
    sequences, *finals = zip(*results, strict=True)
    y = call(aten.cat.default, list(sequences), 1)
    last = [call(aten.cat.default, list(parts), 0) for parts in finals]
    return (move(y, 2, 0), *(move(each, 0, 1) for each in last)) if layout else (y, *last)


def _layer(kind: str, activations: list[str] | None, index: int) -> Any:
    usual = next(key for key in _LAYERS if key[0] == kind)
    count = len(usual) - 1
    own = [name.lower() for name in (activations or [])[index * count :][:count]]
    if (key := (kind, *own) if own else usual) not in _LAYERS:
        raise UnsupportedNodeError(f"the activations {', '.join(own)} are not supported")
    return _LAYERS[key]
