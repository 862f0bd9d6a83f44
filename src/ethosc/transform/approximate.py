"""The rewrites that change low bits. They come before accuracy is measured, and tuning after."""

from __future__ import annotations

from collections.abc import Sequence

from ethosc import ir
from ethosc.target import Limits
from ethosc.transform.adds import snap_gains
from ethosc.transform.layout import lay_out
from ethosc.transform.simplify import absorb
from ethosc.transform.upsampling import fold_upsampling


def approximate(
    graph: ir.Graph, watched: Sequence[ir.Node], limits: Limits, *, smallest: bool
) -> tuple[ir.Graph, Sequence[ir.Node]]:
    """With it come the nodes that stand for `watched`. Those know nothing of a fold.

    For the `smallest` SRAM nothing is folded, since strips of the plain graph take less.
    """
    if not limits.fast_adds:
        count = len(graph.outputs)
        ends = snap_gains(ir.Graph(graph.inputs, (*graph.outputs, *watched))).outputs
        graph, watched = ir.Graph(graph.inputs, ends[:count]), ends[count:]
    if not smallest and _may_upsample(graph):
        laid_out = absorb(lay_out(absorb(graph)))
        folded = fold_upsampling(laid_out)
        graph = graph if folded is laid_out else folded
    return graph, watched


def _may_upsample(graph: ir.Graph) -> bool:
    grows = (
        isinstance(node.op, ir.Take | ir.Resample) and node.size > node.inputs[0].size
        for node in graph.nodes
    )
    return any(grows) and any(node.match(ir.Conv) for node in graph.nodes)
