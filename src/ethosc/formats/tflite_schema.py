"""The constants of TFLite's schema, and of TFLite Micro's Ethos-U operator, that ethosc uses."""

import enum
from dataclasses import dataclass, field

IDENTIFIER = b"TFL3"
VERSION = 3
ALIGNMENT = 16
"""The driver refuses a command stream or a base address with a smaller alignment."""

CUSTOM_OPERATOR = 32
OPERATOR_NAME = "ethos-u"
OPERATOR_KIND = 1
"""The custom options are a FlexBuffer of this one integer."""
BUFFER_INPUTS = 4
"""Before its data, the operator takes commands, constants, scratch and fast scratch."""

MEMORY_PLAN = "OfflineMemoryAllocation"
"""Metadata of 32-bit words: version, subgraphs, tensors, then each tensor's arena offset."""
UNPLANNED = -1
ABOUT_TENSORS = (MEMORY_PLAN, "COMPRESSION_METADATA", "model_control_dependencies")
"""Metadata that refers to tensors or operators by index, and so is invalid in a changed graph."""

TENSOR_TYPES = {
    "float32": 0, "float16": 1, "int32": 2, "uint8": 3, "int64": 4, "bool": 6, "int16": 7,
    "complex64": 8, "int8": 9, "float64": 10, "uint64": 12, "uint32": 15, "uint16": 16,
}  # fmt: skip


class StateKind(enum.Enum):
    """Where a .tflite keeps one state."""

    VARIABLE = enum.auto()
    """In a variable tensor, which starts as zeros."""
    RESOURCE = enum.auto()
    OPERATOR = enum.auto()
    """In a variable tensor of an operator that stays on the CPU."""


@dataclass(frozen=True)
class Original:
    """The source .tflite of a model. The compiled file must be a drop-in replacement for it."""

    file: bytes = field(repr=False)
    """The file as the user gave it."""
    content: bytes = field(repr=False)
    """The same model with its shapes fixed and its constants folded."""
    state: tuple[StateKind, ...]
    """Where the file keeps each of the model's own states."""
    exact: bool | None
    """Whether it was imported in the reference kernels' arithmetic. None if it is not quantized."""
