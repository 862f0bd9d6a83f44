"""One converter for each ONNX op. Importing this registers them."""

from ethosc.importers.onnx.ops import (
    control,
    elementwise,
    fused,
    indexing,
    layers,
    norms,
    pooling,
    quantized,
    recurrent,
    reductions,
    resize,
    shapes,
    signal,
)

__all__ = [
    "control", "elementwise", "fused", "indexing", "layers", "norms", "pooling", "quantized",
    "recurrent", "reductions", "resize", "shapes", "signal",
]  # fmt: skip
