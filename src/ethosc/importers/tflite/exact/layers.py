"""Operators that sum products: convolutions, dense layers and matrix products."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from ethosc import ir
from ethosc.formats import tflite_model
from ethosc.graph.qparams import QParams
from ethosc.importers.tflite.exact.fixed_point import float32_product, for_64_bits, to
from ethosc.importers.tflite.exact.registry import (
    Inexact,
    activated,
    constant,
    converts_exactly,
    in_integers,
    kernel,
    out_of,
    quant_of,
)
from ethosc.importers.tflite.node import TfliteNode
from ethosc.importers.tflite.operators.layers import each_axis, padding
from ethosc.ir import INT8, INT32, Conv, Node, Requant, Span
from ethosc.lower.rules.convolution import convolve, convolve_transposed
from ethosc.lower.rules.matmul import in_batches
from ethosc.lower.value import Value


def template(x: Value, weights: np.ndarray, bias: np.ndarray | None, scaling: Requant) -> Conv:
    """A convolution that lacks its spans. `weights` is (outputs, rows, columns, inputs)."""
    if weights.max(initial=0) - weights.min(initial=0) > 255:
        raise Inexact
    fits = INT8.min <= weights.min() <= weights.max() <= INT8.max
    return Conv(
        Span(), Span(), weights.astype(np.int8 if fits else np.int16),
        np.zeros(len(weights), np.int64) if bias is None else bias.ravel(),
        x.shape[-1] // weights.shape[3], x.quant.zero_point, scaling,
    )  # fmt: skip


def linear(x: Value, weights: np.ndarray, bias: np.ndarray | None, scaling: Requant) -> Node:
    """Over the last axis. `weights` is (outputs, inputs)."""
    op = template(x, weights[:, None, None], bias, scaling)
    return ir.reshape(op(ir.reshape(x.node, 1, 1, -1, x.shape[-1])), *x.shape[:-1], -1)


def _bias(node: TfliteNode, position: int) -> np.ndarray | None:
    return constant(node, position) if node.has(position) else None


def _scaling(node: TfliteNode, x: Value, out: QParams, bias: int, *, in_float32: bool) -> Requant:
    """With one scale for all weights, some kernels multiply it by the input's `in_float32`."""
    scales = tflite_model.quantization(node.tensor(1))[0]
    if not len(scales):
        raise Inexact
    single = in_float32 and len(scales) == 1
    scaling = to(
        out, float32_product(x.quant.scale, scales[0]) if single else x.quant.scale * scales
    )
    has_narrow_sums = x.dtype is INT8 or (node.has(bias) and node.dtype(bias) == "int32")
    return scaling if has_narrow_sums else for_64_bits(scaling)


def _in_steps(x: Value, scaling: Requant) -> tuple[Requant, Requant | None]:
    """The scale that ends the convolution, and a second if that cannot have all of the bits."""
    if x.dtype is INT8 or not scaling.double_round:
        return scaling, None
    return Requant.unit(INT32, bits=ir.conv_multiplier_bits(x.dtype)), scaling


def _finished(node: TfliteNode, total: Node, rest: Requant | None, out: QParams) -> Node:
    return activated(node, ir.Rescale(0, rest)(total) if rest else total, out)


@kernel("CONV_2D", "DEPTHWISE_CONV_2D")
def conv(node: TfliteNode, out: QParams, x: Value) -> Node:
    weights, options = constant(node, 1), node.options
    weights = weights if node.name == "CONV_2D" else weights.transpose(3, 1, 2, 0)
    first, rest = _in_steps(x, _scaling(node, x, out, 2, in_float32=node.out.dtype == "uint8"))
    strides, gaps = each_axis(options, "stride{}"), each_axis(options, "dilation{}Factor")
    spans = list(map(Span, weights.shape[1:3], strides, gaps))
    totals = padding(node, x.shape[1:3], [span.extent for span in spans], strides)
    spans = [
        replace(s, before=n // 2, after=n - n // 2) for s, n in zip(spans, totals, strict=True)
    ]
    op = template(x, weights, _bias(node, 2), first)
    return _finished(node, convolve(x.node, op, spans), rest, out)


@kernel("TRANSPOSE_CONV", reads=(2,))
def transposed_conv(node: TfliteNode, out: QParams, x: Value) -> Node:
    sizes, weights = constant(node, 0)[1:3].tolist(), constant(node, 1)
    scaling = _scaling(node, x, out, 3, in_float32=node.out.dtype == "uint8")
    # For int16, the kernel always sums in 64 bits.
    scaling = for_64_bits(scaling) if x.dtype is not INT8 and scaling.double_round else scaling
    strides = each_axis(node.options, "stride{}")
    before = [total // 2 for total in padding(node, sizes, weights.shape[1:3], strides)]
    op = template(x, weights, _bias(node, 3), scaling)
    return activated(node, convolve_transposed(x.node, op, sizes, strides, before, [1, 1]), out)


@converts_exactly("FULLY_CONNECTED")
def fully_connected(node: TfliteNode, x: Any, weight: Any, bias: Any = None) -> Any:
    options, out = node.options, out_of(node)
    if options and options.weightsFormat:
        raise Inexact
    rows = x if options and options.keepNumDims else x.reshape(-1, weight.shape[1])

    def with_constants(x: Value) -> Node:
        # TFLite Micro has no uint8 kernel, and LiteRT's rounds once.
        is_legacy = node.out.dtype == "uint8"
        first, rest = _in_steps(x, _scaling(node, x, out, 2, in_float32=not is_legacy))
        first = replace(first, double_round=False) if is_legacy else first
        return _finished(node, linear(x, constant(node, 1), _bias(node, 2), first), rest, out)

    def with_computed(x: Value, weights: Value) -> Node:
        scaling = _scaling(node, x, out, 2, in_float32=True)
        if (offsets := _bias(node, 2)) is None or not offsets.any():
            return activated(node, _product(x, weights, scaling), out)
        total = _product(x, weights, Requant.unit(INT32))
        offset = ir.Const(offsets.astype(np.int32).reshape(*[1] * (total.rank - 1), -1))()
        total = ir.Add((1, 1), (0, 0), Requant.unit(INT32))(total, offset)
        return _finished(node, total, scaling, out)

    if isinstance(weight, Tensor):
        return in_integers(with_constants, out, (rows, quant_of(node, 0)))
    return in_integers(with_computed, out, (rows, quant_of(node, 0)), (weight, quant_of(node, 1)))


@kernel("BATCH_MATMUL", reads=(0, 1))
def matmul(node: TfliteNode, out: QParams, a: Value, b: Value) -> Node:
    a = a.move_axis(-1, -2) if node.options and node.options.adjX else a
    is_transposed = node.options and node.options.adjY
    scaling = to(out, float32_product(a.quant.scale, b.quant.scale))
    scaling = scaling if a.dtype is INT8 else for_64_bits(scaling)
    if b.node.match(ir.Const) and math.prod(b.shape[:-2]) == 1 and b.dtype is INT8:
        weights = constant(node, 1).reshape(b.shape[-2:])
        result = linear(a, weights if is_transposed else weights.T, None, scaling)
        return ir.reshape(result, *[1] * (b.rank - a.rank), *result.shape)
    return _product(a, b if is_transposed else b.move_axis(-1, -2), scaling)


def _product(a: Value, b: Value, scaling: Requant) -> Node:
    """(..., m, k) with (..., n, k). The NPU has no sums of 64 bits for int16."""
    if not a.dtype is b.dtype is INT8:
        raise Inexact
    batches = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = *batches, *a.shape[-2:-1], b.shape[-2]
    if math.prod(b.shape[:-2]) == 1:
        a, b = a.reshape(1, -1, a.shape[-1]), b.reshape(1, *b.shape[-2:])
    else:
        ranked = (x.reshape(*[1] * (len(shape) - x.rank), *x.shape) for x in (a, b))
        a, b = (in_batches(x, batches) for x in ranked)
    op = ir.MatMul((a.quant.zero_point, b.quant.zero_point), 0, scaling)
    return ir.reshape(op(a.node, b.node), *shape)
