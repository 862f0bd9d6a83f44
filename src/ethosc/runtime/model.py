"""Loads a compiled file and runs it on NumPy arrays."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ethosc.errors import InputError, SimulationError, is_out_of_memory
from ethosc.formats import pte_reader, tflite_reader, tflite_schema
from ethosc.formats.files import MAX_FILE_BYTES, read_bounded
from ethosc.formats.program import Endpoint, Program
from ethosc.runtime import boundary
from ethosc.runtime.interpreter import Interpreter
from ethosc.runtime.kernels import dequantize

ModelFile = str | os.PathLike[str] | bytes
"""The path or the content of a .pte or a .tflite."""


def simulate(source: ModelFile, inputs: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Run a compiled model once. See `LoadedModel.run`."""
    return LoadedModel(source).run(inputs)


def read_program(source: ModelFile) -> Program:
    """Read a .pte or a .tflite. The format is detected from the content, not the suffix."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a compiled file must be a path or bytes, not a {type(source).__name__}")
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
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise SimulationError("there is not enough memory to run this model") from None


class LoadedModel:
    """Runs one file any number of times, from one thread. A model's own state carries over."""

    @_within_memory()
    def __init__(self, source: ModelFile) -> None:
        self.program = read_program(source)
        self._interpreter = Interpreter(self.program)
        self._state = _tied_state(self.program)
        tied = {end.value for *ends, _ in self._state for end in ends}
        self.inputs, self.outputs = (
            tuple(end for end in ends if end.value not in tied)
            for ends in (self.program.inputs, self.program.outputs)
        )
        """What `run` takes and returns."""
        self.reset()

    def reset(self) -> None:
        """Resets the model's own state to its initial value."""
        self._interpreter.reset()
        # State is kept outside the arena, because new inputs may overwrite the last outputs there.
        self._held = [initial for *_, initial in self._state]

    @_within_memory()
    def run(self, inputs: Sequence[ArrayLike]) -> list[np.ndarray]:
        """Arrays go in and come out in PyTorch's shape, whatever their layout on the device.

        A float input is a real value, and is quantized. An integer input of the stored type is
        passed through. A .pte's outputs are as the program returns them. A .tflite's outputs are
        dequantized to float32 if a quantized input was given as floats, and otherwise as stored.
        """
        given_reals = self._set(inputs)
        self._invoke()
        results = []
        for endpoint in self.outputs:
            port = endpoint.port
            result = boundary.widened(self._interpreter.logical(endpoint.value).copy())
            if self.program.container == ".tflite" and given_reals and port.scale is not None:
                result = np.asarray(dequantize(result, port.scale, port.zero_point))
            results.append(result)
        return results

    @_within_memory()
    def record(self, inputs: Sequence[ArrayLike]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """One run as firmware sees it: every input and output of the file, in memory order."""
        self._set(inputs)
        given = self._copies(self.program.inputs)
        self._invoke()
        return given, self._copies(self.program.outputs)

    def _set(self, inputs: Sequence[ArrayLike]) -> bool:
        """Returns whether a quantized input was given as floats."""
        endpoints = self.inputs
        if not isinstance(inputs, list | tuple):
            raise InputError("give the inputs as a list of arrays, even if there is only one")
        if len(inputs) != len(endpoints):
            names = ", ".join(repr(endpoint.port.name) for endpoint in endpoints)
            raise InputError(f"the model's inputs are [{names}], but {len(inputs)} were given")
        for (given_state, *_), value in zip(self._state, self._held, strict=True):
            self._interpreter.write(given_state.value, value)
        given_reals = False
        for given, endpoint in zip(inputs, endpoints, strict=True):
            array = boundary.as_array(given, endpoint)
            given_reals |= array.dtype.kind == "f" and endpoint.port.scale is not None
            with np.errstate(over="ignore"):
                self._interpreter.logical(endpoint.value)[...] = boundary.convert(array, endpoint)
        return given_reals

    def _invoke(self) -> None:
        self._interpreter.run()
        self._held = [self._interpreter.stored(made.value).tobytes() for _, made, _ in self._state]

    def _copies(self, endpoints: Sequence[Endpoint]) -> list[np.ndarray]:
        return [self._interpreter.stored(endpoint.value).copy() for endpoint in endpoints]


def _tied_state(program: Program) -> list[tuple[Endpoint, Endpoint, bytes]]:
    """The input, output and initial value of each state of a .tflite. A .pte uses buffers."""
    metadata = program.metadata
    if program.container != ".tflite" or metadata is None:
        return []
    inputs, outputs = ({x.port.name: x for x in ends} for ends in (program.inputs, program.outputs))
    found = []
    for tie in metadata.state:
        given, made = inputs.get(tie.input), outputs.get(tie.output)
        if tie.initial is not None and given and made:
            # The two may lie at different places in the arena.
            is_alike = replace(given.tensor, location=made.tensor.location) == made.tensor
            if not is_alike or given.tensor.nbytes != len(tie.initial):
                raise InputError(f"the file's state {tie.input!r} does not match its tensors")
            found.append((given, made, tie.initial))
    return found
