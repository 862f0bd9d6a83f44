"""The table behind the NPU's built-in sigmoid and tanh, which TFLite's int16 kernels share."""

import numpy as np

# These knots are one above the nearest integer, which centres the error of interpolating.
_RAISED = [
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41,
    43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
]  # fmt: skip

SIGMOID_KNOTS = np.rint(65536 / (1 + np.exp(np.arange(256) / -24))).astype(np.int64)
"""The sigmoid of i / 24, in steps of 2**-16."""
SIGMOID_KNOTS[_RAISED] += 1
