"""Reading a .tflite that was compiled for the NPU."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from ethosc.errors import InputError
from ethosc.formats import tflite_schema as schema
from ethosc.formats.metadata import Metadata, Port, numbered_key
from ethosc.formats.payload import Payload, Slot
from ethosc.formats.program import CpuCall, Endpoint, Instruction, NpuCall, PlannedTensor, Program
from ethosc.formats.tflite_graphs import Graph, Graphs, Operator, Tensor


def read(data: bytes) -> Program:
    if data[4:8] != schema.IDENTIFIER:
        raise InputError("this is not a .tflite file")
    return _Reader(data).program()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._graphs = data, Graphs(data)
        self._main, self._file = self._graphs.main, self._graphs.file
        self._npu_calls, self._described = itertools.count(), dict[int, Port]()

    def program(self) -> Program:
        main = self._main
        if all(operator.name != schema.OPERATOR_NAME for operator in main.operators):
            raise InputError("this .tflite has no ethos-u operator: compile it first")
        steps: list[Instruction] = []
        for position, operator in enumerate(main.operators):
            if operator.name == schema.OPERATOR_NAME:
                steps.append(self._npu_call(operator))
                continue
            operands = (i for i in operator.operands if _is_computed(main.tensors[i]))
            steps.append(CpuCall(operator.name, tuple(operands), position=position))
            steps += self._initial_calls(operator)
        known = {*main.inputs, *(index for each in main.operators for index in each.outputs)}
        if not all(i in known or main.tensors[i].data for i in main.outputs):
            raise self._file.damaged("nothing computes one of its outputs")

        used = {*main.inputs, *main.outputs, *(i for step in steps for i in step.arguments)}
        ports = {i: self._described.get(i) or port_of(main.tensors[i]) for i in used}
        tensors = {i: self._planned(main.tensors[i], port) for i, port in ports.items()}
        ends = [x.location[1] + x.nbytes for x in tensors.values() if x.location]
        ends += [x.base + x.payload.scratch_size for x in steps if isinstance(x, NpuCall)]
        return Program(
            container=".tflite",
            values=tuple(tensors.get(index) for index in range(len(main.tensors))),
            steps=tuple(steps),
            inputs=tuple(Endpoint(i, tensors[i], ports[i]) for i in main.inputs),
            outputs=tuple(Endpoint(i, tensors[i], ports[i]) for i in main.outputs),
            arena_sizes=(max(ends),),
            content=self._data,
        )

    def _npu_call(self, operator: Operator) -> NpuCall:
        """Variable tensors are read and written, so they end both the inputs and the outputs."""
        tensors, (inputs, outputs) = self._main.tensors, data_operands(self._main, operator)
        read = operator.inputs[schema.BUFFER_INPUTS :]
        variables = tuple(index for index in read if index >= 0 and tensors[index].is_variable)
        call, metadata = self._call(self._main, operator, inputs, outputs), None
        if record := self._graphs.metadata.get(numbered_key(next(self._npu_calls))):
            metadata = Metadata.from_bytes(record)
            metadata.require_describes(call.payload)
            # Only this record knows the shapes that PyTorch sees.
            described = (*metadata.inputs, *metadata.outputs)
            for index, own in zip((*inputs, *outputs), described, strict=True):
                self._described[index] = dataclasses.replace(
                    own, dtype=port_of(tensors[index]).dtype
                )
        if variables:
            call = self._call(self._main, operator, (*inputs, *variables), (*outputs, *variables))
        payload = call.payload
        if metadata and not metadata.fast_scratch_size:
            payload = dataclasses.replace(payload, fast_scratch_size=0)
        return dataclasses.replace(call, payload=payload, metadata=metadata)

    def _initial_calls(self, operator: Operator) -> list[NpuCall]:
        """On a U85, the NPU itself may initialize the variables."""
        if operator.name != "CALL_ONCE":
            return []
        index = operator.options.number(0, "i") if operator.options else 0
        graph = self._file.pick(self._graphs.all, index, "subgraph")
        calls = (x for x in graph.operators if x.name == schema.OPERATOR_NAME)
        return [dataclasses.replace(self._call(graph, x, (), ()), is_initial=True) for x in calls]

    def _call(
        self, graph: Graph, operator: Operator, inputs: tuple[int, ...], outputs: tuple[int, ...]
    ) -> NpuCall:
        buffers = operator.inputs[: schema.BUFFER_INPUTS]
        if len(buffers) < schema.BUFFER_INPUTS or min(buffers) < 0:
            raise self._file.damaged("the ethos-u operator has too few inputs")
        commands, constants, scratch, fast = (graph.tensors[index] for index in buffers)
        if scratch.offset == schema.UNPLANNED:
            raise self._file.damaged("it has no offline memory plan")

        def slot(index: int) -> Slot:
            tensor = graph.tensors[index]
            if tensor.offset < scratch.offset:
                raise InputError(f"{tensor.name!r} is not planned in the NPU's scratch")
            size = np.dtype(port_of(tensor).dtype).itemsize
            return Slot(tensor.shape, size, tensor.offset - scratch.offset)

        payload = Payload(
            commands=commands.data,
            weights=constants.data,
            scratch_size=scratch.nbytes,
            inputs=tuple(map(slot, inputs)),
            outputs=tuple(map(slot, outputs)),
            # With no fast scratch, Vela hands the operator the scratch twice.
            fast_scratch_size=0 if fast is scratch else fast.nbytes,
        )
        return NpuCall(payload, None, (*inputs, *outputs), scratch.offset)

    def _planned(self, tensor: Tensor, port: Port) -> PlannedTensor:
        """The tensor with its data: a constant's content, or a variable's initial fill."""
        location = None if tensor.data or tensor.offset < 0 else (0, tensor.offset)
        planned = PlannedTensor(np.dtype(port.dtype), port.shape, port.dim_order, location)
        if tensor.is_variable:
            level = port.zero_point & 0xFF if tensor.dtype == np.int8 else 0
            return dataclasses.replace(planned, data=np.full(tensor.nbytes, level, np.uint8).data)
        if tensor.data and len(tensor.data) != tensor.nbytes:
            raise self._file.damaged("a constant has the wrong size")
        return dataclasses.replace(planned, data=memoryview(tensor.data) or None)


def data_operands(graph: Graph, operator: Operator) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What an `ethos-u` operator reads and writes, apart from its buffers and variable tensors."""
    inputs, outputs = (
        tuple(
            i for i in side if i >= 0 and _is_computed(x := graph.tensors[i]) and not x.is_variable
        )
        for side in (operator.inputs[schema.BUFFER_INPUTS :], operator.outputs)
    )
    return inputs, outputs


def _is_computed(tensor: Tensor) -> bool:
    """Whether it holds numbers that change. A resource variable's handle does not."""
    return tensor.dtype is not None and not tensor.data


def port_of(tensor: Tensor) -> Port:
    if tensor.dtype is None:
        raise InputError(f"the file's tensor {tensor.name!r} is of a type that holds no numbers")
    port = Port(tensor.name, tensor.shape, tensor.dtype.name, tuple(range(len(tensor.shape))))
    if len(tensor.scales) == len(tensor.zero_points) == 1 and tensor.scales[0]:
        return dataclasses.replace(port, scale=tensor.scales[0], zero_point=tensor.zero_points[0])
    return port
