"""DMA that gathers or scatters rows, at indices that it reads from memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ethosc.errors import SimulationError
from ethosc.sim.feature_map import require_modest
from ethosc.sim.memory import MAX_REGION_BYTES, Block, ByteRange
from ethosc.sim.operation import Footprint, Machine
from ethosc.sim.registers import Registers
from ethosc.sim.transfer import Transfer

_INTERNAL, _INDEXED = 0x100, 0x800
_BYTE, _INDEX = np.dtype(np.uint8), np.dtype("<i4")


@dataclass(slots=True)
class IndexedTransfer:
    """Both ends are (batches, rows, bytes). The indexed one has every row that may be chosen."""

    source: Block
    target: Block
    indices: Block
    scatters: bool

    def footprint(self) -> Footprint:
        return Footprint([self.source, self.indices], [self.target])

    def execute(self, machine: Machine) -> None:
        memory = machine.memory
        indices, rows = memory.read(self.indices).copy(), memory.read(self.source)
        count = (self.target if self.scatters else self.source).shape[1]
        if indices.min() < 0 or indices.max() >= count:
            raise SimulationError(f"it reads an index outside 0 to {count - 1}")
        chosen = np.arange(len(indices))[:, None], indices
        if self.scatters:
            memory.write(self.target, rows.copy(), chosen)
        else:
            memory.write(self.target, rows[chosen])

    def __str__(self) -> str:
        source, target, indices = (
            ByteRange(block.region, block.address, 0)
            for block in (self.source, self.target, self.indices)
        )
        name, rows = "scatter" if self.scatters else "gather", math.prod(self.indices.shape)
        text = f"{name} {rows} rows of {self.source.shape[2]} bytes indices={indices}"
        return f"{text}: {source} -> {target}"


def decode_transfer(registers: Registers) -> Transfer | IndexedTransfer:
    source, target = registers["DMA0_SRC_REGION"], registers["DMA0_DST_REGION"]
    dimensions = 1 + (source >> 9 & 3)
    if not (source | target) & _INDEXED:
        if dimensions > 1:
            raise SimulationError("strided DMA without indices is not modelled")
        return Transfer.decode(registers)
    if source & target & _INDEXED or (source | target) & _INTERNAL or dimensions > 3:
        raise SimulationError(f"DMA between regions {source:#x} and {target:#x} is not modelled")
    rows = registers["DMA0_SIZE0"] if dimensions > 1 else 1
    batches = registers["DMA0_SIZE1"] if dimensions > 2 else 1
    length, choices = registers["DMA0_LEN"], (registers["DMA0_IDX_MAX"] & 0x7FFFFFFF) + 1
    require_modest((batches, rows, length))
    if not batches * rows * length or batches * choices * length > MAX_REGION_BYTES:
        raise SimulationError("an indexed DMA of this size is not modelled")

    def end(name: str, bits: int) -> Block:
        indexed = bits & _INDEXED
        row_stride = registers.stride(f"{name}_STRIDE0") if indexed or dimensions > 1 else 0
        batch_stride = registers.stride(f"{name}_STRIDE1") if dimensions > 2 else 0
        shape = batches, choices if indexed else rows, length
        return Block(bits & 7, registers[name], shape, (batch_stride, row_stride, 1), _BYTE)

    skip = registers.stride("DMA0_IDX_SKIP1") if dimensions > 2 else 0
    strides = rows * _INDEX.itemsize + skip, _INDEX.itemsize
    region = registers["DMA0_IDX_REGION"] & 7
    indices = Block(region, registers["DMA0_IDX"], (batches, rows), strides, _INDEX)
    scatters = bool(target & _INDEXED)
    return IndexedTransfer(end("DMA0_SRC", source), end("DMA0_DST", target), indices, scatters)
