"""The NPU's built-in tanh and sigmoid, which give the results of TFLite's int16 kernels."""

from __future__ import annotations

from enum import Enum

import numpy as np

from ethosc.errors import SimulationError
from ethosc.target.activations import SIGMOID_KNOTS


class BuiltIn(Enum):
    TANH = "tanh"
    SIGMOID = "sigmoid"

    def require_modelled(self, result: np.dtype) -> BuiltIn:
        if result != np.int16:
            raise SimulationError(f"the built-in {self.value} is not modelled for {result}")
        return self

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """The input's scale is 1 / (3 * 4096), and the output's is 2**-15."""
        # tanh(x) = 2 * sigmoid(2 * x) - 1, and the knots are 512 steps apart.
        is_tanh = self is BuiltIn.TANH
        segment, rest = np.divmod(np.minimum(np.abs(values) << is_tanh, 255 * 512), 512)
        left, right = (SIGMOID_KNOTS.take(segment + step, mode="clip") for step in (0, 1))
        over_half = (left << 9) + (right - left) * rest - (1 << 24)
        if is_tanh:
            return np.sign(values) * (over_half + 256 >> 9)
        return (1 << 14) + np.sign(values) * np.minimum(over_half + 512 >> 10, (1 << 14) - 1)
