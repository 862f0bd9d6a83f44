"""Register commands for operations, from the generator of Vela's older compiler.

This is the only user of those internal modules. They are worth depending on because they also work
out what the simulator cannot check: the blocks' share of internal RAM, and block dependencies.
`ethosu.vela.api` has functions for this, but they print warnings about a default configuration.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ethosu.vela import api
from ethosu.vela import architecture_features as features
from ethosu.vela import register_command_stream_generator as registers

from ethosc.sim.kernels import round_up
from ethosc.sim.memory import SHRAM, ByteRange
from ethosc.sim.scaling import Rounding
from ethosc.sim.transfer import Transfer
from ethosc.stream.runtime_weights.operations import LookUp, MapView, WeightedSum
from ethosc.target import CHIPS

_INTERNAL_RAM = SHRAM | 3
_ROUNDINGS = {
    Rounding.DOUBLE: api.NpuRoundingMode.TFL,
    Rounding.FLOOR: api.NpuRoundingMode.TRUNCATE,
    Rounding.NATURAL: api.NpuRoundingMode.NATURAL,
}


class Generator:
    def __init__(self, chip: str) -> None:
        self._accelerator = api.NpuAccelerator[chip.title().replace("-", "_")]
        # The commands do not depend on the memory system, so the chip's usual one will do.
        system = CHIPS[chip].system_config, CHIPS[chip].memory_mode
        files = [str(Path(features.CONFIG_FILES_PATH, "Arm", "vela.ini"))]
        blockdep = features.ArchitectureFeatures.MAX_BLOCKDEP
        self._arch = features.ArchitectureFeatures(files, chip, *system, blockdep, False, None)
        self._blocks: dict[tuple[object, ...], Any] = {}

    def commands(self, operations: Iterable[Transfer | LookUp | WeightedSum]) -> list[int]:
        limits = dict.fromkeys(range(8), self._arch.max_address_offset)
        limits[_INTERNAL_RAM] = self._arch.shram_size_bytes
        described = list(map(self._described, operations))
        return list(registers.generate_command_stream(described, self._arch, False, limits))

    def constant_weights(self, gains: np.ndarray) -> bytes:
        """For one core, of a convolution with one input of 8 bits and up to 8 outputs."""
        volume, order = gains.reshape(-1, 1, 1, 1), api.NpuBlockTraversal.DEPTH_FIRST
        return bytes(api.npu_encode_weights(self._accelerator, volume, (1, 1), 8, 8, False, order))

    def _described(self, operation: Transfer | LookUp | WeightedSum) -> Any:
        if isinstance(operation, Transfer):
            return api.NpuDmaOperation(_range(operation.source), _range(operation.target))
        source, target = operation.source, operation.target
        result = _pooling(operation) if isinstance(operation, LookUp) else _convolution(operation)
        result.ifm, result.ofm = _feature_map(source), _feature_map(target)
        result.kernel = api.NpuKernel(1, source.shape[0] - target.shape[0] + 1)
        result.padding = api.NpuPadding(0, 0, 0, 0)
        if (key := (type(operation), source.shape, target.shape)) not in self._blocks:
            self._blocks[key] = self._largest_block(result)
        result.block_config = self._blocks[key]
        return result

    def _largest_block(self, operation: Any) -> Any:
        unit, most, shape = self._arch.ofm_ublock, self._arch.ofm_block_max, operation.ofm.shape
        heights = range(round_up(min(shape.height, most.height), unit.height), 0, -unit.height)
        widths = range(round_up(min(shape.width, most.width), unit.width), 0, -unit.width)
        cores = max(len(operation.weights), 1)
        depth = round_up(shape.depth, unit.depth * cores)
        for height, width in sorted(itertools.product(heights, widths), key=lambda x: -x[0] * x[1]):
            operation.block_config = api.NpuShape3D(height, width, depth)
            try:
                registers.get_arch_block_config(
                    operation, api.NpuBlockTraversal.DEPTH_FIRST, self._arch
                )
            except AssertionError:  # That is how it says that the block does not fit.
                continue
            break
        return operation.block_config


@functools.cache
def scale_record(bias: int, multiplier: int, shift: int) -> bytes:
    return bytes(api.npu_encode_bias(np.int64(bias), multiplier, shift))


def _pooling(operation: LookUp) -> Any:
    result = api.NpuPoolingOperation(api.NpuPoolingOp.AVERAGE)
    result.fused_quantize = True
    result.activation = api.NpuActivation(api.NpuActivationOp.TABLE_LOOKUP)
    result.activation.min, result.activation.max = operation.low, operation.high
    return result


def _convolution(operation: WeightedSum) -> Any:
    result, scaling = api.NpuConv2DOperation(), operation.scaling
    result.block_traversal = api.NpuBlockTraversal.DEPTH_FIRST
    result.weights = list(map(_range, operation.weights))
    result.biases = list(map(_range, operation.scales))
    result.rounding_mode = _ROUNDINGS[scaling.rounding]
    result.activation = api.NpuActivation(api.NpuActivationOp.NONE_OR_RELU)
    result.activation.min = scaling.low - operation.target.zero_point
    result.activation.max = scaling.high - operation.target.zero_point
    return result


def _range(span: ByteRange) -> Any:
    region = _INTERNAL_RAM if span.region == SHRAM else span.region
    return api.NpuAddressRange(region, span.address, span.length)


def _feature_map(view: MapView) -> Any:
    height, width, _ = view.shape
    result = api.NpuFeatureMap()
    result.data_type = api.NpuDataType[view.dtype.name.upper()]
    result.region, result.shape = view.region, api.NpuShape3D(*view.shape)
    result.tiles = api.NpuTileBox(height, height, width, [view.address, 0, 0, 0])
    result.strides = api.NpuShape3D(*view.strides, view.dtype.itemsize)
    result.quantization = api.NpuQuantization(1.0, view.zero_point)
    return result
