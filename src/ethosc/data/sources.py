"""Walking a source of data, on disk or in Python, item by item."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader, Dataset

from ethosc.data import audio, images, tables, text_tables, torch_files
from ethosc.data.items import (
    DataFile,
    Item,
    ItemKind,
    are_labels_for,
    is_array,
)
from ethosc.errors import InputError
from ethosc.formats import arrays
from ethosc.messages import Notes, note

_Readers = dict[str, Callable[[Path], Any]]


def _read_npy(path: Path) -> Any:
    """A file may hold several arrays, if numpy.save was called on it in a loop."""
    found = arrays.read_all_npy(path)
    return found if len(found) > 1 else found[0]


_ARRAYS: _Readers = {
    ".npy": _read_npy,
    ".npz": arrays.read_npz,
    ".pt": torch_files.read_pt,
    ".pth": torch_files.read_pt,
}
_RECORDINGS: _Readers = {
    **dict.fromkeys(audio.SUFFIXES, audio.read),
    **dict.fromkeys((*tables.SUFFIXES, ".txt"), text_tables.read),
}
_READERS = _ARRAYS | dict.fromkeys(images.SUFFIXES, images.read) | _RECORDINGS
SUFFIXES = tuple(_READERS)
_KINDS = {
    "arrays": tuple(_ARRAYS),
    "images": images.SUFFIXES,
    "sounds": audio.SUFFIXES,
    "tables": tables.SUFFIXES,
}
_LABELS_FILE = re.compile(
    r"((train|test|val)[_-])?(y|labels?)([_-]?(train|test|val))?\.(npy|pt|csv|tsv|txt)",
    re.IGNORECASE,
)
_FORMS = "a .npy, .npz, .pt, .wav or .csv file, an image, or a folder of those"


def open_items(source: Any, input_count: int, notes: Notes) -> Iterator[Item]:
    """The items of `source`, at least one. A path is checked now, and read as they are needed."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        kind = ItemKind.SAMPLE if path.is_dir() else ItemKind.STACK
        return _from_files(_files_at(path, notes), input_count, kind)
    if hasattr(source, "to_csv"):
        table = text_tables.parse(source.to_csv(), "the data")
        return iter([Item(table, table.where, ItemKind.STACK)])
    return _from_paths_or_value(source, input_count, notes)


def _from_paths_or_value(source: Any, input_count: int, notes: Notes) -> Iterator[Item]:
    items = _from_value(source, "the data", input_count, ItemKind.STACK)
    first = next(items)
    if not isinstance(first.value, str | os.PathLike):
        yield from itertools.chain([first], items)
        return
    files = []
    for item in first, *items:
        if not isinstance(item.value, str | os.PathLike):
            raise InputError(f"the data starts with a path, and {item.where} is not one")
        files += _files_at(Path(item.value).expanduser(), notes)
    yield from _from_files(files, input_count, ItemKind.SAMPLE)


def _files_at(path: Path, notes: Notes) -> list[Path]:
    if path.is_dir():
        return _files_in(path, notes)
    if not path.exists():
        raise InputError(f"cannot read {path}: No such file or directory")
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path} is not a kind of data that can be read. Give {_FORMS}.")
    return [path]


def _from_files(paths: list[Path], input_count: int, kind: ItemKind) -> Iterator[Item]:
    for index, path in enumerate(paths):
        file = DataFile(path, index, paths)
        value = _READERS[path.suffix.lower()](path)
        if path.suffix.lower() in _RECORDINGS:
            yield Item(value, str(path), kind, file)
        else:
            yield from (
                replace(item, file=file)
                for item in _from_value(value, str(path), input_count, kind)
            )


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
    return len(value) == 2 and all(map(is_array, value)) and are_labels_for(*value)


def _files_in(folder: Path, notes: Notes) -> list[Path]:
    paths = sorted(_walk(folder), key=_natural_order)
    data = [path for path in paths if not _LABELS_FILE.fullmatch(path.name)]
    files = _commonest_kind(folder, data)
    chosen = set(files)
    strays = [path.name for path in paths if path not in chosen]
    if strays:
        more = f" and {len(strays) - 3} more" if len(strays) > 3 else ""
        note(notes, f"Skipped in {folder}, as not samples: {', '.join(strays[:3])}{more}.")
    return files


def _commonest_kind(folder: Path, paths: list[Path]) -> list[Path]:
    kinds = {kind: [x for x in paths if x.suffix.lower() in ends] for kind, ends in _KINDS.items()}
    # Tables often only describe the rest, with one for each file and an index. So they count less.
    votes = {kind: len(files) / (2.5 if kind == "tables" else 1) for kind, files in kinds.items()}
    if len(kinds["images"]) == 1:
        # A single picture is more often a plot or a cover than the data.
        votes["images"] = 0.5
    first, second = sorted(votes, key=votes.__getitem__, reverse=True)[:2]
    if not votes[first]:
        # Text beside other data is more often a README or a licence, so it is the last resort.
        if texts := [path for path in paths if path.suffix.lower() == ".txt"]:
            return texts
        raise InputError(f"{folder} holds no .npy, .npz, .pt, .wav, .csv or image file")
    if votes[first] == votes[second] and second != "tables":
        raise InputError(
            f"{folder} holds as many {first} as {second}, such as {kinds[first][0].name} and "
            f"{kinds[second][0].name}. Give a folder, or a list of files, with just the samples."
        )
    return kinds[first]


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
