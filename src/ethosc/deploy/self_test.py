"""What the firmware's self-test expects, and how far a board's outputs may be from it.

A compiled file holds no sample, so the firmware generates its inputs. This module makes the same
ones, and runs them in the simulator.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from ethosc.deploy.resolver import DETECTION
from ethosc.errors import InputError
from ethosc.formats.program import CpuCall, Endpoint, Program
from ethosc.runtime import LoadedModel

_RUNS = 2
"""The second run shows whether the first one left the right state."""
_PROBES_PER_OUTPUT = 32
_FLOAT_TOLERANCE = 0.01
"""A share of the output's largest magnitude. It is about one level of an int8 tensor."""
_COPYING_OPERATORS = {"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"}


class Probe(NamedTuple):
    """One element of an output, as a real value."""

    run: int
    output: int
    position: int
    wanted: float
    tolerance: float


@dataclass(frozen=True)
class SelfTest:
    """It has a checksum of each run's outputs if the model is exact, and probes otherwise."""

    checksums: tuple[int, ...] = ()
    probes: tuple[Probe, ...] = ()
    shapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """Of the outputs that the file gives no shape, by their tensors' indices. A kernel decides."""
    runs: int = _RUNS
    warning: str | None = None
    """Why it has neither."""


def is_exact(program: Program) -> bool:
    """Whether a board must give the simulator's very bytes. The simulator runs CPU operators in
    LiteRT, and TFLite Micro's kernels or a vendor's may round differently."""
    return _COPYING_OPERATORS.issuperset(program.cpu_operators)


def tolerance(program: Program, output: Endpoint, wanted: np.ndarray) -> float:
    """How far a board's stored value may be from the simulator's."""
    if is_exact(program):
        return 0
    if wanted.dtype.kind == "f":
        return _FLOAT_TOLERANCE * float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return 0 if output.port.scale is None else 1


def defined_part(program: Program, outputs: Mapping[int, np.ndarray], index: int) -> np.ndarray:
    """An output's elements, flat. `outputs` holds each by its tensor's index. A detector's
    post-processing leaves the rows after its last detection unwritten, so those are cut off."""
    output = outputs[index]
    for step in program.steps:
        if isinstance(step, CpuCall) and step.operator == DETECTION:
            *lists, count = step.arguments[-4:]
            if index in lists and count in outputs:
                output = output[:, : int(outputs[count].item())]
    return output.ravel()


def input_kind(program: Program, given: Endpoint) -> Literal["bytes", "floats", "zeros"]:
    dtype = given.tensor.dtype
    if dtype.kind == "f":
        return "floats"
    is_level = given.port.scale is not None or program.takes_pixels(given)
    return "bytes" if is_level and dtype.itemsize <= 2 else "zeros"


def expected(loaded: LoadedModel) -> SelfTest:
    try:
        return _simulated(loaded)
    except InputError as error:
        # TFLite Micro has some kernels that LiteRT lacks. The firmware is still of use then.
        if is_exact(loaded.program):
            raise
        return SelfTest(warning=f"the self-test cannot check the model's outputs: {error}")


def _simulated(loaded: LoadedModel) -> SelfTest:
    program, noise = loaded.program, _Noise()
    checksums, probes = [], list[Probe]()
    loaded.reset()
    for run in range(_RUNS):
        _, made = loaded.record([noise.input(program, given) for given in loaded.inputs])
        outputs = {end.value: x for end, x in zip(program.outputs, made, strict=True)}
        checksums.append(zlib.crc32(b"".join(outputs[x.value].tobytes() for x in loaded.outputs)))
        for number, end in enumerate(loaded.outputs):
            stored = defined_part(program, outputs, end.value)
            is_quantized = stored.dtype.kind in "iu" and end.port.scale is not None
            scale, zero = (end.port.scale or 1, end.port.zero_point) if is_quantized else (1, 0)
            # Half a level more allows for the rounding of real values.
            allowed = (tolerance(program, end, stored) + is_quantized / 2) * scale
            real = (stored.astype(np.float64) - zero) * scale
            probes += [Probe(run, number, i, real[i], allowed) for i in _probed(real)]
    if is_exact(program):
        return SelfTest(tuple(checksums))
    shapes = {x.value: outputs[x.value].shape for x in loaded.outputs if not x.tensor.shape}
    return SelfTest(probes=tuple(probes), shapes=shapes)


def _probed(values: np.ndarray) -> list[int]:
    """Evenly spread positions, and the largest value's, since most class scores are near zero."""
    finite = np.flatnonzero(np.isfinite(values))
    if not finite.size:
        return []
    spread = finite[np.linspace(0, finite.size - 1, _PROBES_PER_OUTPUT).astype(int)]
    return sorted({*spread.tolist(), int(finite[values[finite].argmax()])})


class _Noise:
    """The twin of `noise` and `write_test_inputs` in templates/model/self_test.jinja."""

    def __init__(self) -> None:
        self._count = 0

    def input(self, program: Program, given: Endpoint) -> np.ndarray:
        """In the model's own axis order, as `LoadedModel` takes it."""
        tensor, kind = given.tensor, input_kind(program, given)
        if kind == "bytes":
            flat = self._bytes(tensor.nbytes).view(tensor.dtype)
        elif kind == "floats":
            flat = (self._bytes(tensor.nbytes // 4).astype(np.float32) - 128) / 128
        else:
            flat = np.zeros(tensor.shape, tensor.dtype)
        return flat.reshape(tensor.stored_shape).transpose(np.argsort(tensor.dim_order).tolist())

    def _bytes(self, count: int) -> np.ndarray:
        counts = np.arange(self._count + 1, self._count + count + 1, dtype=np.uint32)
        self._count += count
        hashed = counts * np.uint32(0x9E3779B1)
        return ((hashed ^ hashed >> 15) * np.uint32(0x85EBCA77) >> 24).astype(np.uint8)
