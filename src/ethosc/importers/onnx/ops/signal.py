"""Fourier transforms, computed as PyTorch's are. A complex number is a last axis of two."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ethosc.graph.expand import fourier
from ethosc.graph.expand.shapes import stack
from ethosc.graph.model import Pair, aten
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import axis_of, mul, require_small, reshape
from ethosc.importers.onnx.registry import OnnxNode, converts, known, number


def _transformed(parts: list[Any], axis: int, length: int, inverse: bool, onesided: bool) -> Any:
    """`parts` are the signal's real part, and its imaginary part if it has one."""
    require_small([4, length, parts[0].shape[axis]])
    transform = torch.fft.ifft if inverse else torch.fft.fft
    transform = functools.partial(torch.fft.irfft if inverse and onesided else transform, n=length)
    kept = length // 2 + 1 if onesided and not inverse else length
    signal = Pair(*parts) if len(parts) == 2 else parts[0]
    result = fourier.along(signal, axis, lambda rows: transform(rows)[:, :kept].resolve_conj())
    return stack(list(result) if isinstance(result, Pair) else [result], -1)


@converts("DFT")
def _dft(
    node: OnnxNode, x: Any, length: Any = None, axis: Any = None, *, inverse: int = 0,
    onesided: int = 0,
) -> Any:  # fmt: skip
    axis = axis_of(number(axis, 1 if node.opset < 20 else -2), x.ndim)
    length = number(length, 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    return _transformed(call(aten.unbind.int, x, -1), axis, length, bool(inverse), bool(onesided))


@converts("STFT")
def _stft(
    node: OnnxNode, x: Any, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1
) -> Any:
    window = torch.ones(number(length)) if window is None else known(window)
    parts = call(aten.unbind.int, reshape(x, *x.shape[:2], -1), -1)
    frames = [
        mul(call(aten.unfold.default, y, 1, len(window), number(step)), window) for y in parts
    ]
    return _transformed(frames, 2, len(window), False, bool(onesided))
