"""One lowering rule for each ATen op, in files by topic. Importing this registers them."""

from ethosc.lower.rules import (  # noqa: F401
    convolution,
    elementwise,
    indexing,
    integer_graph,
    matmul,
    movement,
    norms,
    pooling,
    reductions,
    resampling,
)
