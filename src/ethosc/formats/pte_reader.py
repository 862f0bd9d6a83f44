"""Reading a .pte without torch. Field numbers follow ExecuTorch's program.fbs."""

from __future__ import annotations

import dataclasses
import functools

import ml_dtypes
import numpy as np

from ethosc.errors import InputError
from ethosc.formats import blob
from ethosc.formats.flatbuffer import Flatbuffer, FlatTable
from ethosc.formats.metadata import KEY, Metadata
from ethosc.formats.payload import Payload
from ethosc.formats.program import (
    CpuCall,
    EValue,
    Instruction,
    Jump,
    Move,
    NpuCall,
    PlannedTensor,
    Program,
)
from ethosc.formats.pte_endpoints import Tracer

IDENTIFIER = b"ET12"

DTYPES: dict[int, np.dtype] = {
    0: np.dtype("uint8"),
    1: np.dtype("int8"),
    2: np.dtype("int16"),
    3: np.dtype("int32"),
    4: np.dtype("int64"),
    5: np.dtype("float16"),
    6: np.dtype("float32"),
    7: np.dtype("float64"),
    9: np.dtype("complex64"),
    10: np.dtype("complex128"),
    11: np.dtype("bool"),
    15: np.dtype(ml_dtypes.bfloat16),
    27: np.dtype("uint16"),
    28: np.dtype("uint32"),
    29: np.dtype("uint64"),
}
_NUMBER_CODES = {2: "q", 3: "?", 4: "d"}
_TENSOR, _STRING = 5, 6
_INDEX_LIST_CODES = {7: "q", 10: "i", 11: "i"}  # of integers, tensors and optional tensors
_NUMBER_LIST_CODES = {8: "d", 9: "?"}
_KERNEL_CALL, _DELEGATE_CALL, _MOVE_CALL, _JUMP_CALL, _FREE_CALL = range(1, 6)


def read(data: bytes) -> Program:
    """Reads the method `forward`, or else the file's first method."""
    if data[4:8] != IDENTIFIER:
        raise InputError("this is not an ExecuTorch .pte file")
    return _Reader(data).program()


def _with_numbers_as_tensors(
    values: tuple[EValue, ...], outputs: tuple[int, ...]
) -> tuple[tuple[EValue, ...], tuple[int, ...]]:
    """Turns an output that is a number into a constant tensor, and None into an empty tensor."""
    extended, indices = list(values), list(outputs)
    for position, index in enumerate(outputs):
        if (value := values[index]) is None or isinstance(value, int | float):
            array = np.zeros(0, np.float32) if value is None else np.array(value)
            order, data = tuple(range(array.ndim)), memoryview(array.tobytes())
            indices[position] = len(extended)
            extended.append(PlannedTensor(array.dtype, array.shape, order, data=data))
    return tuple(extended), tuple(indices)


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
        lists = [set(value) - {-1} for value in values if isinstance(value, tuple)]
        for indices in (inputs, outputs, *lists, *(step.arguments for step in steps)):
            for index in indices:
                self._file.pick(values, index, "value")
        values, outputs = _with_numbers_as_tensors(values, outputs)
        tracer = Tracer(values, steps, self._constant_methods(plans))
        return Program(
            container=".pte",
            values=values,
            steps=steps,
            inputs=tuple(tracer.input(*each) for each in enumerate(inputs)),
            outputs=tuple(tracer.output(*each) for each in enumerate(outputs)),
            arena_sizes=self._arena_sizes(plan, values),
        )

    def _arena_sizes(self, plan: FlatTable, values: tuple[EValue, ...]) -> tuple[int, ...]:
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

    def _constant_methods(self, plans: dict[str, FlatTable]) -> dict[str, EValue]:
        """ExecuTorch records the quantization of integer IO in methods such as input0_scale."""
        results = {}
        for name, plan in plans.items():
            if name.endswith(("_scale", "_zp")):
                index = self._file.pick(plan.numbers(4, "i"), 0, "output")
                results[name] = self._value(self._file.pick(plan.tables(2), index, "value"))
        return results

    def _value(self, value: FlatTable) -> EValue:
        kind = value.number(0, "B")
        if kind in _NUMBER_CODES:
            return value.required(1).number(0, _NUMBER_CODES[kind])
        if kind in _INDEX_LIST_CODES:
            return value.required(1).numbers(0, _INDEX_LIST_CODES[kind])
        if kind in _NUMBER_LIST_CODES:
            return list(value.required(1).numbers(0, _NUMBER_LIST_CODES[kind]))
        if kind == _STRING:
            return value.required(1).text(0)
        return self._tensor(value.required(1)) if kind == _TENSOR else None

    def _tensor(self, table: FlatTable) -> PlannedTensor:
        if (dtype := DTYPES.get(code := table.number(0, "b"))) is None:
            raise InputError(f"the file has a tensor of ExecuTorch's scalar type {code}")
        location = None
        if allocation := table.table(6):
            offset = allocation.number(1, "I") | allocation.number(2, "I") << 32
            location = (allocation.number(0, "I"), offset)
        tensor = PlannedTensor(dtype, table.numbers(2, "i"), table.numbers(3, "B"), location)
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

    def _steps(self, plan: FlatTable) -> tuple[Instruction, ...]:
        operators = [(operator.text(0), operator.text(1)) for operator in plan.tables(6)]
        delegates = [self._delegate(delegate) for delegate in plan.tables(7)]
        steps: list[Instruction] = []
        for chain in plan.tables(5):
            start = len(steps)
            for instruction in chain.tables(2):
                kind, call = instruction.number(0, "B"), instruction.required(1)
                first = call.number(0, "i")
                if kind == _KERNEL_CALL:
                    operator, overload = self._file.pick(operators, first, "operator")
                    steps.append(CpuCall(operator, call.numbers(1, "i"), overload))
                elif kind == _DELEGATE_CALL:
                    delegate = self._file.pick(delegates, first, "delegate")
                    steps.append(dataclasses.replace(delegate, arguments=call.numbers(1, "i")))
                elif kind == _JUMP_CALL:
                    steps.append(Jump((first,), start + call.number(1, "I")))
                elif kind in (_MOVE_CALL, _FREE_CALL):
                    # A free becomes a no-op move, so that jump destinations stay valid.
                    steps.append(
                        Move((first, call.number(1, "i") if kind == _MOVE_CALL else first))
                    )
                else:
                    raise self._file.damaged(f"it has an instruction of kind {kind}")
        return tuple(steps)

    def _delegate(self, table: FlatTable) -> CpuCall | NpuCall:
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
