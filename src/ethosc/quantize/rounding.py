"""Rounds a layer's weights so that the errors cancel on the inputs that it really gets.

The bias takes up what the errors add on average. With coarser steps, each weight's error is also
passed on to the weights not yet rounded, as far as their inputs move together (the GPTQ method).
The inputs' covariance is taken as that of the channels times that of the kernel's taps. This
needs far fewer samples than the whole of it, and so does not just learn the calibration data.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model, aten
from ethosc.graph.structure import Structure
from ethosc.graph.weights import MAX_LEVEL, Weights

MAX_COMPENSATED_CHANNELS = 2048
MAX_COMPENSATED_TAPS = 64
_BLOCK = 64


@dataclass
class Moments:
    """Sums over the pixels of a layer's input."""

    pixels: int = 0
    total: Tensor | float = 0.0
    channels: Tensor | float = 0.0
    taps: Tensor | float = 0.0

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self.total / self.pixels)


def rounded_layers(model: Model) -> list[Layer]:
    """Those that weigh a sum of squares are lowered in int32, from their float weights."""
    exact = Structure(model).squares
    return [layer for layer in map(Layer.of, model.calls) if layer and layer.call not in exact]


def own_layers(model: Model) -> list[Layer]:
    """Weights that several calls share must stay the same in all, and so are left out. So is an
    audio front end, where a bias that mends the loud frames would drown the quiet ones."""
    front_ends = Structure(model).front_ends
    layers = [layer for layer in rounded_layers(model) if layer.call not in front_ends]
    uses = Counter(layer.call.args[1].data_ptr() for layer in layers)
    own = (layer for layer in layers if uses[layer.call.args[1].data_ptr()] == 1)
    return [layer for layer in own if not layer.is_transposed and layer.weight.isfinite().all()]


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
    moments.total = moments.total + rows.sum(0)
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


def nearest_weights(model: Model) -> dict[Call, Weights]:
    """For every layer whose constants are finite. Layers that share theirs share the result."""
    rounded: dict[Hashable, Weights] = {}
    found = {}
    for layer in rounded_layers(model):
        constants = [x for x in layer.call.args[1:3] if x is not None]
        key = layer.call.op, layer.groups, *((x.data_ptr(), x.shape, x.stride()) for x in constants)
        if key not in rounded and all(x.isfinite().all() for x in constants):
            rounded[key] = Weights.nearest(layer.weight.float().numpy(), layer.bias.float().numpy())
        if key in rounded:
            found[layer.call] = rounded[key]
    return found


def with_corrected_bias(layer: Layer, weights: Weights, moments: Moments) -> Weights:
    errors = torch.from_numpy(weights.real) - layer.weight.float()
    drift = (errors * layer.by_input(moments.mean)).flatten(1).sum(1)
    return replace(weights, bias=(layer.bias.float() - drift.nan_to_num(0, 0, 0)).numpy())


def compensated_weights(layer: Layer, moments: Moments, levels: np.ndarray) -> Weights:
    """With each output's `levels` steps to each side of zero. `moments` must have the covariance.

    A weight of zero stays so, since the U85 is faster with weights that are 2:4 sparse.
    """
    rows = layer.weight.float().flatten(1).numpy()
    steps = np.abs(rows).max(1).astype(np.float64) / levels
    integers = _compensated(rows / np.where(steps > 0, steps, 1)[:, None], layer, moments)
    return Weights(np.ascontiguousarray(integers).reshape(layer.weight.shape), steps)


def split_weights(layer: Layer) -> Weights:
    """In two int8 parts, which together have about 16 bits."""
    real = layer.weight.float().numpy()
    first = Weights.nearest(real, layer.bias.float().numpy())
    return replace(first, remainder=Weights.nearest(real - first.real))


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
