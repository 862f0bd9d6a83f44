"""Measures quantized models against the reference, in the integers that the NPU computes."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ethosc.backend.vela import Compiled
from ethosc.errors import VelaError
from ethosc.graph.model import Call
from ethosc.graph.signature import Signature
from ethosc.lower.partition import Region, partition
from ethosc.lower.program import Partition
from ethosc.pipeline.regions import Plan, compile_regions, prepared
from ethosc.quantize.candidate import Candidate, Cost, Footprint
from ethosc.quantize.outputs import meter_for
from ethosc.quantize.samples import Samples
from ethosc.report.data import OutputError
from ethosc.transform.legalize import NoForm
from ethosc.tune import Tuner

T = TypeVar("T")


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


@dataclass(frozen=True)
class Examples:
    """Samples, with the original's results for each."""

    inputs: Samples
    references: Sequence[Sequence[Any]]


def run(program: Partition[Any], examples: Examples) -> list[list[Any]]:
    """On the IR evaluator. Any state goes from each call to the next, as in firmware."""
    outputs: list[list[Any]] = []
    for inputs in examples.inputs:
        inputs = program.signature.fed_back(inputs, outputs[-1] if outputs else None)
        outputs.append(program.run(inputs, lambda region, levels: region.evaluate(levels)))
    return outputs


def measure(
    program: Partition[Any],
    examples: Examples,
    outputs: list[list[Any]],
    chosen: Sequence[int] = (),
) -> list[OutputError]:
    stored = {x.call: x.quant for step in program.regions for x in step.outputs if x.call.is_float}
    errors = []
    for index, spec in enumerate(program.signature.results):
        if isinstance(call := program.model.outputs[index], Call):
            meter = meter_for(spec.name, call, stored[call].limits if call in stored else None)
            for i in chosen or range(len(outputs)):
                meter.add(as_array(examples.references[i][index]), as_array(outputs[i][index]))
            errors.append(meter.result())
    return errors


class IntegerEvaluator:
    """The searches come back to candidates that they have met, so it remembers the latest."""

    def __init__(self, probes: Examples, signature: Signature, tuner: Tuner) -> None:
        self.probes, self.signature, self.tuner = probes, signature, tuner
        self._partition = _remembered(self._make_partition, 2)
        self._outputs = _remembered(lambda x: run(self._partition(x), probes), 3)
        self._errors = _remembered(self._measure, 64)
        self._costs = _remembered(self._profile, 4)
        self._estimated = _remembered(self._estimate, 64)
        self.plan: Callable[[Candidate], Plan] = _remembered(
            lambda x: compile_regions(x.storage, signature, tuner, self._partition(x)), 3
        )

    def errors(
        self, candidate: Candidate, chosen: tuple[int, ...] | None = None
    ) -> list[OutputError]:
        return self._measure(candidate, chosen) if chosen else self._errors(candidate)

    def shipped_errors(self, candidate: Candidate, examples: Examples) -> list[OutputError]:
        """Of the candidate's plan, in which Vela may have sent more to the CPU."""
        plan = self.plan(candidate)
        if examples is self.probes and plan.reasons == self._partition(candidate).reasons:
            return self.errors(candidate)
        return measure(plan, examples, run(plan, examples))

    def costs(self, candidate: Candidate) -> dict[Call, Cost]:
        return self._costs(candidate)

    def estimated(self, candidate: Candidate) -> Footprint:
        return self._estimated(candidate)

    def tuned(self, candidate: Candidate) -> Footprint:
        plan = self.plan(candidate)
        return _footprint(plan, [region.compiled for region in plan.regions])

    def _make_partition(self, candidate: Candidate) -> Partition[Region]:
        return partition(candidate.storage, self.signature, self.tuner.vela.target.limits, {})

    def _measure(self, candidate: Candidate, chosen: Sequence[int] = ()) -> list[OutputError]:
        return measure(self._partition(candidate), self.probes, self._outputs(candidate), chosen)

    def _estimate(self, candidate: Candidate) -> Footprint:
        parts = self._partition(candidate)
        with contextlib.suppress(NoForm, VelaError):
            trials = (self.tuner.ranked(prepared(region.graph)) for region in parts.regions)
            return _footprint(parts, [trial.compiled for trial in trials])
        return Footprint(math.inf, math.inf, len(parts.model.calls))

    def _profile(self, candidate: Candidate) -> dict[Call, Cost]:
        target = self.tuner.vela.target
        cycles, constants, macs = (Counter[Call]() for _ in range(3))
        for region in self._partition(candidate).regions:
            try:
                profile = self.tuner.untuned(prepared(region.graph), profile=True).compiled.profile
            except (NoForm, VelaError):
                continue
            for step in profile.steps:
                if step.node and (call := region.calls.get(id(step.node.origin))):
                    cycles[call] += step.cycles
                    constants[call] += step.constant_cycles
                    macs[call] += step.macs
        rate = target.macs * target.cores
        return {call: Cost(cycles[call], constants[call], macs[call] // rate) for call in cycles}


def _footprint(program: Partition[Any], compiled: Sequence[Compiled]) -> Footprint:
    cycles, sram = sum(x.cycles for x in compiled), max((x.sram for x in compiled), default=0)
    return Footprint(cycles, sram, len(program.fallbacks))


def _remembered(function: Callable[[Candidate], T], count: int) -> Callable[[Candidate], T]:
    """A cache of the last `count` results, which takes candidates with equal keys for one."""
    results: dict[Hashable, T] = {}

    def remembering(candidate: Candidate) -> T:
        key = candidate.key
        results[key] = results.pop(key) if key in results else function(candidate)
        if len(results) > count:
            del results[next(iter(results))]
        return results[key]

    return remembering
