"""Lets each bias take up the mean error that reaches its layer, from every rounding before it.

A flat background rounds the same way at every pixel, so such errors add up where noise would
cancel. They change with any change before them. So layers are corrected in order, in the NPU's own
integers, each on what the corrected ones before it compute.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ethosc import ir
from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.lower.partition import Region
from ethosc.quantize.candidate import Candidate, Evaluator
from ethosc.quantize.rounding import own_layers
from ethosc.quantize.samples import Samples

# All samples go through a layer together. Of the largest tensor, they hold so many elements.
MAX_ELEMENTS = 1 << 24
MIN_SAMPLES = 4


def without_drift(candidate: Candidate, probes: Samples, evaluator: Evaluator) -> Candidate | None:
    model, weights = candidate.model, dict(candidate.weights)
    probes = probes[: MAX_ELEMENTS // max(1, *(call.numel() for call in model.calls))]
    layers = {x.call for x in own_layers(model)}.intersection(weights).difference(candidate.split)
    if len(probes) < MIN_SAMPLES or not layers:
        return None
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


def _credible_mean(errors: np.ndarray) -> np.ndarray:
    """Over the samples, shrunk by as much as chance could explain (the James-Stein estimate)."""
    with np.errstate(all="ignore"):
        mean, chance = errors.mean(0), errors.var(0, ddof=1) / len(errors)
        return np.nan_to_num(mean * (1 - chance / mean**2).clip(0), posinf=0, neginf=0)
