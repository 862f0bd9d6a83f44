"""Joins nearest resizes of rows and of columns, where the chip can do both in one operation."""

from __future__ import annotations

import math

import numpy as np

from ethosc import ir
from ethosc.ir import INT32, Node
from ethosc.target import Limits
from ethosc.transform.rewrite import Rules, Uses


def repeat_factor(node: Node[ir.Take]) -> int | None:
    """How often it takes each position, if it takes them all in turn and equally often."""
    length, indices = node.inputs[0].shape[node.op.axis], node.op.indices
    factor = len(indices) // length
    repeats = min(length, factor) > 1 and np.array_equal(
        indices, np.arange(length * factor) // factor
    )
    return factor if repeats else None


def nearest_sampling(node: Node[ir.Take]) -> ir.Sampling | None:
    """If it resizes, taking the pixel under each result's first edge or under its centre."""
    length, indices = node.inputs[0].shape[node.op.axis], node.op.indices
    common = math.gcd(length, len(indices))
    step, unit = 2 * length // common, 2 * len(indices) // common
    for offset in -unit // 2, (step - unit) // 2:
        sampling = ir.Sampling(len(indices), step, offset, unit)
        if np.array_equal(sampling.nearest(length), indices):
            return sampling
    return None


def join_repeats(graph: ir.Graph, limits: Limits) -> ir.Graph:
    rules = Rules()

    @rules.rule(ir.Take)
    def join(node: Node[ir.Take], uses: Uses) -> Node | None:
        inner = node.inputs[0].match(ir.Take)
        if not inner or uses(inner) > 1 or node.rank != 4 or node.dtype is INT32:
            return None
        takes, (x,) = {take.op.axis: take for take in (node, inner)}, inner.inputs
        if set(takes) != {1, 2}:
            return None
        down, across = repeat_factor(takes[1]), repeat_factor(takes[2])
        if down and across and limits.upscales(x.shape, down, across):
            return ir.Repeat(down, across)(x)
        if not limits.resize:
            # Every chip can read each pixel as four, and Vela does so up to three times in turn.
            fits = x.shape[0] == 1 and max(node.shape) <= limits.axis and min(x.shape[1:3]) > 1
            return (
                ir.Repeat(down, down)(x) if fits and down == across and down in (2, 4, 8) else None
            )
        rows, columns = nearest_sampling(takes[1]), nearest_sampling(takes[2])
        if rows and columns and samples(x.shape, rows, columns, limits):
            return ir.ResizeAny(rows, columns, bilinear=False)(x)
        return None

    return rules(graph)


def samples(shape: ir.Shape, rows: ir.Sampling, columns: ir.Sampling, limits: Limits) -> bool:
    """Whether one operation can resize an NHWC tensor so."""

    def fits(each: ir.Sampling, length: int) -> bool:
        steps = each.unit <= min(2048, 256 * each.step) and each.step < 16 * each.unit
        edges = -each.unit <= each.offset < each.unit and -16 * each.unit <= each.border(length)
        return steps and edges and each.border(length) < each.unit and length > 1

    larger = (shape[0], max(shape[1], rows.count), max(shape[2], columns.count), shape[3])
    return limits.upscales(larger, 1, 1) and fits(rows, shape[1]) and fits(columns, shape[2])
