"""Compares an imported model with the original in its own runtime, before anything is compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ethosc.errors import CompileError, InputError
from ethosc.graph.model import Call, aten
from ethosc.graph.traits import Trait

if TYPE_CHECKING:
    from ethosc.importers.source import Source

_TRIALS = 4
# A result may be off by this share of itself, since float operations run in another order.
_SHARE = 0.05


def verify(source: Source, samples: Sequence[Sequence[Tensor]]) -> None:
    """Raises if the two differ on more than one of a few varied inputs.

    One difference is allowed, since a tie or a rounding may tip a comparison either way.
    """
    if source.is_checked or any(call.has(Trait.RANDOM) for call in source.model.calls):
        return
    signature, reference = source.signature, source.reference()
    model = (
        source.model if source.runtime == "PyTorch" else source.model.rewrite(_with_ordered_ties)
    )
    outputs, trials, failures = None, 0, []
    for is_given, sample in _varied(samples, len(signature.arguments)):
        inputs = signature.fed_back(sample, outputs)
        # The original may refuse noise, as it does for an input that decides a shape.
        with contextlib.suppress(*() if is_given else (InputError, RuntimeError)):
            wanted = reference(inputs[: len(signature.arguments)])
            outputs = unrounded = model.run(inputs, _clipped)
            if model.is_quantized:
                outputs = model.run(inputs, _rounded)
            results = zip(signature.results, outputs, unrounded, wanted, strict=False)
            trials += 1
            failures += [spec.name for spec, *values in results if not _is_close(*values)][:1]
    if len(failures) > 1 or len(failures) == trials > 0:
        raise CompileError(
            f"ethosc's reading of the model does not give {source.runtime}'s {failures[0]}. "
            "Nothing was written. This is a fault in ethosc; please report it."
        )


def _varied(
    samples: Sequence[Sequence[Tensor]], count: int
) -> Iterator[tuple[bool, Sequence[Tensor]]]:
    """Distinct samples, and noise around the first if there are too few. Each says which it is."""
    distinct: list[Sequence[Tensor]] = []
    for sample in samples:
        is_new = not any(all(map(torch.equal, sample[:count], x)) for x in distinct)
        if is_new and len(distinct) < _TRIALS:
            distinct.append(sample)
            yield True, sample
    random = torch.Generator().manual_seed(0)

    def noisy(x: Tensor) -> Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        spread = float(x.float().std(correction=0)) or 1.0
        return x + (torch.randn(x.shape, generator=random) * spread).to(x.dtype)

    for _ in range(_TRIALS - len(distinct)):
        yield False, [noisy(x) for x in distinct[0]]


def _with_ordered_ties(old: Call, call: Call) -> Call | None:
    """Other runtimes put the lower index first among equal values, where PyTorch has no order."""

    def top_k(x: Tensor, count: int, dim: int, largest: bool, *_: Any) -> list[Tensor]:
        return [y.narrow(dim, 0, count) for y in x.sort(dim=dim, descending=largest, stable=True)]

    return replace(call, op=top_k) if call.op is aten.topk.default else None


def _clipped(call: Call, value: Any) -> Any:
    return value.clamp(call.quant.low, call.quant.high) if call.quant else value


def _rounded(call: Call, value: Any) -> Any:
    if not call.quant:
        return value
    return (_clipped(call, value) / call.quant.scale).round() * call.quant.scale


def _is_close(actual: Tensor, unrounded: Tensor, wanted: Any) -> bool:
    """In a deep quantized model, one level that tips makes many after it tip. So a result may be
    off by as much as rounding itself changes it."""
    if not isinstance(wanted, Tensor):
        return True
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not wanted.is_floating_point():
        allowed = 1 + wanted.numel() // 10 + 2 * int((actual != unrounded).sum())
        return int((actual != wanted).sum()) <= allowed
    finite = wanted.isfinite()
    error, rounding, size = (
        float(x[finite].double().norm()) for x in (actual - wanted, actual - unrounded, wanted)
    )
    return error <= _SHARE * size + 2 * rounding + 1e-4 * wanted.numel() ** 0.5
