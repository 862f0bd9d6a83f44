"""torchao observers with no minimum scale, whose ranges are not stretched by attention masks."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchao.quantization.pt2e import MovingAverageMinMaxObserver, ObserverBase

from ethosc.errors import CompileWarning
from ethosc.ir import INT8, INT16
from ethosc.quantize.calibration.bounds import holding
from ethosc.quantize.calibration.histogram import Histogram, mask_depth, mask_floor
from ethosc.quantize.calibration.samples import MIN_SAMPLES

SMALLEST_SCALE = 2.0**-60


class RangeObserver(ObserverBase):  # type: ignore[misc]
    """The calibration observer. It chooses ranges from a histogram, as `ethosc.compile` does."""

    def __init__(
        self, dtype: torch.dtype, quant_min: int, quant_max: int, qscheme: torch.qscheme,
        margin: float = 0.0, clip: bool = True, required: Sequence[float] = (), **_: Any,
    ) -> None:  # fmt: skip
        """The range holds the `required` values, even if calibration never comes near them."""
        super().__init__(dtype)
        self.required = required
        self.quant_min, self.quant_max, self.qscheme = quant_min, quant_max, qscheme
        self.range, self.clip, self.batches = Histogram(margin), clip, 0

    def forward(self, x: Tensor) -> Tensor:
        self.range.observe(x.cpu())
        self.batches += 1
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self.batches:
            message = (
                "No calibration data was run through the prepared model, so its ranges are guesses."
            )
            warnings.warn(message, CompileWarning, stacklevel=1)
        dtype = INT16 if self.dtype == torch.int16 else INT8
        # An observer cannot see the model's error, so it uses a fixed, moderate headroom.
        headroom = (0.7 if dtype is INT8 else 1.0) if self.batches >= 2 * MIN_SAMPLES else 0.0
        quant = holding(self.range.choose(dtype, clip=self.clip, headroom=headroom), self.required)
        steps = self.quant_max - self.quant_min
        if self.qscheme == torch.per_tensor_symmetric:
            zero_point = (self.quant_min + self.quant_max + 1) // 2
            scale = max(-quant.low - quant.scale, quant.high) / (self.quant_max - zero_point)
        else:
            scale = (quant.high - quant.low) / steps
            zero_point = self.quant_min + round(-quant.low / scale)
        return torch.tensor([scale]), torch.tensor([zero_point])


class TrainingObserver(MovingAverageMinMaxObserver):  # type: ignore[misc]
    """For QAT, where ranges must follow the weights as they change."""

    def __init__(self, margin: float = 0.0, required: Sequence[float] = (), **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "eps": SMALLEST_SCALE})
        self.margin, self.required = margin, required

    def forward(self, x: Tensor) -> Tensor:
        values = x.detach()
        masked = values <= mask_floor(self.margin)
        if masked.any() and not masked.all():
            lowest = values[~masked].min() - mask_depth(self.margin)
            values = torch.where(masked, lowest, values)
        if self.required:
            values = torch.cat([values.flatten(), values.new_tensor(self.required)])
        super().forward(values)
        return x
