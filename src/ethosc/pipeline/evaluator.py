"""Measures quantized models against the reference, in the integers that the NPU computes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from ethosc import ir
from ethosc.backend.vela import Compiled
from ethosc.errors import VelaError
from ethosc.graph.model import Call, Model
from ethosc.graph.signature import Signature
from ethosc.lower.partition import Region, partition
from ethosc.metrics import Metric, OutputError, decibels, mean_metric, metric_of
from ethosc.pipeline.regions import Plan, compile_regions, prepared
from ethosc.program import Partition
from ethosc.quantize.calibration.samples import Samples
from ethosc.quantize.candidate import Candidate, Cost, Estimate
from ethosc.quantize.objective import Score, most_logit_power
from ethosc.quantize.outputs import slices_of_results, unknown_calls
from ethosc.quantize.plan import MASKED
from ethosc.transform.legalize import NoForm
from ethosc.tune import Tuner

T = TypeVar("T")


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


@dataclass(frozen=True, eq=False)
class Examples:
    """Samples, with the original's results for each."""

    inputs: Samples
    references: Sequence[Sequence[Any]]
    steps: Sequence[int] = ()
    """If they are calls of one stream, the number of each."""
    jumps: Mapping[int, Mapping[int, Tensor]] = field(default_factory=dict)
    """For a sample whose state is not what the one before it left: how far each input differs."""

    def play(
        self, call: Callable[[Sequence[Tensor]], list[Any]], signature: Signature
    ) -> list[Any]:
        """Any state goes from each call to the next, as in firmware. Over a jump, only its error
        carries on."""
        outputs: list[list[Any]] = []
        for index, given in enumerate(self.inputs):
            inputs = signature.fed_back(given, outputs[-1] if index else None)
            for position, jump in self.jumps.get(index, {}).items():
                inputs[position] = inputs[position] + jump
            outputs.append(call(inputs))
        return outputs


class _Run(NamedTuple):
    outputs: list[list[Any]]
    logits: Mapping[Call, list[tuple[float, float]]]
    """The signal and the noise of each tensor of logits, on each sample."""
    feeds: list[list[np.ndarray]]
    """What the regions read, in the order in which they ran."""


class IntegerEvaluator:
    """The search comes back to candidates that it has met, so this remembers the latest."""

    def __init__(
        self,
        probes: Examples,
        signature: Signature,
        tuner: Tuner,
        held_out: Examples | None = None,
        metric: Metric | None = None,
    ) -> None:
        self.probes, self.held_out, self.metric = probes, held_out, metric
        self.signature, self.tuner = signature, tuner
        self._partition = _remembered(self._make_partition, 3)
        self._run = _remembered(lambda x: self._run_on(self._partition(x), probes), 3)
        self._run_unrounded = _remembered(self._run_in_float, 2)
        self._float_logits = functools.lru_cache(3)(self._trace_logits)
        self._slices = functools.lru_cache(2)(lambda model: slices_of_results(model, signature))
        self._scores = _remembered(
            lambda x: self._measure(self._partition(x), probes, self._run(x)), 64
        )
        self._verdicts = _remembered(lambda x: self._judge(self._partition(x)), 64)
        self._estimates = _remembered(self._estimate, 64)
        self._tuned = _remembered(
            lambda x: _estimate_of(self.plan(x), [r.compiled for r in self.plan(x).regions]), 64
        )
        self.plan: Callable[[Candidate], Plan] = _remembered(
            lambda x: compile_regions(x.storage, signature, tuner, self._partition(x)), 4
        )

    def score(self, candidate: Candidate) -> Score:
        return self._scores(candidate)

    def verdict(self, candidate: Candidate) -> Score:
        return self._verdicts(candidate) if self.held_out else self.score(candidate)

    def shipped_verdict(self, candidate: Candidate) -> Score:
        """Of the candidate's plan, in which Vela may have sent more to the CPU."""
        plan = self.plan(candidate)
        if plan.reasons == self._partition(candidate).reasons:
            return self.verdict(candidate)
        examples = self.held_out or self.probes
        outputs = examples.play(lambda x: plan.run(x, lambda r, y: r.evaluate(y)), self.signature)
        return self._measure(plan, examples, _Run(outputs, {}, []))

    def unrounded(self, candidate: Candidate, chosen: Sequence[int]) -> Score:
        nowhere = Partition[Any]((), candidate.model, self.signature, {})
        return self._measure(nowhere, self.probes, self._run_unrounded(candidate), chosen)

    def region_inputs(self, candidate: Candidate) -> dict[Region, list[list[np.ndarray]]]:
        regions, feeds = self._partition(candidate).regions, self._run(candidate).feeds
        return {region: feeds[index :: len(regions)] for index, region in enumerate(regions)}

    def estimated(self, candidate: Candidate) -> Estimate:
        return self._estimates(candidate)

    def tuned(self, candidate: Candidate) -> Estimate:
        return self._tuned(candidate)

    def costs(self, candidate: Candidate) -> dict[Call, Cost]:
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

    def _make_partition(self, candidate: Candidate) -> Partition[Region]:
        limits, smallest = self.tuner.vela.target.limits, self.tuner.goal.smallest
        return partition(candidate.storage, self.signature, limits, {}, smallest=smallest)

    def _estimate(self, candidate: Candidate) -> Estimate:
        parts = self._partition(candidate)
        with contextlib.suppress(NoForm, VelaError):
            trials = (self.tuner.ranked(prepared(region.graph)) for region in parts.regions)
            return _estimate_of(parts, [trial.compiled for trial in trials])
        return Estimate(math.inf, math.inf, len(parts.model.calls))

    def _judge(self, program: Partition[Region]) -> Score:
        assert self.held_out
        return self._measure(program, self.held_out, self._run_on(program, self.held_out))

    def _trace_logits(self, model: Model, examples: Examples) -> dict[Call, list[np.ndarray]]:
        calls = tuple({x: None for slices in self._slices(model) for x in slices.logits})
        values = zip(
            *map(Model(model.inputs, calls).run, examples.inputs if calls else ()), strict=True
        )
        return {call: list(map(as_array, each)) for call, each in zip(calls, values, strict=True)}

    def _run_on(self, program: Partition[Region], examples: Examples) -> _Run:
        wanted = self._float_logits(program.model, examples)
        logits: dict[Call, list[tuple[float, float]]] = {}
        feeds = []

        @functools.cache
        def tapped(region: Region) -> tuple[ir.Graph, list[Call]]:
            calls = [call for call in wanted if call in region.values]
            nodes = (*region.graph.outputs, *(region.values[call].node for call in calls))
            return ir.Graph(region.graph.inputs, nodes), calls

        def npu(region: Region, given: list[np.ndarray]) -> list[np.ndarray]:
            feeds.append(given)
            (graph, calls), count = tapped(region), len(region.outputs)
            results = graph.evaluate(given)
            for call, levels in zip(calls, results[count:], strict=True):
                # A range is cut short only where the probability no longer changes.
                sums, quant = logits.setdefault(call, []), region.values[call].quant
                sums.append(
                    _powers(wanted[call][len(sums)], quant.dequantize(levels), quant.limits)
                )
            return results[:count]

        return _Run(examples.play(lambda x: program.run(x, npu), self.signature), logits, feeds)

    def _run_in_float(self, candidate: Candidate) -> _Run:
        wanted, model = self._float_logits(candidate.model, self.probes), candidate.in_float()
        twins = dict(zip(candidate.model.calls, model.calls, strict=True))
        tapped = Model(model.inputs, (*model.outputs, *map(twins.__getitem__, wanted)))
        outputs, logits = self.probes.play(tapped.run, self.signature), {}
        for index, (call, values) in enumerate(wanted.items(), len(model.outputs)):
            pairs = zip(values, (as_array(each[index]) for each in outputs), strict=True)
            logits[call] = [_powers(real, actual, (MASKED, math.inf)) for real, actual in pairs]
        return _Run(outputs, logits, [])

    def _measure(
        self, program: Partition[Any], examples: Examples, run: _Run, chosen: Sequence[int] = ()
    ) -> Score:
        """On all of the examples, with the user's metric, or else on the `chosen` ones."""
        stored = {x.call: x.quant for step in program.regions for x in step.outputs}
        samples, unknown = list(chosen or range(len(run.outputs))), unknown_calls(program.model)
        errors: list[OutputError] = []
        logits, probabilities = {}, {}
        for index, spec in enumerate(self.signature.results):
            if not isinstance(call := program.model.outputs[index], Call):
                continue
            if call in unknown:
                errors.append(OutputError(spec.name, None, None, 0, None, None, is_measured=False))
                continue
            slices = self._slices(program.model)[index]
            meter = slices.meter(
                spec.name, stored[call].limits if call in stored and call.is_float else None
            )
            for i in samples:
                meter.add(as_array(examples.references[i][index]), as_array(run.outputs[i][index]))
            probabilities[len(errors)] = slices.probabilities
            logits[len(errors)] = {
                number: decibels(*np.array(run.logits[x])[samples].sum(0))
                for number, x in enumerate(slices.logits)
                if x in run.logits
            }
            errors.append(meter.result(examples.steps))
        metric = None
        if self.metric and not chosen and not unknown:
            metric = mean_metric(self._metrics(self.metric, examples, run))
        return Score(tuple(errors), logits, probabilities, metric)

    def _metrics(self, metric: Metric, examples: Examples, run: _Run) -> Iterator[float]:
        tensors = [index for index, spec in enumerate(self.signature.results) if spec.dtype]
        for pair in zip(examples.references, run.outputs, strict=True):
            yield metric_of(metric, *([as_array(each[i]) for i in tensors] for each in pair))


def _powers(
    real: np.ndarray, actual: np.ndarray, limits: tuple[float, float]
) -> tuple[float, float]:
    """The signal and the noise of logits, within `limits`."""
    real, actual = (np.nan_to_num(x).clip(*limits) for x in (real, actual))
    signal = min(float(np.vdot(real, real)), most_logit_power(real.size))
    return signal, float(np.vdot(actual - real, actual - real))


def _estimate_of(program: Partition[Any], compiled: Sequence[Compiled]) -> Estimate:
    cycles, sram = sum(x.cycles for x in compiled), max((x.sram for x in compiled), default=0)
    # A runtime keeps copies of inputs, outputs and state, and int16 makes each a byte longer.
    edges = {*program.model.inputs, *program.model.results}
    ports = (x for region in program.regions for x in (*region.inputs, *region.outputs))
    sram += sum(x.call.numel() for x in ports if x.call in edges and x.quant.dtype is ir.INT16)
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
