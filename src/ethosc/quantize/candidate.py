"""A quantized model, and what the searches need to know about one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from ethosc.metrics import LOST_DB, OutputError, is_poor, quality, total_noise
from ethosc.quantize.statistics import Statistics


@dataclass(frozen=True)
class Trade:
    """What coarser weights cost, and the steps to each side of zero that each layer kept."""

    allowed_db: float
    loss_db: float
    levels: Mapping[Call, int]


@dataclass(frozen=True, eq=False)
class Candidate:
    model: Model
    weights: Mapping[Call, Weights]
    statistics: Statistics | None = None
    """None if the model states its own ranges."""
    dtypes: Mapping[Call, DType] = field(default_factory=dict)
    """Where they are not left to the plan."""
    clip: bool = False
    """Whether a range may leave out rare values, for a finer step."""
    trade: Trade | None = None

    @cached_property
    def quants(self) -> Mapping[Call, QParams]:
        if self.statistics is None:
            return {call: call.quant for call in self.model.calls if call.quant}
        return self.statistics.quants(self.dtypes, clip=self.clip)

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
    """Vela's estimates for one call."""

    cycles: int = 0
    constant_cycles: int = 0
    least_cycles: int = 0
    """What its arithmetic alone would take."""


class Estimate(NamedTuple):
    """Vela's estimates for a whole model."""

    cycles: float
    sram: float
    on_cpu: int
    """How many places in the model are left to the CPU."""


def needs_mending(errors: Sequence[OutputError]) -> bool:
    """Of a model's many outputs and columns, one or another varies little. So beside how it
    varies, a signal is worth more than the free share of cycles only once it is lost."""
    plain = [replace(error, variation_db=None, columns=()) for error in errors]
    return is_poor(plain) or bool(quality(errors).min() < LOST_DB)


def noise_of(real: np.ndarray, steady: np.ndarray) -> float:
    """One number to compare candidates by. Where the steady figures are alike, the real decide."""
    return total_noise(steady) + 0.1 * total_noise(real)


class Evaluator(Protocol):
    """Lowers candidates, and measures them in the very integers that the NPU computes."""

    def errors(
        self, candidate: Candidate, chosen: tuple[int, ...] | None = None
    ) -> list[OutputError]:
        """On the probe samples, or on those at the `chosen` positions."""

    def with_logits(self, candidate: Candidate) -> list[OutputError]:
        """`errors`, and each again as `steady` has it. A probability may look good only because no
        probe is near a decision."""

    def steady(self, candidate: Candidate, chosen: tuple[int, ...] | None = None) -> np.ndarray:
        """The figures of `errors`, with each probability's replaced by that of its logits."""

    def unrounded(self, candidate: Candidate, chosen: tuple[int, ...] | None = None) -> np.ndarray:
        """What `steady` would be if only the weights were rounded, and no activation."""

    def region_inputs(self, candidate: Candidate) -> Mapping[Region, list[list[np.ndarray]]]:
        """What each lowered region reads, for each probe sample."""

    def costs(self, candidate: Candidate) -> dict[Call, Cost]: ...

    def estimated(self, candidate: Candidate) -> Estimate:
        """From one run of Vela."""

    def tuned(self, candidate: Candidate) -> Estimate:
        """As it would ship, which takes many."""
