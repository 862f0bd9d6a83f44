"""Vela mistakes one constant for another."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.errors import VelaError
from ethosc.ir import INT8, Node
from ethosc.target import Limits
from ethosc.transform.rewrite import mapped


def pad_zeros_by_concat(graph: ir.Graph) -> ir.Graph:
    """Vela folds a PAD with level 0 into a convolution that follows, whatever its zero point."""

    def joined(node: Node) -> Node:
        if not isinstance(node.op, ir.Pad) or node.op.value:
            return node
        (x,) = node.inputs
        for axis, widths in enumerate(node.op.widths):
            before, after = (
                [ir.Const(np.zeros(ir.resized(x.shape, axis, n), x.dtype.numpy))()] if n else []
                for n in widths
            )
            x = ir.concat([*before, x, *after], axis)
        return x

    return mapped(graph, joined)


def distinguish_weights(graph: ir.Graph) -> ir.Graph:
    """Vela encodes equal weight bytes once, even for another kind of convolution, and if the scales
    are equal too it reuses the bias. A zero point makes them differ as stored, but not in meaning.
    """
    seen: dict[bytes, tuple[Hashable, dict[Hashable, Hashable]]] = {}

    def distinct(node: Node) -> Node:
        if not isinstance(op := node.op, ir.Conv):
            return node
        weights = op.tosa_weights
        use = weights.shape, op.is_depthwise, op.rows.dilation, op.columns.dilation
        scales = op.out.multiplier, op.out.shift
        bias = node.inputs[0].dtype, op.bias.astype(np.int64).tobytes()
        lowest = INT8.min - min(int(weights.min()), 0)
        highest = INT8.max - max(int(weights.max()), 0)
        for offset in sorted(range(lowest, highest + 1), key=abs):
            stored = (weights + offset).astype(np.int8).tobytes()
            first, biases = seen.setdefault(stored, ((offset, use), {}))
            if first == (offset, use) and biases.setdefault(scales, bias) == bias:
                unchanged = offset == op.weight_zero_point
                return node if unchanged else replace(op, weight_zero_point=offset)(*node.inputs)
        return distinct(_with_idle_tap(op)(*node.inputs))

    return mapped(graph, distinct)


def _with_idle_tap(op: ir.Conv) -> ir.Conv:
    """Where the weights leave no room for another zero point, a column of zeros sets them apart."""
    span = op.columns
    if op.rows.extent * (span.extent + span.dilation) > Limits.conv_area:
        raise VelaError("Vela would confuse this layer with others that have the same weights")
    wider = replace(span, kernel=span.kernel + 1, after=span.after + span.dilation)
    return replace(op, columns=wider, weights=np.pad(op.weights, ((0, 0), (0, 0), (0, 1), (0, 0))))
