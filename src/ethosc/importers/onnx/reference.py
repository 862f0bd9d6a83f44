"""Runs the original file in ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from ethosc.errors import InputError
from ethosc.importers.onnx import values
from ethosc.importers.onnx.inputs import GraphInput

_FATAL_ONLY = 4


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
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot load the model: {_reason(error)}") from error

    def __call__(self, arguments: Sequence[Tensor]) -> list[Any]:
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


def _reason(error: Exception) -> str:
    """Without the code that every message starts with."""
    return " ".join(str(error).split(" : ", 3)[-1].split())[:500]
