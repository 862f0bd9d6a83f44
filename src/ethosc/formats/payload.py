"""What the NPU runs, whichever container carries it."""

from __future__ import annotations

import math
from dataclasses import dataclass

CONSTANTS, SCRATCH, FAST_SCRATCH = 0, 1, 2
"""The regions of the NPU's memory. Inputs and outputs are usually in the scratch."""
INPUTS, OUTPUTS = 3, 4
"""Used only by a stream compiled for separate IO regions."""


@dataclass(frozen=True)
class Slot:
    """Where one input or output lives in the NPU's memory."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int = SCRATCH

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.element_size


@dataclass(frozen=True)
class Payload:
    """A command stream with its constants (region 0) and its scratch sizes (regions 1 and 2)."""

    commands: bytes
    weights: bytes
    scratch_size: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    fast_scratch_size: int | None = None
    """None when the container does not record it."""
