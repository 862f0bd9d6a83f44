"""Represents an operator that stays on the CPU unchanged as one call of the graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ethosc.errors import CompileError
from ethosc.formats.tflite_model import Encoding
from ethosc.graph.model import Model
from ethosc.importers.tflite.tensors import real, stored
from ethosc.ir import Shape
from ethosc.runtime.litert import LiteRtModel


@dataclass(frozen=True)
class Operand:
    index: int
    """The tensor's index in the single-operator model, `KeptOperator.alone`."""
    encoding: Encoding
    shape: Shape


@dataclass(eq=False)
class KeptOperator:
    position: int
    operands: tuple[int, ...]
    """For each of the call's arguments, the index of its tensor in the original model."""
    alone: bytes | None
    """A .tflite that holds only this operator, or None if LiteRT cannot run it."""
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    """Its results, then the next value of each variable tensor."""
    equivalent: Model | None
    """The same computation in ATen ops, for a .pte. None if it cannot be converted."""

    @cached_property
    def interpreter(self) -> LiteRtModel:
        assert self.alone
        return LiteRtModel(self.alone)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))


def run_kept(kept: KeptOperator, *arguments: Tensor) -> list[Tensor]:
    if torch.compiler.is_exporting():
        if kept.equivalent is None:
            raise CompileError("ExecuTorch has no kernel for it; write a .tflite")
        return kept.equivalent.run(arguments)
    if kept.alone is None:
        return [real(x.encoding, stored(x.encoding, torch.zeros(x.shape))) for x in kept.outputs]
    given = {x.index: stored(x.encoding, y) for x, y in zip(kept.inputs, arguments, strict=True)}
    results = kept.interpreter.run(given, [x.index for x in kept.outputs])
    return [real(x.encoding, y) for x, y in zip(kept.outputs, results, strict=True)]
