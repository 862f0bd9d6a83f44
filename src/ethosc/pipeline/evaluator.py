"""Measures quantized models against the reference, in the integers that the NPU computes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ethosc import ir
from ethosc.backend.vela import Compiled
from ethosc.errors import VelaError
from ethosc.graph.model import Call, Model
from ethosc.graph.signature import Signature
from ethosc.lower.partition import Region, partition
from ethosc.metrics import OutputError, decibels, figures
from ethosc.pipeline.regions import Plan, compile_regions, prepared
from ethosc.program import Partition
from ethosc.quantize.candidate import Candidate, Cost, Estimate
from ethosc.quantize.outputs import logits_of, meter_for
from ethosc.quantize.plan import MASKED
from ethosc.quantize.samples import Samples
from ethosc.transform.legalize import NoForm
from ethosc.tune import Tuner

T = TypeVar("T")
_Logits = Mapping[Call, list[tuple[float, float]]]
"""Their signal and their noise, on each sample."""


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


@dataclass(frozen=True)
class Examples:
    """Samples, with the original's results for each."""

    inputs: Samples
    references: Sequence[Sequence[Any]]


def run(
    program: Partition[Any],
    examples: Examples,
    npu: Callable[[Any, list[np.ndarray]], list[np.ndarray]] = lambda x, given: x.evaluate(given),
) -> list[list[Any]]:
    """On the IR evaluator."""
    return _play(lambda inputs: program.run(inputs, npu), program.signature, examples)


def _play(
    call: Callable[[Sequence[Tensor]], list[Any]], signature: Signature, examples: Examples
) -> list[list[Any]]:
    """Any state goes from each call to the next, as in firmware.

    Where a sample brings a state that does not follow from the last, only the error carries over.
    """
    outputs: list[list[Any]] = []
    for step, given in enumerate(examples.inputs):
        inputs = signature.fed_back(given, outputs[-1] if step else None)
        for tie in signature.state if step else ():
            if tie.initial is None:
                jump = given[tie.input] - examples.references[step - 1][tie.output]
                inputs[tie.input] = inputs[tie.input] + jump
        outputs.append(call(inputs))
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


class _Run(NamedTuple):
    outputs: list[list[Any]]
    logits: _Logits
    feeds: list[list[np.ndarray]]
    """What the regions read, in the order in which they ran."""


class IntegerEvaluator:
    """The searches come back to candidates that they have met, so it remembers the latest."""

    def __init__(self, probes: Examples, signature: Signature, tuner: Tuner) -> None:
        self.probes, self.signature, self.tuner = probes, signature, tuner
        self._partition = _remembered(self._make_partition, 2)
        self._run = _remembered(self._run_probes, 3)
        self._run_unrounded = _remembered(self._run_in_float, 2)
        self._float_logits = functools.lru_cache(2)(self._trace_logits)
        self._steady = _remembered(self._steady_errors, 64)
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

    def with_logits(self, candidate: Candidate) -> list[OutputError]:
        return [*self.errors(candidate), *self._steady(candidate)]

    def steady(self, candidate: Candidate, chosen: tuple[int, ...] | None = None) -> np.ndarray:
        errors = self._steady_errors(candidate, chosen) if chosen else self._steady(candidate)
        return figures(errors)

    def unrounded(self, candidate: Candidate, chosen: tuple[int, ...] | None = None) -> np.ndarray:
        outputs, logits, _ = self._run_unrounded(candidate)
        nowhere = Partition[Any]((), candidate.model, self.signature, {})
        errors = measure(nowhere, self.probes, outputs, chosen or ())
        return figures(_by_logits(candidate.model, errors, logits, chosen or ()))

    def shipped_errors(self, candidate: Candidate, examples: Examples) -> list[OutputError]:
        """Of the candidate's plan, in which Vela may have sent more to the CPU."""
        plan = self.plan(candidate)
        if examples is self.probes and plan.reasons == self._partition(candidate).reasons:
            return self.errors(candidate)
        return measure(plan, examples, run(plan, examples))

    def region_inputs(self, candidate: Candidate) -> dict[Region, list[list[np.ndarray]]]:
        regions, feeds = self._partition(candidate).regions, self._run(candidate).feeds
        return {region: feeds[index :: len(regions)] for index, region in enumerate(regions)}

    def costs(self, candidate: Candidate) -> dict[Call, Cost]:
        return self._costs(candidate)

    def estimated(self, candidate: Candidate) -> Estimate:
        return self._estimated(candidate)

    def tuned(self, candidate: Candidate) -> Estimate:
        plan = self.plan(candidate)
        return _estimate_of(plan, [region.compiled for region in plan.regions])

    def _make_partition(self, candidate: Candidate) -> Partition[Region]:
        limits, smallest = self.tuner.vela.target.limits, self.tuner.goal.smallest
        return partition(candidate.storage, self.signature, limits, {}, smallest=smallest)

    def _trace_logits(self, model: Model) -> dict[Call, list[np.ndarray]]:
        calls = tuple(filter(None, map(logits_of, model.outputs)))
        samples = self.probes.inputs if calls else ()
        values = zip(*map(Model(model.inputs, calls).run, samples), strict=True)
        return {call: list(map(as_array, each)) for call, each in zip(calls, values, strict=True)}

    def _run_probes(self, candidate: Candidate) -> _Run:
        wanted = self._float_logits(candidate.model)
        logits: dict[Call, list[tuple[float, float]]] = {}
        feeds = []

        def npu(region: Region, given: list[np.ndarray]) -> list[np.ndarray]:
            feeds.append(given)
            tapped = {call: region.values[call] for call in wanted if call in region.values}
            nodes = (*region.graph.outputs, *(x.node for x in tapped.values()))
            results = ir.Graph(region.graph.inputs, nodes).evaluate(given)
            count = len(region.outputs)
            for (call, value), levels in zip(tapped.items(), results[count:], strict=True):
                sums = logits.setdefault(call, [])
                # A range is cut short only where the probability no longer changes.
                actual = value.quant.dequantize(levels)
                sums.append(_powers(wanted[call][len(sums)], actual, value.quant.limits))
            return results[:count]

        return _Run(run(self._partition(candidate), self.probes, npu), logits, feeds)

    def _run_in_float(self, candidate: Candidate) -> _Run:
        wanted, model = self._float_logits(candidate.model), candidate.in_float()
        count, twins = (
            len(model.outputs),
            dict(zip(candidate.model.calls, model.calls, strict=True)),
        )
        tapped = Model(model.inputs, (*model.outputs, *map(twins.__getitem__, wanted)))
        outputs, logits = _play(tapped.run, self.signature, self.probes), {}
        for index, (call, values) in enumerate(wanted.items(), count):
            pairs = zip(values, (as_array(each[index]) for each in outputs), strict=True)
            logits[call] = [_powers(real, actual, (MASKED, math.inf)) for real, actual in pairs]
        return _Run(outputs, logits, [])

    def _measure(self, candidate: Candidate, chosen: Sequence[int] = ()) -> list[OutputError]:
        outputs = self._run(candidate).outputs
        return measure(self._partition(candidate), self.probes, outputs, chosen)

    def _steady_errors(
        self, candidate: Candidate, chosen: tuple[int, ...] = ()
    ) -> list[OutputError]:
        errors, logits = self.errors(candidate, chosen), self._run(candidate).logits
        return _by_logits(candidate.model, errors, logits, chosen)

    def _estimate(self, candidate: Candidate) -> Estimate:
        parts = self._partition(candidate)
        with contextlib.suppress(NoForm, VelaError):
            trials = (self.tuner.ranked(prepared(region.graph)) for region in parts.regions)
            return _estimate_of(parts, [trial.compiled for trial in trials])
        return Estimate(math.inf, math.inf, len(parts.model.calls))

    def _profile(self, candidate: Candidate) -> dict[Call, Cost]:
        target = self.tuner.vela.target
        cycles, constants, macs = (Counter[Call]() for _ in range(3))
        for region in self._partition(candidate).regions:
            try:
                profile = self.tuner.untuned(prepared(region.graph), profile=True).compiled.profile
            except (NoForm, VelaError):
                continue
            for step in profile.steps:
                if step.node and (call := region.call_of(step.node)):
                    cycles[call] += step.cycles
                    constants[call] += step.constant_cycles
                    macs[call] += step.macs
        rate = target.macs * target.cores
        return {call: Cost(cycles[call], constants[call], macs[call] // rate) for call in cycles}


def _powers(
    real: np.ndarray, actual: np.ndarray, limits: tuple[float, float]
) -> tuple[float, float]:
    """The signal and the noise, within `limits`."""
    real, actual = (np.nan_to_num(x).clip(*limits) for x in (real, actual))
    return float(np.vdot(real, real)), float(np.vdot(actual - real, actual - real))


def _by_logits(
    model: Model, errors: Sequence[OutputError], logits: _Logits, chosen: Sequence[int]
) -> list[OutputError]:
    found = []
    for error, call in zip(errors, map(logits_of, model.results), strict=False):
        if call and call in logits:
            sums = np.array(logits[call])[list(chosen) or slice(None)]
            error = replace(error, sqnr_db=decibels(*sums.sum(0)))
        found.append(error)
    return found


def _estimate_of(program: Partition[Any], compiled: Sequence[Compiled]) -> Estimate:
    cycles, sram = sum(x.cycles for x in compiled), max((x.sram for x in compiled), default=0)
    return Estimate(cycles, sram, len(program.fallbacks))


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
