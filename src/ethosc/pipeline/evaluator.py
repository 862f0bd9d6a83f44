"""Measures quantized models against the reference, in the integers that the NPU computes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ethosc.errors import VelaError
from ethosc.graph.model import Call
from ethosc.graph.signature import Signature, output_name
from ethosc.lower.partition import Region, partition
from ethosc.lower.program import Partition
from ethosc.pipeline.regions import Plan, prepared
from ethosc.quantize.candidate import Candidate, Cost
from ethosc.quantize.outputs import output_parts
from ethosc.quantize.post_training import is_held_out
from ethosc.report.accuracy import Meter, figures
from ethosc.report.data import OutputError
from ethosc.transform.legalize import NoForm
from ethosc.tune import Tuner

MAX_SAMPLES = 8


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


class IntegerEvaluator:
    def __init__(
        self,
        samples: Sequence[Sequence[Tensor]],
        references: Sequence[Sequence[Any]],
        signature: Signature,
        tuner: Tuner,
    ) -> None:
        self.samples, self.references = samples, references
        self.signature, self.tuner = signature, tuner
        self._partition = functools.lru_cache(2)(self._make_partition)
        self._outputs = functools.lru_cache(4)(self._run)

    def _make_partition(self, candidate: Candidate) -> Partition[Region]:
        return partition(candidate.storage, self.signature, self.tuner.vela.target.limits, {})

    def _run(self, candidate: Candidate) -> list[list[Any]]:
        return self._evaluate(self._partition(candidate))

    def outputs(self, candidate: Candidate, plan: Plan) -> list[list[Any]]:
        """Unless Vela sent more to the CPU, the candidate has been run already."""
        same = plan.reasons == self._partition(candidate).reasons
        return self._outputs(candidate) if same else self._evaluate(plan)

    def _evaluate(self, plan: Partition[Any]) -> list[list[Any]]:
        return [
            plan.run(inputs, lambda region, levels: region.evaluate(levels))
            for inputs in self.samples
        ]

    def measure(
        self, plan: Partition[Any], outputs: list[list[Any]], chosen: Sequence[int]
    ) -> list[OutputError]:
        stored = {x.call: x.quant for step in plan.regions for x in step.outputs if x.call.is_float}
        errors = []
        for index, output in enumerate(plan.model.outputs):
            if isinstance(output, Call):
                quant = stored.get(output)
                limits = quant.limits if quant else None
                meter = Meter(output_name(index), output_parts(output), limits)
                for i in chosen:
                    meter.add(as_array(self.references[i][index]), as_array(outputs[i][index]))
                errors.append(meter.result())
        return errors

    def _figures(self, candidate: Candidate, chosen: Sequence[int]) -> np.ndarray:
        return figures(self.measure(self._partition(candidate), self._outputs(candidate), chosen))

    def errors(self, candidate: Candidate) -> np.ndarray:
        return self._figures(candidate, range(len(self.samples)))

    def unseen_errors(self, candidate: Candidate) -> np.ndarray:
        return self._figures(candidate, list(filter(is_held_out, range(len(self.samples)))))

    def costs(self, candidate: Candidate) -> dict[Call, Cost]:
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
