"""From a model in any accepted form to a `Source`."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ethosc import torch_private
from ethosc.data.samples import SampleReader
from ethosc.errors import CompileError, InputError, is_out_of_memory
from ethosc.formats import tflite_schema
from ethosc.importers.source import Source
from ethosc.messages import Notes

__all__ = ["Source", "import_model"]

_EXTRAS = {
    "tflite": ("ai_edge_litert",),
    "onnx": ("onnx", "onnxruntime"),
}
"""A format's suffix, its importer and its extra share one name. These are what the extra brings."""


def import_model(
    model: Any,
    example_inputs: Any,
    data: SampleReader,
    notes: Notes,
    end_at: Sequence[str] = (),
    exact: bool = True,
) -> Source:
    """An importer may peek at `data` for shapes. What the user should know goes in `notes`."""
    torch_private.start_autograd()
    try:
        return _read(model, example_inputs, data, notes, tuple(end_at), exact)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise CompileError("there is not enough memory to read this model") from None


def _read(
    model: Any,
    example_inputs: Any,
    data: SampleReader,
    notes: Notes,
    end_at: tuple[str, ...],
    exact: bool,
) -> Source:
    if isinstance(model, bytes) and model[4:8] == tflite_schema.IDENTIFIER:
        name = "tflite"
    elif type(model).__name__ == "ModelProto":
        name = "onnx"
    elif isinstance(model, str | os.PathLike) and Path(model).suffix[1:].lower() in _EXTRAS:
        name, model = Path(model).suffix[1:].lower(), Path(model).expanduser()
    elif end_at:
        raise InputError(
            "end_at is for .onnx and .tflite files, whose tensors have names. For a PyTorch model, "
            "return those tensors from forward."
        )
    else:
        return _importer("torch").read(model, example_inputs, data, notes)
    if name == "tflite":
        source = _importer(name).read(model, example_inputs, notes, end_at, exact)
    else:
        source = _importer(name).read(model, example_inputs, data, notes, end_at)
    return replace(source, signature=replace(source.signature, end_at=end_at))


def _importer(name: str) -> Any:
    if not all(map(importlib.util.find_spec, _EXTRAS.get(name, ()))):
        raise InputError(f"to read .{name} files, run: pip install 'ethosc[{name}]'")
    return importlib.import_module(f"{__name__}.{name}")
