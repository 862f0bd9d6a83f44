"""Operators that keep state in variable tensors, as TFLite Micro's kernels compute them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.graph.expand.shapes import cat, stack
from ethosc.graph.qparams import QParams
from ethosc.importers.tflite.exact.fixed_point import (
    float32_product,
    for_64_bits,
    requant,
    to,
)
from ethosc.importers.tflite.exact.layers import linear, template
from ethosc.importers.tflite.exact.registry import (
    Inexact,
    constant,
    converts_exactly,
    in_integers,
    out_of,
    quant_of,
)
from ethosc.importers.tflite.exact.tables import sigmoid
from ethosc.importers.tflite.node import TfliteNode, rounded
from ethosc.importers.tflite.operators import recurrent as lstm_layout
from ethosc.ir import INT8, INT16, INT32, Node, Requant, Span
from ethosc.lower.tables import levels
from ethosc.lower.value import Value
from ethosc.transform.words import Word

_TANH = 4


@converts_exactly("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(node: TfliteNode, *operands: Any) -> Any:
    at, options = lstm_layout, node.options
    extras = *range(at.PEEPHOLES, at.BIASES), at.PROJECTION, *range(at.NORMS, len(operands))
    if any(map(node.has, extras)) or not node.has(at.WEIGHTS):
        raise Inexact
    if options.fusedActivationFunction != _TANH:
        raise Inexact
    x, hidden, cell = operands[0], operands[at.HIDDEN], operands[at.CELL]
    x_quant, hidden_quant, cell_quant = (quant_of(node, i) for i in (0, at.HIDDEN, at.CELL))
    units, axis = cell.shape[-1], at.time_axis(node, x)
    # The gates that take a sigmoid come first.
    gates = 0, 1, 3, at.CELL_GATE

    def projection(first: int, quant: QParams, has_bias: bool) -> Any:
        weights = np.concatenate([constant(node, first + n) for n in gates])
        bias = np.concatenate([constant(node, at.BIASES + n) for n in gates]) if has_bias else None
        steps = [float32_product(quant.scale, quant_of(node, first + n).scale) for n in gates]
        scaling = to(at.GATE_SUM, np.repeat(steps, units))
        scaling = scaling if quant.dtype is INT8 else for_64_bits(scaling)
        return lambda x: linear(x, weights, bias, scaling)

    recurrent = projection(at.RECURRENT, hidden_quant, False)
    add = ir.Add((1, 1), (0, 0), Requant.unit(INT16))

    def opened(driven: Value, hidden: Value) -> Node:
        total, scaling = add(driven.node, recurrent(hidden)), Requant.of(3, 0, INT32)
        parts = ir.narrow(total, 1, 0, 3 * units), ir.narrow(total, 1, 3 * units, units)
        return ir.concat([sigmoid(x, scaling, as_tanh=x is parts[1]) for x in parts], 1)

    def next_cell(values: Value, cell: Value) -> Node:
        admit, forget, _, new = (ir.narrow(values.node, 1, n * units, units) for n in range(4))
        kept = ir.Mul((0, 0), requant(at.GATE.scale, 0, INT16))(forget, cell.node)
        total = add(kept, ir.Mul((0, 0), to(cell_quant, at.GATE.scale**2))(admit, new))
        limit = int(min(options.cellClip / cell_quant.scale, INT16.max))
        return ir.Clamp(-limit, limit)(total) if options.cellClip > 0 else total

    def next_hidden(values: Value, cell: Value) -> Node:
        scaling = Requant.of(3 * 2.0 ** (12 + round(math.log2(cell_quant.scale))), 0, INT32)
        product = ir.Mul((0, 0), to(hidden_quant, at.GATE.scale**2))
        let_out = ir.narrow(values.node, 1, 2 * units, units)
        return product(let_out, sigmoid(cell.node, scaling, as_tanh=True))

    results = []
    projected = in_integers(projection(at.WEIGHTS, x_quant, True), at.GATE_SUM, (x, x_quant))
    for driven in at.steps(projected, axis):
        values = in_integers(opened, at.GATE, (driven, at.GATE_SUM), (hidden, hidden_quant))
        cell = in_integers(next_cell, cell_quant, (values, at.GATE), (cell, cell_quant))
        hidden = in_integers(next_hidden, hidden_quant, (values, at.GATE), (cell, cell_quant))
        results.append(hidden)
    node.updates = {at.HIDDEN: hidden, at.CELL: cell}
    if out_of(node) != hidden_quant:
        raise Inexact
    return hidden if axis is None else stack(results, axis)


@converts_exactly("SVDF")
def svdf(node: TfliteNode, x: Any, features: Any, taps: Any, bias: Any, state: Any) -> Any:
    """The integer kernel applies no activation."""
    batch, (filters, memory), out = x.shape[0], taps.shape, out_of(node)
    x_quant, quant, units = quant_of(node, 0), quant_of(node, 4), filters // node.options.rank

    def ratio(first: QParams, weights: int, result: QParams) -> float:
        product = float32_product(first.scale, quant_of(node, weights).scale)
        return float(np.float32(product) / np.float32(result.scale))

    def newest(x: Value) -> Node:
        scaling = requant(ratio(x_quant, 1, quant), 0, quant.dtype)
        sums = ir.reshape(linear(x, constant(node, 1), None, scaling), batch, filters, 1)
        if not quant.zero_point:
            return sums
        # The kernel adds the zero point after it has saturated, so that may wrap around.
        return ir.Table((levels(INT8) + quant.zero_point).astype(np.int8))(sums)

    def filtered(window: Value) -> Node:
        rows = window.reshape(batch, units, -1).move_axis(1, 2).reshape(1, batch, -1, units)
        weights = constant(node, 2).reshape(units, 1, -1, 1)
        offsets = constant(node, 3) if node.has(3) else np.zeros(units, np.int64)
        scaling = requant(ratio(quant, 2, out), out.zero_point, out.dtype)

        def convolved(weights: np.ndarray, offsets: np.ndarray | None, scaling: Requant) -> Node:
            op = template(rows, weights, offsets, scaling).with_span(2, Span(weights.shape[2]))
            return ir.reshape(op(rows.node), batch, units)

        if quant.dtype is INT8:
            return convolved(weights, offsets, scaling)
        # The NPU's weights have 8 bits, so each byte of these has a filter of its own.
        whole = Requant.unit(INT32, bits=ir.conv_multiplier_bits(INT16))
        high = Word(convolved(weights >> 8, None, whole))
        low = Word(convolved(weights & 255, offsets, whole))
        # The kernel's own sum would overflow beyond this, where the result has long saturated.
        room = INT32.max - ((weights & 255).sum(2).max() << 15) - np.abs(offsets).max()
        if room <= 0:
            raise Inexact
        if np.abs(weights >> 8).sum(2).max() << 23 > room:
            high = high.clipped(-int(room >> 8), int(room >> 8))
        return ir.Rescale(0, scaling)((high.times(256) + low).node)

    earlier = state.reshape(batch, filters, memory).narrow(2, 1, memory - 1)
    window = rounded(cat([earlier, in_integers(newest, quant, (x, x_quant))], 2), quant)
    node.updates = {4: window.reshape(*state.shape)}
    return in_integers(filtered, out, (window, quant))
