"""Operators that keep state in variable tensors, unrolled over time."""

from typing import Any

import numpy as np
import torch

from ethosc.formats import tflite_model
from ethosc.graph.expand.shapes import cat, stack
from ethosc.graph.model import aten
from ethosc.graph.qparams import QParams
from ethosc.graph.weights import MAX_LEVEL
from ethosc.importers.builder import call
from ethosc.importers.tflite.node import NotConverted, TfliteNode, converts, qparams, rounded
from ethosc.ir import INT16

# The integer LSTM's fixed-point formats: Q3.12 before a gate's activation, and Q0.15 after it.
GATE_SUM, GATE = QParams(2.0**-12, 0, INT16), QParams(2.0**-15, 0, INT16)
# Positions among an LSTM's operands. Its gates come in the order input, forget, cell, output.
WEIGHTS, RECURRENT, PEEPHOLES, BIASES, PROJECTION, HIDDEN, CELL, NORMS = 1, 5, 9, 12, 16, 18, 19, 20
CELL_GATE = 2


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return call(aten.linear.default, x, weight, bias)


def time_axis(node: TfliteNode, x: Any) -> int | None:
    return None if x.ndim == 2 else int(not node.options.timeMajor)


def steps(x: Any, axis: int | None) -> Any:
    return [x] if axis is None else call(aten.unbind.int, x, axis)


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def lstm(node: TfliteNode, *operands: Any) -> Any:
    if len(operands) <= CELL or any(x is not None for x in operands[NORMS:]):
        raise NotConverted("it has layer normalization, or uses TFLite's BASIC LSTM kernel")
    x, hidden, cell = operands[0], operands[HIDDEN], operands[CELL]
    options, units, cell_quant = node.options, cell.shape[-1], node.quant(CELL)
    if cell_quant and any(x is not None for x in operands[PEEPHOLES:BIASES]):
        raise NotConverted("it is quantized, and has peepholes")
    if bool(cell_quant) != bool(node.quant(0)):
        raise NotConverted("only some of its operands are quantized")
    total_quant, gate_quant = (GATE_SUM, GATE) if cell_quant else (None, None)
    # The sigmoid gates are placed side by side. A missing input gate is 1 minus the forget gate.
    gates = [n for n in (0, 1, 3, CELL_GATE) if operands[WEIGHTS + n] is not None]
    weight, recurrent = (
        torch.cat([operands[at + n] for n in gates]) for at in (WEIGHTS, RECURRENT)
    )
    bias = torch.cat([node.bias(operands[BIASES + n], BIASES + n, 0, WEIGHTS + n) for n in gates])
    peepholes = dict(zip((0, 1, 3), operands[PEEPHOLES:BIASES], strict=True))
    projection, axis = operands[PROJECTION : PROJECTION + 2], time_axis(node, x)
    inner = node.graph.tensors[node.operator.intermediates[4]] if cell_quant else None
    inner_quant = qparams(tflite_model.Encoding.of(inner)) if inner else None

    def part(x: Any, gate: int) -> Any:
        return x.narrow(1, gates.index(gate) * units, units)

    def opened(total: Any, gate: int, cell: Any, together: Any) -> Any:
        if peepholes[gate] is None:
            return part(together, gate)
        return call(aten.sigmoid.default, part(total, gate) + cell * peepholes[gate])

    results = []
    for driven in steps(rounded(_linear(x, weight, bias), total_quant), axis):
        total = rounded(driven + rounded(_linear(hidden, recurrent), total_quant), total_quant)
        sums = total.narrow(1, 0, (len(gates) - 1) * units)
        together = rounded(call(aten.sigmoid.default, sums), gate_quant)
        forget = opened(total, 1, cell, together)
        admit = (
            opened(total, 0, cell, together) if 0 in gates else rounded(forget * -1 + 1, gate_quant)
        )
        new = rounded(node.activated(part(total, CELL_GATE)), gate_quant)
        cell = rounded(forget * cell, cell_quant) + rounded(admit * new, cell_quant)
        cell = rounded(_clipped(cell, options.cellClip), cell_quant)
        hidden = opened(total, 3, cell, together) * rounded(node.activated(cell), gate_quant)
        if projection[0] is not None:
            hidden = _clipped(_linear(rounded(hidden, inner_quant), *projection), options.projClip)
        results.append(hidden := rounded(hidden, node.quant(HIDDEN)))
    node.updates = {HIDDEN: hidden, CELL: cell}
    return hidden if axis is None else stack(results, axis)


def _clipped(x: Any, limit: float) -> Any:
    return call(aten.clamp.default, x, -limit, limit) if limit > 0 else x


@converts("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN")
def rnn(node: TfliteNode, x: Any, weight: Any, recurrent: Any, bias: Any, hidden: Any) -> Any:
    results, axis = [], time_axis(node, x)
    for driven in steps(_linear(x, weight, bias), axis):
        results.append(hidden := node.activated(driven + _linear(hidden, recurrent)))
    node.updates = {4: hidden}
    return hidden if axis is None else stack(results, axis)


@converts("SVDF")
def svdf(node: TfliteNode, x: Any, features: Any, taps: Any, bias: Any, state: Any) -> Any:
    batch, (filters, memory), quant = x.shape[0], taps.shape, node.quant(4)
    newest = rounded(_linear(x, features), quant).reshape(batch, filters, 1)
    window = cat([state.reshape(batch, filters, memory).narrow(2, 1, memory - 1), newest], 2)
    window = rounded(window, quant)
    node.updates = {4: window.reshape(*state.shape)}
    units = filters // node.options.rank

    def filtered(weight: Any, bias: Any) -> Any:
        rows, weight = window.reshape(batch, units, -1), weight.reshape(units, 1, -1)
        return call(aten.conv1d.default, rows, weight, bias, [1], [0], [1], units)

    if not quant or not (step := node.quant(2)) or not node.out.scale:
        return node.activated(filtered(taps, bias)).reshape(batch, units)
    # The integer kernel applies no activation.
    bias, levels = node.bias(bias, 3, 4, 2), np.rint(taps.numpy() / step.scale)
    if (peak := np.abs(levels).max()) <= MAX_LEVEL:
        return filtered(taps, bias).reshape(batch, units)
    # The NPU's weights have 8 bits, so wider taps are split between two filters: one for a multiple
    # of `stride`, and one for the remainder.
    stride = min(np.ceil(peak / MAX_LEVEL), 2 * MAX_LEVEL)
    coarse = np.clip(np.rint(levels / stride), -MAX_LEVEL, MAX_LEVEL) * stride
    first, second = (
        node.inner(
            filtered(torch.from_numpy(part * step.scale).float(), offset), 2**10 * node.out.scale
        )
        for part, offset in ((coarse, bias), (levels - coarse, None))
    )
    return (first + second).reshape(batch, units)
