"""Runs samples through the float model, one at a time, and turns what it saw into ranges."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ethosc.graph.model import Call, Model, aten
from ethosc.graph.qparams import QParams
from ethosc.graph.saturation import Saturation
from ethosc.graph.signature import State
from ethosc.graph.structure import Structure
from ethosc.graph.traits import Trait
from ethosc.ir import INT8, INT16, DType
from ethosc.quantize.calibration.bounds import Interval, function_of, holding, required_ranges
from ethosc.quantize.calibration.histogram import Curve, Histogram
from ethosc.quantize.calibration.samples import MIN_SAMPLES, Samples
from ethosc.quantize.calibration.unseen import at_stated_ranges, in_events
from ethosc.quantize.outputs import PROBABILITIES, states_of
from ethosc.quantize.plan import plan, range_owners

# A reciprocal that varies by less than this factor is precise enough in int8.
NARROW_SPREAD = 8
# A reciprocal that only scales zeros, and is this many times any other, is left out of the range.
POLE = 8

Headroom = Mapping[DType, float]
"""For the ranges of each type, the `headroom` of `Histogram.choose`."""


class Statistics:
    """What a model's tensors held. Once made, it does not change."""

    def __init__(self, model: Model, samples: Samples, state: Sequence[State] = ()) -> None:
        self._states, self._first = states_of(model, state), samples[:MIN_SAMPLES]
        self.structure = structure = Structure(model)
        self.owners = range_owners(structure)
        self.specs = {
            call: spec for call, spec in plan(structure).items() if _is_read_on_npu(call, model)
        }
        shared: dict[Hashable, Histogram] = {}
        self.histograms = {
            call: shared.setdefault(call.group or call, Histogram(spec.margin))
            for call, spec in self.specs.items()
        }
        self.count = 0
        self._functions: dict[Call, list[Call]] = {}
        for call, source in structure.source.items():
            self._functions.setdefault(source, []).append(call)
        self._products = {
            call: user
            for call in self.specs
            if call.has(Trait.INVERTS)
            and (user := model.only_user(call))
            and user.op is aten.mul.Tensor
        }
        """For each reciprocal that is only a step of a division, that division's product."""
        self._observe(samples)

    def extended(self, samples: Iterable[Sequence[Tensor]]) -> Statistics:
        """With more samples."""
        result = copy.copy(self)
        copies = {x: copy.deepcopy(x) for x in self.histograms.values()}
        result.histograms = {call: copies[x] for call, x in self.histograms.items()}
        result._observe(samples)
        return result

    def _observe(self, samples: Iterable[Sequence[Tensor]]) -> None:
        self._chosen: dict[tuple[Histogram, DType, bool, float], QParams] = {}
        for inputs in samples:
            self.count += 1
            inverses: dict[Call, Tensor] = {}
            # The steps of a recurrent layer share their ranges, and are observed all at once.
            steps: dict[Histogram, list[Tensor]] = {}
            for call, value in self.structure.model.trace(inputs):
                if call in self._products:
                    inverses[call] = value
                elif call in self.histograms and call.group:
                    steps.setdefault(self.histograms[call], []).append(value.flatten())
                elif call in self.histograms:
                    self.histograms[call].observe(value)
                for x in [x for x in inverses if self._products[x] is call]:
                    self.histograms[x].observe(_without_poles(inverses.pop(x), value))
            for histogram, values in steps.items():
                histogram.observe(torch.cat(values))
        self._required: dict[Histogram, list[float]] = {}
        for call, ends in self._unseen():
            if call in self.histograms:
                self._required.setdefault(self.histograms[call], []).extend(ends)

    def _unseen(self) -> Iterator[tuple[Call, Iterable[float]]]:
        """Values that a call's range must hold, though no sample reached them."""
        model, samples = self.structure.model, self._first
        events = list(in_events(model, self._states, self.seen))
        fired = [call for call, _ in events if call.op in PROBABILITIES]
        yield from required_ranges(self.structure, self.owners, self.seen, None, fired).items()
        for call, value in itertools.chain(events, at_stated_ranges(model, samples, self.seen)):
            if call in self.specs and call not in self._products:
                (histogram := Histogram(self.specs[call].margin)).observe(value)
                yield call, (histogram.low, histogram.high) if histogram.batches else ()

    def seen(self, call: Call) -> Interval:
        """The least and the greatest value in the range that the call is stored in."""
        seen = self.histograms.get(self.owners.get(call, call))
        return (seen.low, seen.high) if seen and seen.low <= seen.high else (0.0, 0.0)

    def needed_type(self, call: Call) -> DType:
        need, seen = self.specs[call], self.histograms[call]
        benign = need.divides and 0 < seen.high <= NARROW_SPREAD * seen.low
        # A mask takes up most of the range, and int8 would leave the values too little of it.
        return (
            INT16 if (need.wide and not benign) or (seen.masked and seen.low < seen.high) else INT8
        )

    def quants(
        self, dtypes: Mapping[Call, DType], headroom: Headroom, *, clip: bool
    ) -> dict[Call, QParams]:
        """`dtypes` overrides the types that the plan calls for."""
        return {call: self._quant(call, dtypes.get(call), headroom, clip) for call in self.specs}

    def _quant(self, call: Call, dtype: DType | None, headroom: Headroom, clip: bool) -> QParams:
        if call.quant:
            return call.quant
        seen, dtype = self.histograms[call], dtype or self.needed_type(call)
        if isinstance(call.group, Saturation):
            return call.group.quant(dtype)
        clip, share = clip and not self.specs[call].whole_range, headroom.get(dtype, 0.0)
        if (key := (seen, dtype, clip, share)) not in self._chosen:
            chosen = seen.choose(dtype, clip=clip, headroom=share, curve=self._curve(call))
            self._chosen[key] = holding(chosen, self._required.get(seen, ()))
        return self._chosen[key]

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
        ends = (call for call in calls if not structure.is_inside_table(call))
        return function_of(source, ends)


def _without_poles(inverse: Tensor, product: Tensor) -> Tensor:
    """A row of zeros over its own size is 0 / eps. That is zero however far 1 / eps is clipped,
    and a range that held it would leave nothing for the other rows."""
    if not product.numel():
        return inverse
    size, numerator = inverse.abs(), (product / inverse).nan_to_num(0, 0, 0).abs()
    is_felt = (numerator > numerator.max() / INT16.max).float().sum_to_size(size.shape) > 0
    return inverse[size <= POLE * size.where(is_felt, 0).max()]


def _is_read_on_npu(call: Call, model: Model) -> bool:
    """Inside a module that stays in float, nothing is rounded."""
    touching = [*([call] if call.inputs else []), *model.users[call]]
    return not touching or not all(x.scope and x.scope.stays_float for x in touching)
