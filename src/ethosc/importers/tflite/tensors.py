"""A .tflite's tensors as the real values that a `Model` computes with."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Encoding

_PLAIN = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "complex64")


def real(encoding: Encoding, stored: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(encoding.decode(stored)))


def stored(encoding: Encoding, x: Tensor) -> np.ndarray:
    return encoding.encode(x.detach().numpy())


def constant_of(tensor: Any, levels: np.ndarray | None) -> Any:
    """The tensor's dequantized values, or NotImplemented if they cannot be read."""
    if levels is None:
        return NotImplemented
    scales, zero_points = tflite_model.quantization(tensor)
    if levels.dtype.kind == "f":
        levels = levels.astype(np.float32)
    elif scales.any():
        axis, sizes = tensor.quantization.quantizedDimension, [1] * levels.ndim
        if len(scales) > 1:
            if not 0 <= axis < levels.ndim or levels.shape[axis] != len(scales):
                return NotImplemented
            sizes[axis] = -1
        levels = ((levels - zero_points.reshape(sizes)) * scales.reshape(sizes)).astype(np.float32)
    return torch.as_tensor(levels)


def real_dtype(encoding: Encoding) -> torch.dtype:
    return torch.float32 if encoding.scale else getattr(torch, encoding.dtype)


def is_unsigned(encoding: Encoding) -> bool:
    return encoding.dtype == "uint8" and encoding.scale is not None


def is_offset(tensor: Any) -> bool:
    """Whether it is int16 with a zero point. The NPU can store that, but not compute with it."""
    encoding = Encoding.of(tensor)
    return encoding.dtype == "int16" and bool(encoding.zero_point)


def is_plain(tensor: Any) -> bool:
    """Whether the tensor has a supported type, and its `Encoding` describes it completely."""
    encoding, (scales, zero_points) = Encoding.of(tensor), tflite_model.quantization(tensor)
    has_scale = encoding.dtype != "float32" and scales.any()
    if encoding.dtype == "int32" and np.all(scales == 1) and not zero_points.any():
        return True
    return encoding.scale is not None or (encoding.dtype in _PLAIN and not has_scale)


def described(tensor: Any) -> str:
    scales = "with these scales" if tflite_model.quantization(tensor)[0].any() else "like this"
    return f"{'sparse ' * (tensor.sparsity is not None)}{Encoding.of(tensor).dtype} {scales}"
