"""torchao observers that put no floor under a scale, and that know a mask from a value."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torchao.quantization.pt2e import MovingAverageMinMaxObserver, ObserverBase

from ethosc.errors import CompileWarning
from ethosc.graph.qparams import QParams
from ethosc.ir import INT8, INT16
from ethosc.quantize.ranges import Histogram, mask_depth, mask_floor
from ethosc.quantize.samples import MIN_TO_HOLD_OUT

SMALLEST_SCALE = 2.0**-60


class RangeObserver(ObserverBase):  # type: ignore[misc]
    """For calibration: the ranges that `ethosc.compile` would consider."""

    def __init__(
        self, dtype: torch.dtype, quant_min: int, quant_max: int, qscheme: torch.qscheme,
        margin: float = 0.0, clip: bool = True, restores: bool = False, **_: Any,
    ) -> None:  # fmt: skip
        """One that `restores` reads a buffer, and undoes what calibration did to it."""
        super().__init__(dtype)
        self.restores = restores
        self.quant_min, self.quant_max, self.qscheme = quant_min, quant_max, qscheme
        self.range, self.clip, self.batches = Histogram(margin), clip, 0

    def forward(self, x: Tensor) -> Tensor:
        if self.restores and not self.batches:
            self._first = x, x.detach().clone()
        self.range.observe(x.cpu())
        self.batches += 1
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self.batches:
            message = (
                "No calibration data was run through the prepared model, so its ranges are guesses."
            )
            warnings.warn(message, CompileWarning, stacklevel=1)
        elif self.restores:
            self._first[0].detach().copy_(self._first[1])
        dtype = INT8 if self.dtype == torch.int8 else INT16
        quant = self.range.choose(dtype, clip=self.clip, headroom=self.batches >= MIN_TO_HOLD_OUT)
        if dtype is INT8 and (self.quant_min, self.quant_max) != (INT8.min, INT8.max):
            scale = (quant.high - quant.low) / (self.quant_max - self.quant_min)
            quant = QParams(scale, self.quant_min + round(-quant.low / scale), dtype)
        return torch.tensor([quant.scale]), torch.tensor([quant.zero_point])


class TrainingObserver(MovingAverageMinMaxObserver):  # type: ignore[misc]
    """For QAT, where ranges must follow the weights as they change."""

    def __init__(self, margin: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "eps": SMALLEST_SCALE})
        self.margin = margin

    def forward(self, x: Tensor) -> Tensor:
        values = x.detach()
        masked = values <= mask_floor(self.margin)
        if masked.any() and not masked.all():
            lowest = values[~masked].min() - mask_depth(self.margin)
            values = torch.where(masked, lowest, values)
        super().forward(values)
        return x
