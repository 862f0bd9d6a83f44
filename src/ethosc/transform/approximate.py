"""The rewrites that change low bits. They come before accuracy is measured, and tuning after."""

from __future__ import annotations

from ethosc import ir
from ethosc.target import Limits
from ethosc.transform.adds import snap_gains
from ethosc.transform.layout import lay_out
from ethosc.transform.simplify import absorb
from ethosc.transform.upsampling import fold_upsampling


def approximate(graph: ir.Graph, limits: Limits) -> ir.Graph:
    if _may_upsample(graph):
        laid_out = absorb(lay_out(absorb(graph)))
        folded = fold_upsampling(laid_out)
        graph = graph if folded is laid_out else folded
    return graph if limits.fast_adds else snap_gains(graph)


def _may_upsample(graph: ir.Graph) -> bool:
    grows = (
        isinstance(node.op, ir.Take | ir.Resample) and node.size > node.inputs[0].size
        for node in graph.nodes
    )
    return any(grows) and any(node.match(ir.Conv) for node in graph.nodes)
