"""The constants of a rescheduled stream, with weights encoded again for new slices and blocks.

This is the only user of Vela's weight encoder.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from ethosu import mlw_codec

from ethosc.formats.payload import CONSTANTS
from ethosc.sim.kernels import Traversal, round_up
from ethosc.sim.u55.weights import U55WeightOrder
from ethosc.stream.dataflow import ALIGNMENT, Task
from ethosc.stream.footprint import WEIGHT_STREAMS, Access
from ethosc.stream.geometry import SUB_KERNEL, Kind, block_of
from ethosc.stream.system import System

_SCALE_RECORD_BYTES = 10
_INPUT_GROUP = 8


class Stream(NamedTuple):
    """The scales or the weights that one core reads for a kernel."""

    name: str
    key: Hashable
    """Streams with equal keys have the same bytes."""
    size: int
    data: bytes | None
    """None if the size is only an estimate."""


class WeightEncoder:
    def __init__(self, constants: bytes, system: System) -> None:
        self._constants, self._system = constants, system
        self._unpack = functools.lru_cache(2)(self._unpacked)
        self._encoded: dict[Hashable, bytes] = {}

    def streams(self, task: Task, channels: range, block_depth: int, exact: bool) -> list[Stream]:
        """Unless `exact`, nothing is encoded, and the sizes follow from those of the original."""
        assert task.geometry
        depth, original = task.geometry.depth, block_of(task.operation.registers)[2]
        is_same_order = block_depth == original or min(block_depth, original) >= depth
        if len(channels) == depth and is_same_order:
            return [
                Stream(
                    x.name,
                    (x.start, x.end),
                    x.end - x.start,
                    self._constants[x.start : x.end] if exact else None,
                )
                for x in task.weights
            ]
        cores, found = len(task.weights) // 2, []
        for access in task.weights:
            core = WEIGHT_STREAMS.index(access.name) // 2
            first, count = channels.start // cores, len(channels[core::cores])
            key = access.start, channels.start, channels.stop, block_depth
            data = None
            if access.name.startswith("SCALE"):
                start, size = (
                    access.start + first * _SCALE_RECORD_BYTES,
                    count * _SCALE_RECORD_BYTES,
                )
                data = self._constants[start : start + size]
            elif exact:
                if key not in self._encoded:
                    self._encoded[key] = self._encode(task, channels, block_depth, core)
                size = len(data := self._encoded[key])
            else:
                size = (access.end - access.start) * len(channels) // depth + ALIGNMENT // 2
            found.append(Stream(access.name, key, round_up(size, ALIGNMENT), data))
        return found

    def _encode(self, task: Task, channels: range, block_depth: int, core: int) -> bytes:
        """Two cores take channels in turn, and each has half of every block."""
        geometry, cores = task.geometry, len(task.weights) // 2
        assert geometry
        is_depthwise = geometry.kind is Kind.DEPTHWISE
        order = U55WeightOrder(
            Traversal.decode(task.operation.registers["KERNEL_STRIDE"], depthwise=is_depthwise),
            (geometry.y.taps, geometry.x.taps),
            (geometry.y.dilation, geometry.x.dilation),
            1 if is_depthwise else geometry.input_depth,
            geometry.depth,
            geometry.ifm.element_bytes,
            block_of(task.operation.registers)[2],
            self._system.micro_block[2],
            cores,
        )
        values = self._unpack(order, tuple(x for x in task.weights if x.name.startswith("WEIGHT")))
        share = values[..., channels.start + core : channels.stop : cores].transpose(3, 0, 1, 2)
        data, _ = mlw_codec.reorder_encode(
            _INPUT_GROUP, order.micro_block_depth, np.ascontiguousarray(share),
            (block_depth + cores - 1 - core) // cores, is_depthwise, geometry.part_kernel,
            8 * order.input_bytes, *(SUB_KERNEL // gap for gap in order.dilation),
        )  # fmt: skip
        return bytes(data)

    def _unpacked(self, order: U55WeightOrder, streams: tuple[Access, ...]) -> np.ndarray:
        return order.unpack(tuple(self._constants[x.start : x.end] for x in streams))


class ConstantPool:
    """The new constants: first the tables and feature maps of the original, then the weights."""

    def __init__(self, constants: bytes, tasks: Sequence[Task]) -> None:
        spans = sorted(
            (x.start // ALIGNMENT * ALIGNMENT, round_up(x.end, ALIGNMENT))
            for task in tasks
            for x in task.accesses
            if x.region == CONSTANTS and x not in task.weights
        )
        merged: list[list[int]] = []
        for start, end in spans:
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        self._starts, self._shifts = [start for start, _ in merged], []
        self._kept = b""
        for start, end in merged:
            self._shifts.append(len(self._kept) - start)
            self._kept += constants[start:end].ljust(end - start, b"\0")

    def shift(self, access: Access) -> int:
        """From the original address of a table or a feature map to its new one."""
        return self._shifts[bisect.bisect_right(self._starts, access.start) - 1]

    def with_streams(self, streams: Sequence[Stream]) -> tuple[bytes, dict[Hashable, int]]:
        """All the constants, and the address of each stream. Estimated streams are left out."""
        parts, addresses, size = [self._kept], dict[Hashable, int](), len(self._kept)
        for stream in streams:
            if stream.key not in addresses:
                addresses[stream.key], size = size, size + round_up(stream.size, ALIGNMENT)
                if stream.data is not None:
                    parts.append(stream.data.ljust(round_up(stream.size, ALIGNMENT), b"\0"))
        return b"".join(parts), addresses
