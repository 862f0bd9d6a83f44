"""Compiles a quantized .tflite with Vela alone. That file ships if ethosc's would be worse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ethosc.backend.schedule import Schedule
from ethosc.backend.vela import Vela
from ethosc.backend.vela_file import VelaFile, compile_file
from ethosc.errors import Error
from ethosc.formats import tflite_micro
from ethosc.formats.appended import with_archive_of
from ethosc.formats.tflite_graphs import Graph, Graphs
from ethosc.formats.tflite_schema import OPERATOR_NAME
from ethosc.graph.signature import InputFormat
from ethosc.importers import Source
from ethosc.pipeline.memory import Memory
from ethosc.pipeline.options import Options
from ethosc.report.wording import size
from ethosc.runtime import LoadedModel
from ethosc.target.runtimes import Runtime

ARENA_ALLOWANCE = 512
"""Arena sizes are partly estimated, so one within this many bytes of Vela's counts as equal."""
CONVERSIONS = frozenset(
    ("QUANTIZE", "DEQUANTIZE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
)
"""The CPU operators that a model needs even when all of its work is on the NPU."""
# Vela's file must match the reference on this many consecutive inferences.
_CALLS = 4


@dataclass(frozen=True)
class Baseline:
    file: VelaFile
    graphs: Graphs
    memory: Memory

    @classmethod
    def of(cls, source: Source, options: Options, vela: Vela) -> Baseline | None:
        """None unless the model is a quantized .tflite and Vela puts some of it on the NPU."""
        original, goal, target = source.original, options.goal, options.target
        if not original or original.exact is None or not goal.tunes:
            return None
        if options.runtimes and Runtime.TFLITE_MICRO not in options.runtimes:
            return None
        # Vela's file would ignore these options, even if its inputs and outputs looked the same.
        is_plain = replace(options.input_format, normalisation=None) == InputFormat()
        is_plain &= options.output_layout == "model" and not options.quant.ranges
        if not is_plain or source.signature.end_at or source.signature.splits:
            return None
        from ethosc.export.vela_file import finished

        schedule = Schedule("Size" if goal.smallest else None, goal.sram_budget)
        try:
            file = compile_file(vela, original.file, schedule)
            if not file.steps:
                return None
            content = with_archive_of(original.file, finished(file.content, target))
            graphs = Graphs(content)
        except Error:
            return None
        arena, main = tflite_micro.arena_size(graphs), graphs.main
        fast = (main.tensors[x.inputs[3]] for x in main.operators if x.name == OPERATOR_NAME)
        sram = max(x.nbytes for x in fast) if target.dedicated_sram else arena
        return cls(
            replace(file, content=content), graphs, Memory(Runtime.TFLITE_MICRO, arena, sram)
        )

    def stands_for(self, ours: Graphs) -> bool:
        """Whether both files have the same inputs and outputs. Some options change ethosc's."""
        return _edges(self.graphs.main) == _edges(ours.main)

    def advantages(
        self, ours: Graphs, memory: Memory, cycles: tuple[int, int], options: Options
    ) -> Iterator[str]:
        """The ways in which Vela's file is better than ethosc's.

        `ours`, `memory` and `cycles` describe ethosc's file. `cycles` holds the estimate and the
        corrected estimate.
        """
        kernels, goal = tflite_micro.cpu_kernels(self.graphs), options.goal
        if not goal.fits(self.memory.sram):
            return
        if not goal.fits(memory.sram):
            yield "only it fits the SRAM budget"
        if options.require_npu and kernels - CONVERSIONS:
            return
        if extra := tflite_micro.cpu_kernels(ours) - kernels:
            yield f"it needs no CPU kernel for {', '.join(sorted(extra))}"
        if goal.sram_budget is None and memory.arena > self.memory.arena + ARENA_ALLOWANCE:
            yield f"its arena is {size(memory.arena - self.memory.arena)} smaller"
        # NPU cycles are comparable only if Vela's file leaves no more work to the CPU than ours.
        is_as_whole = _cpu_work(self.graphs) <= _cpu_work(ours)
        is_tied = not goal.smallest or memory.arena + ARENA_ALLOWANCE > self.memory.arena
        saved = max(cycles[0] - self.file.cycles, cycles[1] - self.file.corrected_cycles)
        if is_as_whole and is_tied and saved > 0:
            yield f"it takes an estimated {saved:,} fewer cycles"

    def is_exact(self, source: Source, example: Sequence[torch.Tensor]) -> bool:
        """Whether Vela's file matches the reference in the simulator.

        It is run on the example, and then on noise, since the example may be all zeros.
        """
        random, reference = np.random.default_rng(0), source.reference()
        try:
            loaded = LoadedModel(self.file.content)
            for call in range(_CALLS):
                pairs = zip(example, loaded.inputs, strict=True)
                inputs = [_varied(x, end.port.scale, random) if call else x for x, end in pairs]
                actual = loaded.run([x.numpy() for x in inputs])
                for end, x, wanted in zip(loaded.outputs, actual, reference(inputs), strict=True):
                    is_levels = end.port.scale and x.dtype.kind != "f"
                    real = (
                        (x.astype(float) - end.port.zero_point) * end.port.scale if is_levels else x
                    )
                    if not np.allclose(real, wanted, rtol=1e-6, atol=0, equal_nan=True):
                        return False
        except (Error, ValueError):
            return False
        return True


def _varied(x: torch.Tensor, step: float | None, random: np.random.Generator) -> torch.Tensor:
    """Real values gain noise. Integers are only shuffled, so that indices stay valid."""
    shuffled = x.flatten()[random.permutation(x.numel())].reshape(x.shape)
    if not x.is_floating_point():
        return shuffled
    spread = float(x.std(correction=0)) or 1.0
    noisy = shuffled + torch.from_numpy(np.asarray(random.normal(0, spread, x.shape))).to(x.dtype)
    # Between two steps, the simulator and the reference might round an input differently.
    return (noisy / step).round() * step if step else noisy


def _edges(graph: Graph) -> list[object]:
    tensors = (graph.tensors[index] for index in (*graph.inputs, *graph.outputs))
    return [(x.name, x.shape, str(x.dtype), x.scales, x.zero_points) for x in tensors]


def _cpu_work(graphs: Graphs) -> int:
    names = (x.name for graph in graphs.all for x in graph.operators)
    return sum(name != OPERATOR_NAME and name not in CONVERSIONS for name in names)
