"""Bias correction: each bias takes up the mean error in its layer's result.

First comes the error of the layer's own rounded weights. Last, once nothing else will change, comes
the error of every rounding before the layer. A flat background rounds the same way at every pixel,
so those errors add up where noise would cancel. Layers are corrected for them in order, in the
NPU's own integers, each on what the corrected layers before it compute.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from ethosc import ir
from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.weights import Weights
from ethosc.lower.partition import Region
from ethosc.metrics import MIN_SAMPLES
from ethosc.quantize.calibration.samples import ELEMENTS, Samples
from ethosc.quantize.candidate import Candidate, Evaluator
from ethosc.quantize.methods.gptq import measure_inputs
from ethosc.quantize.methods.rounding import own_layers


def with_corrected_bias(layer: Layer, weights: Weights, mean: torch.Tensor) -> Weights:
    errors = torch.from_numpy(weights.real) - layer.weight.float()
    drift = (errors * layer.by_input(mean)).flatten(1).sum(1)
    return replace(weights, bias=(layer.bias.float() - drift.nan_to_num(0, 0, 0)).numpy())


def correct_for_weights(candidate: Candidate, samples: Samples) -> Candidate:
    """What only a few samples add to a mean is left out. A bias that corrected for one token's
    massive activation would add an error to every other token."""
    calls = [x.call for x in own_layers(candidate.model) if x.call in candidate.weights]
    weights = dict(candidate.weights)
    for call, moments in measure_inputs(candidate.model, samples, calls, covariance=False).items():
        mean = torch.from_numpy(_credible_mean(torch.stack(moments.means).numpy()))
        weights[call] = with_corrected_bias(Layer(call), weights[call], mean)
    return replace(candidate, weights=weights)


def correct_for_inputs(candidate: Candidate, probes: Samples, evaluator: Evaluator) -> Candidate:
    """It holds only for the very ranges and weights that the candidate has."""
    model, weights = candidate.model, dict(candidate.weights)
    # All samples go through a layer together, so the largest tensor limits their number.
    probes = probes[: int(ELEMENTS / max(1, *(call.numel() for call in model.calls)))]
    layers = {x.call for x in own_layers(model)}.intersection(weights).difference(candidate.split)
    if len(probes) < MIN_SAMPLES or not layers:
        return candidate
    wanted = _channel_means(model, layers, probes)
    for region, feeds in evaluator.region_inputs(candidate).items():
        for call, drift in _drifts(region, feeds[: len(probes)], wanted).items():
            weights[call] = replace(weights[call], bias=weights[call].bias - drift)
    return replace(candidate, weights=weights)


def _channel_means(model: Model, layers: set[Call], samples: Samples) -> dict[Call, np.ndarray]:
    """As (samples, channels)."""
    means: dict[Call, list[np.ndarray]] = {call: [] for call in layers}
    for inputs in samples:
        for call, value in model.trace(inputs):
            if call in layers:
                rows = value.float().movedim(Layer(call).output_axis, 0)
                means[call].append(rows.reshape(len(rows), -1).mean(1).numpy())
    return {call: np.array(each) for call, each in means.items()}


def _drifts(
    region: Region, feeds: Sequence[Sequence[np.ndarray]], wanted: Mapping[Call, np.ndarray]
) -> dict[Call, np.ndarray]:
    """For each layer that is one convolution, what to take from its bias."""
    layers, found = {}, {}
    for call in filter(wanted.__contains__, region.values):
        node = region.values[call].node
        while isinstance(node.op, ir.Reshape | ir.Transpose):
            (node,) = node.inputs
        is_own = region.call_of(node) is call
        if node.match(ir.Conv) and is_own and node.shape[3] == wanted[call].shape[1]:
            layers[node] = call
    graph = ir.Graph(region.graph.inputs, tuple(layers))
    values = {
        node: [np.asarray(x, node.dtype.numpy).reshape(node.shape) for x in given]
        for node, given in zip(graph.inputs, zip(*feeds, strict=True), strict=False)
    }
    waiting = Counter(x for node in graph.nodes for x in node.inputs)
    for node in graph.nodes:
        op, operands = node.op, [[values[x][i] for x in node.inputs] for i in range(len(feeds))]
        if node in layers and isinstance(op, ir.Conv):
            call = layers[node]
            sums, unit = [op.sums(x) for (x,) in operands], op.out.scales
            unit = unit * region.values[call].quant.scale
            errors = np.array([x.mean((0, 1, 2)) for x in sums]) - wanted[call] / unit
            drift = np.rint(_credible_mean(errors)).astype(np.int64)
            values[node], found[call] = [op.out(x - drift) for x in sums], drift * unit
        elif node not in values:
            values[node] = [np.asarray(op.evaluate(*each)) for each in operands]
        for x in node.inputs:
            waiting[x] -= 1
            if not waiting[x]:
                del values[x]
    return found


def _credible_mean(values: np.ndarray) -> np.ndarray:
    """Over the samples, shrunk by as much as chance could explain (the James-Stein estimate)."""
    with np.errstate(all="ignore"):
        mean, chance = values.mean(0), values.var(0) / max(len(values) - 1, 1)
        return np.nan_to_num(mean * (1 - chance / mean**2).clip(0), posinf=0, neginf=0)
