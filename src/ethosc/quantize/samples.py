"""Which samples are fitted on, which judge, and which are wild, whatever order they come in."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ethosc.data.spool import Spool
from ethosc.graph.layers import Layer
from ethosc.graph.model import Model

Inputs = Sequence[Tensor]
Samples = Sequence[Inputs]

# So many samples are held in memory to fit on. The rest only set ranges.
MAX_FIT = 32
# With fewer samples than this, the fit needs them all.
MIN_TO_HOLD_OUT = 16
# Samples are wild if they are this rare, and reach this many times further than any other.
WILD_SHARE, WILD_FACTOR = 0.05, 10
# How many samples a measurement takes: at least, and at most where they are cheap.
PROBES, HELD_OUT, STREAM = (8, 32), (8, 64), (32, 400)
# The work that one measurement may take, in weights read. It comes to about half a second.
WORK = 4e8
WORK_PER_CALL, WORK_PER_ELEMENT = 1e5, 30


@dataclass(frozen=True)
class CalibrationSet:
    fit: Samples
    probes: Samples
    """Choices are measured on these: some of `fit`, or with state the first samples in order."""
    held_out: Samples
    """They set ranges like any other, but nothing is fitted to them or chosen by them."""
    rest: Callable[[], Iterator[Inputs]]
    """Every sample that is neither wild nor in `fit`."""
    count: int
    wild: tuple[int, ...] = ()
    """The positions of those that were left out."""

    def mapped(self, convert: Callable[[Inputs], Inputs]) -> CalibrationSet:
        fit, probes, held_out = (
            list(map(convert, x)) for x in (self.fit, self.probes, self.held_out)
        )
        return CalibrationSet(
            fit, probes, held_out, lambda: map(convert, self.rest()), self.count, self.wild
        )


def draw(
    samples: Iterable[Inputs], spool: Spool, model: Model, masks: Collection[int], *, stream: bool
) -> CalibrationSet:
    """`masks` are the positions of the inputs that may hold masks. In a `stream`, each sample
    depends on those before it, so none can be held out or left out."""
    keys, extents, seen = [], [], Counter[bytes]()
    for inputs in samples:
        spool.append(inputs)
        digest = _digest(x.flatten().contiguous().view(torch.uint8).numpy() for x in inputs)
        seen[digest] += 1
        # A sample's place in the draw depends on its content, and equal ones fall apart.
        keys.append(_digest([digest, str(seen[digest]).encode()]))
        real = (x.float() for i, x in enumerate(inputs) if x.is_floating_point() and i not in masks)
        extents.append([(float(x.min()), float(x.median()), float(x.max())) for x in real])
    wild = () if stream else _wild(extents)
    order = sorted(set(range(len(keys))).difference(wild), key=keys.__getitem__)
    if stream:
        # The first step has no past, and may reach far beyond the others.
        order.sort(key=bool)
    enough = len(order) >= MIN_TO_HOLD_OUT and not stream
    held = min(len(order) // 3, _affordable(model, *HELD_OUT)) if enough else 0
    fit = [spool[index] for index in order[held : held + MAX_FIT]]
    if stream:
        probes = [spool[index] for index in range(min(len(keys), _affordable(model, *STREAM)))]
    else:
        probes = fit[: _affordable(model, *PROBES)]
    others = order[:held] + order[held + MAX_FIT :]
    held_out = [spool[index] for index in order[:held]]
    return CalibrationSet(
        fit, probes, held_out, lambda: map(spool.__getitem__, others), len(keys), wild
    )


def _digest(parts: Iterable[np.ndarray | bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(bytes(part) if isinstance(part, bytes) else part.data)
    return digest.digest()


def _wild(extents: list[list[tuple[float, float, float]]]) -> tuple[int, ...]:
    """`extents` holds the least, the median and the greatest value of each sample's each input."""
    if len(extents) < PROBES[0] or not extents[0]:
        return ()
    wild: set[int] = set()
    for low, median, high in np.array(extents).transpose(1, 2, 0):
        reach = np.maximum(high - np.median(median), np.median(median) - low)
        ranked = np.sort(reach)[::-1]
        for count in range(1, max(int(WILD_SHARE * len(reach)), 1) + 1):
            if ranked[count - 1] > WILD_FACTOR * ranked[count] > 0:
                wild.update(np.flatnonzero(reach > ranked[count]).tolist())
    return tuple(sorted(wild)) if len(wild) < len(extents) / 2 else ()


def _affordable(model: Model, least: int, most: int) -> int:
    work = sum(WORK_PER_CALL + WORK_PER_ELEMENT * call.numel() for call in model.calls)
    work += sum(layer.weight.numel() for layer in filter(None, map(Layer.of, model.calls)))
    return min(max(int(WORK / work), least), most)
