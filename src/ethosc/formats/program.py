"""A parsed .pte or .tflite, as a list of values and the steps that a runtime runs on them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ethosc.errors import InputError
from ethosc.formats.metadata import Metadata, Port
from ethosc.formats.payload import Payload

MAX_RANK = 16
MAX_TENSOR_BYTES = 512 << 20


@dataclass(frozen=True)
class PlannedTensor:
    dtype: np.dtype
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    """The axes of `shape` in memory, outermost first."""
    location: tuple[int, int] | None = None
    """An arena and an offset in it, if its memory is planned. A view shares that of its base."""
    data: memoryview | None = None
    """Its constant or initial content."""

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK or min(self.shape, default=0) < 0:
            raise InputError("the file has a tensor of impossible shape")
        if sorted(self.dim_order) != list(range(len(self.shape))):
            raise InputError(f"the file has a tensor of shape {self.shape} with a bad dim order")
        if math.prod(max(size, 1) for size in self.shape) * self.dtype.itemsize > MAX_TENSOR_BYTES:
            raise InputError(
                f"the file has a tensor of shape {self.shape}, "
                f"over the limit of {MAX_TENSOR_BYTES >> 20} MiB"
            )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.dim_order)


EValue = PlannedTensor | bool | int | float | str | tuple[int, ...] | list[float] | None
"""A tuple holds the indices of other values, with -1 for None. A list holds literals."""


@dataclass(frozen=True)
class CpuCall:
    operator: str
    arguments: tuple[int, ...]
    """Indices of values. The result comes last."""
    overload: str = ""
    position: int = 0
    """Its index among the operators of a .tflite's main graph."""


@dataclass(frozen=True)
class NpuCall:
    payload: Payload
    metadata: Metadata | None
    """None if another compiler made the file."""
    arguments: tuple[int, ...]
    """Indices of values: the inputs, then the outputs."""
    base: int = 0
    """Where its scratch starts in a .tflite's arena."""
    is_initial: bool = False
    """Whether it runs only in the first inference after a reset."""


@dataclass(frozen=True)
class Move:
    """Makes the second value an alias of the first."""

    arguments: tuple[int, int]


@dataclass(frozen=True)
class Jump:
    """Jumps to the step at `destination` if its argument is false."""

    arguments: tuple[int]
    destination: int


Instruction = CpuCall | NpuCall | Move | Jump


@dataclass(frozen=True)
class Endpoint:
    """An input or output of a whole program."""

    value: int
    tensor: PlannedTensor
    """The tensor that the application reads or writes."""
    port: Port
    """Its name, and its type and quantization on the NPU."""

    def __post_init__(self) -> None:
        scale = self.port.scale
        if scale is None:
            return
        name = self.port.name
        if self.port.dtype not in ("int8", "uint8", "int16", "uint16", "int32"):
            raise InputError(f"the file quantizes {name!r} to {self.port.dtype!r}")
        if not 1e-38 < scale < 1e38 or abs(self.port.zero_point) > 1 << 31:
            raise InputError(f"the file gives {name!r} an impossible scale or zero point")


@dataclass(frozen=True)
class Program:
    container: str
    """.pte or .tflite."""
    values: tuple[EValue, ...]
    steps: tuple[Instruction, ...]
    inputs: tuple[Endpoint, ...]
    outputs: tuple[Endpoint, ...]
    arena_sizes: tuple[int, ...] = ()
    content: bytes = b""
    """The bytes of a .tflite, which are needed to run its CPU operators."""

    @property
    def npu_calls(self) -> list[NpuCall]:
        return [step for step in self.steps if isinstance(step, NpuCall)]

    @property
    def cpu_operators(self) -> list[str]:
        return sorted({step.operator for step in self.steps if isinstance(step, CpuCall)})

    @property
    def metadata(self) -> Metadata | None:
        """The first delegate's metadata. Its model-wide fields are the same in every delegate."""
        return next((call.metadata for call in self.npu_calls if call.metadata), None)

    def takes_pixels(self, given: Endpoint) -> bool:
        """Whether an input is a camera's bytes, which the model normalizes."""
        metadata, tensor = self.metadata, given.tensor
        if not (metadata and metadata.pixels and len(tensor.shape) == 4):
            return False
        if tensor.dtype.name != metadata.pixel_type:
            return False
        if self.container == ".tflite":
            # A .tflite omits unused inputs, so its input indices may differ from the model's.
            is_state = any(tie.input == given.port.name for tie in metadata.state)
            return not is_state and min(tensor.shape[1], tensor.shape[3]) <= 4
        return self.inputs.index(given) in metadata.images
