"""Reading a model from a .pt2 file or a Python file. Both are trusted code."""

import contextlib
import itertools
import re
import sys
import traceback
import types
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ethosc.errors import InputError
from ethosc.formats.checks import GIB, ZIP_MAGIC, check_file, open_archive
from ethosc.messages import printing_to_stderr, quiet, summary

MAX_MODEL_BYTES = 2 * GIB

TorchModel = torch.nn.Module | ExportedProgram

_SAVE = "Save the model with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."
_serial = itertools.count()


def read_model(reference: str) -> tuple[TorchModel, Any]:
    """The model that `reference` names, and the example inputs given beside it or None."""
    file, colon, name = reference.rpartition(":")
    if colon and file.lower().endswith(".py"):
        return _from_python(Path(file).expanduser(), name)
    path = Path(reference).expanduser()
    if path.suffix.lower() == ".py":
        return _from_python(path, "ModelUnderTest")
    return _from_archive(path), None


def require_model(value: object, what: str) -> TorchModel:
    if isinstance(value, torch.jit.ScriptModule):
        raise InputError(f"{what} is TorchScript. Give the nn.Module that it was made from.")
    if isinstance(value, TorchModel):
        return value
    if isinstance(value, Mapping):
        raise InputError(
            f"{what} is a state dict: weights without the code that uses them. "
            "Build the model, call load_state_dict on it, and give that."
        )
    raise InputError(
        f"{what} is of type {type(value).__name__}, not an nn.Module or an ExportedProgram"
    )


def _from_archive(path: Path) -> ExportedProgram:
    if not check_file(path, MAX_MODEL_BYTES).startswith(ZIP_MAGIC):
        raise _not_a_program(path, [])
    with open_archive(path, MAX_MODEL_BYTES) as archive:
        members = archive.namelist()
        graphs = [m for m in members if re.search(r"(models/.*|exported_program)\.json$", m)]
        if not graphs:
            raise _not_a_program(path, members)
        try:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            graph = archive.read(graphs[0])
        except Exception as error:
            raise InputError(f"{path} is truncated or damaged") from error
    try:
        with quiet(), path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise InputError(f"cannot load {path}: {_why_unloadable(graph, error)}") from error


def _not_a_program(path: Path, members: list[str]) -> InputError:
    if any(member.endswith("/constants.pkl") for member in members):
        return InputError(f"{path} is a TorchScript file, not an exported program. {_SAVE}")
    if any(member.endswith("/data.pkl") for member in members):
        return InputError(
            f"{path} was written by torch.save: it is a state dict, a checkpoint or data, "
            f"not an exported program. {_SAVE}"
        )
    return InputError(f"{path} is not a model: expected a .pt2, .tflite, .onnx or .py file")


def _why_unloadable(graph: bytes, error: Exception) -> str:
    found = re.search(rb'"torch_version":\s*"(\d+\.\d+)', graph)
    saved = found[1].decode() if found else None
    if saved is None or not torch.__version__.startswith(f"{saved}."):
        return (
            f"it was saved by {f'torch {saved}' if saved else 'another version of torch'}, and "
            f"this is torch {torch.__version__}. Export it again with this version."
        )
    for namespace, name in re.findall(r'"torch\.ops\.(\w+)\.(\w+)', graph.decode(errors="replace")):
        if not hasattr(getattr(torch.ops, namespace), name):
            return (
                f"it uses the custom operator {namespace}::{name}. "
                "Load it from a .py file that imports that operator's library."
            )
    return summary(error)


def _from_python(path: Path, name: str) -> tuple[TorchModel, Any]:
    check_file(path, MAX_MODEL_BYTES)
    script = types.ModuleType(f"_ethosc_model_{next(_serial)}")
    script.__file__ = str(path.absolute())
    # dataclasses and inspect look a class's module up by name.
    sys.modules[script.__name__] = script
    with _running(path):
        exec(compile(path.read_bytes(), script.__file__, "exec"), vars(script))
    if not hasattr(script, name):
        raise InputError(f"{path} does not define {name!r}. {_suggest_names(path, script)}")

    value = getattr(script, name)
    if callable(value) and not isinstance(value, TorchModel):
        is_class = isinstance(value, type)
        with _running(path):
            value = value()
        if is_class and isinstance(value, torch.nn.Module):
            value.eval()  # It was built here, so the user could not call eval().
    example = getattr(script, "ModelInputs", None) if name == "ModelUnderTest" else None
    if isinstance(value, tuple | list) and len(value) == 2:
        value, example = value
    model = require_model(value, f"{path}:{name}")
    if example is None and isinstance(model, torch.nn.Module):
        example = getattr(script, "ModelInputs", None)
    return model, example


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    """Lets a model file import its neighbours, and reports its errors with the file and line."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        # Standard output is kept for results, such as JSON.
        with printing_to_stderr():
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
        where = f"{path}, line {lines[-1]}," if lines else path
        raise InputError(f"{where} raised {summary(error)}") from error
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


def _suggest_names(path: Path, script: types.ModuleType) -> str:
    names = [
        name
        for name, value in vars(script).items()
        if isinstance(value, TorchModel)
        or (callable(value) and getattr(value, "__module__", None) == script.__name__)
    ]
    choices = f"; it defines {', '.join(names)}" if names else ""
    return f"Name the model as {path}:NAME{choices}."
