"""Fourier transforms of a fixed size, as layers whose weights are the transform's matrix.

A spectrum spans far more than the 48 dB of int8, so it is always int16.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ethosc.graph.expand.complex import is_complex, on_pairs, pair_of
from ethosc.graph.expand.registry import expanded
from ethosc.graph.expand.shapes import cat, stack
from ethosc.graph.model import Call, Pair, apply, aten

# The matrix has the square of this many weights, which is 16 MiB for a real transform.
MAX_POINTS = 4096


def _matrix(function: Callable[[Tensor], Tensor], size: int, parts: int) -> tuple[Tensor, bool]:
    """A linear function of the last axis as (inputs, outputs), with imaginary parts after the real
    ones; and whether the outputs have any."""
    eye = torch.eye(size, dtype=torch.float64)
    rows = function(eye if parts == 1 else torch.cat([eye + 0j, eye * 1j]))
    matrix = torch.cat([rows.real, rows.imag], 1) if rows.is_complex() else rows
    return matrix * (matrix.abs() > 1e-12 * matrix.abs().max()), rows.is_complex()


def _layer(x: Call, matrix: Tensor) -> Call:
    """x @ matrix. Frames of a signal are never written out: they are a convolution's windows."""
    frames, weights = x, matrix
    if x.op is aten.mul.Tensor and len(x.inputs) == 1 and not x.quant:
        window = torch.as_tensor(x.args[x.args[0] is x.inputs[0]])
        if x.inputs[0].shape == x.shape and window.numel() in (1, *window.shape[-1:]):
            frames, weights = x.inputs[0], matrix * window.reshape(-1, 1)
    if frames.op is not aten.unfold.default or frames.quant or not weights.any():
        return replace(apply(aten.linear.default, frames, weights.T.to(x.dtype)), wide=True)
    signal, dim, _, hop = frames.args
    used = weights.any(1).nonzero().flatten()
    first, length = int(used[0]), int(used[-1] - used[0]) + 1
    dim %= signal.ndim
    signal = expanded(aten.movedim.int, signal, dim, -1)
    signal = signal.narrow(-1, first, (x.shape[dim] - 1) * hop + length)
    kernel = weights[first : first + length].T[:, None].to(x.dtype).contiguous()
    spectra = apply(
        aten.conv1d.default, signal.reshape(-1, 1, signal.shape[-1]), kernel, None, [hop]
    )
    spectra = replace(spectra, wide=True).transpose(1, 2)
    spectra = spectra.reshape(*signal.shape[:-1], *spectra.shape[1:])
    return expanded(aten.movedim.int, spectra, -2, dim)


def along(x: Any, dim: int, function: Callable[[Tensor], Tensor]) -> Any:
    """x is a real tensor or a `Pair`, and so is the result."""
    parts = [part.transpose(dim, -1) for part in (x if isinstance(x, Pair) else [x])]
    matrix, is_pair = _matrix(function, parts[0].shape[-1], len(parts))
    kept = [i for i, part in enumerate(parts) if isinstance(part, Call) or part.any()]
    if not any(isinstance(part, Call) for part in parts):
        result = cat(parts, -1) @ matrix.to(parts[0].dtype)
    else:
        matrix = matrix.unflatten(0, (len(parts), -1))[kept].flatten(0, 1)
        joined = cat([parts[i] for i in kept], -1)
        result = _layer(replace(joined, wide=True) if len(kept) > 1 else joined, matrix)
    if not is_pair:
        return result.transpose(dim, -1)
    half = result.shape[-1] // 2
    return Pair(*(result.narrow(-1, at, half).transpose(dim, -1) for at in (0, half)))


def _too_long(x: Any, dims: list[int]) -> bool:
    return not dims or max(x.shape[dim] for dim in dims) > MAX_POINTS


def _each_axis(z: Any, dims: list[int], norm: int, forward: bool) -> Any:
    for dim in dims:
        z = along(z, dim, lambda rows: aten._fft_c2c.default(rows, [1], norm, forward))
    return z


@on_pairs(aten._fft_r2c.default)
def _real_to_complex(op: Any, x: Call, dims: list[int], norm: int, onesided: bool) -> Any:
    if _too_long(x, dims):
        return NotImplemented
    z = along(x, dims[-1], lambda rows: op(rows, [1], norm, onesided))
    return _each_axis(z, dims[:-1], norm, True)


@on_pairs(aten._fft_c2c.default)
def _complex_to_complex(op: Any, z: Call, dims: list[int], norm: int, forward: bool) -> Any:
    return NotImplemented if _too_long(z, dims) else _each_axis(pair_of(z), dims, norm, forward)


@on_pairs(aten._fft_c2r.default)
def _complex_to_real(op: Any, z: Call, dims: list[int], norm: int, size: int) -> Any:
    if _too_long(z, dims) or size > MAX_POINTS:
        return NotImplemented
    parts = _each_axis(pair_of(z), dims[:-1], norm, False)
    return along(parts, dims[-1], lambda rows: op(rows, [1], norm, size))


def _centred(window: Any, length: int | None, size: int, dtype: Any) -> Any:
    window = torch.ones(length or size, dtype=dtype) if window is None else window
    spare = size - window.shape[0]
    return expanded(aten.pad.default, window, [spare // 2, spare - spare // 2])


@on_pairs(aten.stft.default)
def _stft(
    op: Any, x: Any, size: int, hop: int | None, length: int | None, window: Any, normalized: bool,
    onesided: bool | None, return_complex: bool | None, align_to_window: bool | None = None,
) -> Any:  # fmt: skip
    """Of a real signal, in frames of up to 4,096 samples."""
    if is_complex(x) or is_complex(window) or size > MAX_POINTS or align_to_window:
        return NotImplemented
    frames = apply(aten.unfold.default, x, -1, size, hop or size // 4)
    frames = frames * _centred(window, length, size, x.dtype)
    z = _real_to_complex(
        aten._fft_r2c.default, frames, [-1], int(normalized), onesided is not False
    )
    z = Pair(*(part.transpose(-1, -2) for part in z))
    return z if return_complex else stack(list(z), -1)


@on_pairs(aten.istft.default)
def _istft(
    op: Any, z: Any, size: int, hop: int | None, length: int | None, window: Any, center: bool,
    normalized: bool, onesided: bool | None, samples: int | None, return_complex: bool,
) -> Any:  # fmt: skip
    """To a real signal, with a constant window."""
    if return_complex or isinstance(window, Call) or not is_complex(z) or size > MAX_POINTS:
        return NotImplemented
    hop, bins, (*batch, _, count) = hop or size // 4, size // 2 + 1, z.shape
    parts = [part.narrow(-2, 0, bins) for part in pair_of(z)]
    window = _centred(window, length, size, parts[0].dtype).double()
    inverse = functools.partial(torch.fft.irfft, n=size, norm="ortho" if normalized else None)
    kernel = (_matrix(inverse, bins, 2)[0] * window)[:, None].to(parts[0].dtype)
    frames = replace(cat(parts, -2), wide=True).reshape(-1, 2 * bins, count)
    signal = apply(aten.conv_transpose1d.default, frames, kernel, None, [hop])
    overlap = F.conv_transpose1d(window.new_ones(1, 1, count), window[None, None] ** 2, stride=hop)
    start = size // 2 if center else 0
    samples = samples or signal.shape[-1] - 2 * start
    made = min(samples, signal.shape[-1] - start)
    gain = overlap[0, 0, start : start + made].reciprocal().to(parts[0].dtype)
    signal = replace(signal, wide=True).narrow(-1, start, made).reshape(*batch, made) * gain
    return expanded(aten.pad.default, signal, [0, samples - made])
