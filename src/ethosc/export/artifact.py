"""A compiled model as plain data: all that any writer needs, and nothing of the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ethosc.errors import CompileError
from ethosc.formats.metadata import Metadata
from ethosc.formats.payload import Payload
from ethosc.formats.tflite_schema import Original
from ethosc.messages import hushed
from ethosc.program import BoundaryTensor, Partition
from ethosc.report import Report


@dataclass(frozen=True, eq=False, repr=False)
class Delegate:
    inputs: tuple[BoundaryTensor, ...]
    outputs: tuple[BoundaryTensor, ...]
    payload: Payload
    metadata: Metadata
    tosa: bytes
    """Exactly what Vela compiled."""
    vela_flags: tuple[str, ...]
    """The tuned flags, apart from chip, config, system and memory mode."""
    test_inputs: Sequence[np.ndarray]
    listings: Mapping[str, str]
    """Its IR and Vela's estimates, by the endings of their files' names."""


@dataclass(frozen=True)
class Artifact:
    program: Partition[Delegate] = field(repr=False)
    report: Report
    sample: Sequence[np.ndarray] = field(repr=False)
    """Real values for the signature's arguments, from which a header's test vector is made."""
    original: Original | None = None

    @cached_property
    def pte(self) -> bytes:
        # Importing ExecuTorch takes seconds, and no other format needs it.
        with hushed():
            from ethosc.export import pte

        return pte.write(self.program)

    def only_delegate(self, what: str) -> Delegate:
        """For the formats that have no room for anything else."""
        if not self.report.fully_delegated:
            names = "; ".join(str(fallback.place) for fallback in self.report.fallbacks)
            problem = f"these run on the CPU: {names}" if names else "this one computes nothing"
            raise CompileError(f"a {what} needs the whole model on the NPU, and {problem}")
        (delegate,) = self.program.regions
        made = {port.name for port in delegate.metadata.outputs}
        for spec in self.program.signature.outputs:
            if spec.name not in made:
                raise CompileError(f"a {what} cannot return {spec.name}, an input or a constant")
        return delegate
