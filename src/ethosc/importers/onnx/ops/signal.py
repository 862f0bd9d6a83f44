"""Fourier transforms, as layers with constant weights. A complex number is a last axis of two."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import axis_of, move, permute, require_small, reshape
from ethosc.importers.onnx.registry import OnnxNode, converts, known, number


def _basis(bins: int, taps: int, length: int, inverse: bool = False) -> Tensor:
    """As (output part, bin, tap, input part), where the parts are real and imaginary."""
    require_small([4, bins, taps])
    turns = (torch.arange(bins)[:, None] * torch.arange(taps) % length).double() / length
    cos, sin = (2 * torch.pi * turns).cos(), (2 * torch.pi * turns).sin() * (1 if inverse else -1)
    basis = torch.stack([torch.stack([cos, -sin], -1), torch.stack([sin, cos], -1)])
    return (basis / length if inverse else basis).float()


@converts("DFT")
def _dft(
    node: OnnxNode,
    x: Any,
    length: Any = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Any:
    axis = axis_of(number(axis, 1 if node.opset < 20 else -2), x.ndim)
    taps, parts = x.shape[axis], x.shape[-1]
    if inverse and onesided:
        # Each bin but the first and the middle one also stands for its mirror image.
        length, at = number(length, 2 * (taps - 1)), torch.arange(taps)
        counts = (2 * at <= length).float() + ((at > 0) & (2 * at < length))
        basis = _basis(length, taps, length, True)[:1] * counts[:, None]
    else:
        length = number(length, taps)
        basis = _basis(length // 2 + 1 if onesided else length, taps, length, bool(inverse))
        basis[:, :, length:] = 0
    rows = move(x, axis, -2)
    weight = basis[..., :parts].reshape(-1, taps * parts)
    result = call(aten.linear.default, reshape(rows, *rows.shape[:-2], -1), weight, None)
    return move(move(reshape(result, *rows.shape[:-2], len(basis), -1), -2, -1), -2, axis)


@converts("STFT")
def _stft(
    node: OnnxNode, x: Any, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1
) -> Any:
    window = torch.ones(number(length)) if window is None else known(window)
    length, x = len(window), reshape(x, *x.shape[:2], -1)
    basis = _basis(length // 2 + 1 if onesided else length, length, length) * window[:, None]
    weight = basis[..., : x.shape[2]].flatten(0, 1).transpose(1, 2).contiguous()
    result = call(aten.conv1d.default, permute(x, 0, 2, 1), weight, None, [number(step)])
    return permute(reshape(result, x.shape[0], 2, -1, result.shape[-1]), 0, 3, 2, 1)
