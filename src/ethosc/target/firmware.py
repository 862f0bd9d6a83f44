"""What the firmware that comes with a board demands of a model. boards.py cites the sources."""

from dataclasses import dataclass

_KIB = 1024


@dataclass(frozen=True)
class Firmware:
    """None stands for no demand."""

    name: str
    needs_tflite: bool = False
    types: tuple[str, ...] | None = None
    """Of the inputs and outputs."""
    writes_pixels: bool = False
    """It writes an image as interleaved bytes, less 128 for int8, whatever the input's scale."""
    always_subtracts: bool = False
    """It takes 128 from each byte of a uint8 image too."""
    arena_size: int | None = None
    fast_memory_size: int | None = None
    arena_in_dram: bool = False
    runs_linux: bool = False
    """LiteRT runs the CPU's operators, in place of TFLite Micro."""


OPENMV = Firmware(
    "OpenMV's firmware",
    needs_tflite=True,
    types=("int8", "uint8", "int16", "uint16", "float32"),
    writes_pixels=True,
)
HIMAX = Firmware(
    "Himax's detector example",
    needs_tflite=True,
    types=("int8", "uint8"),
    writes_pixels=True,
    always_subtracts=True,
    arena_size=1053 * _KIB,
)
ALIF = Firmware("Alif's ExecuTorch sample", fast_memory_size=1536)
NXP = Firmware(
    "NXP's Linux delegate",
    needs_tflite=True,
    fast_memory_size=384 * _KIB,
    arena_in_dram=True,
    runs_linux=True,
)
