"""How an exact converter is written: as a function from the operands' IR to the result's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc import ir
from ethosc.formats import tflite_model
from ethosc.graph.expand.registry import Function
from ethosc.graph.integer_graph import IntegerGraph, run_integer_graph
from ethosc.graph.model import Call
from ethosc.graph.qparams import MASK, QParams
from ethosc.importers.tflite.node import CLAMPS, NotConverted, TfliteNode, qparams
from ethosc.lower.value import Value

EXACT_CONVERTERS: dict[str, Callable[..., Any]] = {}


class Inexact(NotConverted):
    def __init__(self) -> None:
        super().__init__(
            "the NPU would round it otherwise than the reference kernel does; "
            "--no-exact (exact=False) allows that"
        )


def converts_exactly(*names: str) -> Callable[[Function], Function]:
    """Like `converts`: the function takes and gives calls, which it makes with `in_integers`."""

    def register(function: Function) -> Function:
        EXACT_CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def kernel(*names: str, reads: Sequence[int] = (0,)) -> Callable[[Function], Function]:
    """Registers `function(node, out, *values) -> ir.Node`, for an operator with one result.

    The values are the operands at the positions in `reads`. It finds any others through `node`.
    """

    def register(function: Function) -> Function:
        @converts_exactly(*names)
        def converter(node: TfliteNode, *operands: Any) -> Call:
            out = out_of(node)
            given = [(operands[i], quant_of(node, i)) for i in reads]
            return in_integers(lambda *values: function(node, out, *values), out, *given)

        return function

    return register


def in_integers(build: Callable[..., ir.Node], out: QParams, *operands: tuple[Any, QParams]) -> Any:
    """A call that computes `build(*values)` from the levels of these operands."""
    values, calls, inputs = [], [], []
    for x, quant in operands:
        if isinstance(x, Tensor):
            values.append(Value.constant(x.numpy(), quant))
        else:
            values.append(Value(ir.Input(x.shape, quant.dtype)(), quant))
            calls.append(x)
            inputs.append(values[-1])
    result, dtype = build(*values), torch.bool if out is MASK else torch.float32
    graph = ir.Graph(tuple(x.node for x in inputs), (result,))
    piece = IntegerGraph(graph, tuple(x.quant for x in inputs), out, dtype)
    if not calls:
        return run_integer_graph(piece)
    stated = None if out is MASK else out
    return Call(run_integer_graph, (piece, *calls), {}, result.shape, dtype, quant=stated)


def out_of(node: TfliteNode) -> QParams:
    if (quant := MASK if node.out.dtype == "bool" else qparams(node.out)) is None:
        raise Inexact
    return quant


def quant_of(node: TfliteNode, position: int) -> QParams:
    if (quant := node.quant(position)) is None:
        raise Inexact
    return quant


def constant(node: TfliteNode, position: int) -> np.ndarray:
    """An operand's levels, less their zero point."""
    tensor = node.tensor(position)
    if not tflite_model.is_constant(node.model, tensor):
        raise NotConverted("its weights, sizes or axes are computed at run time")
    levels, zero_points = tflite_model.levels(node.model, tensor), node.zero_points(position)
    if levels is None or levels.dtype.kind == "f" or len(set(zero_points)) > 1:
        raise Inexact
    return levels.astype(np.int64) - (zero_points[0] if len(zero_points) else 0)


def activated(node: TfliteNode, x: ir.Node, out: QParams) -> ir.Node:
    """The fused activation. The kernels divide its bounds by the scale in float32."""
    if not (code := getattr(node.options, "fusedActivationFunction", 0)):
        return x
    if code not in CLAMPS:
        raise Inexact
    bounds = np.array([np.inf if bound is None else bound for bound in CLAMPS[code]], np.float32)
    steps = (bounds / np.float32(out.scale)).astype(np.float64)
    levels = np.trunc(steps + np.copysign(0.5, steps)) + out.zero_point
    return ir.Clamp(*out.dtype.saturate(levels).tolist())(x)
