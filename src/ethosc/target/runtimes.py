"""The software on a board that runs a compiled model."""

from enum import StrEnum


class Runtime(StrEnum):
    EXECUTORCH = "executorch"
    TFLITE_MICRO = "tflite-micro"
    DRIVER = "driver"

    @property
    def described(self) -> str:
        return {"executorch": "ExecuTorch", "tflite-micro": "TFLite Micro"}.get(
            self, "Arm's driver"
        )


WRAPS = {"pte": Runtime.EXECUTORCH, "tflite": Runtime.TFLITE_MICRO, "driver": Runtime.DRIVER}
"""The runtime for each kind of file, by the name that a header's `wrap` gives it."""
