"""A compiler from PyTorch, .tflite and ONNX to Arm Ethos-U NPUs.

The names in `__all__` are the public interface. Each is imported when first used, so that
importing ethosc does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ethosc.errors import CompileWarning, Error
from ethosc.messages import hushed

if TYPE_CHECKING:
    from ethosc.api import compile
    from ethosc.dropin.config import (
        QuantizationConfig,
        get_symmetric_a8w4_quantization_config,
        get_symmetric_a16w8_quantization_config,
        get_symmetric_quantization_config,
        get_uint8_io_quantization_config,
    )
    from ethosc.dropin.partitioner import EthosUPartitioner
    from ethosc.dropin.quantizer import EthosUQuantizer
    from ethosc.dropin.spec import EthosUCompileSpec
    from ethosc.runtime import simulate
    from ethosc.validation import validate

__version__ = "0.2.0"

_HOMES = {
    "EthosUCompileSpec": "dropin.spec",
    "EthosUPartitioner": "dropin.partitioner",
    "EthosUQuantizer": "dropin.quantizer",
    "QuantizationConfig": "dropin.config",
    "compile": "api",
    "get_symmetric_a8w4_quantization_config": "dropin.config",
    "get_symmetric_a16w8_quantization_config": "dropin.config",
    "get_symmetric_quantization_config": "dropin.config",
    "get_uint8_io_quantization_config": "dropin.config",
    "simulate": "runtime",
    "validate": "validation",
}

__all__ = [
    "CompileWarning",
    "Error",
    "EthosUCompileSpec",
    "EthosUPartitioner",
    "EthosUQuantizer",
    "QuantizationConfig",
    "compile",
    "get_symmetric_a8w4_quantization_config",
    "get_symmetric_a16w8_quantization_config",
    "get_symmetric_quantization_config",
    "get_uint8_io_quantization_config",
    "simulate",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name in ("report", "runtime", "sim"):
        return importlib.import_module(f"ethosc.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ethosc' has no attribute {name!r}")
    # torchao and ExecuTorch log warnings as they load.
    with hushed():
        return getattr(importlib.import_module(f"ethosc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
