"""Lays out a program's memory as on the device, and runs its steps in order."""

from __future__ import annotations

import functools
import importlib.util
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ethosc.errors import InputError, SimulationError
from ethosc.formats.program import CpuCall, Instruction, Jump, Move, NpuCall, PlannedTensor, Program
from ethosc.messages import summary
from ethosc.runtime import delegate, kernels
from ethosc.sim import Simulator
from ethosc.sim.memory import Region

Kernel = Callable[[Sequence[Any]], Any]
"""Takes a call's arguments, with tensors as views of their memory, and writes its results."""

MAX_TENSOR_MEMORY = 512 << 20
MAX_REPEATED_STEPS = 100_000
_KERNEL_ERRORS = TypeError, ValueError, AttributeError, LookupError, OverflowError, RuntimeError

# The scalar operators from which ExecuTorch builds the loops of `map` and `scan`.
_COUNTERS: dict[str, Callable[[Any, Any], Any]] = {
    "aten::sym_size": lambda tensor, axis: tensor.shape[axis],
    "executorch_prim::add": lambda x, y: int(x) + int(y),
    "executorch_prim::sub": lambda x, y: int(x) - int(y),
    "executorch_prim::eq": lambda x, y: int(x) == int(y),
}
"""Each one's result becomes the value of its last argument."""
_COPY_ROW = "executorch_prim::et_copy_index"


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._kernels = _find_kernels(program) if program.container == ".pte" else {}
        self._arenas, self._memory = _allocate(program)
        self._is_fresh = True
        self._tflite = _tflite_operators(program, self._memory)
        self._simulator = functools.cache(Simulator)
        # Keyed by value index: the value that a Move aliased it to, and a counter's current value.
        self._moved: dict[int, int] = {}
        self._numbers: dict[int, Any] = {}
        for call in program.npu_calls:
            self._simulator(call.payload)
            if program.container == ".pte":
                delegate.check_binding(call.payload, list(map(self.stored, call.arguments)))
        self.reset()

    def reset(self) -> None:
        """Restores the state at load. Tensors overlap, so initial values are written last."""
        self._moved, self._numbers, self._is_fresh = {}, {}, True
        if self._tflite:
            self._tflite.reset()
        for arena in self._arenas:
            arena.data.fill(0)
            arena.unwritten.fill(1)
        for index in self._memory:
            if (data := self._tensor(index).data) is not None:
                self.write(index, data)

    def write(self, index: int, data: bytes | memoryview) -> None:
        self.stored(index).reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)
        self._define([index])

    def _define(self, indices: Iterable[int]) -> None:
        """The CPU has written these tensors, so the NPU may read them."""
        for tensor in map(self._tensor, indices):
            if tensor.location:
                arena, offset = tensor.location
                self._arenas[arena].part(offset, tensor.nbytes).unwritten.fill(0)

    def stored(self, index: int) -> np.ndarray:
        """A tensor's memory, in the order that it is stored."""
        if (memory := self._memory.get(self._moved.get(index, index))) is None:
            raise InputError("the program has something other than a tensor where one is needed")
        return memory

    def logical(self, index: int) -> np.ndarray:
        """A view of a tensor's memory, in PyTorch's axis order."""
        stored, order = self.stored(index), self._tensor(index).dim_order
        # A detector's outputs have no shape in the file, because their kernel sets it.
        return stored.transpose(np.argsort(order).tolist()) if order else stored

    def run(self) -> None:
        steps, position = self._program.steps, 0
        self._moved, self._numbers = {}, {}
        self._define(endpoint.value for endpoint in self._program.inputs)
        is_first, self._is_fresh = self._is_fresh, False
        for _ in range(len(steps) + MAX_REPEATED_STEPS):
            if position >= len(steps):
                return
            step = steps[position]
            position += 1
            if self._tflite and isinstance(step, CpuCall):
                self._tflite.run(step.position)
                self._define(step.arguments)
            elif isinstance(step, NpuCall) and self._program.container == ".tflite":
                if is_first or not step.is_initial:
                    self._run_in_arena(step, steps[position:])
            elif not isinstance(step, Jump):
                self._execute(step)
            elif not np.all(self._argument(*step.arguments)):
                position = step.destination
        raise SimulationError(f"the program's loops go on for over {MAX_REPEATED_STEPS:,} steps")

    def _run_in_arena(self, call: NpuCall, later: Sequence[Instruction]) -> None:
        """Runs in place, as TFLite Micro does. Several calls may each write part of one tensor."""
        payload = call.payload
        rewritten = {i for x in later if isinstance(x, NpuCall) for i in _written_by(x)}
        pairs = zip(payload.outputs, _written_by(call), strict=True)
        finished = [slot for slot, index in pairs if index not in rewritten]
        scratch = self._arenas[0].part(call.base, payload.scratch_size)
        self._simulator(payload).run_in(scratch, finished)

    def _execute(self, step: Instruction) -> None:
        if isinstance(step, NpuCall):
            delegate.invoke(self._simulator(step.payload), list(map(self.stored, step.arguments)))
        elif isinstance(step, Move):
            source, target = step.arguments
            self._moved[target] = self._moved.get(source, source)
        elif isinstance(step, CpuCall):
            self._call(step)

    def _call(self, step: CpuCall) -> None:
        arguments = [self._argument(index) for index in step.arguments]
        try:
            with np.errstate(all="ignore"):
                result = self._kernels[step.operator, step.overload](arguments)
        except _KERNEL_ERRORS as error:
            # The arguments come from the user's file and inputs, so this is an input error.
            reason = summary(error)
            raise InputError(f"{step.operator} is called with bad arguments: {reason}") from error
        if step.operator in _COUNTERS:
            self._numbers[step.arguments[-1]] = result

    def _argument(self, index: int) -> Any:
        if isinstance(value := self._item(index), tuple):
            return [None if item < 0 else self._item(item) for item in value]
        return value

    def _item(self, index: int) -> Any:
        actual = self._moved.get(index, index)
        value = self._numbers.get(actual, self._program.values[actual])
        return self.logical(index) if isinstance(value, PlannedTensor) else value

    def _tensor(self, index: int) -> PlannedTensor:
        tensor = self._program.values[self._moved.get(index, index)]
        assert isinstance(tensor, PlannedTensor)
        return tensor


def _written_by(call: NpuCall) -> tuple[int, ...]:
    return call.arguments[len(call.payload.inputs) :]


def _tflite_operators(program: Program, memory: dict[int, np.ndarray]) -> Any:
    if program.container != ".tflite" or not program.cpu_operators:
        return None
    if not importlib.util.find_spec("ai_edge_litert"):
        raise InputError("to run this file's CPU operators, run: pip install 'ethosc[tflite]'")
    from ethosc.runtime.tflite_operators import CpuOperators

    return CpuOperators(program.content, memory)


def _find_kernels(program: Program) -> dict[tuple[str, str], Kernel]:
    names = {(x.operator, x.overload) for x in program.steps if isinstance(x, CpuCall)}
    found = {name: _find_kernel(*name) for name in names}
    if missing := sorted({name[0] for name in names if not found.get(name)}):
        listed = ", ".join(map(repr, missing))
        raise InputError(f"the simulator cannot run these CPU operators: {listed}")
    return {name: kernel for name, kernel in found.items() if kernel}


def _find_kernel(name: str, overload: str) -> Kernel | None:
    if name in _COUNTERS:
        return lambda arguments: _COUNTERS[name](*arguments[:-1])
    if name == _COPY_ROW:
        return lambda arguments: operator.setitem(arguments[0], arguments[2], arguments[1])
    if function := kernels.find(name, overload):
        return lambda arguments: np.copyto(arguments[-1], function(*arguments), casting="unsafe")
    from ethosc.runtime import torch_kernels

    return torch_kernels.find(name, overload)


def _allocate(program: Program) -> tuple[list[Region], dict[int, np.ndarray]]:
    """The arenas, and each tensor's memory in stored order. They overlap as on the device."""
    tensors = {
        i: value for i, value in enumerate(program.values) if isinstance(value, PlannedTensor)
    }
    unplanned = sum(tensor.nbytes for tensor in tensors.values() if tensor.location is None)
    if (total := sum(program.arena_sizes) + unplanned) > MAX_TENSOR_MEMORY:
        raise InputError(
            f"the program's tensors need {total:,} bytes; "
            f"the limit is {MAX_TENSOR_MEMORY >> 20} MiB"
        )
    arenas = list(map(Region.undefined, program.arena_sizes))
    stored = {}
    for index, tensor in tensors.items():
        if tensor.location is None:
            memory = np.zeros(tensor.nbytes, np.uint8)
        else:
            arena, offset = tensor.location
            memory = arenas[arena].part(offset, tensor.nbytes).data
        stored[index] = memory.view(tensor.dtype).reshape(tensor.stored_shape)
    return arenas, stored
