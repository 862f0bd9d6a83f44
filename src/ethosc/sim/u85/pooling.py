"""Pooling and reductions. A 1x1 sum is also how the NPU copies, rescales and transposes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, Shape, output_shape
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import Rounding
from ethosc.sim.u85.accumulators import Accumulators
from ethosc.sim.u85.scales import ScaleRegister, global_scale
from ethosc.sim.u85.storage import require_in_memory
from ethosc.sim.window import Window

_INDEX_SHIFT = 16
"""An argmax has its index above this many bits. What they hold is not known."""
_LARGEST_AVERAGE = 8


class PoolingMode(IntEnum):
    MAX_POOL = 0
    AVERAGE_POOL = 1
    REDUCE_SUM = 2
    SUM_POOL = 3
    PASS = 4
    """Adds nothing to the accumulators. Wide elements are copied by preloading those."""
    MIN_POOL = 5
    ARGMAX_X = 6
    ARGMAX_Y = 7


@dataclass(slots=True)
class Pooling:
    mode: PoolingMode
    input: FeatureMap | None
    window: Window
    shape: Shape
    accumulators: Accumulators

    @classmethod
    def decode(cls, registers: Registers, parameter: int) -> Pooling:
        if parameter > PoolingMode.ARGMAX_Y:
            raise SimulationError(f"pooling mode {parameter} is not modelled")
        mode, shape = PoolingMode(parameter), output_shape(registers)
        window, accumulators = Window.decode(registers), Accumulators.decode(registers)
        if mode is PoolingMode.PASS:
            if accumulators.preload is None:
                raise SimulationError("it has no input")
            return cls(mode, None, window, shape, accumulators)
        if not accumulators.start_from_zero or accumulators.drain is None:
            raise SimulationError("pooling with kept or preloaded accumulators is not modelled")
        _require_modelled(mode, window, registers)
        require_in_memory(registers, "IFM")
        depth = registers["IFM_DEPTH_M1"] + 1 if mode is PoolingMode.REDUCE_SUM else shape[2]
        source = window.decode_input(registers, depth)
        wide_modes = (PoolingMode.MAX_POOL, PoolingMode.MIN_POOL, PoolingMode.REDUCE_SUM)
        if source.dtype.itemsize > 2 and mode not in wide_modes:
            raise SimulationError(f"{mode.name.lower()} of 32-bit input is not modelled")
        return cls(mode, source, window, shape, accumulators)

    def footprint(self) -> Footprint:
        return self.accumulators.footprint(self.input.blocks if self.input else [])

    def execute(self, machine: Machine) -> np.ndarray | None:
        if self.input is None:
            return self.accumulators.finish(machine, np.zeros(self.shape, np.int64))
        return self.accumulators.finish(machine, self._pool(self.input.read(machine.memory)))

    def _pool(self, values: np.ndarray) -> np.ndarray:
        window = self.window
        match self.mode:
            case PoolingMode.MAX_POOL:
                return window.maximum(values)
            case PoolingMode.MIN_POOL:
                return -window.maximum(-values)
            case PoolingMode.AVERAGE_POOL:
                return window.average(window.total(values))
            case PoolingMode.REDUCE_SUM:
                return window.total(values).sum(axis=2, keepdims=True)
            case PoolingMode.ARGMAX_X:
                return window.slide(values)[:, :, 0].argmax(axis=2) << _INDEX_SHIFT
            case PoolingMode.ARGMAX_Y:
                return window.slide(values)[:, :, :, 0].argmax(axis=2) << _INDEX_SHIFT
        return window.total(values)

    def __str__(self) -> str:
        if self.input is None:
            return self.accumulators.describe("pass")
        return self.accumulators.describe(f"{self.mode.name.lower()} {self.window}", self.input)


def _require_modelled(mode: PoolingMode, window: Window, registers: Registers) -> None:
    if mode is PoolingMode.REDUCE_SUM:
        if output_shape(registers)[2] != 1 or window.kernel != (1, 1):
            raise SimulationError("a sum over channels needs a 1x1 kernel and one output")
    elif mode is PoolingMode.AVERAGE_POOL and max(window.kernel) > _LARGEST_AVERAGE:
        raise SimulationError(f"an average over {window} is not modelled")
    elif mode in (PoolingMode.ARGMAX_X, PoolingMode.ARGMAX_Y):
        across = window.kernel[mode is PoolingMode.ARGMAX_Y]
        only_index = ScaleRegister(1, _INDEX_SHIFT, Rounding.FLOOR, 0)
        if across != 1 or window.padded or global_scale(registers) != only_index:
            raise SimulationError("an argmax is modelled only as the index along one line")
