"""Converts sparse weights to dense ones, and the weights of dynamic-range layers to floats.

Both forms only make a file smaller, and TFLite Micro runs neither. In a dynamic-range layer LiteRT
also rounds the float input to 8 bits as it runs, which the NPU has no reason to imitate.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Assembly, Encoding
from ethosc.runtime.litert import LiteRtModel

# The position of each layer's input among its operands. The weights are always the second.
_LAYERS = {
    "CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "BATCH_MATMUL": 0,
    "TRANSPOSE_CONV": 2,
}  # fmt: skip


def densify(model: Any) -> None:
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            if tensor.sparsity is not None and tflite_model.is_constant(model, tensor):
                tflite_model.make_constant(model, tensor, _dense(model, tensor))
                tensor.sparsity = None
        for operator in list(graph.operators):
            if tflite_model.operator_name(model, operator) == "DENSIFY":
                for source, result in zip(operator.inputs, operator.outputs, strict=False):
                    graph.tensors[result].buffer = graph.tensors[source].buffer
                graph.operators.remove(operator)


def _dense(model: Any, tensor: Any) -> np.ndarray:
    """Decodes a sparse tensor with LiteRT's DENSIFY, which knows every sparse format."""
    alone = Assembly(model)
    dense = Encoding(Encoding.of(tensor).dtype).tensor("dense", tensor.shape)
    source, result = alone.add_tensor(alone.copied(tensor)), alone.add_tensor(dense)
    alone.add_operator("DENSIFY", [source], [result])
    alone.main.outputs = [result]
    return LiteRtModel(tflite_model.pack(alone.model)).run({}, [result])[0]


def dequantize_dynamic_range(model: Any) -> None:
    for graph in model.subgraphs:
        floats: dict[int, int] = {}
        for operator in graph.operators:
            position = _LAYERS.get(tflite_model.operator_name(model, operator))
            if position is None or len(operator.inputs) <= max(position, 1):
                continue
            x, index = graph.tensors[operator.inputs[position]], operator.inputs[1]
            if Encoding.of(x).dtype != "float32":
                continue
            if index not in floats and (real := _real(model, graph.tensors[index])) is not None:
                # A new tensor is added, since another operator may still read the int8 one.
                name = tflite_model.name_of(graph.tensors[index])
                floats[index] = len(graph.tensors)
                graph.tensors.append(Encoding("float32").tensor(name, real.shape))
                tflite_model.make_constant(model, graph.tensors[-1], real)
            operator.inputs[1] = floats.get(index, index)


def _real(model: Any, tensor: Any) -> np.ndarray | None:
    """The dequantized weights, or None unless the tensor is a constant int8 with scales."""
    if not tflite_model.is_constant(model, tensor):
        return None
    levels, scales = tflite_model.levels(model, tensor), tflite_model.quantization(tensor)[0]
    if levels is None or levels.dtype != np.int8 or not scales.any():
        return None
    axis = tensor.quantization.quantizedDimension
    if len(scales) > 1 and levels.shape[axis : axis + 1] != scales.shape:
        return None
    return (levels * scales.reshape(-1, *[1] * (levels.ndim - 1 - axis))).astype(np.float32)
