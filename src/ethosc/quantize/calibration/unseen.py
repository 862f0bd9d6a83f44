"""Values that calibration did not see, and that the ranges must hold all the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from ethosc.graph.model import Call, Model, aten
from ethosc.graph.saturation import Saturation
from ethosc.quantize.calibration.bounds import Interval, can_decide
from ethosc.quantize.calibration.histogram import WIDE_HEADROOM
from ethosc.quantize.calibration.samples import Samples
from ethosc.quantize.outputs import PROBABILITIES, when_certain


def at_stated_ranges(
    model: Model, samples: Samples, seen: Callable[[Call], Interval]
) -> Iterator[tuple[Call, Tensor]]:
    """Every call's values, with an input or a state scaled up to the range that the user gave it.
    Otherwise the layers after it would clip what its own range holds."""
    for position, call in enumerate(model.inputs):
        if not isinstance(call.group, Saturation):
            continue
        reach = WIDE_HEADROOM * max(map(abs, seen(call)))
        for inputs in samples:
            x = inputs[position]
            peak = float(x.flatten()[x.abs().argmax()])
            end = call.group.high if peak > 0 else call.group.low
            if end * peak > 0 and abs(end) > reach:
                scaled = [*inputs[:position], x * (end / peak), *inputs[position + 1 :]]
                # Some of the values may be positions, which cannot be scaled.
                with contextlib.suppress(IndexError, RuntimeError):
                    yield from model.trace(scaled)


def in_events(
    model: Model, states: Mapping[Call, Call], seen: Callable[[Call], Interval]
) -> Iterator[tuple[Call, Tensor]]:
    """The values that lead to each output which averages probabilities, once those fire.
    `states` has the next value of each state."""
    for output in model.results:
        values = when_certain(output, states)
        softmaxes = [x for x in values if x.op is aten.softmax.int]
        if len(softmaxes) < sum(x.op in PROBABILITIES for x in values):
            yield from ((call, x) for call, x in values.items() if call not in softmaxes)
        elif all(can_decide(x, seen) for x in softmaxes):
            yield from values.items()
