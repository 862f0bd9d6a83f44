"""What every importer returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ethosc.formats.tflite_schema import Original
from ethosc.graph.model import Call, Model
from ethosc.graph.signature import Signature
from ethosc.importers import check


@dataclass(frozen=True)
class Source:
    model: Model
    signature: Signature
    reference: Callable[[], Callable[[Sequence[Tensor]], list[Any]]]
    """Starts the original afresh in its own runtime, and gives a function from the signature's
    arguments to its results. That function keeps the model's own state from call to call."""
    runtime: str
    """That runtime's name."""
    example: tuple[Tensor, ...] | None = None
    """The inputs that came with the model."""
    is_checked: bool = False
    """The importer has itself compared each op with the original's."""
    original: Original | None = None
    keeping: Callable[[Mapping[Call, str]], Source | None] = lambda on_cpu: None
    """Given the calls that are left to the CPU, each with the reason if there is one: the source to
    compile instead, if the original's runtime could not run just those."""
    fills_gaps: bool = False
    """If it is quantized, a tensor without a scale is an omission, and not a wish for float."""

    def example_or_noise(self) -> tuple[Tensor, ...]:
        random = torch.Generator().manual_seed(0)
        return self.example or tuple(
            (torch.randn(spec.shape, generator=random) * spec.is_float).to(spec.dtype)
            for spec in self.signature.arguments
        )

    def verify(self, samples: Sequence[Sequence[Tensor]]) -> None:
        """The original is the witness for everything that opened its ops up."""
        check.verify(self, samples)
