"""Labels that come apart from the data: one for each sample, or one for each file."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ethosc.data import tables, text_tables
from ethosc.data.items import Item, as_array
from ethosc.data.sources import SUFFIXES
from ethosc.errors import InputError
from ethosc.formats import arrays

_Name = tuple[str, ...]
_CLASSES = "Labels are class numbers: the position of each class among the model's scores, from 0."


@dataclass
class Labels:
    values: np.ndarray
    by_name: dict[_Name, int] = field(default_factory=dict)
    """Where a table names files, the position of each one's label."""
    _by_file: bool = False

    def take(self, item: Item, start: int, count: int) -> np.ndarray:
        """For the `count` samples of `item`, which come after `start` others."""
        if self.by_name and item.file:
            self._by_file = True
            return self.values[[self._position(item.file.path)] * count]
        if item.file and item.file.is_recording and item.file.count == len(self.values):
            self._by_file = True
            return self.values[[item.file.index] * count]
        if start + count > len(self.values):
            raise InputError(
                f"the labels run out at {item.where}: there are only {len(self.values)}"
            )
        return self.values[start : start + count]

    def require_used(self, total: int) -> None:
        if not self._by_file and len(self.values) > total:
            raise InputError(f"there are {len(self.values)} labels for {total} samples")

    def _position(self, path: Path) -> int:
        """A table may name a file with any of its folders, and without its suffix."""
        for parts in map(_name, (path.absolute(), path.absolute().with_suffix(""))):
            for start in range(len(parts)):
                if parts[start:] in self.by_name:
                    return self.by_name[parts[start:]]
        raise InputError(f"the labels name their files, and {path} is not among them")


def open_labels(labels: Any, notes: list[str]) -> Labels | None:
    if labels is None:
        return None
    if not isinstance(labels, str | os.PathLike):
        return Labels(np.atleast_1d(as_array(labels, "the labels argument")))
    path = Path(labels).expanduser()
    if path.suffix.lower() not in (*tables.SUFFIXES, ".txt"):
        return Labels(np.atleast_1d(as_array(arrays.read_npy(path), str(path))))
    try:
        table = text_tables.read(path)
    except text_tables.NoNumbers as error:
        raise InputError(f"{error}. {_CLASSES}") from None
    tables.note_skipped(table, notes)
    columns = [x for x in table.columns if tables.is_label(x)] or tables.readings(table)
    columns = [x for x in columns if x.is_numeric] or columns
    if all(map(tables.is_position, columns)):
        raise InputError(f"{path} has no column of labels, only {columns[0].name}. {_CLASSES}")
    if not columns[0].is_numeric:
        raise InputError(
            f"{path}, line {table.lines[0]}, has the label {columns[0].cells[0][:40]!r}. {_CLASSES}"
        )
    if len(columns) > 1 and len(table.lines) > 1:
        names = ", ".join(x.name for x in columns[:8])
        raise InputError(f"any of {names} in {path} could be the labels. Head just one label.")
    return Labels(tables.numbers_of(table, columns).ravel(), _files(table))


def _files(table: text_tables.TextTable) -> dict[_Name, int]:
    def names_files(column: text_tables.TextColumn) -> bool:
        headed = any(x.startswith(("file", "fname", "path")) for x in column.headings)
        return headed or column.cells[0].lower().endswith(SUFFIXES)

    found: dict[_Name, int] = {}
    column = next(filter(names_files, table.columns), None)
    for position, cell in enumerate(column.cells if column else ()):
        if found.setdefault(_name(cell), position) != position:
            raise InputError(f"{table.where}, line {table.lines[position]}, names {cell} again")
    return found


def _name(path: str | Path) -> _Name:
    """Either slash parts a name."""
    return PureWindowsPath(path).parts
