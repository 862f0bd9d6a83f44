"""Writing the .tflite that TFLite Micro runs: one `ethos-u` operator with a memory plan.

Field numbers follow TFLite's schema.fbs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from ethosc.errors import CompileError
from ethosc.formats import tflite_schema as schema
from ethosc.formats.metadata import KEY, Metadata, Port
from ethosc.formats.payload import Payload, Slot
from ethosc.formats.tflite_micro import padded

_NO_DATA, _COMMANDS, _CONSTANTS, _MEMORY_PLAN, _METADATA = range(5)


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str = "uint8"
    buffer: int = _NO_DATA
    offset: int = schema.UNPLANNED
    scale: float | None = None
    zero_point: int = 0


def write(payload: Payload, metadata: Metadata) -> bytes:
    metadata.require_describes(payload)
    fast_size, fast_offset = fast_scratch(metadata.fast_scratch_size, payload.scratch_size)
    tensors = [
        _Tensor("ethos_u_command_stream", (len(payload.commands),), buffer=_COMMANDS),
        _Tensor("read_only", (len(payload.weights),), buffer=_CONSTANTS),
        _Tensor("scratch", (payload.scratch_size,), offset=0),
        _Tensor("scratch_fast", (fast_size,), offset=fast_offset),
    ]
    buffers = range(schema.BUFFER_INPUTS)
    inputs = _add_ports(tensors, metadata.inputs, payload.inputs)
    outputs = _add_ports(tensors, metadata.outputs, payload.outputs)
    plan = np.array([0, 1, len(tensors), *(tensor.offset for tensor in tensors)], "<i4")
    contents = [b"", payload.commands, payload.weights, plan.tobytes(), metadata.to_bytes()]

    b = _Builder()
    buffer_tables = [b.table({0: b.aligned(data)} if data else {}) for data in contents]
    options = b.CreateByteVector(bytes(flexbuffers.Dumps(schema.OPERATOR_KIND)))
    operator = b.table({1: b.integers([*buffers, *inputs]), 2: b.integers(outputs), 5: options})
    graph = {
        0: b.tables([_tensor(b, tensor) for tensor in tensors]),
        1: b.integers(inputs),
        2: b.integers(outputs),
        3: b.tables([operator]),
        4: b.CreateString("main"),
    }
    custom = schema.CUSTOM_OPERATOR
    code = b.table({1: b.CreateString(schema.OPERATOR_NAME)}, int8={0: custom}, int32={3: custom})
    entries = [
        b.table({0: b.CreateString(name)}, int32={1: buffer})
        for name, buffer in ((schema.MEMORY_PLAN, _MEMORY_PLAN), (KEY, _METADATA))
    ]
    model = {
        1: b.tables([code]),
        2: b.tables([b.table(graph)]),
        3: b.CreateString("Compiled by ethosc"),
        4: b.tables(buffer_tables),
        6: b.tables(entries),
    }
    b.Finish(b.table(model, int32={0: schema.VERSION}), schema.IDENTIFIER)
    return bytes(b.Output())


def fast_scratch(needed: int, others: int) -> tuple[int, int]:
    """The size and offset of the fast scratch tensor, in an arena that holds `others` bytes.

    A driver without fast memory uses that offset, so the tensor must overlap nothing. A driver with
    fast memory fails if the tensor does not fit in it. So when no fast scratch is needed, the
    tensor is a small placeholder rather than an alias of the main scratch.
    """
    return (needed, padded(others)) if needed else (schema.ALIGNMENT, 0)


def _add_ports(tensors: list[_Tensor], ports: Sequence[Port], slots: Sequence[Slot]) -> list[int]:
    first = len(tensors)
    for port, slot in zip(ports, slots, strict=True):
        if slot.region != 1:
            raise CompileError(f"TFLite Micro needs {port.name!r} to lie in the scratch region")
        tensor = _Tensor(
            port.name,
            port.stored_shape,
            port.dtype,
            offset=slot.offset,
            scale=port.scale,
            zero_point=port.zero_point,
        )
        tensors.append(tensor)
    return list(range(first, len(tensors)))


def _tensor(b: _Builder, tensor: _Tensor) -> int:
    fields = {0: b.integers(tensor.shape), 3: b.CreateString(tensor.name, errors="replace")}
    if tensor.scale is not None:
        scales = b.CreateNumpyVector(np.array([tensor.scale], "<f4"))
        zero_points = b.CreateNumpyVector(np.array([tensor.zero_point], "<i8"))
        fields[4] = b.table({2: scales, 3: zero_points})
    return b.table(fields, int8={1: schema.TENSOR_TYPES[tensor.dtype]}, int32={2: tensor.buffer})


class _Builder(flatbuffers.Builder):  # type: ignore[misc]
    def table(
        self,
        references: dict[int, int],
        int8: dict[int, int] | None = None,
        int32: dict[int, int] | None = None,
    ) -> int:
        """Each argument maps field numbers to values."""
        int8, int32 = int8 or {}, int32 or {}
        self.StartObject(max([*references, *int8, *int32], default=-1) + 1)
        for field, reference in references.items():
            self.PrependUOffsetTRelativeSlot(field, reference, 0)
        for field, value in int32.items():
            self.PrependInt32Slot(field, value, 0)
        for field, value in int8.items():
            self.PrependInt8Slot(field, value, 0)
        return self.EndObject()

    def tables(self, references: list[int]) -> int:
        self.StartVector(4, len(references), 4)
        for reference in reversed(references):
            self.PrependUOffsetTRelative(reference)
        return self.EndVector()

    def integers(self, values: Sequence[int]) -> int:
        return self.CreateNumpyVector(np.array(values, "<i4"))

    def aligned(self, data: bytes) -> int:
        self.Prep(schema.ALIGNMENT, len(data))
        return self.CreateByteVector(data)
