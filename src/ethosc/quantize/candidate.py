"""A quantized model, and what the searches need to know about one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from ethosc.graph.model import Call, Model
from ethosc.graph.qparams import QParams
from ethosc.graph.storage import Storage
from ethosc.graph.structure import Structure


@dataclass(frozen=True, eq=False)
class Candidate:
    model: Model
    quants: Mapping[Call, QParams]

    @cached_property
    def storage(self) -> Storage:
        return Storage(Structure(self.model), self.quants)

    def carried(self, model: Model, new: Mapping[Call, Call]) -> Candidate:
        """The same ranges on a rewritten model."""
        return Candidate(model, {new[call]: quant for call, quant in self.quants.items()})


@dataclass(frozen=True)
class Cost:
    """Vela's estimates for one call."""

    cycles: int = 0
    constant_cycles: int = 0
    least_cycles: int = 0
    """What its arithmetic alone would take."""


class Evaluator(Protocol):
    """Measures candidates in the very integers that the NPU computes."""

    def errors(self, candidate: Candidate) -> np.ndarray:
        """In dB, for every output and every part of one."""

    def unseen_errors(self, candidate: Candidate) -> np.ndarray:
        """The same, on the samples that are held out of fitting weights."""

    def costs(self, candidate: Candidate) -> dict[Call, Cost]: ...
