"""Writes a legal graph as TOSA, in exactly the patterns that Vela fuses into one NPU operation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import tosa_serializer as ts

from ethosc import ir
from ethosc.backend.tosa_sigmoids import marks
from ethosc.backend.tosa_writer import INT48, TosaTensor, Writer, tosa_type
from ethosc.ir import INT8, INT16, INT32, Node, Requant

Emitter = TypeVar("Emitter", bound=Callable[..., TosaTensor])
_EMITTERS: dict[type, Callable[..., TosaTensor]] = {}
_NAN_MODE = ts.NanPropagationMode.PROPAGATE


def emit(graph: ir.Graph) -> bytes:
    writer = Writer()
    tensors: dict[Node, TosaTensor] = {}
    clamps = marks(graph)
    for index, node in enumerate(graph.nodes):
        writer.prefix = f"n{index}"
        tensors[node] = _EMITTERS[type(node.op)](writer, node, *(tensors[x] for x in node.inputs))
        if isinstance(node.op, ir.Sigmoid):
            tensors[node] = _clamp(writer, clamps[node.op.as_tanh](node), tensors[node])
    inputs = [tensors[node] for node in graph.inputs]
    outputs: list[TosaTensor] = []
    for node in graph.outputs:
        tensor = tensors[node]
        # Vela wants every output to be the result of an operation of its own.
        if node.match(ir.Const) or tensor in inputs or tensor in outputs:
            tensor = writer.op("IDENTITY", [tensor], node.shape, node.dtype)
        outputs.append(tensor)
    return writer.finish(inputs, outputs)


def node_index(tensor_name: str) -> int | None:
    """Which of `Graph.nodes` a tensor in Vela's reports comes from. Vela adds suffixes to names."""
    prefix = tensor_name.partition("_")[0]
    return int(prefix[1:]) if prefix[:1] == "n" and prefix[1:].isdigit() else None


def emits(*kinds: type) -> Callable[[Emitter], Emitter]:
    def register(emitter: Emitter) -> Emitter:
        _EMITTERS.update(dict.fromkeys(kinds, emitter))
        return emitter

    return register


@emits(ir.Input)
def _input(w: Writer, node: Node[ir.Input]) -> TosaTensor:
    return w.tensor(node.shape, node.dtype)


@emits(ir.Const)
def _const(w: Writer, node: Node[ir.Const]) -> TosaTensor:
    return w.const(node.op.value)


@emits(ir.Reshape)
def _reshape(w: Writer, node: Node[ir.Reshape], x: TosaTensor) -> TosaTensor:
    return w.reshape(x, node.shape)


@emits(ir.Transpose)
def _transpose(w: Writer, node: Node[ir.Transpose], x: TosaTensor) -> TosaTensor:
    return w.op("TRANSPOSE", [x], node.shape, node.dtype, list(node.op.perm))


@emits(ir.Slice)
def _slice(w: Writer, node: Node[ir.Slice], x: TosaTensor) -> TosaTensor:
    return w.op("SLICE", [x, w.shape(node.op.start), w.shape(node.shape)], node.shape, node.dtype)


@emits(ir.Concat)
def _concat(w: Writer, node: Node[ir.Concat], *parts: TosaTensor) -> TosaTensor:
    return w.op("CONCAT", parts, node.shape, node.dtype, node.op.axis)


@emits(ir.Pad)
def _pad(w: Writer, node: Node[ir.Pad], x: TosaTensor) -> TosaTensor:
    widths = w.shape([width for pair in node.op.widths for width in pair])
    return w.op("PAD", [x, widths, w.number(node.op.value, node.dtype)], node.shape, node.dtype)


@emits(ir.Materialize)
def _materialize(w: Writer, node: Node[ir.Materialize], x: TosaTensor) -> TosaTensor:
    """TOSA cannot say this. The schedule does."""
    return x


@emits(ir.Reverse)
def _reverse(w: Writer, node: Node[ir.Reverse], x: TosaTensor) -> TosaTensor:
    return w.op("REVERSE", [x], node.shape, node.dtype, node.op.axis)


@emits(ir.Repeat, ir.Interpolate, ir.ResizeAny)
def _resize(w: Writer, node: Node[ir.Resize], x: TosaTensor) -> TosaTensor:
    rows, columns = node.op.samplings(x.shape)
    scale = [rows.unit, rows.step, columns.unit, columns.step]
    border = [rows.border(x.shape[1]), columns.border(x.shape[2])]
    inputs = [x, w.shape(scale), w.shape([rows.offset, columns.offset]), w.shape(border)]
    if node.op.interpolates:
        total = w.op("RESIZE", inputs, node.shape, INT32, ts.ResizeMode.BILINEAR)
        return w.rescale(total, 0, node.op.mean(x.shape))
    return w.op("RESIZE", inputs, node.shape, node.dtype, ts.ResizeMode.NEAREST)


@emits(ir.Gather, ir.Scatter)
def _indexed(w: Writer, node: Node[Any], *operands: TosaTensor) -> TosaTensor:
    name, inputs = type(node.op).__name__.upper(), [w.reshape(x, (1, *x.shape)) for x in operands]
    return w.reshape(w.op(name, inputs, (1, *node.shape), node.dtype), node.shape)


@emits(ir.Rescale)
def _rescale(w: Writer, node: Node[ir.Rescale], x: TosaTensor) -> TosaTensor:
    return w.rescale(x, node.op.zero_point, node.op.out)


@emits(ir.Clamp)
def _clamp(w: Writer, node: Node[ir.Clamp], x: TosaTensor) -> TosaTensor:
    low, high = (list(node.dtype.numpy.type(n).tobytes()) for n in (node.op.low, node.op.high))
    return w.op("CLAMP", [x], node.shape, node.dtype, low, high, _NAN_MODE)


@emits(ir.Table)
def _table(w: Writer, node: Node[ir.Table], x: TosaTensor) -> TosaTensor:
    inputs = [x, w.const(node.op.entries)]
    if x.dtype is INT8:
        return w.op("TABLE", inputs, node.shape, INT8)
    return w.rescale(w.op("TABLE", inputs, node.shape, INT32), 0, Requant.of(2**-7, 0, INT16))


@emits(ir.Sigmoid)
def _sigmoid(w: Writer, node: Node[ir.Sigmoid], x: TosaTensor) -> TosaTensor:
    """Only its rescale. See `tosa_sigmoids` for the rest."""
    return w.rescale(x, 0, replace(node.op.scaling, dtype=INT16))


@emits(ir.LeadingZeros)
def _leading_zeros(w: Writer, node: Node[ir.LeadingZeros], x: TosaTensor) -> TosaTensor:
    return w.op("CLZ", [x], node.shape, INT32)


@emits(ir.ShiftLeft)
def _shift_left(w: Writer, node: Node[ir.ShiftLeft], a: TosaTensor, b: TosaTensor) -> TosaTensor:
    return w.op("LOGICAL_LEFT_SHIFT", [a, b], node.shape, INT32)


@emits(ir.ShiftRight)
def _shift_right(w: Writer, node: Node[ir.ShiftRight], a: TosaTensor, b: TosaTensor) -> TosaTensor:
    return w.op("ARITHMETIC_RIGHT_SHIFT", [a, b], node.shape, INT32, True)


@emits(ir.Add)
def _add(w: Writer, node: Node[ir.Add], *operands: TosaTensor) -> TosaTensor:
    op = node.op
    wide = list(map(w.widen, operands, op.zero_points, map(abs, op.gains)))
    return w.rescale(w.op("ADD" if op.gains[1] > 0 else "SUB", wide, node.shape, INT32), 0, op.out)


@emits(ir.Mul)
def _mul(w: Writer, node: Node[ir.Mul], *operands: TosaTensor) -> TosaTensor:
    op = node.op
    if operands[0].dtype is INT32:
        return w.op("MUL", [*operands, w.number(op.out.shift[0] - 30, INT8)], node.shape, INT32)
    wide = [*map(w.widen, operands, op.zero_points), w.number(0, INT8)]
    return w.rescale(w.op("MUL", wide, node.shape, INT32), 0, op.out)


@emits(ir.Maximum, ir.Minimum)
def _extreme(w: Writer, node: Node[Any], *operands: TosaTensor) -> TosaTensor:
    name = type(node.op).__name__.upper()
    result = w.op(name, list(map(w.widen, operands)), node.shape, INT32, _NAN_MODE)
    return w.rescale(result, 0, Requant.unit(node.dtype))


@emits(ir.Copy)
def _copy(w: Writer, node: Node[ir.Copy], x: TosaTensor) -> TosaTensor:
    lowest = w.const(np.full((1,) * node.rank, node.dtype.min, node.dtype.numpy))
    result = w.op("MAXIMUM", [w.widen(x), w.widen(lowest)], node.shape, INT32, _NAN_MODE)
    return w.rescale(result, 0, Requant.unit(node.dtype))


def _geometry(op: ir.Window) -> tuple[list[int], list[int]]:
    rows, columns = op.rows, op.columns
    return [rows.before, rows.after, columns.before, columns.after], [rows.stride, columns.stride]


@emits(ir.Conv)
def _conv(w: Writer, node: Node[ir.Conv], x: TosaTensor) -> TosaTensor:
    op = node.op
    name = "DEPTHWISE_CONV2D" if op.is_depthwise else "CONV2D"
    total = INT32 if x.dtype is INT8 else INT48
    bias = w.const(op.bias.astype(np.int32 if total is INT32 else np.int64), total)
    offset = op.weight_zero_point
    stored = w.const((op.tosa_weights + offset).astype(np.int8), role=name)
    inputs = [x, stored, bias, w.number(op.zero_point, x.dtype), w.number(offset, INT8)]
    attributes = *_geometry(op), [op.rows.dilation, op.columns.dilation], False, tosa_type(total)
    return w.rescale(w.op(name, inputs, node.shape, total, *attributes), 0, op.out)


@emits(ir.MaxPool)
def _max_pool(w: Writer, node: Node[ir.MaxPool], x: TosaTensor) -> TosaTensor:
    padding, stride = _geometry(node.op)
    kernel = [node.op.rows.kernel, node.op.columns.kernel]
    return w.op("MAX_POOL2D", [x], node.shape, node.dtype, kernel, stride, padding, _NAN_MODE)


@emits(ir.MinAlong)
def _least(w: Writer, node: Node[ir.MinAlong], x: TosaTensor) -> TosaTensor:
    return w.op("REDUCE_MIN", [x], node.shape, node.dtype, node.op.axis, _NAN_MODE)


@emits(ir.SumChannels)
def _sum(w: Writer, node: Node[ir.SumChannels], x: TosaTensor) -> TosaTensor:
    total = w.op("REDUCE_SUM", [w.widen(x)], node.shape, INT32, 3)
    return w.rescale(total, 0, node.op.out)


@emits(ir.MatMul)
def _matmul(w: Writer, node: Node[ir.MatMul], a: TosaTensor, b: TosaTensor) -> TosaTensor:
    """TOSA wants `b` transposed, and Vela transposes it back, both by scattered writes.

    With four axes, this transpose cancels Vela's. With three, it cancels one that made `b`.
    """
    batch, columns, depth = b.shape
    source = ir.past_reshape(node.inputs[1])
    if source.op == ir.Transpose((0, 1, 3, 2)) and source.shape[1:] == b.shape:
        b = w.op("TRANSPOSE", [b], (batch, depth, columns), INT8, [0, 2, 1])
    else:
        # Vela would move the transpose in front of a reshape that only adds an axis.
        b = w.reshape(w.reshape(b, (batch * columns * depth,)), (1, *b.shape))
        b = w.op("TRANSPOSE", [b], (1, batch, depth, columns), INT8, [0, 1, 3, 2])
        b = w.reshape(b, (batch, depth, columns))
    inputs = [a, b, *(w.number(zero_point, INT8) for zero_point in node.op.zero_points)]
    return w.rescale(w.op("MATMUL", inputs, node.shape, INT32), 0, node.op.out)
