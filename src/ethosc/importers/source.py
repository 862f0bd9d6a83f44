"""What every importer returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ethosc.errors import CompileError
from ethosc.graph.model import Model
from ethosc.graph.signature import Signature
from ethosc.graph.traits import Trait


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

    def example_or_noise(self) -> tuple[Tensor, ...]:
        random = torch.Generator().manual_seed(0)
        return self.example or tuple(
            (torch.randn(spec.shape, generator=random) * spec.is_float).to(spec.dtype)
            for spec in self.signature.inputs
        )

    def verify(self, inputs: Sequence[Tensor]) -> None:
        """The original is the witness for everything that opened its ops up."""
        if self.model.is_quantized or any(call.has(Trait.RANDOM) for call in self.model.calls):
            return
        pairs = zip(
            self.signature.outputs, self.model.run(inputs), self.reference()(inputs), strict=True
        )
        for spec, actual, wanted in pairs:
            if isinstance(wanted, Tensor) and not _is_close(actual, wanted):
                raise CompileError(
                    f"ethosc's reading of the model does not give {self.runtime}'s {spec.name}. "
                    "Nothing was written. This is a fault in ethosc; please report it."
                )


def _is_close(actual: Tensor, wanted: Tensor) -> bool:
    """Loosely, since another order of float operations may tip a comparison."""
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not wanted.is_floating_point():
        return int((actual != wanted).sum()) <= 1 + wanted.numel() // 10
    finite = wanted.isfinite()
    error, size = (float(x[finite].double().norm()) for x in (actual - wanted, wanted))
    return error <= 0.05 * size + 1e-4 * wanted.numel() ** 0.5
