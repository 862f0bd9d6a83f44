"""Walking a source of data, on disk or in Python, item by item."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from ethosc.data import images, torch_files
from ethosc.data.items import LABEL_KEYS, Item, ItemKind, as_array, is_array, looks_like_labels
from ethosc.errors import InputError
from ethosc.formats import arrays
from ethosc.messages import note

_READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".pt": torch_files.read_pt,
    ".pth": torch_files.read_pt,
    **dict.fromkeys(images.SUFFIXES, images.read),
}
_FORMS = "a .npy, .npz or .pt file, an image, or a folder of those"


def open_items(source: Any, input_count: int, notes: list[str]) -> Iterator[Item]:
    """The items of `source`, at least one. A path is checked now, and read as they are needed."""
    if not isinstance(source, str | os.PathLike):
        return _from_value(source, "the data", input_count, ItemKind.STACK)
    path = Path(source).expanduser()
    if path.is_dir():
        files, kind = _files_in(path, notes), ItemKind.SAMPLE
    elif not path.exists():
        raise InputError(f"cannot read {path}: No such file or directory")
    elif path.suffix.lower() not in _READERS:
        raise InputError(f"{path} is not a kind of data that can be read. Give {_FORMS}.")
    else:
        files, kind = [path], ItemKind.STACK
    return (
        item
        for file in files
        for item in _from_value(_READERS[file.suffix.lower()](file), str(file), input_count, kind)
    )


def open_labels(labels: Any) -> np.ndarray | None:
    if labels is None:
        return None
    if isinstance(labels, str | os.PathLike):
        path = Path(labels).expanduser()
        return np.atleast_1d(as_array(arrays.read_npy(path), str(path)))
    return np.atleast_1d(as_array(labels, "the labels argument"))


def _from_value(value: Any, where: str, input_count: int, kind: ItemKind) -> Iterator[Item]:
    if _is_one_item(value, input_count):
        yield Item(value, where, kind)
        return
    if isinstance(value, DataLoader):
        kind = ItemKind.ROW if value.batch_sampler is None else ItemKind.BATCH
    else:
        kind = ItemKind.ROW if isinstance(value, Dataset) else ItemKind.SAMPLE
    index = -1
    for index, element in enumerate(_elements(value, where)):
        yield Item(element, f"item {index} of {where}", kind)
    if index < 0:
        raise InputError(f"{where} holds no samples")


def _elements(value: Any, where: str) -> Iterable[Any]:
    if isinstance(value, Iterable):
        return value
    if isinstance(value, Sized) and hasattr(value, "__getitem__"):
        return (value[index] for index in range(len(value)))
    raise InputError(
        f"{where} is of type {type(value).__name__}. Give an iterable of samples, or {_FORMS}."
    )


def _is_one_item(value: Any, input_count: int) -> bool:
    """Tell (inputs, labels) and (first input, second input) from a list of samples."""
    if is_array(value) or isinstance(value, Mapping | Image.Image):
        return True
    if not isinstance(value, tuple | list):
        return False
    if input_count > 1:
        return any(map(is_array, value))  # One array cannot be a sample of several inputs.
    if len(value) != 2 or not all(map(is_array, value)):
        return False
    return looks_like_labels(value[1]) and value[0].ndim > value[1].ndim


def _files_in(folder: Path, notes: list[str]) -> list[Path]:
    files, strays = [], []
    for path in sorted(_walk(folder), key=_natural_order):
        is_labels = path.suffix.lower() == ".npy" and path.stem.lower() in LABEL_KEYS
        if path.suffix.lower() in _READERS and not is_labels:
            files.append(path)
        else:
            strays.append(path.name)
    if not files:
        raise InputError(f"{folder} holds no .npy, .npz, .pt or image file")
    if strays:
        more = f" and {len(strays) - 3} more" if len(strays) > 3 else ""
        note(notes, f"Skipped in {folder}, as not samples: {', '.join(strays[:3])}{more}.")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    """Every file below `folder`, apart from hidden ones such as macOS's ._photo.jpg."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _natural_order(path: Path) -> tuple[list[str | int], Path]:
    """Puts 2.png before 10.png."""
    parts = re.split(r"([0-9]+)", path.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path
