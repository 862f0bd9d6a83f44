"""Pooling and reductions. A 1x1 sum is also how the NPU copies, rescales and transposes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import FeatureMap, MapShape, output_shape
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.scaling import Rounding
from ethosc.sim.u85.accumulators import Accumulators
from ethosc.sim.u85.scales import ScaleRegister, global_scale
from ethosc.sim.u85.storage import require_in_memory
from ethosc.sim.window import SlidingWindow

_INDEX_SHIFT = 16
"""An argmax's index is shifted left by this many bits. The content of the low bits is unknown."""
_LARGEST_AVERAGE = 8


class U85PoolingMode(IntEnum):
    MAX_POOL = 0
    AVERAGE_POOL = 1
    REDUCE_SUM = 2
    SUM_POOL = 3
    PASS = 4
    """Adds nothing to the accumulators. It copies wide elements, which are preloaded into them."""
    MIN_POOL = 5
    ARGMAX_X = 6
    ARGMAX_Y = 7


@dataclass(slots=True)
class U85Pooling:
    mode: U85PoolingMode
    input: FeatureMap | None
    window: SlidingWindow
    shape: MapShape
    accumulators: Accumulators

    @classmethod
    def decode(cls, registers: Registers, parameter: int) -> U85Pooling:
        if parameter > U85PoolingMode.ARGMAX_Y:
            raise SimulationError(f"pooling mode {parameter} is not modelled")
        mode, shape = U85PoolingMode(parameter), output_shape(registers)
        window, accumulators = SlidingWindow.decode(registers), Accumulators.decode(registers)
        if mode is U85PoolingMode.PASS:
            if accumulators.preload is None:
                raise SimulationError("it has no input")
            return cls(mode, None, window, shape, accumulators)
        if not accumulators.start_from_zero or accumulators.drain is None:
            raise SimulationError("pooling with kept or preloaded accumulators is not modelled")
        _require_modelled(mode, window, registers)
        if mode is U85PoolingMode.AVERAGE_POOL and window.kernel != (1, 1):
            _ignore_scale(accumulators, window)
        require_in_memory(registers, "IFM")
        depth = registers["IFM_DEPTH_M1"] + 1 if mode is U85PoolingMode.REDUCE_SUM else shape[2]
        source = window.decode_input(registers, depth)
        wide_modes = (U85PoolingMode.MAX_POOL, U85PoolingMode.MIN_POOL, U85PoolingMode.REDUCE_SUM)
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
            case U85PoolingMode.MAX_POOL:
                return window.maximum(values)
            case U85PoolingMode.MIN_POOL:
                return -window.maximum(-values)
            case U85PoolingMode.AVERAGE_POOL:
                return window.average(window.total(values))
            case U85PoolingMode.REDUCE_SUM:
                return window.total(values).sum(axis=2, keepdims=True)
            case U85PoolingMode.ARGMAX_X:
                return window.slide(values)[:, :, 0].argmax(axis=2) << _INDEX_SHIFT
            case U85PoolingMode.ARGMAX_Y:
                return window.slide(values)[:, :, :, 0].argmax(axis=2) << _INDEX_SHIFT
        return window.total(values)

    def __str__(self) -> str:
        if self.input is None:
            return self.accumulators.describe("pass")
        return self.accumulators.describe(f"{self.mode.name.lower()} {self.window}", self.input)


def _ignore_scale(accumulators: Accumulators, window: SlidingWindow) -> None:
    """An average has a divider of its own. Vela 5 writes a scale of 1, and Vela 4.5 one of
    1 / count. Both mean the plain average, so what any other scale would do is not known."""
    assert accumulators.drain
    scale, output = accumulators.drain
    factor = scale.multiplier / 2**scale.shift if isinstance(scale, ScaleRegister) else 0
    if factor != 1 and not math.isclose(factor * math.prod(window.kernel), 1, rel_tol=1e-6):
        raise SimulationError(f"an average with a scale of {scale} is not modelled")
    accumulators.drain = ScaleRegister(1, 0, Rounding.NATURAL, 0), output


def _require_modelled(mode: U85PoolingMode, window: SlidingWindow, registers: Registers) -> None:
    if mode is U85PoolingMode.REDUCE_SUM:
        if output_shape(registers)[2] != 1 or window.kernel != (1, 1):
            raise SimulationError("a sum over channels needs a 1x1 kernel and one output")
    elif mode is U85PoolingMode.AVERAGE_POOL and max(window.kernel) > _LARGEST_AVERAGE:
        raise SimulationError(f"an average over {window} is not modelled")
    elif mode in (U85PoolingMode.ARGMAX_X, U85PoolingMode.ARGMAX_Y):
        across = window.kernel[mode is U85PoolingMode.ARGMAX_Y]
        only_index = ScaleRegister(1, _INDEX_SHIFT, Rounding.FLOOR, 0)
        if across != 1 or window.padded or global_scale(registers) != only_index:
            raise SimulationError("an argmax is modelled only as the index along one line")
