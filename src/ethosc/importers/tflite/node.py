"""What a converter knows of the operator that it turns into ATen calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Encoding
from ethosc.graph.expand.registry import Function
from ethosc.graph.model import Call, aten
from ethosc.graph.qparams import QParams
from ethosc.importers.builder import call
from ethosc.ir import INT8, INT16

CONVERTERS: dict[str, Callable[..., Any]] = {}
ON_LEVELS: set[str] = set()
CLAMPS = {1: (0.0, None), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_TANH = 4


class NotConverted(Exception):
    """The operator stays as it is. The text says why."""


def converts(*names: str, on_levels: bool = False) -> Callable[[Function], Function]:
    """Registers `function(node, *operands)`, which gives the builtin's result or results.

    Operands are real values: `Call`s, or tensors if constant, or None if left out. The caller
    applies the result's quantization. A kernel that works `on_levels` hands on those of its first
    operand, whatever scale the file gives its result.
    """

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, function))
        ON_LEVELS.update(names if on_levels else ())
        return function

    return register


def qparams(encoding: Encoding) -> QParams | None:
    """The NPU has uint8 as int8."""
    if encoding.scale is None:
        return None
    zero_point = encoding.zero_point - 128 * (encoding.dtype == "uint8")
    return QParams(encoding.scale, zero_point, INT16 if encoding.dtype == "int16" else INT8)


def rounded(x: Any, quant: QParams | None) -> Any:
    """A call that a converter has just made takes the rounding itself. Any other is copied."""
    if quant is None or (isinstance(x, Call) and x.quant == quant):
        return x
    if isinstance(x, Tensor):
        return torch.as_tensor(quant.dequantize(quant.quantize(x.numpy()))).float()
    if x.scope is None and x.quant is None:
        return replace(x, quant=quant)
    return Call(aten.clone.default, (x,), {}, x.shape, x.dtype, quant=quant)


def integers(x: Any) -> Any:
    """An operand such as a shape or an axis, as nested lists."""
    if not isinstance(x, Tensor):
        raise NotConverted("its shape or axes are computed at run time")
    return x.tolist()


@dataclass
class TfliteNode:
    model: Any
    graph: Any
    operator: Any
    run: Callable[[int, Sequence[Any]], list[Any]]
    """Converts a subgraph, given its inputs."""
    value: Callable[[int], Any]
    """Gives the value of an earlier tensor of the graph, by its index."""
    updates: dict[int, Any] = field(default_factory=dict)
    """The next value of variable tensors, by their position among the operands."""

    @property
    def name(self) -> str:
        return tflite_model.operator_name(self.model, self.operator)

    @property
    def options(self) -> Any:
        return self.operator.builtinOptions or self.operator.builtinOptions2

    @property
    def out(self) -> Encoding:
        return Encoding.of(self.graph.tensors[self.operator.outputs[0]])

    def tensor(self, position: int) -> Any:
        return self.graph.tensors[self.operator.inputs[position]]

    def has(self, position: int) -> bool:
        """Whether an optional operand is given."""
        inputs = self.operator.inputs
        return position < len(inputs) and inputs[position] >= 0 and all(self.tensor(position).shape)

    def dtype(self, position: int) -> str:
        return Encoding.of(self.tensor(position)).dtype

    def zero_points(self, position: int) -> np.ndarray:
        return tflite_model.quantization(self.tensor(position))[1]

    def quant(self, position: int) -> QParams | None:
        return qparams(Encoding.of(self.tensor(position)))

    def reach(self, position: int) -> float:
        """The most that an operand can be from zero, if it is quantized."""
        quant = self.quant(position)
        return quant.peak * quant.scale if quant else 0.0

    def inner(self, x: Any, reach: float) -> Any:
        """A step within a quantized operator, which the file gives no scale."""
        is_quantized = self.out.scale is not None and reach > 0
        return rounded(x, QParams.covering(-reach, reach, INT16) if is_quantized else None)

    def bias(self, bias: Any, position: int, x: int = 0, weights: int = 1) -> Any:
        """Integer kernels take its step from the input's and the weights', and ignore its own."""
        steps = tflite_model.quantization(self.tensor(weights))[0]
        if not isinstance(bias, Tensor) or not (quant := self.quant(x)) or not len(steps):
            return bias
        levels = tflite_model.levels(self.model, self.tensor(position))
        assert levels is not None
        return torch.from_numpy((levels.ravel() * steps * quant.scale).astype(np.float32))

    def activated(self, x: Any) -> Any:
        code = self.options.fusedActivationFunction if self.options else 0
        if code in CLAMPS:
            return (
                call(aten.relu.default, x)
                if code == 1
                else call(aten.clamp.default, x, *CLAMPS[code])
            )
        if code and code != _TANH:
            raise NotConverted(f"its fused activation is number {code}")
        return call(aten.tanh.default, x) if code else x
