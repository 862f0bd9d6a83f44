"""Runs the original file in ONNX Runtime."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from ethosc.errors import InputError
from ethosc.importers.onnx import values
from ethosc.importers.onnx.inputs import GraphInput

_FATAL_ONLY = 4
# Where an integer layer has its input's zero point, its weights, and their zero point.
_INTEGER_LAYERS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (2, 1, 3)),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (0, 1, 3),
}


class Reference:
    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[GraphInput], fixed: Mapping[str, np.ndarray]
    ) -> None:
        """`fixed` holds the values of the inputs that were compiled in."""
        # Its official builds report to their maker unless this is set before they load.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        self._inputs, self._fixed = [x for x in inputs if not x.is_constant], fixed
        options = onnxruntime.SessionOptions()
        # Its fused integer kernels round otherwise than the file says, and on x86 may saturate.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(
                _with_unsigned_weights(model).SerializeToString(),
                options,
                ["CPUExecutionProvider"],
                enable_fallback=False,
            )
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot load the model: {_reason(error)}") from error

    def __call__(self, arguments: Sequence[Tensor | np.ndarray]) -> list[Any]:
        feeds = {x.name: x.as_stored(each) for x, each in zip(self._inputs, arguments, strict=True)}
        for name, value in self._fixed.items():
            if not np.array_equal(feeds.setdefault(name, value), value):
                raise InputError(
                    f"input {name} decides what the model computes, so it is fixed at "
                    f"{value.tolist()}, but the data also has {feeds[name].tolist()}"
                )
        try:
            results = self._session.run(None, feeds)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {_reason(error)}") from error
        return values.as_tensors(values.as_constants(results))


def _with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same function. On many x86 CPUs, ONNX Runtime's products of uint8 and int8 saturate."""
    if not any(node.op_type in _INTEGER_LAYERS for node in model.graph.node):
        return model
    model = copy.deepcopy(model)
    signed = {x.name: x for x in model.graph.initializer if x.data_type == onnx.TensorProto.INT8}
    for number, node in enumerate(model.graph.node):
        if node.op_type not in _INTEGER_LAYERS:
            continue
        names, (input_zero, *weights) = dict(enumerate(node.input)), _INTEGER_LAYERS[node.op_type]
        if names.get(input_zero) not in signed and all(names.get(at) in signed for at in weights):
            for at in weights:
                levels = numpy_helper.to_array(signed[names[at]]).view(np.uint8) ^ 128
                node.input[at] = f"{names[at]} as uint8 for node {number}"
                model.graph.initializer.append(numpy_helper.from_array(levels, node.input[at]))
    return model


def _reason(error: Exception) -> str:
    """Without the code that every message starts with."""
    return " ".join(str(error).split(" : ", 3)[-1].split())[:500]
