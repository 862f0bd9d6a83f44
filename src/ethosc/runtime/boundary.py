"""Converts the user's arrays to the tensors that a program takes."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import ArrayLike

from ethosc.errors import InputError
from ethosc.formats.program import Endpoint
from ethosc.runtime.kernels import dequantize, quantize


def as_array(given: ArrayLike, endpoint: Endpoint) -> np.ndarray:
    """Checks an input and gives it the endpoint's shape. Leading axes of size one are ignored."""
    name, shape = endpoint.port.name, endpoint.tensor.shape
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from error
    array = widened(array)
    if array.dtype.kind not in ("fiubc" if endpoint.tensor.dtype.kind == "c" else "fiub"):
        raise InputError(f"input {name!r} holds {array.dtype}, not real numbers")
    if _without_leading_ones(array.shape) != _without_leading_ones(shape):
        message = f"input {name!r} must have shape {list(shape)}, not {list(array.shape)}"
        if sorted(array.shape) == sorted(shape):
            message += "; give it in the model's own axis order, whatever its layout in memory"
        raise InputError(message)
    if array.dtype.kind in "fc" and np.isnan(array).any():
        raise InputError(f"input {name!r} holds NaN")
    return array.reshape(shape)


def widened(array: np.ndarray) -> np.ndarray:
    """Converts bfloat16, which NumPy cannot save or print, to float32 without loss."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def convert(array: np.ndarray, endpoint: Endpoint) -> np.ndarray:
    """Converts to the endpoint's type. Floats are real values, and integers are quantized ones."""
    port, is_real = endpoint.port, endpoint.tensor.dtype.kind not in "iub"
    if port.scale is None:
        return array if is_real else _exactly(array, endpoint)
    if array.dtype.kind in "fc":
        if is_real:
            return array
        limits = np.iinfo(port.dtype)
        return quantize(array, port.scale, port.zero_point, limits.min, limits.max)
    if array.dtype.name != port.dtype:
        raise InputError(
            f"input {port.name!r} holds {array.dtype.name}; "
            f"give real values as floats, or quantized ones as {port.dtype}"
        )
    # The program quantizes these floats back to the same integers.
    return dequantize(array, port.scale, port.zero_point) if is_real else array


def _exactly(array: np.ndarray, endpoint: Endpoint) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        converted = array.astype(endpoint.tensor.dtype)
    if not np.array_equal(converted, array):
        raise InputError(
            f"input {endpoint.port.name!r} is {converted.dtype} with no scale, "
            "and some of the values given do not fit it"
        )
    return converted


def _without_leading_ones(shape: tuple[int, ...]) -> list[int]:
    return list(itertools.dropwhile(lambda size: size == 1, shape))
