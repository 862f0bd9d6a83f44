"""What a trained model brings to the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

Sample = tuple[Tensor, ...]
Run = Callable[..., Sequence[Tensor]]
"""One inference: the input tensors, to every output."""


@dataclass(frozen=True)
class Task:
    model: nn.Module | Path
    """A module, or an ONNX file."""
    calibration: list[Sample]
    unseen: list[Sample]
    score: Callable[[Run], float]


def in_float(model: nn.Module | Path) -> Run:
    if isinstance(model, Path):
        import onnxruntime

        session = onnxruntime.InferenceSession(model)
        name = session.get_inputs()[0].name
        return lambda x: list(map(torch.from_numpy, session.run(None, {name: x.numpy()})))

    @torch.no_grad()
    def run(*inputs: Tensor) -> Sequence[Tensor]:
        result = model(*inputs)
        return [result] if isinstance(result, Tensor) else result

    return run


def first_outputs(run: Run, samples: Sequence[Sample]) -> Tensor:
    return torch.cat([run(*sample)[0] for sample in samples])


def share_equal(ours: Tensor, theirs: Tensor) -> float:
    return float(ours.eq(theirs).double().mean())


def share_right(ours: Sequence[Sequence[str]], theirs: Sequence[Sequence[str]]) -> float:
    """One less the rate of edits, of characters or of words."""
    from rapidfuzz.distance import Levenshtein

    return 1 - sum(map(Levenshtein.distance, ours, theirs)) / sum(map(len, theirs))
