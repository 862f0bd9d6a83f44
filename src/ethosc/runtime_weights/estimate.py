"""Cycles for operations that Vela has not seen, from its estimates for like ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ethosc import ir
from ethosc.backend.cost import CYCLES_PER_KERNEL, CYCLES_PER_SCATTERED_WRITE, fetch_rate
from ethosc.backend.vela import Vela
from ethosc.formats.payload import CONSTANTS, FAST_SCRATCH, SCRATCH
from ethosc.runtime_weights.generator import Generator
from ethosc.runtime_weights.operations import LookUp, MapView, Stage, WeightedSum
from ethosc.sim.kernels import round_up
from ethosc.sim.transfer import Transfer

_AREAS = {CONSTANTS: "const", SCRATCH: "arena", FAST_SCRATCH: "cache"}
_SIDE = 32
"""Of the square of pixels on which a look-up is measured."""


class Estimator:
    def __init__(self, vela: Vela, generator: Generator) -> None:
        self._vela, self._generator = vela, generator
        self._by_vela = functools.cache(self._measure)

    def cycles(self, stages: Sequence[Stage]) -> tuple[int, int]:
        """As Vela would count them, and by the corrected cost. No two operations overlap."""
        plain = corrected = 0.0
        for operation in (operation for stage in stages for operation in stage):
            writes = 0 if isinstance(operation, Transfer) else _scattered_writes(operation.target)
            plain += (own := self._own_cycles(operation))
            corrected += max(own, CYCLES_PER_KERNEL, CYCLES_PER_SCATTERED_WRITE * writes)
        return round(plain), round(corrected)

    def traffic(self, region: int, size: int) -> float:
        """The cycles that so many bytes take on the bus. Internal RAM is not on it."""
        return size / fetch_rate(self._vela.target, _AREAS[region]) if region in _AREAS else 0

    def _own_cycles(self, operation: Transfer | LookUp | WeightedSum) -> float:
        if isinstance(operation, Transfer):
            return sum(
                self.traffic(x.region, x.length) for x in (operation.source, operation.target)
            )
        source, target = operation.source, operation.target
        if isinstance(operation, LookUp):
            # Vela charges each operation for loading its table, which here is done once.
            return self._by_vela(_table) * source.shape[0] * source.shape[1] / _SIDE**2
        passes = self._generator.block_count(operation)
        traffic = sum(self.traffic(x.region, x.length) for x in operation.scales)
        traffic += sum(self.traffic(x.region, passes * x.length) for x in operation.weights)
        traffic += sum(
            self.traffic(x.region, math.prod(x.shape) * x.dtype.itemsize) for x in (source, target)
        )
        dtype = ir.INT8 if target.dtype.itemsize == 1 else ir.INT16
        return max(traffic, self._by_vela(_convolution, source.shape, target.shape[2], dtype))

    def _measure(self, make: Callable[..., ir.Node], *sizes: object) -> int:
        node = make(*sizes)
        steps = self._vela.compile(ir.Graph(node.inputs, (node,)), profile=True).profile.steps
        return sum(step.cycles for step in steps)


def _scattered_writes(view: MapView) -> int:
    height, width, depth = view.shape
    return height if view.strides[1] == depth * view.dtype.itemsize else height * width


def _table() -> ir.Node:
    table = ir.Table(np.arange(127, -129, -1).astype(np.int8))
    return table(ir.Input((1, _SIDE, _SIDE, 8), ir.INT8)())


def _convolution(shape: ir.Shape, columns: int, dtype: ir.DType) -> ir.Node:
    """Its weights compress to nearly nothing, since the real ones are not among the constants."""
    taps, rows, depth = *shape[:2], round_up(shape[2], 32)
    weights = np.zeros((columns, taps, 1, depth), np.int8)
    weights[0, 0, 0, 0] = 1
    bias, out = np.zeros(columns, np.int64), ir.Requant.of(0.3, 0, dtype)
    op = ir.Conv(ir.Span(taps), ir.Span(), weights, bias, 1, 0, out)
    return op(ir.Input((1, taps, rows, depth), ir.INT8)())
