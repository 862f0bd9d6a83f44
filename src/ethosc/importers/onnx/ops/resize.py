"""Resize. Each axis is a choice of elements or a linear map, worked out from the standard."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.files import OLD_NEAREST_MODE
from ethosc.importers.onnx.ops.common import (
    axis_of,
    cast,
    is_float,
    move,
    permute,
    require_small,
    reshape,
    take,
)
from ethosc.importers.onnx.registry import OnnxNode, converts, numbers
from ethosc.importers.onnx.values import UnsupportedNodeError

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@converts("Resize", moves_levels=True)
def _resize(
    node: OnnxNode, x: Any, roi: Any = None, scales: Any = None, sizes: Any = None, *,
    mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, antialias: int = 0,
    exclude_outside: int = 0, extrapolation_value: float = 0.0, axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Any:  # fmt: skip
    """In every mode but `tf_crop_and_resize`."""
    chosen = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    lengths = [x.shape[axis] for axis in chosen]
    counts, factors = _targets(lengths, numbers(scales), numbers(sizes), keep_aspect_ratio_policy)
    matrices, picks = {}, {}
    for axis, length, count, factor in zip(chosen, lengths, counts, factors, strict=True):
        if count == length and factor == 1:
            continue
        require_small([count, 1 if mode == "nearest" else length])
        at = _coordinates(coordinate_transformation_mode, length, count, factor)
        if mode == "nearest":
            by_direction = "ceil" if factor < 1 else "floor"
            rounding = by_direction if nearest_mode == OLD_NEAREST_MODE else nearest_mode
            nearest = _ROUNDINGS[rounding](at).clip(0, length - 1)
            picks[axis] = torch.from_numpy(nearest).long()
        else:
            stretch = min(factor, 1.0) if antialias else 1.0
            cubic = {"linear": None, "cubic": cubic_coeff_a}[mode]
            matrices[axis] = _weights(at, length, stretch, cubic, bool(exclude_outside))
    if not matrices:
        return _picked(x, picks)
    result = _interpolate(cast(x, torch.float32), dict(sorted(matrices.items())))
    return result if is_float(x) else cast(result, x.dtype)


def _picked(x: Any, picks: dict[int, Tensor]) -> Any:
    """An image whose pixels are only repeated becomes the call that PyTorch's own graph has."""
    repeats = all(
        torch.equal(at, torch.arange(x.shape[axis]).repeat_interleave(len(at) // x.shape[axis]))
        for axis, at in picks.items()
    )
    if repeats and x.ndim == 4 and picks.keys() == {2, 3} and is_float(x):
        return call(aten.upsample_nearest2d.default, x, [len(picks[2]), len(picks[3])])
    for axis, at in picks.items():
        x = take(x, axis, at)
    return x


def _targets(
    lengths: list[int], scales: list[float], sizes: list[int], policy: str
) -> tuple[list[int], list[float]]:
    if not sizes:
        # The product is a float32, so 10 * 0.7 is 7.
        return [int(np.float32(n * s)) for n, s in zip(lengths, scales, strict=True)], scales
    scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
    if policy == "stretch":
        return sizes, scales
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [int(scale * length + 0.5) for length in lengths], [scale] * len(lengths)


def _coordinates(mode: str, length: int, count: int, scale: float) -> np.ndarray:
    """Where in the input each output lies. In float32, which decides ties as runtimes do."""
    steps = np.arange(count, dtype=np.float32)
    centred = (steps + 0.5) / scale - 0.5
    modes = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (length - count / scale) / 2,
        "pytorch_half_pixel": centred * (count > 1),
        "align_corners": steps * (length - 1) / max(count - 1, 1),
        "asymmetric": steps / scale,
        "tf_half_pixel_for_nn": centred + 0.5,
    }
    if mode not in modes:
        raise UnsupportedNodeError(f"the coordinate mode {mode} is not supported")
    return modes[mode]


def _weights(
    at: np.ndarray, length: int, stretch: float, cubic: float | None, inside_only: bool
) -> Tensor:
    """As (outputs, inputs). The filter is a triangle, or Keys' cubic with that coefficient."""
    reach = math.ceil(2 / stretch)
    taps = np.floor(at)[:, None] + np.arange(-reach, reach + 2)
    gap = np.abs(taps - at[:, None]) * stretch
    if cubic is None:
        weights = np.maximum(1 - gap, 0)
    else:
        near, far = ((cubic + 2) * gap - cubic - 3) * gap**2 + 1, cubic * (gap - 1) * (gap - 2) ** 2
        weights = np.where(gap < 1, near, far) * (gap < 2)
    if inside_only:
        weights *= (taps >= 0) & (taps < length)
    matrix = np.zeros((len(at), length), np.float32)
    places = np.arange(len(at))[:, None], taps.clip(0, length - 1).astype(int)
    np.add.at(matrix, places, weights / weights.sum(1, keepdims=True))
    return torch.from_numpy(matrix)


def _interpolate(x: Any, matrices: dict[int, Tensor]) -> Any:
    """With PyTorch's own resize if that is the same map, since it has the quicker lowerings."""
    order = [*(axis for axis in range(x.ndim) if axis not in matrices), *matrices]
    if found := _torch_resize(list(matrices.values())):
        moved, sizes = permute(x, *order), [len(matrix) for matrix in matrices.values()]
        rest, space = moved.shape[: -len(sizes)], moved.shape[-len(sizes) :]
        planes = reshape(moved, -1, *(rest[-1:] or [1]), *space)
        result = reshape(call(found[0], planes, sizes, found[1]), *rest, *sizes)
        return permute(result, *map(order.index, range(x.ndim)))
    for axis, matrix in matrices.items():
        x = move(call(aten.linear.default, move(x, axis, -1), matrix, None), -1, axis)
    return x


def _torch_resize(matrices: list[Tensor]) -> tuple[Any, bool] | None:
    """An op and its `align_corners`."""
    ops = {
        1: [aten.upsample_linear1d],
        2: [aten.upsample_bilinear2d, aten.upsample_bicubic2d],
        3: [aten.upsample_trilinear3d],
    }
    units = [1] * (len(matrices) - 1)

    def gives(op: Any, corners: bool, matrix: Tensor) -> bool:
        count, length = matrix.shape
        line = torch.rand(length, generator=torch.Generator().manual_seed(0))
        resized = op(line.reshape(1, 1, *units, length), [*units, count], corners)
        return torch.allclose(resized.flatten(), matrix @ line, atol=1e-4)

    for packet in ops.get(len(matrices), []):
        for corners in False, True:
            if all(gives(packet.default, corners, matrix) for matrix in matrices):
                return packet.default, corners
    return None
