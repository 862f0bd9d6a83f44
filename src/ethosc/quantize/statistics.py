"""Runs samples through the float model, one at a time, and turns what it saw into ranges."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ethosc.graph.model import Call
from ethosc.graph.qparams import QParams
from ethosc.graph.structure import Structure
from ethosc.ir import INT8, INT16, DType
from ethosc.quantize.plan import plan
from ethosc.quantize.ranges import Curve, Range

# A reciprocal that varies by less than this factor is precise enough in int8.
NARROW_SPREAD = 8


class Statistics:
    def __init__(self, structure: Structure) -> None:
        self.structure, self.needs = structure, plan(structure)
        shared: dict[Hashable, Range] = {}
        self.ranges = {
            call: shared.setdefault(call.group or call, Range(need.margin))
            for call, need in self.needs.items()
        }
        self.count = 0
        self._best: dict[Range, QParams] = {}
        self._functions: dict[Call, list[Call]] = {}
        for call, source in structure.source.items():
            self._functions.setdefault(source, []).append(call)

    def observe(self, samples: Iterable[Sequence[Tensor]]) -> None:
        for inputs in samples:
            self.count += 1
            self._best.clear()
            for call, value in self.structure.model.trace(inputs):
                if call in self.ranges:
                    self.ranges[call].observe(value)

    def needed_type(self, call: Call) -> DType:
        need, seen = self.needs[call], self.ranges[call]
        benign = need.divides and 0 < seen.high <= NARROW_SPREAD * seen.low
        # A mask takes up most of the range, and int8 would leave the values too little of it.
        return (
            INT16 if (need.wide and not benign) or (seen.masked and seen.low < seen.high) else INT8
        )

    def quants(self, dtypes: Mapping[Call, DType], *, clip: bool) -> dict[Call, QParams]:
        """`dtypes` overrides the types that the plan calls for."""
        return {call: self._quant(call, dtypes.get(call), clip) for call in self.needs}

    def _quant(self, call: Call, dtype: DType | None, clip: bool) -> QParams:
        seen, dtype = self.ranges[call], dtype or self.needed_type(call)
        if call.quant:
            return call.quant
        if dtype is INT16 or not clip or self.needs[call].whole_range:
            return seen.whole(dtype)
        if seen not in self._best:
            self._best[seen] = seen.best(self._curve(call))
        return self._best[seen]

    def _curve(self, source: Call) -> Curve | None:
        """If only tables read a tensor, its error matters only as far as it comes through them."""
        structure = self.structure
        users = structure.model.users[source]
        if source in structure.model.results or any(
            structure.source.get(x) is not source for x in users
        ):
            return None
        calls = self._functions.get(source, [])
        if not calls or not all(call.is_float for call in calls):
            return None

        def curve(points: np.ndarray) -> np.ndarray:
            values = {source: torch.from_numpy(points).to(source.dtype)}
            for call in calls:
                values[call] = call.compute(values.__getitem__).flatten()
            ends = [values[call] for call in calls if not structure.is_inside_table(call)]
            return torch.stack(ends).double().numpy()

        return curve
