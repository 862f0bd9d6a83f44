"""Records outputs and state during calibration, and warns of rounding error at conversion.

The partitioner sees only the quantized program, which does not show what rounding has cost. A
probe sits just before a tensor's observer. torchao treats it as another observer, and calls its
`convert` method.
"""

from __future__ import annotations

import contextlib
import random
import statistics
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from ethosc.errors import CompileWarning
from ethosc.graph.model import Call, aten
from ethosc.metrics import POOR_DB, Meter, decibels, is_poor
from ethosc.pipeline.diagnostics import blind_spots, signal_warnings
from ethosc.quantize.outputs import slices_of

_KEY = "ethosc_warnings"
_MAX_SAMPLES, _MAX_ELEMENTS, _MAX_STEPS = 64, 1 << 22, 4096


class Levels(NamedTuple):
    scale: float
    zero_point: int
    low: int
    high: int

    def rounded(self, x: np.ndarray) -> np.ndarray:
        levels = np.clip(np.rint(x / self.scale) + self.zero_point, self.low, self.high)
        return (levels - self.zero_point) * self.scale


class Probe(ObserverBase):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(torch.float32)

    def insert(self, model: fx.GraphModule, watched: fx.Node) -> fx.Node:
        """Returns the node that the tensor's readers now read."""
        name = f"_ethosc_probe_{watched.name}"
        model.add_module(name, self)
        with model.graph.inserting_after(watched):
            node = model.graph.call_module(name, (watched,))
        node.meta["val"] = watched.meta["val"]
        for user in list(watched.users):
            is_write = user.target is aten.copy_.default and user.args[0] is watched
            if user is not node and not is_write:
                user.replace_input_with(watched, node)
        return node

    def findings(self, levels: Levels) -> Iterator[str]:
        raise NotImplementedError

    def calculate_qparams(self) -> None:
        """A probe chooses no range."""

    def convert(self, model: fx.GraphModule, node: fx.Node) -> None:
        """Stores the warnings in node metadata, which survives export, and removes the probe."""
        (watched,) = node.all_input_nodes
        reader = next(iter(node.users))
        observer = model.get_submodule(str(reader.target)) if reader.op == "call_module" else None
        found = []
        if isinstance(observer, ObserverBase | FakeQuantizeBase):
            scale, zero_point = observer.calculate_qparams()
            levels = Levels(float(scale), int(zero_point), observer.quant_min, observer.quant_max)
            found = list(self.findings(levels))
        node.replace_all_uses_with(watched)
        model.graph.erase_node(node)
        for message in found:
            warnings.warn(message, CompileWarning, stacklevel=1)
        if found:
            # Any node may be folded away later, so every node gets a copy.
            for holder in (x for x in model.graph.nodes if x.op == "call_function"):
                custom = holder.meta.get("custom", {})
                holder.meta["custom"] = {**custom, _KEY: [*custom.get(_KEY, ()), *found]}


class OutputProbe(Probe):
    """Keeps a seeded random sample of an output's values, to measure their quantization error."""

    def __init__(self, name: str, output: Call, *, recent: bool) -> None:
        """With `recent`, new values push out old ones, since training changes them."""
        super().__init__()
        slices = slices_of(output)
        self.name, self.recent, self.probabilities = name, recent, slices.probabilities
        # The batch size may change, so a mask keeps only the axes along which it varies.
        self.parts = {part: _collapsed(mask) for part, mask in slices.parts.items()}
        self.by_rows = output.ndim > 1 and all(len(mask) == 1 for mask in self.parts.values())
        self.samples: list[np.ndarray] = []
        self.seen, self.random = 0, random.Random(0)

    def forward(self, x: Tensor) -> Tensor:
        values = x.detach().float().cpu().numpy()
        for sample in values[:, None] if self.by_rows else [values]:
            room = min(_MAX_SAMPLES, 1 + _MAX_ELEMENTS // max(sample.size, 1))
            self.seen += 1
            if len(self.samples) < room:
                self.samples.append(sample.copy())
            elif (slot := self.random.randrange(room if self.recent else self.seen)) < room:
                self.samples[slot] = sample.copy()
        return x

    def findings(self, levels: Levels) -> Iterator[str]:
        alike = [x for x in self.samples if x.shape == self.samples[0].shape]
        if not alike:
            return
        meter = Meter(
            self.name, _fitted(self.parts, alike[0].shape), probabilities=self.probabilities
        )
        for sample in alike:
            meter.add(sample, levels.rounded(sample))
        yield from blind_spots(errors := [meter.result()])
        if is_poor(errors):
            advice = "; try an int16 config there" * (levels.high - levels.low < 256)
            for message in signal_warnings(errors, len(alike), ()):
                yield f"{message} That is from rounding the output alone{advice}."


class StateProbe(Probe):
    """Measures how much a state buffer changes per step. Conversion restores its initial value."""

    def __init__(self, name: str, initial: Tensor) -> None:
        super().__init__()
        self.name = name
        self.initial = self.last = initial.detach().clone()
        self.changes: deque[float] = deque(maxlen=_MAX_STEPS)

    def forward(self, x: Tensor) -> Tensor:
        change = (x.detach().double() - self.last.to(x.device).double()).nan_to_num(0, 0, 0)
        if change.any():
            self.changes.append(float(change[change != 0].square().mean()))
        self.last = x.detach().clone()
        return self.last

    def findings(self, levels: Levels) -> Iterator[str]:
        if not self.changes:
            return
        change = statistics.median(self.changes)
        if decibels(change, levels.scale**2 / 12) < POOR_DB:
            advice = " Try an int16 config for the layers that update it."
            yield (
                f"The state {self.name} changes by about {change**0.5 / levels.scale:.2g} "
                f"quantization steps per call, so rounding will make it stall or drift."
                + advice
                * (levels.high - levels.low < 256)
            )

    def convert(self, model: fx.GraphModule, node: fx.Node) -> None:
        model.get_buffer(self.name).copy_(self.initial)
        super().convert(model, node)


def warnings_in(graph: fx.Graph) -> list[str]:
    """What the probes found when the program's model was converted."""
    found = (node.meta.get("custom", {}).get(_KEY, ()) for node in graph.nodes)
    return list(dict.fromkeys(message for each in found for message in each))


def _collapsed(mask: np.ndarray) -> np.ndarray:
    for axis in range(mask.ndim):
        if (mask == (first := mask.take([0], axis))).all():
            mask = first
    return mask


def _fitted(parts: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Broadcasts the masks to `shape`. Returns none if the concatenated axis has changed size."""
    with contextlib.suppress(ValueError):
        return {name: np.broadcast_to(mask, shape) for name, mask in parts.items()}
    return {}
