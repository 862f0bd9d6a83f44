"""Reading a .tflite that runs wholly on the NPU. Field numbers follow TFLite's schema.fbs."""

from __future__ import annotations

import dataclasses

import numpy as np

from ethosc.errors import InputError
from ethosc.formats import tflite_schema as schema
from ethosc.formats.flatbuffer import Flatbuffer, Table
from ethosc.formats.metadata import KEY, Metadata, Port
from ethosc.formats.payload import Payload, Slot
from ethosc.formats.program import Endpoint, NpuCall, PlannedTensor, Program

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

    def program(self) -> Program:
        operator = self._only_operator()
        arguments, outputs = operator.numbers(1, "i"), operator.numbers(2, "i")
        if len(arguments) < schema.BUFFER_INPUTS:
            raise self._file.damaged("the ethos-u operator has too few inputs")
        buffers, inputs = arguments[: schema.BUFFER_INPUTS], arguments[schema.BUFFER_INPUTS :]
        graph_inputs, graph_outputs = self._graph.numbers(1, "i"), self._graph.numbers(2, "i")
        if not set(inputs) <= set(graph_inputs):
            raise InputError("the ethos-u operator has state or constant inputs: not supported")
        if not set(graph_outputs) <= {*outputs, *graph_inputs}:
            raise self._file.damaged("nothing computes one of its outputs")

        ports = {index: self._port(index) for index in (*graph_inputs, *outputs)}
        payload = self._payload(buffers, inputs, outputs, ports)
        metadata = None
        if KEY in self._entries:
            metadata = Metadata.from_bytes(self._buffer(self._entries[KEY]))
            metadata.require_describes(payload)
            # Only this record knows the shapes that PyTorch sees.
            described = (*metadata.inputs, *metadata.outputs)
            for index, own in zip((*inputs, *outputs), described, strict=True):
                ports[index] = dataclasses.replace(own, dtype=ports[index].dtype)

        tensors = {
            i: PlannedTensor(np.dtype(p.dtype), p.shape, p.dim_order) for i, p in ports.items()
        }
        return Program(
            container=".tflite",
            values=tuple(tensors.get(index) for index in range(len(self._tensors))),
            steps=(NpuCall(payload, metadata, (*inputs, *outputs)),),
            inputs=tuple(Endpoint(i, tensors[i], ports[i]) for i in graph_inputs),
            outputs=tuple(Endpoint(i, tensors[i], ports[i]) for i in graph_outputs),
        )

    def _only_operator(self) -> Table:
        kinds = [_operator_name(code) for code in self._root.tables(1)]
        operators = self._graph.tables(3)
        names = [self._file.pick(kinds, each.number(0, "I"), "operator") for each in operators]
        if schema.OPERATOR_NAME not in names:
            raise InputError("this .tflite has no ethos-u operator: compile it with Vela first")
        if others := sorted(set(names) - {schema.OPERATOR_NAME}):
            listed = ", ".join(map(repr, others))
            raise InputError(f"this .tflite is not fully offloaded; the CPU would run {listed}")
        if len(operators) > 1:
            raise InputError(f"this .tflite has {len(operators)} ethos-u operators, not one")
        return operators[0]

    def _payload(
        self,
        buffers: tuple[int, ...],
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        ports: dict[int, Port],
    ) -> Payload:
        commands, constants, scratch, fast_scratch = buffers
        if schema.MEMORY_PLAN not in self._entries:
            raise self._file.damaged("it has no offline memory plan")
        words = self._buffer(self._entries[schema.MEMORY_PLAN])
        plan = np.frombuffer(words, "<i4", len(words) // 4)[3:].tolist()

        def slot(index: int) -> Slot:
            start, base = (self._file.pick(plan, i, "planned tensor") for i in (index, scratch))
            if not 0 <= base <= start:
                raise InputError(f"{ports[index].name!r} is not planned in the NPU's scratch")
            return Slot(ports[index].shape, np.dtype(ports[index].dtype).itemsize, start - base)

        return Payload(
            commands=self._buffer(self._table(commands).number(2, "I")),
            weights=self._buffer(self._table(constants).number(2, "I")),
            scratch_size=self._tensor(scratch).nbytes,
            inputs=tuple(map(slot, inputs)),
            outputs=tuple(map(slot, outputs)),
            # With no fast scratch, the operator is handed the scratch twice.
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

    def _table(self, index: int) -> Table:
        return self._file.pick(self._tensors, index, "tensor")

    def _buffer(self, index: int) -> bytes:
        return self._file.pick(self._buffers, index, "buffer").data(0)


def _operator_name(table: Table) -> str:
    # Codes outgrew their first field, a byte; the larger of the two is the real one.
    code = max(table.number(0, "b"), table.number(3, "i"))
    if code == schema.CUSTOM_OPERATOR:
        return table.text(1)
    from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator

    names = (name for name, value in vars(BuiltinOperator).items() if value == code)
    return next(names, f"operator {code}")
