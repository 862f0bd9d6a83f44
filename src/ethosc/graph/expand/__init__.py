"""Ops that are computed with simpler ones, in files by topic. Importing this registers them."""

from ethosc.graph.expand import (  # noqa: F401
    arithmetic,
    layers,
    matmul,
    norms,
    quantized,
    recurrent,
    reductions,
    shapes,
)
