"""How much each rounding adds to the error in the outputs, from a few backward passes.

The gradient of a random projection of the outputs says how far each element's error carries.
Each output, and each part of one, is weighed by the inverse of its power, so all count alike.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.qparams import QParams
from ethosc.ir import postorder
from ethosc.metrics import columns_of
from ethosc.quantize.outputs import is_probability, logits_of, output_parts
from ethosc.quantize.plan import MASKED
from ethosc.torch_private import map_tensors

PASSES = 4


@dataclass
class Noise:
    """Shares of the outputs' power. They add up to an estimate of 1 / SQNR."""

    rounding: Counter[Call] = field(default_factory=Counter)
    clipping: Counter[Call] = field(default_factory=Counter)
    weights: Counter[Call] = field(default_factory=Counter)
    """From rounding a layer's weights to 8 bits."""
    channels: dict[Call, np.ndarray] = field(default_factory=dict)
    """That, for each of the layer's outputs."""

    @property
    def total(self) -> float:
        return sum(sum(part.values()) for part in (self.rounding, self.clipping, self.weights))


def estimate_noise(
    model: Model,
    quants: Mapping[Call, QParams],
    samples: Sequence[Sequence[Tensor]],
    *,
    centred: bool = False,
    passes: int = PASSES,
) -> Noise:
    """If `centred`, an output's power is that of how it varies, and each column counts alike.
    A probability answers for its own rounding, and its logits for all that comes before.

    No error is seen to pass through what has no gradient, such as a comparison.
    """
    noise, random, floats = Noise(), torch.Generator().manual_seed(0), _float_ends(model)
    logits = {x: source for x in floats if (source := logits_of(x))}
    ends = Model(model.inputs, tuple(dict.fromkeys([*floats, *logits.values()])))
    # A probability is near zero on most samples, so its power is taken over all of them.
    chances = Model(model.inputs, tuple(logits))
    powers = {end: x.square().mean(0) for end, x in _stacked(chances, samples if logits else ())}
    samples = samples[:passes]
    if centred and len(samples) == PASSES:
        powers = {end: x.var(0) for end, x in _stacked(ends, samples)} | powers
    with torch.inference_mode(False), torch.enable_grad():
        for inputs in samples:
            _one_pass(ends, quants, inputs, powers, random, noise, len(samples))
    for call in logits.values():
        # Its range is cut short only where the probability no longer changes.
        del noise.clipping[call]
    return noise


def _stacked(model: Model, samples: Sequence[Sequence[Tensor]]) -> Iterator[tuple[Call, Tensor]]:
    """Each output, with its values on all the samples."""
    for end, *values in zip(model.outputs, *map(model.run, samples), strict=True):
        yield end, torch.stack(values).float()


def _float_ends(model: Model) -> list[Call]:
    """The float outputs. For an index or a mask, the floats that it was found from."""
    earlier = postorder(model.results, lambda call: [] if call.is_float else call.inputs)
    return [call for call in earlier if call.is_float]


def _one_pass(
    model: Model,
    quants: Mapping[Call, QParams],
    inputs: Sequence[Tensor],
    powers: Mapping[Call, Tensor],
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
        elif is_probability(call) and logits_of(call) is call.inputs[0] in model.results:
            values[call] = _cut_from_outputs(call, values, model)
        else:
            values[call] = _differentiable(call, values)
    outputs = [x for x in model.results if x.is_float and values[x].requires_grad]
    stored = [call for call in quants if call in values and values[call].requires_grad]
    if not outputs:
        return
    gradients = torch.autograd.grad(
        [values[x] for x in outputs],
        [*(values[call] for call in stored), *weights.values()],
        [_probe(x, powers.get(x), values[x].detach(), random) for x in outputs],
        allow_unused=True,
    )
    for index, (call, gradient) in enumerate(zip([*stored, *weights], gradients, strict=True)):
        if gradient is None:
            continue
        reach = gradient.nan_to_num(0, 0, 0).square() / passes
        if index >= len(stored):
            layer = Layer(call)
            steps = layer.weight.flatten(1).abs().amax(1) / 127
            each = (layer.by_output(reach).flatten(1).sum(1) * steps**2).double().numpy() / 12
            noise.channels[call] = noise.channels.get(call, 0) + each
            noise.weights[call] += each.sum()
            continue
        quant, value = quants[call], values[call].detach()
        beyond = (value - value.clamp(quant.low, quant.high)).nan_to_num(0, 0, 0)
        noise.clipping[call] += float((reach * beyond.square())[value > MASKED].sum())  # type: ignore[assignment]
        # What is far below one step becomes zero, and errs by no more than itself.
        rounding = value.square().nan_to_num(0).clamp(max=quant.scale**2 / 12)
        noise.rounding[call] += float((reach * rounding).sum())  # type: ignore[assignment]


def _cut_from_outputs(call: Call, values: Mapping[Call, Any], model: Model) -> Tensor:
    """A probability's value. Unless the model goes on from it, gradients start afresh there."""
    value = call.compute(values.__getitem__)
    goes_on = any(not is_probability(user) for user in model.users[call])
    return value if goes_on else value.detach().requires_grad_()


def _differentiable(call: Call, values: Mapping[Call, Any]) -> Any:
    """The call's value. If PyTorch has no derivative for it, gradients start afresh from it."""
    with contextlib.suppress(RuntimeError):
        value = call.compute(values.__getitem__)
        first = value[0] if isinstance(value, tuple | list) else value
        has_none = type(getattr(first, "grad_fn", None)).__name__ in ("NotImplemented", "Error")
        if not has_none and (not call.is_float or value.requires_grad):
            return value
    with torch.no_grad():
        value = call.compute(values.__getitem__)
    return map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), value)


def _probe(output: Call, spread: Tensor | None, value: Tensor, random: torch.Generator) -> Tensor:
    """`spread` is each element's power over the samples, if that is what counts."""
    masks = list(output_parts(output).values())
    energy = value.float().square()
    if spread is not None and spread.any():
        columns = [] if is_probability(output) else list(columns_of(output.shape).values())
        masks, energy = columns or masks, spread
    power = torch.zeros_like(energy)
    for mask in list(map(torch.as_tensor, masks)) or [torch.ones_like(value, dtype=torch.bool)]:
        power[mask] = energy[mask].nan_to_num(0, 0, 0).sum()
    signs = torch.randint(2, value.shape, generator=random) * 2 - 1
    return torch.where(power > 0, signs * power.rsqrt(), 0).to(value.dtype)
