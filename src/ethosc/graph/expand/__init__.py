"""Ops that are computed with simpler ones, in files by topic. Importing this registers them."""

from ethosc.graph.expand import (  # noqa: F401
    arithmetic,
    binary,
    complex,
    fourier,
    indexing,
    layers,
    matmul,
    norms,
    patches,
    products,
    quantized,
    recurrent,
    reductions,
    shapes,
)
