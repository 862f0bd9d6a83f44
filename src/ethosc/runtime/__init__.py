"""Running a .pte or a .tflite on the host, with the simulator in the NPU's place."""

from ethosc.runtime.model import LoadedModel, ModelFile, read_program, simulate

__all__ = ["LoadedModel", "ModelFile", "read_program", "simulate"]
