"""The ways to run each general op on a chip. Importing this registers them all."""

from ethosc.transform.forms import (  # noqa: F401
    convolution,
    elementwise,
    matmul,
    patches,
    reductions,
    resample,
    take,
    transpose,
    windows,
)
from ethosc.transform.forms.registry import NATIVE, Form, is_legal, offered

__all__ = ["NATIVE", "Form", "is_legal", "offered"]
