"""What the graph says about how an output should be judged."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ethosc.graph.model import Call, aten
from ethosc.graph.traits import Trait
from ethosc.metrics import Meter

MAX_PARTS = 16


def output_parts(output: Any) -> dict[str, np.ndarray]:
    """A mask for each part of a concatenation, since one range must serve them all.

    The steps of a recurrent layer are not parts."""
    moves = []
    while isinstance(output, Call) and _is_view_or_copy(output):
        moves.append(output)
        output = output.args[0]
    if not isinstance(output, Call) or output.op is not aten.cat.default or not output.is_float:
        return {}
    parts, dim = output.args
    if len(parts) > MAX_PARTS or any(_moved_from(part).group for part in output.inputs):
        return {}
    labels = torch.cat([torch.full(part.shape, index) for index, part in enumerate(parts)], dim)
    for move in reversed(moves):
        labels = move.compute(lambda _, labels=labels: labels)  # type: ignore[misc]
    masks = {
        f"part {index + 1}, from {_moved_from(part).origin}": labels.numpy() == index
        for index, part in enumerate(parts)
        if isinstance(part, Call)
    }
    return {name: mask for name, mask in masks.items() if mask.any()}


def _is_view_or_copy(call: Call) -> bool:
    """A copy is where a quantized program rounds again."""
    return call.has(Trait.MOVES) or call.op is aten.clone.default


def _moved_from(call: Call) -> Call:
    while _is_view_or_copy(call):
        call = call.args[0]
    return call


def is_probability(output: Any) -> bool:
    """Such an output is meant to be near zero most of the time, so only its whole size counts."""
    op = _moved_from(output).op if isinstance(output, Call) else None
    return op in (aten.sigmoid.default, aten.softmax.int)


def logits_of(output: Any) -> Call | None:
    """A probability's error hangs on the rare sample that is near a decision, so a few samples
    cannot tell which of two candidates is better. Its logits can."""
    return _moved_from(output).inputs[0] if is_probability(output) else None


def meter_for(name: str, output: Any, limits: tuple[float, float] | None) -> Meter:
    return Meter(name, output_parts(output), limits, in_detail=not is_probability(output))
