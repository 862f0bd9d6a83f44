"""How much each rounding adds to the error in the outputs, from a few backward passes.

The gradient of a random projection of the outputs says how far each element's error carries.
Each output, and each part of one, is weighed by the inverse of its power, so all count alike.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.qparams import QParams
from ethosc.quantize.outputs import output_parts
from ethosc.quantize.plan import MASKED

PASSES = 4


@dataclass
class Noise:
    """Shares of the outputs' power. They add up to an estimate of 1 / SQNR."""

    rounding: Counter[Call] = field(default_factory=Counter)
    clipping: Counter[Call] = field(default_factory=Counter)
    weights: Counter[Call] = field(default_factory=Counter)
    """From rounding a layer's weights to 8 bits."""

    @property
    def total(self) -> float:
        return sum(sum(part.values()) for part in (self.rounding, self.clipping, self.weights))


def estimate_noise(
    model: Model, quants: Mapping[Call, QParams], samples: Sequence[Sequence[Tensor]]
) -> Noise:
    """What has no gradient, such as a comparison, is seen to add nothing."""
    noise, random = Noise(), torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), contextlib.suppress(RuntimeError):
        for inputs in samples[:PASSES]:
            _one_pass(model, quants, inputs, random, noise, min(len(samples), PASSES))
    return noise


def _one_pass(
    model: Model,
    quants: Mapping[Call, QParams],
    inputs: Sequence[Tensor],
    random: torch.Generator,
    noise: Noise,
    passes: int,
) -> None:
    values: dict[Call, Any] = {}
    weights: dict[Call, Tensor] = {}
    for call in model.calls:
        if call in model.inputs:
            given = inputs[model.inputs.index(call)].clone()
            values[call] = given.requires_grad_(given.is_floating_point())
        elif Layer.of(call):
            weights[call] = call.args[1].detach().requires_grad_()
            values[call] = call.op(values[call.args[0]], weights[call], *call.args[2:])
        else:
            values[call] = call.compute(values.__getitem__)
    outputs = [x for x in model.results if x.is_float and values[x].requires_grad]
    stored = [call for call in quants if values[call].requires_grad]
    if not outputs:
        return
    gradients = torch.autograd.grad(
        [values[x] for x in outputs],
        [*(values[call] for call in stored), *weights.values()],
        [_probe(x, values[x].detach(), random) for x in outputs],
        allow_unused=True,
    )
    for index, (call, gradient) in enumerate(zip([*stored, *weights], gradients, strict=True)):
        if gradient is None:
            continue
        reach = gradient.nan_to_num(0, 0, 0).square() / passes
        if index >= len(stored):
            layer = Layer(call)
            steps = layer.weight.flatten(1).abs().amax(1) / 127
            by_output = layer.by_output(reach).flatten(1).sum(1)
            noise.weights[call] += float(by_output @ steps.square()) / 12  # type: ignore[assignment]
            continue
        quant, value = quants[call], values[call].detach()
        beyond = (value - value.clamp(quant.low, quant.high)).nan_to_num(0, 0, 0)
        noise.clipping[call] += float((reach * beyond.square())[value > MASKED].sum())  # type: ignore[assignment]
        noise.rounding[call] += float((reach * (value != 0)).sum()) * quant.scale**2 / 12  # type: ignore[assignment]


def _probe(output: Call, value: Tensor, random: torch.Generator) -> Tensor:
    power = torch.zeros_like(value)
    masks = [torch.from_numpy(mask) for mask in output_parts(output).values()]
    for mask in masks or [torch.ones_like(value, dtype=torch.bool)]:
        power[mask] = value[mask].nan_to_num(0, 0, 0).square().sum()
    signs = torch.randint(2, value.shape, generator=random) * 2 - 1
    return torch.where(power > 0, signs * power.rsqrt(), 0)
