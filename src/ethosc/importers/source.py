"""What every importer returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ethosc.errors import CompileError
from ethosc.formats.tflite_schema import Original
from ethosc.graph.model import Call, Model
from ethosc.graph.signature import Signature
from ethosc.graph.traits import Trait

_STATEFUL_CALLS = 4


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

    def example_or_noise(self) -> tuple[Tensor, ...]:
        random = torch.Generator().manual_seed(0)
        return self.example or tuple(
            (torch.randn(spec.shape, generator=random) * spec.is_float).to(spec.dtype)
            for spec in self.signature.arguments
        )

    def played(self, samples: Iterable[Sequence[Tensor]]) -> Iterator[list[Tensor]]:
        """Each sample, with the state as the samples before it left that.

        A state that the caller holds is taken from the samples instead, once it changes in them.
        """
        signature, last = self.signature, None
        held, first = [tie for tie in signature.state if tie.initial is None], None
        for sample in samples:
            first = first or [sample[tie.input].clone() for tie in held]
            if not all(map(torch.equal, first, (sample[tie.input] for tie in held))):
                signature = replace(signature, state=signature.own_state)
            yield (inputs := signature.fed_back(sample, last))
            last = self.model.run(inputs) if signature.state else None

    def verify(self, samples: Sequence[Sequence[Tensor]]) -> None:
        """The original is the witness for everything that opened its ops up.

        With state of its own, a model must agree on a few calls in a row.
        """
        is_random = any(call.has(Trait.RANDOM) for call in self.model.calls)
        if self.is_checked or self.model.is_quantized or is_random:
            return
        signature, reference, outputs = self.signature, self.reference(), None
        for inputs in samples[: _STATEFUL_CALLS if signature.own_state else 1]:
            outputs = self.model.run(signature.fed_back(inputs, outputs))
            self._compare(outputs, reference(inputs[: len(signature.arguments)]))

    def _compare(self, outputs: Sequence[Any], references: Sequence[Any]) -> None:
        pairs = zip(self.signature.results, outputs, references, strict=False)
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
