"""A loaded program: its memory laid out as on the device, and its steps ready to run."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ethosc.errors import InputError, SimulationError
from ethosc.formats import pte_reader, tflite_reader, tflite_schema
from ethosc.formats.files import MAX_FILE_BYTES, read_bounded
from ethosc.formats.program import CpuCall, Endpoint, Instruction, NpuCall, PlannedTensor, Program
from ethosc.runtime import boundary
from ethosc.runtime.delegate import Delegate
from ethosc.runtime.kernels import KERNELS, dequantize
from ethosc.sim import Simulator

ModelFile = str | os.PathLike[str] | bytes
"""The path or the content of a .pte or a .tflite."""

MAX_TENSOR_MEMORY = 512 << 20


def simulate(source: ModelFile, inputs: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Run a compiled model once. See `LoadedModel.run`."""
    return LoadedModel(source).run(inputs)


def read_program(source: ModelFile) -> Program:
    """Read either format, which is told by the content and not by the suffix."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source))
    data = read_bounded(source)
    try:
        return _parse(data)
    except InputError as error:
        raise InputError(f"{os.fspath(source)}: {error}") from error


def _parse(data: bytes) -> Program:
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the model is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if data[4:8] == pte_reader.IDENTIFIER:
        return pte_reader.read(data)
    if data[4:8] == tflite_schema.IDENTIFIER:
        return tflite_reader.read(data)
    raise InputError("this is neither a .pte nor a .tflite file")


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise SimulationError("there is not enough memory to run this model") from None


class LoadedModel:
    """Runs one file any number of times, from one thread. A model's own state carries over."""

    @_within_memory()
    def __init__(self, source: ModelFile) -> None:
        self.program = read_program(source)
        if missing := [name for name in self.program.cpu_operators if name not in KERNELS]:
            listed = ", ".join(map(repr, missing))
            raise InputError(f"the simulator cannot run these CPU operators: {listed}")
        self._stored = _allocate(self.program)
        self._simulator = functools.cache(Simulator)
        self._steps = [self._prepare(step) for step in self.program.steps]
        self._state = _tied_state(self.program)
        tied = {end.value for *ends, _ in self._state for end in ends}
        self.inputs, self.outputs = (
            tuple(end for end in ends if end.value not in tied)
            for ends in (self.program.inputs, self.program.outputs)
        )
        """What `run` takes and returns."""
        self.reset()

    def reset(self) -> None:
        """Puts the model's own state back to its first value."""
        for index, memory in self._stored.items():
            tensor = self.program.values[index]
            if isinstance(tensor, PlannedTensor) and tensor.location and tensor.data is None:
                memory[...] = 0
        for index, memory in self._stored.items():
            if (data := getattr(self.program.values[index], "data", None)) is not None:
                memory.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)
        for given, _, initial in self._state:
            self._stored[given.value].reshape(-1).view(np.uint8)[:] = np.frombuffer(
                initial, np.uint8
            )

    @_within_memory()
    def run(self, inputs: Sequence[ArrayLike]) -> list[np.ndarray]:
        """Arrays go in and come out in PyTorch's shape, whatever their layout on the device.

        A float input is a real value, and is quantized. An integer input of the stored type is
        passed through. A .pte's outputs are as the program returns them. A .tflite's follow its
        inputs: real values in float32 if a quantized input was given as floats, else as stored.
        """
        endpoints = self.inputs
        if not isinstance(inputs, list | tuple):
            raise InputError("give the inputs as a list of arrays, even if there is only one")
        if len(inputs) != len(endpoints):
            names = ", ".join(repr(endpoint.port.name) for endpoint in endpoints)
            raise InputError(f"the model's inputs are [{names}], but {len(inputs)} were given")
        given_reals = False
        for given, endpoint in zip(inputs, endpoints, strict=True):
            array = boundary.as_array(given, endpoint)
            given_reals |= array.dtype.kind == "f" and endpoint.port.scale is not None
            with np.errstate(over="ignore"):
                self._logical(endpoint.value)[...] = boundary.convert(array, endpoint)
        for step in self._steps:
            step()
        for given, made, _ in self._state:
            self._stored[given.value][...] = self._stored[made.value]
        results = []
        for endpoint in self.outputs:
            result, port = self._logical(endpoint.value).copy(), endpoint.port
            if self.program.container == ".tflite" and given_reals and port.scale is not None:
                result = np.asarray(dequantize(result, port.scale, port.zero_point))
            results.append(result)
        return results

    def _prepare(self, step: Instruction) -> Callable[[], None]:
        if isinstance(step, NpuCall):
            if not self._stored.keys() >= set(step.arguments):
                raise InputError("a delegate is called with something other than tensors")
            arguments = [self._stored[index] for index in step.arguments]
            return Delegate(self._simulator(step.payload), arguments)
        return functools.partial(self._run_kernel, step)

    def _run_kernel(self, step: CpuCall) -> None:
        arguments = [self._argument(index) for index in step.arguments]
        try:
            with np.errstate(all="ignore"):
                np.copyto(arguments[-1], KERNELS[step.operator](*arguments), casting="unsafe")
        except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
            # The arguments come from the file, and NumPy is the judge of whether they fit.
            raise InputError(f"{step.operator} is called with bad arguments: {error}") from error

    def _argument(self, index: int) -> Any:
        value = self.program.values[index]
        if isinstance(value, tuple):
            return [self.program.values[item] for item in value]
        return self._logical(index) if isinstance(value, PlannedTensor) else value

    def _logical(self, index: int) -> np.ndarray:
        tensor = self.program.values[index]
        assert isinstance(tensor, PlannedTensor)
        return self._stored[index].transpose(np.argsort(tensor.dim_order).tolist())


def _tied_state(program: Program) -> list[tuple[Endpoint, Endpoint, bytes]]:
    """A .tflite shows its own state as inputs and outputs. A .pte keeps it in mutable buffers."""
    metadata = next((call.metadata for call in program.npu_calls), None)
    if program.container != ".tflite" or metadata is None:
        return []
    inputs, outputs = ({x.port.name: x for x in ends} for ends in (program.inputs, program.outputs))
    found = []
    for tie in metadata.state:
        given, made = inputs.get(tie.input), outputs.get(tie.output)
        if tie.initial is not None and given and made:
            if given.tensor != made.tensor or given.tensor.nbytes != len(tie.initial):
                raise InputError(f"the file's state {tie.input!r} does not match its tensors")
            found.append((given, made, tie.initial))
    return found


def _allocate(program: Program) -> dict[int, np.ndarray]:
    """Each tensor's memory, in stored order. Planned tensors overlap just as on the device."""
    tensors = {
        i: value for i, value in enumerate(program.values) if isinstance(value, PlannedTensor)
    }
    unplanned = sum(tensor.nbytes for tensor in tensors.values() if tensor.location is None)
    if (total := sum(program.arena_sizes) + unplanned) > MAX_TENSOR_MEMORY:
        raise InputError(
            f"the program's tensors need {total:,} bytes; "
            f"the limit is {MAX_TENSOR_MEMORY >> 20} MiB"
        )
    arenas = [np.zeros(size, np.uint8) for size in program.arena_sizes]
    stored = {}
    for index, tensor in tensors.items():
        if tensor.location is None:
            memory = np.zeros(tensor.nbytes, np.uint8)
        else:
            arena, offset = tensor.location
            memory = arenas[arena][offset : offset + tensor.nbytes]
        stored[index] = memory.view(tensor.dtype).reshape(tensor.stored_shape)
    return stored
