"""Reading a .tflite that was compiled for the NPU. Field numbers follow TFLite's schema.fbs."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from ethosc.errors import InputError
from ethosc.formats import tflite_schema as schema
from ethosc.formats.flatbuffer import Flatbuffer, FlatTable
from ethosc.formats.metadata import Metadata, Port, numbered_key
from ethosc.formats.payload import Payload, Slot
from ethosc.formats.program import CpuCall, Endpoint, Instruction, NpuCall, PlannedTensor, Program

_DTYPES = {code: np.dtype(name) for name, code in schema.TENSOR_TYPES.items()}


def read(data: bytes) -> Program:
    if data[4:8] != schema.IDENTIFIER:
        raise InputError("this is not a .tflite file")
    return _Reader(data).program()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._file = Flatbuffer(data, ".tflite")
        self._root = self._file.root()
        self._graph = self._file.pick(self._root.tables(2), 0, "subgraph")
        self._tensors = self._graph.tables(0)
        self._buffers = self._root.tables(4)
        self._entries = {entry.text(0): entry.number(1, "I") for entry in self._root.tables(6)}
        self._data, self._npu_calls, self._described = data, itertools.count(), dict[int, Port]()

    def program(self) -> Program:
        kinds = [_operator_name(code) for code in self._root.tables(1)]
        operators = self._graph.tables(3)
        names = [self._file.pick(kinds, each.number(0, "I"), "operator") for each in operators]
        if schema.OPERATOR_NAME not in names:
            raise InputError("this .tflite has no ethos-u operator: compile it first")
        inputs, outputs = self._graph.numbers(1, "i"), self._graph.numbers(2, "i")
        made = {index for each in operators for index in each.numbers(2, "i")}
        steps: list[Instruction] = []
        for name, operator in zip(names, operators, strict=True):
            if name == schema.OPERATOR_NAME:
                steps.append(self._npu_call(operator, {*inputs, *made}))
                continue
            operands = (*operator.numbers(1, "i"), *operator.numbers(2, "i"))
            steps.append(CpuCall(name, tuple(filter(self._is_computed, operands))))
        if any(
            index not in made and index not in inputs and not self._content(index)
            for index in outputs
        ):
            raise self._file.damaged("nothing computes one of its outputs")

        used = {*inputs, *outputs, *(index for step in steps for index in step.arguments)}
        ports = {index: self._described.get(index) or self._port(index) for index in used}
        tensors = {
            i: PlannedTensor(np.dtype(p.dtype), p.shape, p.dim_order, data=self._content(i))
            for i, p in ports.items()
        }
        return Program(
            container=".tflite",
            values=tuple(tensors.get(index) for index in range(len(self._tensors))),
            steps=tuple(steps),
            inputs=tuple(Endpoint(i, tensors[i], ports[i]) for i in inputs),
            outputs=tuple(Endpoint(i, tensors[i], ports[i]) for i in outputs),
            content=self._data,
        )

    def _npu_call(self, operator: FlatTable, computed: set[int]) -> NpuCall:
        """A variable tensor is both read and written, after the other operands on each side."""
        arguments = operator.numbers(1, "i")
        if len(arguments) < schema.BUFFER_INPUTS:
            raise self._file.damaged("the ethos-u operator has too few inputs")
        buffers, read = arguments[: schema.BUFFER_INPUTS], arguments[schema.BUFFER_INPUTS :]
        variables = tuple(filter(self._is_variable, read))
        inputs, outputs = (
            tuple(index for index in side if not self._is_variable(index))
            for side in (read, operator.numbers(2, "i"))
        )
        if not computed.issuperset(inputs):
            raise InputError("the ethos-u operator has constant inputs: not supported")
        payload, metadata = self._payload(buffers, inputs, outputs), None
        if (key := numbered_key(next(self._npu_calls))) in self._entries:
            metadata = Metadata.from_bytes(self._buffer(self._entries[key]))
            metadata.require_describes(payload)
            # Only this record knows the shapes that PyTorch sees.
            described = (*metadata.inputs, *metadata.outputs)
            for index, own in zip((*inputs, *outputs), described, strict=True):
                self._described[index] = dataclasses.replace(own, dtype=self._port(index).dtype)
        if variables:
            inputs, outputs = (*inputs, *variables), (*outputs, *variables)
            payload = self._payload(buffers, inputs, outputs)
        if metadata and not metadata.fast_scratch_size:
            payload = dataclasses.replace(payload, fast_scratch_size=0)
        return NpuCall(payload, metadata, (*inputs, *outputs))

    def _is_variable(self, index: int) -> bool:
        return bool(self._table(index).number(5, "B"))

    def _is_computed(self, index: int) -> bool:
        """Whether it holds numbers that change. A resource variable's handle does not."""
        if index == -1 or self._table(index).number(1, "b") not in _DTYPES:
            return False
        return self._is_variable(index) or not self._has_data(index)

    def _has_data(self, index: int) -> bool:
        buffer = self._file.pick(self._buffers, self._table(index).number(2, "I"), "buffer")
        return buffer.length(0) > 0

    def _content(self, index: int) -> memoryview | None:
        """That of a constant, or what TFLite Micro first fills a variable tensor with."""
        tensor = self._tensor(index)
        if self._is_variable(index):
            level = self._port(index).zero_point & 0xFF if tensor.dtype == np.int8 else 0
            return np.broadcast_to(np.uint8(level), tensor.nbytes).copy().data
        if not self._has_data(index):
            return None
        if len(data := self._buffer(self._table(index).number(2, "I"))) != tensor.nbytes:
            raise self._file.damaged("a constant has the wrong size")
        return memoryview(data)

    def _payload(
        self, buffers: tuple[int, ...], inputs: tuple[int, ...], outputs: tuple[int, ...]
    ) -> Payload:
        commands, constants, scratch, fast_scratch = buffers
        if schema.MEMORY_PLAN not in self._entries:
            raise self._file.damaged("it has no offline memory plan")
        words = self._buffer(self._entries[schema.MEMORY_PLAN])
        plan = np.frombuffer(words, "<i4", len(words) // 4)[3:].tolist()

        def slot(index: int) -> Slot:
            start, base = (self._file.pick(plan, i, "planned tensor") for i in (index, scratch))
            port = self._port(index)
            if not 0 <= base <= start:
                raise InputError(f"{port.name!r} is not planned in the NPU's scratch")
            return Slot(port.shape, np.dtype(port.dtype).itemsize, start - base)

        return Payload(
            commands=self._buffer(self._table(commands).number(2, "I")),
            weights=self._buffer(self._table(constants).number(2, "I")),
            scratch_size=self._tensor(scratch).nbytes,
            inputs=tuple(map(slot, inputs)),
            outputs=tuple(map(slot, outputs)),
            # With no fast scratch, Vela hands the operator the scratch twice.
            fast_scratch_size=0 if fast_scratch == scratch else self._tensor(fast_scratch).nbytes,
        )

    def _port(self, index: int) -> Port:
        table, tensor = self._table(index), self._tensor(index)
        port = Port(table.text(3), tensor.shape, tensor.dtype.name, tensor.dim_order)
        if quantization := table.table(4):
            scales, zero_points = quantization.numbers(2, "f"), quantization.numbers(3, "q")
            if len(scales) == len(zero_points) == 1 and scales[0]:
                return dataclasses.replace(port, scale=scales[0], zero_point=zero_points[0])
        return port

    def _tensor(self, index: int) -> PlannedTensor:
        table = self._table(index)
        if (dtype := _DTYPES.get(code := table.number(1, "b"))) is None:
            raise InputError(f"the file has a tensor of TFLite's type {code}")
        shape = table.numbers(0, "i")
        return PlannedTensor(dtype, shape, tuple(range(len(shape))))

    def _table(self, index: int) -> FlatTable:
        return self._file.pick(self._tensors, index, "tensor")

    def _buffer(self, index: int) -> bytes:
        return self._file.pick(self._buffers, index, "buffer").data(0)


def _operator_name(table: FlatTable) -> str:
    # Codes outgrew their first field, a byte; the larger of the two is the real one.
    code = max(table.number(0, "b"), table.number(3, "i"))
    if code == schema.CUSTOM_OPERATOR:
        return table.text(1)
    from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator

    names = (name for name, value in vars(BuiltinOperator).items() if value == code)
    return next(names, f"operator {code}")
