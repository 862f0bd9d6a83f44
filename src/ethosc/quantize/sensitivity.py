"""How much each rounding adds to the error in the outputs, from a few backward passes.

The gradient of a random projection of the outputs says how far each element's error carries. Each
slice that the objective judges is weighed by the inverse of its power, so that all count alike.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.qparams import QParams
from ethosc.graph.signature import Signature
from ethosc.graph.weights import MAX_LEVEL
from ethosc.ir import postorder
from ethosc.metrics import DORMANT, GAP, MIN_SAMPLES, columns_of, faint_slice
from ethosc.quantize.calibration.samples import MIN_SAMPLES as MIN_PROBES
from ethosc.quantize.calibration.samples import Inputs, Samples
from ethosc.quantize.candidate import Candidate
from ethosc.quantize.methods.gptq import measure_inputs
from ethosc.quantize.methods.rounding import own_layers
from ethosc.quantize.objective import most_logit_power
from ethosc.quantize.outputs import WHOLE, Slices, slices_of_results, unknown_calls
from ethosc.quantize.plan import MASKED
from ethosc.torch_private import map_tensors


def _amounts() -> defaultdict[Call, float]:
    return defaultdict(float)


@dataclass
class Noise:
    """Shares of the outputs' power. They add up to an estimate of 1 / SQNR."""

    rounding: defaultdict[Call, float] = field(default_factory=_amounts)
    clipping: defaultdict[Call, float] = field(default_factory=_amounts)
    weights: defaultdict[Call, float] = field(default_factory=_amounts)
    """From the error that a layer's weights really have, which may be none."""
    channels: dict[Call, np.ndarray] = field(default_factory=dict)
    """From an error of half an int8 step at most, for each of a layer's outputs."""

    @property
    def total(self) -> float:
        return sum(sum(part.values()) for part in (self.rounding, self.clipping, self.weights))


def estimate_noise(
    candidate: Candidate,
    signature: Signature,
    samples: Samples,
    *,
    in_detail: bool,
    quants: Mapping[Call, QParams] | None = None,
) -> Noise:
    """`in_detail` weighs the outputs by their variation and their columns too. `quants` replaces
    some of the candidate's ranges.

    No error is seen to pass through what has no gradient, such as a comparison.
    """
    model, quants = candidate.model, {**candidate.quants, **(quants or {})}
    unknown = unknown_calls(model)
    # For an index or a mask, the floats that it was found from are judged.
    earlier = postorder(model.results, lambda call: [] if call.is_float else call.inputs)
    floats = [call for call in earlier if call.is_float and call not in unknown]
    judged = zip(model.outputs, slices_of_results(model, signature), strict=False)
    slices = {call: each for call, each in judged if isinstance(call, Call)}
    logits = {x for call in floats for x in slices.get(call, WHOLE).logits}
    ends = Model(
        model.inputs, tuple(dict.fromkeys([*floats, *filter(logits.__contains__, model.calls)]))
    )
    noise, samples = Noise(), samples[: 4 * MIN_PROBES if logits else MIN_PROBES]
    states = {model.outputs[tie.output]: tie.input for tie in signature.state}
    importance = {}
    for end, *each in zip(ends.outputs, *map(ends.run, samples), strict=True):
        values = torch.stack(each).float().nan_to_num(0, 0, 0)
        importance[end] = _importance(values, slices.get(end, WHOLE), in_detail=in_detail)
        if end in states:
            # The error in a state adds up from call to call, so it is weighed against the change.
            change = values - torch.stack([x[states[end]] for x in samples]).nan_to_num(0, 0, 0)
            importance[end] += _inverse(change.square().mean(0).sum())
        if end in logits:
            importance[end].clamp_(min=1 / most_logit_power(max(end.numel(), 1)))
        if end in logits and end in quants:
            # A range of logits is cut short only where the probability no longer changes.
            importance[end] *= (values >= quants[end].low) & (values <= quants[end].high)

    random, passes = torch.Generator().manual_seed(0), min(MIN_PROBES, len(samples))
    own = [layer.call for layer in own_layers(ends) if len(samples) > 1]
    moments = measure_inputs(ends, samples, own, covariance=False)
    for index, inputs in enumerate(samples[:passes]):
        probes = {
            end: (torch.randint(2, end.shape, generator=random) * 2 - 1)
            * (x[index] / passes).sqrt()
            for end, x in importance.items()
        }
        computed, gradients = _gradients(ends, quants, inputs, probes)
        for key, gradient in gradients.items():
            if isinstance(key, Layer):
                gradient = key.by_output(gradient)
                if key.call in moments and key.call in gradients:
                    gradient = _centred(key, gradient, gradients[key.call], moments[key.call].mean)
                _add_weights(noise, candidate, key, gradient.square())
            elif key in quants:
                _add_rounding(noise, key, computed[key].detach().float(), gradient, quants[key])
    return noise


def _centred(layer: Layer, of_weights: Tensor, of_result: Tensor, mean: Tensor) -> Tensor:
    """The gradient of the weights, without the part that comes from the layer's `mean` input.
    Bias correction removes that part of their error."""
    of_bias = of_result.movedim(layer.output_axis, -1).reshape(-1, len(of_weights)).sum(0)
    inputs = layer.by_input(mean.nan_to_num(0, 0, 0))
    return of_weights - (inputs.movedim(0, -1) * of_bias).movedim(-1, 0)


def _add_rounding(noise: Noise, call: Call, x: Tensor, gradient: Tensor, quant: QParams) -> None:
    """Equal values, as in a flat background, round the same way. Their errors add up where those
    of others would cancel, so the errors at each level are summed before they are squared."""
    reach, inside = gradient.square(), x.nan_to_num(0).clamp(quant.low, quant.high)
    noise.clipping[call] += float((reach * (x - inside).nan_to_num(0, 0, 0) ** 2)[x > MASKED].sum())
    # What is far below one step becomes zero, and errs by no more than itself.
    independent = (reach * inside.square().clamp(max=quant.scale**2 / 12)).sum()
    levels = (steps := (inside - quant.low) / quant.scale).round()
    errors = gradient * (levels - steps) * quant.scale
    by_level = torch.bincount(levels.flatten().long(), errors.flatten())
    noise.rounding[call] += float(max(independent, by_level.square().sum()))


def _inverse(power: Tensor) -> Tensor:
    return torch.where(power > 1e-30, 1 / power, 0)


def _importance(values: Tensor, slices: Slices, *, in_detail: bool) -> Tensor:
    """What a squared error of 1 would cost, in each element of each sample's `values`."""
    power = values.square().mean(0)
    has_detail = (
        not slices.is_state and "" not in slices.probabilities and len(values) >= MIN_SAMPLES
    )
    masks = {"": np.ones(power.shape, bool), **slices.parts}
    if has_detail:
        masks |= faint_slice(power.numpy(), slices.parts.values(), has_zeros=not values.all())
    total = torch.zeros_like(values)
    for name, mask in masks.items():
        inside = torch.tensor(mask)
        if name not in slices.probabilities or (values * inside).max() >= DORMANT:
            total += inside * _inverse(power[inside].sum())
    if has_detail:
        signal = values.square().reshape(len(values), -1).sum(1)
        total[signal < GAP * signal.median()] += _inverse(signal.median()) * (
            signal.mean() > GAP * signal.median()
        )
    if has_detail and in_detail:
        for mask in [masks[""], *columns_of(power.shape).values()]:
            total += torch.tensor(mask) * _inverse(values.var(0)[torch.tensor(mask)].sum())
        if 0 < GAP * values.max() < -values.min():
            total += (values > 0) * _inverse(values.relu().square().mean(0).sum())
    return total


def _add_weights(noise: Noise, candidate: Candidate, layer: Layer, reach: Tensor) -> None:
    call, weight = layer.call, layer.weight.float()
    steps = weight.flatten(1).abs().amax(1) / MAX_LEVEL
    each = (reach.flatten(1).sum(1) * steps**2).double().numpy() / 12
    noise.channels[call] = noise.channels.get(call, 0) + each
    if (rounded := candidate.weights.get(call)) and not rounded.remainder:
        noise.weights[call] += float((reach * (torch.from_numpy(rounded.real) - weight) ** 2).sum())


def _gradients(
    model: Model, quants: Mapping[Call, QParams], inputs: Inputs, probes: Mapping[Call, Tensor]
) -> tuple[dict[Call, Any], dict[Call | Layer, Tensor]]:
    """Each call's value, and the gradients of results (by `Call`) and of weights (by `Layer`)."""
    values: dict[Call, Any] = {}
    wanted: dict[Call | Layer, Tensor] = {}
    with torch.inference_mode(False), torch.enable_grad():
        for call in model.calls:
            if call in model.inputs:
                given = inputs[model.inputs.index(call)].clone()
                values[call] = given.requires_grad_(given.is_floating_point())
            elif layer := Layer.of(call):
                wanted[layer] = call.args[1].detach().requires_grad_()
                values[call] = call.op(values[call.args[0]], wanted[layer], *call.args[2:])
            else:
                values[call] = _differentiable(call, values)
            if (call in quants or Layer.of(call)) and values[call].requires_grad:
                wanted[call] = values[call]
        outputs = [x for x in probes if values[x].requires_grad]
        gradients: tuple[Tensor | None, ...] = ()
        # Only the backward pass shows that some ops have no derivative. No estimate is made then.
        with contextlib.suppress(RuntimeError):
            projection = sum(((values[x] * probes[x]).sum() for x in outputs), torch.zeros(()))
            gradients = torch.autograd.grad(projection, [*wanted.values()], allow_unused=True)
    found = zip(wanted, gradients, strict=False)
    return values, {key: x.float().nan_to_num(0, 0, 0) for key, x in found if x is not None}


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
