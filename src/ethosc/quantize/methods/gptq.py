"""GPTQ: rounds a layer's weights so that the errors cancel on the inputs that it really gets.

Each weight's error is passed on to the weights not yet rounded, as far as their inputs move
together. The Hessian, which is the covariance of those inputs, is taken as that of the channels
times that of the kernel's taps. This needs far fewer samples than the whole Hessian, and so does
not just learn the calibration data.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model, aten
from ethosc.graph.weights import MAX_LEVEL, Weights

MAX_COMPENSATED_CHANNELS = 2048
MAX_COMPENSATED_TAPS = 64
_BLOCK = 64


@dataclass
class Moments:
    """Of a layer's input: each sample's mean, and sums of products over all pixels."""

    pixels: int = 0
    means: list[Tensor] = field(default_factory=list)
    channels: Tensor | float = 0.0
    taps: Tensor | float = 0.0

    @property
    def mean(self) -> Tensor:
        return torch.stack(self.means).mean(0)


def measure_inputs(
    model: Model, samples: Sequence[Sequence[Tensor]], calls: Collection[Call], *, covariance: bool
) -> dict[Call, Moments]:
    found = {call: Moments() for call in calls}
    for inputs in samples if calls else ():
        for source, value in model.trace(inputs):
            for call in model.users[source]:
                if call in found:
                    _add(found[call], Layer(call), value, covariance)
    return found


def _add(moments: Moments, layer: Layer, value: Tensor, covariance: bool) -> None:
    rows = value.movedim(layer.input_axis, -1).reshape(-1, value.shape[layer.input_axis]).float()
    moments.pixels += len(rows)
    moments.means.append(rows.mean(0))
    if not covariance or layer.groups > 1:
        return
    if rows.shape[1] <= MAX_COMPENSATED_CHANNELS:
        moments.channels = moments.channels + rows.T @ rows
    kernel = layer.weight.shape[2:]
    if layer.call.op is not aten.linear.default and 1 < kernel.numel() <= MAX_COMPENSATED_TAPS:
        centred = (rows - rows.mean(0)).reshape(-1, *value.shape[-len(kernel) :], rows.shape[1])
        gaps = np.broadcast_to(layer.call.args[5], len(kernel))
        shifts = itertools.product(*(range(0, k * g, g) for k, g in zip(kernel, gaps, strict=True)))
        widths = [
            w for k, g in zip(kernel[::-1], gaps[::-1], strict=True) for w in (0, (k - 1) * g)
        ]
        padded, axes = torch.nn.functional.pad(centred, [0, 0, *widths]), range(1, len(kernel) + 1)
        taps = torch.stack([padded.roll(shift, tuple(axes)).flatten() for shift in shifts])
        moments.taps = moments.taps + taps @ taps.T


def compensated_weights(layer: Layer, moments: Moments, levels: np.ndarray) -> Weights:
    """With each output's `levels` steps to each side of zero. `moments` must have the covariance.

    A weight of zero stays so, since the U85 is faster with weights that are 2:4 sparse.
    """
    rows = layer.weight.float().flatten(1).numpy()
    steps = np.abs(rows).max(1).astype(np.float64) / levels
    integers = _compensated(rows / np.where(steps > 0, steps, 1)[:, None], layer, moments)
    return Weights(np.ascontiguousarray(integers).reshape(layer.weight.shape), steps)


def _spread(covariance: Tensor | float, size: int, trust: float) -> np.ndarray | None:
    """Row i says how to spread an error in entry i over the later ones."""
    if not isinstance(covariance, Tensor) or not (level := covariance.diagonal().mean()) > 0:
        return None
    diagonal = torch.diag(covariance.diagonal() + level / 20)
    damped = trust * covariance + (1.01 - trust) * diagonal
    factor, failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
    if failed:
        return None
    # Factored in reverse, its inverse is the upper Cholesky factor of the inverse covariance.
    upper = torch.linalg.solve_triangular(factor.flip(0, 1), torch.eye(size), upper=True)
    return (upper / upper.diagonal()[:, None]).numpy()


def _compensated(wanted: np.ndarray, layer: Layer, moments: Moments) -> np.ndarray:
    outputs, inputs = layer.weight.shape[:2]
    work = wanted.reshape(outputs, inputs, -1).transpose(2, 1, 0).astype(np.float32, order="C")
    channels = moments.channels
    if isinstance(channels, Tensor):
        channels = channels - moments.pixels * torch.outer(moments.mean, moments.mean)
    across = _spread(channels, inputs, moments.pixels / (moments.pixels + inputs))
    along = _spread(moments.taps, len(work), 0.95)
    limits = np.where(work == 0, np.float32(0), np.float32(MAX_LEVEL))
    for tap, rows in enumerate(work):
        before = rows.copy()
        _round_in_turn(rows, across, limits[tap])
        if along is not None:
            work[tap + 1 :] -= along[tap, tap + 1 :, None, None] * (before - rows)
    return work.transpose(2, 1, 0).astype(np.int8)


def _round_in_turn(rows: np.ndarray, spread: np.ndarray | None, limits: np.ndarray) -> None:
    if spread is None:
        np.clip(np.rint(rows), -limits, limits, out=rows)
        return
    errors, columns = np.zeros_like(rows), np.ascontiguousarray(spread.T)
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        rows[block] -= columns[block, :start] @ errors[:start]
        for i in range(start, min(start + _BLOCK, len(rows))):
            exact = rows[i] - columns[i, start:i] @ errors[start:i]
            np.minimum(np.maximum(np.rint(exact), -limits[i]), limits[i], out=rows[i])
            errors[i] = exact - rows[i]
