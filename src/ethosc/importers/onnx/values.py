"""ONNX's types and constants as PyTorch's. Every float is computed as float32."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from ethosc.graph.model import map_leaves

_TYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float32,
    TensorProto.FLOAT16: torch.float32,
    TensorProto.BFLOAT16: torch.float32,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT16: torch.int16,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
_HALVES = TensorProto.FLOAT16, TensorProto.BFLOAT16
_PACKED = TensorProto.INT4, TensorProto.UINT4


class UnsupportedNodeError(Exception):
    """The node is valid ONNX, in a form that cannot be imported."""


class EmptyResultError(ValueError):
    """The input is too small for the node. ONNX Runtime lets that pass, with an empty result."""


def torch_type(element: int) -> torch.dtype:
    if element not in _TYPES:
        known = element in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(element).lower() if known else element
        raise UnsupportedNodeError(f"tensors of type {name} are not supported")
    return _TYPES[element]


def element_type(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def stored(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
    if isinstance(tensor, onnx.TensorProto):
        return constant(numpy_helper.to_array(tensor))
    values, indices = stored(tensor.values), stored(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense[tuple(indices.T) if indices.ndim > 1 else np.unravel_index(indices, dense.shape)] = values
    return dense


def constant(value: Any) -> np.ndarray:
    """As it is kept between nodes, in memory that PyTorch can share."""
    array = np.asarray(value.numpy() if isinstance(value, Tensor) else value)
    dtype = np.dtype(np.float32) if element_type(array) in _HALVES else array.dtype
    return np.require(array, dtype, ["C", "W"])


def as_tensors(tree: Any) -> Any:
    """Constants as converters take them. Anything else stays as it is."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        if element_type(leaf) in _PACKED:
            leaf = leaf.astype(np.int8)
        dtype = torch_type(element_type(leaf))
        return torch.from_numpy(leaf).to(dtype)

    return map_leaves(convert, tree)


def as_constants(tree: Any) -> Any:
    return map_leaves(lambda x: constant(x) if isinstance(x, Tensor | np.ndarray) else x, tree)
