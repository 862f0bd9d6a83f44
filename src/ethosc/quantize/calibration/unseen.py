"""Runs the float model on what calibration did not see, and the ranges must hold all the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ethosc.graph.model import Call, Model, aten
from ethosc.graph.saturation import Saturation
from ethosc.quantize.calibration.bounds import Interval, can_decide
from ethosc.quantize.calibration.histogram import WIDE_HEADROOM
from ethosc.quantize.calibration.samples import Samples
from ethosc.quantize.outputs import PROBABILITIES, mix_of_probabilities

# An event is held for up to this many calls, so that a state which smooths it can follow.
MAX_EVENT_CALLS = 4096


def at_stated_ranges(
    model: Model, samples: Samples, seen: Callable[[Call], Interval]
) -> Iterator[tuple[Call, Tensor]]:
    """Every call's values, with an input or a state scaled up to the range that the user gave it.
    Otherwise the layers after it would clip what its own range holds."""
    for position, call in enumerate(model.inputs):
        if not isinstance(call.group, Saturation):
            continue
        reach = WIDE_HEADROOM * max(map(abs, seen(call)))
        for end in (end for end in (call.group.low, call.group.high) if abs(end) > reach):
            for inputs in samples:
                x = inputs[position]
                if peak := float(x.flatten()[x.abs().argmax()]):
                    scaled = x * (end / peak)
                    yield from model.trace([*inputs[:position], scaled, *inputs[position + 1 :]])


def in_events(
    model: Model, states: Mapping[Call, Call], samples: Samples, seen: Callable[[Call], Interval]
) -> Iterator[tuple[Call, Tensor]]:
    """If an output pools, averages or smooths probabilities that never fired: the values from those
    probabilities to that output, once they do. `states` has the next value of each state."""
    for output in model.results:
        calls = mix_of_probabilities(output, states)
        if not (sources := [call for call in calls if call.op in PROBABILITIES]):
            continue
        values = {call: x for call, x in model.trace(samples[0]) if call in calls}
        fired = {x: torch.ones_like(values[x]) for x in sources if _is_silent_sigmoid(x, seen)}
        if all(x.op is aten.softmax.int and can_decide(x, seen) for x in sources):
            fired = {x: _won_by_least_likely(values[x], x.args[1]) for x in sources}
        if not fired:
            continue
        values |= fired
        for _ in range(MAX_EVENT_CALLS):
            for call in (x for x in calls if x.inputs and x not in sources):
                values[call] = call.compute(values.__getitem__)
            following = {x: values[states[x]] for x in calls if x in states}
            if all(torch.allclose(values[x], following[x]) for x in following):
                break
            values |= following
        yield from ((x, values[x]) for x in calls if x in fired or x not in sources)


def _is_silent_sigmoid(call: Call, seen: Callable[[Call], Interval]) -> bool:
    """It never passed one half."""
    return call.op is not aten.softmax.int and seen(call)[1] <= 0.5


def _won_by_least_likely(probabilities: Tensor, axis: int) -> Tensor:
    winners = probabilities.argmin(axis, keepdim=True)
    return torch.zeros_like(probabilities).scatter(axis, winners, 1.0)
