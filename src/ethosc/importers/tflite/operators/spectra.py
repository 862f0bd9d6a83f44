"""The Fourier transform of real signals, and the operators that read its complex result."""

from typing import Any

from ethosc.graph.model import aten
from ethosc.importers.builder import call
from ethosc.importers.tflite.node import TfliteNode, converts, integers

_PARTS = {"COMPLEX_ABS": aten.abs.default, "REAL": aten.real.default, "IMAG": aten.imag.default}


@converts("RFFT2D")
def real_transform(node: TfliteNode, x: Any, lengths: Any) -> Any:
    """TensorFlow writes a 1-D transform as a 2-D transform with a single row."""
    rows, columns = integers(lengths)
    if rows == x.shape[-2] == 1:
        return call(aten.fft_rfft.default, x, columns, -1)
    return call(aten.fft_rfft2.default, x, [rows, columns], [-2, -1])


@converts(*_PARTS)
def part(node: TfliteNode, x: Any) -> Any:
    return call(_PARTS[node.name], x)
