"""Functions of one tensor, as tables that the reference kernels themselves fill."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ethosc import ir
from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Assembly, Encoding
from ethosc.graph.model import Call
from ethosc.graph.qparams import QParams
from ethosc.importers.tflite.exact.fixed_point import requant, to
from ethosc.importers.tflite.exact.registry import Inexact, in_integers, out_of
from ethosc.importers.tflite.node import TfliteNode, qparams
from ethosc.ir import INT8, INT16, INT32, Node, Requant
from ethosc.lower.tables import levels
from ethosc.lower.value import Value
from ethosc.runtime.litert import LiteRtError, LiteRtModel
from ethosc.target.activations import SIGMOID_KNOTS

_POINTWISE = {
    "ABS", "ADD", "CEIL", "COS", "DEQUANTIZE", "DIV", "ELU", "EQUAL", "EXP", "FLOOR", "FLOOR_DIV",
    "FLOOR_MOD", "GELU", "GREATER", "GREATER_EQUAL", "HARD_SWISH", "LEAKY_RELU", "LESS",
    "LESS_EQUAL", "LOG", "LOGISTIC", "MAXIMUM", "MINIMUM", "MUL", "NEG", "NOT_EQUAL", "POW",
    "PRELU", "QUANTIZE", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ROUND", "RSQRT",
    "SELECT_V2", "SIGN", "SIN", "SQRT", "SQUARE", "SQUARED_DIFFERENCE", "SUB", "TANH",
}  # fmt: skip
# The search for a common source looks back over so many operators.
_MAX_DEPTH = 16


class Tables:
    """Finds the tensors of a file that are a function of one quantized tensor, level by level.

    The steps between may be in float, and may fork and join again, as x * sigmoid(x) does.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._makers = {
            (id(graph), index): operator
            for graph in model.subgraphs
            for operator in graph.operators
            for index in operator.outputs
        }
        self._graphs = {id(graph): graph for graph in model.subgraphs}
        self._sources = functools.cache(self._find_sources)
        self._results = functools.cache(self._run)

    def apply(self, node: TfliteNode) -> Call | None:
        """The operator's result, if it is such a function."""
        graph, index = id(node.graph), node.operator.outputs[0]
        if not node.out.scale and node.out.dtype != "bool":
            return None
        for source in self._sources(graph, index, _MAX_DEPTH):
            quant = qparams(Encoding.of(node.graph.tensors[source]))
            if source != index and quant and isinstance(x := node.value(source), Call):
                with contextlib.suppress(LiteRtError, Inexact):
                    results, out = _signed(self._results(graph, index, source)), out_of(node)
                    build = functools.partial(_function, node, results, out)
                    return in_integers(build, out, (x, quant))
                break
        return None

    def _is_pointwise(self, graph: Any, operator: Any) -> bool:
        if tflite_model.operator_name(self._model, operator) not in _POINTWISE:
            return False
        shape, tensors = graph.tensors[operator.outputs[0]].shape, graph.tensors
        return all(
            math.prod(x.shape) == 1 if self._is_constant(x) else x.shape == shape
            for x in (tensors[i] for i in operator.inputs)
        )

    def _is_constant(self, tensor: Any) -> bool:
        return tflite_model.is_constant(self._model, tensor)

    def _computed(self, graph: int, operator: Any) -> list[int]:
        tensors = self._graphs[graph].tensors
        return [i for i in dict.fromkeys(operator.inputs) if not self._is_constant(tensors[i])]

    def _find_sources(self, graph: int, index: int, depth: int) -> list[int]:
        """The tensors that this one is a function of, from itself to the earliest."""
        operator = self._makers.get((graph, index))
        follows = operator and depth and self._is_pointwise(self._graphs[graph], operator)
        operands = self._computed(graph, operator) if follows else []
        first, *others = [self._sources(graph, i, depth - 1) for i in operands] or [[]]
        return [index, *(i for i in first if all(i in other for other in others))]

    def _run(self, graph: int, index: int, source: int) -> np.ndarray:
        """The tensor's value for each level of the source."""
        tensors = self._graphs[graph].tensors
        if index == source:
            limits = np.iinfo(Encoding.of(tensors[source]).dtype)
            return np.arange(limits.min, limits.max + 1).astype(limits.dtype)
        operator = self._makers[graph, index]
        given = {i: self._results(graph, i, source) for i in self._computed(graph, operator)}
        if tflite_model.operator_name(self._model, operator) in ("RSQRT", "SQRT"):
            # These kernels stop at a negative operand.
            given = {i: x.clip(Encoding.of(tensors[i]).zero_point) for i, x in given.items()}
        alone, places = Assembly(self._model), {}
        for i in dict.fromkeys([*operator.inputs, index]):
            tensor = alone.copied(tensors[i])
            count = 1 if self._is_constant(tensors[i]) else len(next(iter(given.values())))
            tensor.shape, tensor.shapeSignature = [count], None
            places[i] = alone.add_tensor(tensor)
        alone.copy_operator(operator, copy.copy(places))
        alone.main.inputs, alone.main.outputs = [places[i] for i in given], [places[index]]
        feed = {places[i]: x for i, x in given.items()}
        return LiteRtModel(tflite_model.pack(alone.model)).run(feed, [places[index]])[0]


def _signed(stored: np.ndarray) -> np.ndarray:
    """As the NPU holds them."""
    if stored.dtype == np.uint8:
        return (stored ^ 128).view(np.int8)
    return stored.view(np.int8) if stored.dtype == bool else stored


def _function(node: TfliteNode, results: np.ndarray, out: QParams, x: Value) -> Node:
    if x.dtype is INT8:
        return of_int8(x, results, out)
    if x.quant.zero_point or (out.dtype is INT16 and out.zero_point):
        raise Inexact
    every = Value(ir.Input((len(results),), INT16)(), x.quant)
    for index, candidate in enumerate(_int16_candidates(node, every, results, out)):
        if _gives(every, candidate, results):
            return list(_int16_candidates(node, x, results, out))[index]
    raise Inexact


def of_int8(x: Value, results: np.ndarray, out: QParams) -> Node:
    """A table. One that widens is slow, so it is a rescale if that gives the same levels."""
    if out.dtype is not INT8:
        rescale = ir.Rescale(x.quant.zero_point, to(out, x.quant.scale))
        if not out.zero_point and np.array_equal(rescale.evaluate(levels(INT8)), results):
            return rescale(x.node)
    return ir.Table(results.astype(out.dtype.numpy))(x.node)


def _gives(every: Value, result: Node, wanted: np.ndarray) -> bool:
    return np.array_equal(ir.Graph((every.node,), (result,)).evaluate([levels(INT16)])[0], wanted)


def _int16_candidates(
    node: TfliteNode, x: Value, results: np.ndarray, out: QParams
) -> Iterator[Node]:
    """The NPU has no table of 65,536 entries. These are the ways in which the kernels compute."""
    low, high = int(results.min()), int(results.max())
    single = float(np.float32(x.quant.scale) / np.float32(out.scale))
    for ratio in dict.fromkeys((x.quant.scale / out.scale, single)):
        rescale = ir.Rescale(0, requant(ratio, out.zero_point, out.dtype))
        yield ir.Clamp(low, high)(rescale(x.node))
        if node.name == "ABS":
            negated = ir.Mul((0, 0), rescale.out)(x.node, ir.scalar(-1, x.node))
            yield ir.Maximum()(rescale(x.node), negated)
    if out.dtype is not INT16:
        return
    if node.name == "LEAKY_RELU":
        yield from (_leaky_relu(x, node.options.alpha, out, t) for t in (np.float32, np.float64))
    if node.name in ("LOGISTIC", "TANH"):
        yield sigmoid(x.node, _sigmoid_scaling(x.quant.scale), as_tanh=node.name == "TANH")
    # An interpolated table has a last knot that no level reaches.
    knots = results[::128].astype(np.int64)
    for last in np.round((results[-1] - knots[-1]) * 128 / 127) + np.array([0, -1, 1]):
        entries = np.append(knots, knots[-1] + last)
        if np.abs(np.diff(entries)).max() <= INT16.max:
            yield ir.Table(INT16.saturate(entries))(x.node)


def _leaky_relu(x: Value, alpha: float, out: QParams, real: type) -> Node:
    slope = real(x.quant.scale) * real(alpha) / real(out.scale)
    above = ir.Rescale(0, requant(real(x.quant.scale) / real(out.scale), 0, INT16))(x.node)
    sign = ir.scalar(-1 if alpha < 0 else 1, x.node)
    below = ir.Mul((0, 0), requant(abs(slope), 0, INT16))(x.node, sign)
    return (ir.Maximum() if alpha <= 1 else ir.Minimum())(above, below)


def _sigmoid_scaling(scale: float) -> Requant:
    """To steps of 1 / (3 * 4096), with a multiplier of 15 bits that is rounded down."""
    multiplier, shift = scale * 3 * 4096, 0
    while multiplier <= INT16.max / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return Requant.of(int(multiplier) / 2**shift, 0, INT32)


def sigmoid(x: Node, scaling: Requant, *, as_tanh: bool) -> Node:
    """The int16 sigmoid or tanh."""
    return ir.Sigmoid(scaling, as_tanh, SIGMOID_KNOTS - (1 << 15))(x)
