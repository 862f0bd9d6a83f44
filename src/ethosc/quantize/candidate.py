"""A quantized model, and what the search needs to know about one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ethosc.graph.layers import Layer
from ethosc.graph.model import Call, Model
from ethosc.graph.qparams import QParams
from ethosc.graph.storage import Storage
from ethosc.graph.structure import Structure
from ethosc.graph.weights import Weights
from ethosc.ir import DType
from ethosc.lower.partition import Region
from ethosc.quantize.calibration.statistics import Headroom, Statistics
from ethosc.quantize.objective import Score


@dataclass(frozen=True, eq=False)
class Candidate:
    model: Model
    weights: Mapping[Call, Weights]
    statistics: Statistics | None = None
    """None if the model states its own ranges."""
    dtypes: Mapping[Call, DType] = field(default_factory=dict)
    """The types of the ranges that are not left to the plan."""
    clip: bool = False
    """Whether a range may leave out rare values, for a finer step."""
    headroom: Headroom = field(default_factory=dict)
    levels: Mapping[Call, int] = field(default_factory=dict)
    """For the layers with coarser weights, how many steps they have to each side of zero."""

    @cached_property
    def quants(self) -> Mapping[Call, QParams]:
        if self.statistics is None:
            return {call: call.quant for call in self.model.calls if call.quant}
        return self.statistics.quants(self.dtypes, self.headroom, clip=self.clip)

    @cached_property
    def storage(self) -> Storage:
        structure = self.statistics.structure if self.statistics else Structure(self.model)
        return Storage(structure, self.quants, self.weights, self.statistics is not None)

    @cached_property
    def split(self) -> list[Call]:
        """The layers whose weights are in two parts."""
        return [call for call, weights in self.weights.items() if weights.remainder]

    def in_float(self) -> Model:
        """The float model, with these weights in place of its own."""

        def rule(old: Call, call: Call) -> Call | None:
            if (weights := self.weights.get(old)) is None or weights.remainder:
                return None
            real, bias = (torch.as_tensor(x, dtype=old.dtype) for x in (weights.real, weights.bias))
            return Layer(call).with_constants(real, bias).call

        return self.model.rewrite(rule)

    @cached_property
    def key(self) -> Hashable:
        """Equal for candidates that compile to the same thing."""
        return frozenset(self.quants.items()), frozenset(self.weights.items()), self.model


@dataclass(frozen=True)
class Cost:
    """The estimated cycles of one call."""

    cycles: int = 0
    constant_cycles: int = 0
    least_cycles: int = 0
    """What its arithmetic alone would take."""


class Estimate(NamedTuple):
    """The estimated costs of a whole model."""

    cycles: float
    sram: float
    on_cpu: int
    """How many places in the model are left to the CPU."""


class Evaluator(Protocol):
    """Lowers candidates, and measures them in the very integers that the NPU computes."""

    def score(self, candidate: Candidate) -> Score:
        """On the probe samples."""

    def verdict(self, candidate: Candidate) -> Score:
        """On the held-out samples, or on the probes if there are none."""

    def unrounded(self, candidate: Candidate, chosen: Sequence[int]) -> Score:
        """With only the weights rounded, on the probes at the `chosen` positions."""

    def region_inputs(self, candidate: Candidate) -> Mapping[Region, list[list[np.ndarray]]]:
        """What each lowered region reads, for each probe sample."""

    def costs(self, candidate: Candidate) -> dict[Call, Cost]: ...

    def estimated(self, candidate: Candidate) -> Estimate:
        """From one run of Vela."""

    def tuned(self, candidate: Candidate) -> Estimate:
        """As the candidate would ship, which takes many runs of Vela."""
