"""The registry of converters, and the view of an operator that each turns into ATen calls."""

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
    """Raised to leave an operator on the CPU unchanged. The message tells the user why."""


def converts(*names: str, on_levels: bool = False) -> Callable[[Function], Function]:
    """Registers `function(node, *operands)`, which returns the builtin's result or results.

    Operands are dequantized: `Call`s, or tensors if constant, or None if left out. The caller
    quantizes the result. Set `on_levels` if the TFLite kernel passes on its first operand's stored
    integers without rescaling them, whatever scale the file gives the result.
    """

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, function))
        ON_LEVELS.update(names if on_levels else ())
        return function

    return register


def qparams(encoding: Encoding) -> QParams | None:
    """The quantization parameters, if any. uint8 becomes int8, which is what the NPU uses."""
    if encoding.scale is None:
        return None
    zero_point = encoding.zero_point - 128 * (encoding.dtype == "uint8")
    return QParams(encoding.scale, zero_point, INT16 if encoding.dtype == "int16" else INT8)


def rounded(x: Any, quant: QParams | None) -> Any:
    """Quantizes x. A call that a converter has just made takes `quant`, and any other is cloned."""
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
        """The largest magnitude that a quantized operand can have, or 0 if it is not quantized."""
        quant = self.quant(position)
        return quant.peak * quant.scale if quant else 0.0

    def inner(self, x: Any, reach: float) -> Any:
        """Quantizes an intermediate value of a quantized operator to int16, over +/- `reach`."""
        is_quantized = self.out.scale is not None and reach > 0
        return rounded(x, QParams.covering(-reach, reach, INT16) if is_quantized else None)

    def bias(self, bias: Any, position: int, x: int = 0, weights: int = 1) -> Any:
        """Dequantizes a bias as the integer kernels do.

        They use the input's scale times the weights' scale, and ignore the bias tensor's own.
        """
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
            raise NotConverted(f"its fused activation has the unsupported code {code}")
        return call(aten.tanh.default, x) if code else x
