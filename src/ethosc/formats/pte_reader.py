"""Reading a .pte without torch. Field numbers follow ExecuTorch's program.fbs."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from ethosc.errors import InputError
from ethosc.formats import blob
from ethosc.formats.flatbuffer import Flatbuffer, Table
from ethosc.formats.metadata import KEY, Metadata
from ethosc.formats.payload import Payload
from ethosc.formats.program import CpuCall, EValue, Instruction, NpuCall, PlannedTensor, Program
from ethosc.formats.pte_endpoints import Tracer

IDENTIFIER = b"ET12"

_DTYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    11: "bool",
    27: "uint16",
}
_NUMBER_CODES = {2: "q", 3: "?", 4: "d"}
_TENSOR, _INT_LIST = 5, 7
_KERNEL_CALL, _DELEGATE_CALL, _FREE_CALL = 1, 2, 5


def read(data: bytes) -> Program:
    """The method `forward`, or else the file's first method."""
    if data[4:8] != IDENTIFIER:
        raise InputError("this is not an ExecuTorch .pte file")
    return _Reader(data).program()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._file = Flatbuffer(data, ".pte")
        self._root = self._file.root()
        self._inline_data = self._root.tables(3)
        self._segments = self._root.tables(4)
        # An extended header follows the identifier when data is stored after the FlatBuffer.
        self._segment_base = self._file.number(24, "Q") if data[8:12] == b"eh00" else 0
        self._constants = self._root.table(5)
        self._initial_states = self._root.tables(6)
        # Many tensors share one list of offsets, and equal delegates share one blob.
        self._offsets = functools.cache(lambda table: table.numbers(1, "Q"))
        self._payload = functools.cache(self._read_payload)

    def program(self) -> Program:
        plans = {plan.text(0): plan for plan in self._root.tables(1)}
        plan = plans.get("forward") or self._file.pick(list(plans.values()), 0, "method")
        values = tuple(map(self._value, plan.tables(2)))
        steps = self._steps(plan)
        inputs, outputs = plan.numbers(3, "i"), plan.numbers(4, "i")
        lists = [value for value in values if isinstance(value, tuple)]
        for indices in (inputs, outputs, *lists, *(step.arguments for step in steps)):
            for index in indices:
                self._file.pick(values, index, "value")
        tracer = Tracer(values, steps, self._constant_methods(plans))
        return Program(
            container=".pte",
            values=values,
            steps=steps,
            inputs=tuple(tracer.input(*each) for each in enumerate(inputs)),
            outputs=tuple(tracer.output(*each) for each in enumerate(outputs)),
            arena_sizes=self._arena_sizes(plan, values),
        )

    def _arena_sizes(self, plan: Table, values: tuple[EValue, ...]) -> tuple[int, ...]:
        # Arena 0 is reserved, whatever size the file gives it.
        sizes = (0, *plan.numbers(8, "q")[1:])
        if min(sizes) < 0:
            raise self._file.damaged("an arena has a negative size")
        for value in values:
            if isinstance(value, PlannedTensor) and value.location is not None:
                arena, offset = value.location
                if offset + value.nbytes > self._file.pick(sizes, arena, "arena"):
                    raise self._file.damaged("a tensor lies outside its arena")
        return sizes

    def _constant_methods(self, plans: dict[str, Table]) -> dict[str, EValue]:
        """ExecuTorch records the quantization of integer IO in methods such as input0_scale."""
        results = {}
        for name, plan in plans.items():
            if name.endswith(("_scale", "_zp")):
                index = self._file.pick(plan.numbers(4, "i"), 0, "output")
                results[name] = self._value(self._file.pick(plan.tables(2), index, "value"))
        return results

    def _value(self, value: Table) -> EValue:
        kind = value.number(0, "B")
        if kind in _NUMBER_CODES:
            return value.required(1).number(0, _NUMBER_CODES[kind])
        if kind == _INT_LIST:
            return value.required(1).numbers(0, "q")
        return self._tensor(value.required(1)) if kind == _TENSOR else None

    def _tensor(self, table: Table) -> PlannedTensor:
        if (dtype := _DTYPES.get(code := table.number(0, "b"))) is None:
            raise InputError(f"the file has a tensor of ExecuTorch's scalar type {code}")
        location = None
        if allocation := table.table(6):
            offset = allocation.number(1, "I") | allocation.number(2, "I") << 32
            location = (allocation.number(0, "I"), offset)
        tensor = PlannedTensor(
            np.dtype(dtype), table.numbers(2, "i"), table.numbers(3, "B"), location
        )
        extra = table.table(9)
        if extra and extra.number(2, "b"):
            raise InputError(f"the file keeps the tensor {extra.text(1)!r} in a separate file")
        if not (index := table.number(5, "I")):
            return tensor
        store = self._constants
        if location is not None:
            which = extra.number(0, "Q") if extra else 0
            store = self._file.pick(self._initial_states, which, "segment of initial values")
        if store is None:
            raise self._file.damaged("it has no segment for its constants")
        start, _ = self._segment(store.number(0, "I"))
        start += self._file.pick(self._offsets(store), index, "constant")
        return dataclasses.replace(tensor, data=self._file.view(start, tensor.nbytes))

    def _steps(self, plan: Table) -> tuple[Instruction, ...]:
        operators = [operator.text(0) for operator in plan.tables(6)]
        delegates = [self._delegate(delegate) for delegate in plan.tables(7)]
        steps: list[Instruction] = []
        for instruction in (each for chain in plan.tables(5) for each in chain.tables(2)):
            kind = instruction.number(0, "B")
            if kind in (_KERNEL_CALL, _DELEGATE_CALL):
                call = instruction.required(1)
                index, arguments = call.number(0, "i"), call.numbers(1, "i")
                if kind == _KERNEL_CALL:
                    steps.append(CpuCall(self._file.pick(operators, index, "operator"), arguments))
                else:
                    delegate = self._file.pick(delegates, index, "delegate")
                    steps.append(dataclasses.replace(delegate, arguments=arguments))
            elif kind != _FREE_CALL:
                steps.append(CpuCall("control flow", ()))
        return tuple(steps)

    def _delegate(self, table: Table) -> Instruction:
        if (backend := table.text(0)) != blob.BACKEND_ID:
            return CpuCall(f"delegate {backend}", ())
        reference = table.required(1)
        payload = self._payload(reference.number(0, "b"), reference.number(1, "I"))
        specs = [spec.data(1) for spec in table.tables(2) if spec.text(0) == KEY]
        if not specs:
            return NpuCall(payload, None, ())
        metadata = Metadata.from_bytes(specs[0])
        metadata.require_describes(payload)
        payload = dataclasses.replace(payload, fast_scratch_size=metadata.fast_scratch_size)
        return NpuCall(payload, metadata, ())

    def _read_payload(self, in_segment: int, index: int) -> Payload:
        if in_segment:
            return blob.unpack(self._file.copy(*self._segment(index)))
        return blob.unpack(self._file.pick(self._inline_data, index, "delegate's data").data(0))

    def _segment(self, index: int) -> tuple[int, int]:
        segment = self._file.pick(self._segments, index, "segment")
        return self._segment_base + segment.number(0, "Q"), segment.number(1, "Q")
