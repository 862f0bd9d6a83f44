"""The CPU operators that surround a delegate, so that most files run without importing torch.

A kernel takes the operator's arguments, with tensors as arrays in PyTorch's shape. It returns the
result, which the caller converts to the type and memory order of the last argument.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ethosc.formats import pte_endpoints as operators


def quantize(x: np.ndarray, scale: float, zero_point: int, low: int, high: int) -> np.ndarray:
    # ExecuTorch multiplies by a float32 reciprocal. Dividing would round some values differently.
    with np.errstate(over="ignore"):
        scaled = x.astype(np.float32) * (np.float32(1) / np.float32(scale))
    return np.clip(np.rint(scaled.astype(np.float64)) + zero_point, low, high).astype(np.int64)


def dequantize(levels: np.ndarray, scale: float, zero_point: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        return (levels.astype(np.int64) - zero_point).astype(np.float32) * np.float32(scale)


def _quantize(*arguments: Any) -> np.ndarray:
    return quantize(*arguments[:5])


def _dequantize(*arguments: Any) -> np.ndarray:
    return dequantize(*arguments[:3])


def _cast(x: np.ndarray, *rest: Any) -> np.ndarray:
    return x.real if x.dtype.kind == "c" and rest[-1].dtype.kind not in "cb" else x


def _view(x: np.ndarray, *rest: Any) -> np.ndarray:
    return x.reshape(rest[-1].shape)


def _permute(x: np.ndarray, order: list[int], *_: Any) -> np.ndarray:
    return x.transpose(order)


def _copy_in_place(target: np.ndarray, source: np.ndarray, *_: Any) -> np.ndarray:
    target[...] = source
    return target


def find(operator: str, overload: str) -> Callable[..., np.ndarray] | None:
    """Matches only the usual overloads. Others differ: `view_copy.dtype_out` reinterprets bits."""
    is_usual = overload in ("", "default", "out", "dim_out", "dims_out")
    return _KERNELS.get(operator) if is_usual else None


_KERNELS: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(operators.QUANTIZE, _quantize),
    **dict.fromkeys(operators.DEQUANTIZE, _dequantize),
    **dict.fromkeys(operators.CASTS, _cast),
    **dict.fromkeys(operators.VIEWS, _view),
    operators.PERMUTE: _permute,
    "aten::copy_": _copy_in_place,
}
