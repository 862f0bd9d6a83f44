"""Checks that the bytes that ship compute exactly what the IR says."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ethosc import ir, sim
from ethosc.backend.vela import Compiled
from ethosc.errors import CompileError, SimulationError
from ethosc.graph.model import Call
from ethosc.messages import Notes
from ethosc.pipeline.options import Progress
from ethosc.pipeline.regions import CompiledRegion, Plan, prepared
from ethosc.tune import Tuner

SIMULATOR = "the command stream, in the simulator"
WORKED_AROUND = "The fastest way to compile this model was wrong"


class Mismatch(CompileError):
    """What would ship is not what was compiled."""


def region_inputs(plan: Plan, inputs: Sequence[Tensor]) -> list[list[np.ndarray]]:
    """What each region reads when the model is given `inputs`."""
    seen = []

    def record(region: CompiledRegion, levels: list[np.ndarray]) -> list[np.ndarray]:
        seen.append(levels)
        return region.evaluate(levels)

    plan.run(inputs, record)
    return seen


def verify(
    plan: Plan,
    samples: Sequence[Sequence[np.ndarray]],
    tuner: Tuner,
    progress: Progress,
    notes: Notes,
) -> Plan:
    """The plan, with any region that fails its check compiled in another way that passes."""
    checked = {}
    for index, (region, sample) in enumerate(zip(plan.regions, samples, strict=True)):
        progress("Checking", index, len(samples))
        checked[region] = _first_right(region, sample, tuner, notes)
    return replace(plan, steps=tuple(x if isinstance(x, Call) else checked[x] for x in plan.steps))


def check(region: CompiledRegion, sample: Sequence[np.ndarray]) -> None:
    """Runs the sample and full-range noise."""
    compiled = region.compiled
    try:
        simulator = sim.Simulator(compiled.payload)
        for inputs in sample, _noise(region, sample):
            if not _same(actual := simulator.run(inputs), region.evaluate(inputs)):
                place = _first_difference(compiled, simulator, inputs, actual)
                raise Mismatch(f"the compiled model gives a wrong result: {place}")
    except SimulationError as error:
        raise Mismatch(f"the compiled model failed its check: {error}") from error


def _first_right(
    region: CompiledRegion, sample: Sequence[np.ndarray], tuner: Tuner, notes: Notes
) -> CompiledRegion:
    try:
        check(region, sample)
    except Mismatch as error:
        for trial in tuner.alternatives(prepared(region.region.graph), region.trial):
            if trial.kept != region.trial.kept:
                continue
            with contextlib.suppress(Mismatch):
                check(other := replace(region, trial=trial), sample)
                notes.append(
                    f"{WORKED_AROUND} ({' '.join(str(error).split())}). Another way was taken, and "
                    "is bit-exact. This is a fault in Vela that ethosc does not know; please "
                    "report it."
                )
                return other
        raise Mismatch(
            f"{error}. No other form or schedule was right either, and nothing was written. "
            "This is a fault in ethosc or Vela; please report it."
        ) from error
    return region


def _noise(region: CompiledRegion, sample: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Masks stay 0 or 1, and indices stay valid."""
    random, inputs = np.random.default_rng(0), []
    for tensor, given in zip(region.inputs, sample, strict=True):
        dtype = tensor.quant.dtype
        ends = (0, 1) if tensor.call.dtype == torch.bool else (dtype.min, dtype.max)
        noise = random.integers(*ends, given.shape, dtype.numpy, endpoint=True)
        inputs.append(given if dtype is ir.INT32 else np.asarray(noise))
    return inputs


def _same(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    pairs = zip(actual, expected, strict=True)
    return all(np.array_equal(np.ravel(a), np.ravel(b)) for a, b in pairs)


def _first_difference(
    compiled: Compiled,
    simulator: sim.Simulator,
    inputs: Sequence[np.ndarray],
    actual: Sequence[np.ndarray],
) -> str:
    graph = compiled.graph
    values = dict(graph.trace(inputs))
    if _same(actual, [values[node] for node in graph.outputs]):
        return "ethosc's own rewrites changed it"
    makers = {offset: step for step in compiled.profile.steps for offset in step.commands}
    offsets = sorted(makers)
    found: list[str] = []

    def observe(operation: sim.Operation, written: np.ndarray) -> None:
        index = bisect.bisect_left(offsets, operation.offset)
        node = makers[offsets[index]].node if index < len(offsets) and not found else None
        # The steps of these write partial results, or write in another order.
        if node is None or isinstance(node.op, ir.MatMul | ir.Transpose | ir.Reverse):
            return
        candidates = [values[x] for x in _made_with(node, graph) if x.dtype.numpy == written.dtype]
        if candidates and not any(_holds(tensor, written) for tensor in candidates):
            found.append(f"the first to differ is {operation}, from {node.origin}")

    simulator.run(inputs, observe)
    return (
        found[0]
        if found
        else "every operation's own result is right, but not their order in memory"
    )


def _made_with(node: ir.Node, graph: ir.Graph) -> list[ir.Node]:
    """An operation also applies the activation that is fused into it."""
    readers = (x for x in graph.nodes if node in x.inputs and isinstance(x.op, ir.Unary))
    return [node, *readers]


def _holds(tensor: np.ndarray, block: np.ndarray) -> bool:
    """Whether each pixel of a stripe is somewhere in the tensor. Stripes do not say where."""
    data = np.ascontiguousarray(tensor).tobytes()
    if tensor.size == block.size and data == block.tobytes():
        return True
    start = 0
    for pixel in block.reshape(-1, block.shape[-1]):
        if (start := data.find(pixel.tobytes(), start)) < 0:
            return False
    return True
