"""The RAM that a compiled model needs from firmware, which depends on the runtime that runs it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ethosc.errors import CompileError
from ethosc.export.files import Files
from ethosc.formats import tflite_micro
from ethosc.graph.signature import Signature
from ethosc.pipeline.options import Options
from ethosc.stream.search import sram_of
from ethosc.target.runtimes import Runtime
from ethosc.tune import Goal


@dataclass(frozen=True)
class Memory:
    runtime: Runtime | None
    """None if it is not known which runtime will run the model."""
    arena: int
    sram: int
    """Equal to `arena`, unless the SRAM is only a cache for an arena in DRAM."""


def measure(files: Files, options: Options) -> Memory:
    """The memory needed by the most demanding of the runtimes that will run the model.

    If the runtime is not known, this is the largest arena that any C header of the model needs. For
    a board with no budget given, what ExecuTorch needs counts too.
    """
    target, payloads = options.target, [x.payload for x in files.program.regions]
    if not options.counts_arena:
        sram = max((sram_of(payload, target) for payload in payloads), default=0)
        return Memory(None, files.temporary_size, sram)
    runtime = None
    if sizes := _sizes(files, _named_runtimes(options, from_tflite=files.original is not None)):
        runtime, arena = max(sizes.items(), key=lambda item: item[1])
    else:
        # Writing a .pte takes seconds, so it is done only where a board's verdict depends on it.
        needs_pte = target.sram_size and not options.goal.sram_budget
        others = _sizes(files, [x for x in Runtime if needs_pte or x is not Runtime.EXECUTORCH])
        arena = max([files.temporary_size, *others.values()])
    return Memory(runtime, arena, files.fast_scratch_size if target.dedicated_sram else arena)


def _sizes(files: Files, runtimes: Sequence[Runtime]) -> dict[Runtime, int]:
    sizes = {}
    for runtime in runtimes:
        # If this runtime's file cannot be written, the error is raised when the user asks for it.
        with contextlib.suppress(CompileError):
            sizes[runtime] = files.arena_size(runtime)
    return sizes


def _named_runtimes(options: Options, *, from_tflite: bool) -> Sequence[Runtime]:
    """The runtimes that the user asked for, or else the one that the model or the board implies."""
    firmware = options.target.firmware
    if options.runtimes or not (firmware or from_tflite):
        return options.runtimes
    needs_tflite = from_tflite or (firmware and firmware.needs_tflite)
    return [Runtime.TFLITE_MICRO if needs_tflite else Runtime.EXECUTORCH]


def beyond_scratch(signature: Signature, options: Options, *, from_tflite: bool) -> int:
    """Estimates, before compiling, the SRAM that is needed on top of the NPU's scratch memory."""
    if options.target.dedicated_sram or not options.counts_arena:
        return 0
    specs = [spec for spec in (*signature.inputs, *signature.outputs) if spec.dtype]
    state = sum(math.prod(signature.inputs[tie.input].shape) for tie in signature.state)
    runtimes = _named_runtimes(options, from_tflite=from_tflite)
    records = 0 if set(runtimes) == {Runtime.DRIVER} else tflite_micro.records_size(len(specs))
    if Runtime.EXECUTORCH not in runtimes:
        return max(state, records)
    # ExecuTorch holds a float input or output next to its int8 copy: 4 + 1 bytes per element.
    edges = (math.prod(spec.shape) * (1 if spec.integer else 5) for spec in specs)
    return records + state + max(edges, default=0)


def npu_goal(goal: Goal, reserved: int) -> Goal:
    """The goal for the NPU's own share of the budget."""
    return replace(goal, sram_budget=goal.sram_budget and max(goal.sram_budget - reserved, 1))
