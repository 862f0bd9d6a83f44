"""Labels that come apart from the data: one for each sample, or one for each file."""

import itertools
import operator
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ethosc.data import tables, text_tables
from ethosc.data.items import Item, as_array
from ethosc.data.sources import SUFFIXES
from ethosc.errors import InputError
from ethosc.formats import arrays
from ethosc.messages import Notes

_CLASSES = "Labels are class numbers: the position of each class among the model's scores, from 0."
_FILE_HEADING = re.compile(r".*(file|fname|path).*")
_KEY_HEADING = re.compile(r"(.*[ _])?(id|key|(image|img|clip)(id)?)|name")
_CATEGORY_HEADING = re.compile(r"category([ _]?id)?")


@dataclass(frozen=True)
class _Key:
    """A column of the labels' table that may name the files."""

    column: text_tables.TextColumn
    cells: list[str]

    def rows_for(self, paths: Sequence[Path]) -> list[list[int]]:
        """For each file, the rows that name it. Where several do, the longest match wins."""
        by_stem, converted = defaultdict(list), defaultdict(list)
        for row, cell in enumerate(self.cells):
            parts = _parts(cell)
            by_stem[parts[0]].append((row, parts))
            if not self.column.is_numeric and "." in parts[0]:
                # The table may name the originals, such as 7.heic for 7.png.
                parts = _parts(cell.rpartition(".")[0])
                converted[parts[0]].append((row, parts))
        found = []
        for parts in (_parts(str(path.absolute())) for path in paths):
            named = by_stem[parts[0]] or converted[parts[0]]
            shared = {row: _shared_length(parts, x) for row, x in named}
            found.append([row for row, count in shared.items() if count == max(shared.values())])
        return found

    @property
    def counts_rows(self) -> bool:
        numbers = (range(first, first + len(self.cells)) for first in (0, 1))
        return any(self.cells == list(map(str, each)) for each in numbers)

    def must_match(self, paths: Sequence[Path], matched: bool) -> bool:
        """Whether the labels may not be taken in order, if this does not name all files."""
        headings, count = self.column.headings, len(self.cells)
        if any(map(_FILE_HEADING.fullmatch, headings)) or self.cells[0].lower().endswith(SUFFIXES):
            return True
        if self.counts_rows:
            return False
        is_key = any(map(_KEY_HEADING.fullmatch, headings))
        if len(paths) == 1 or not (is_key or len(set(self.cells)) == count):
            return False
        return (is_key and count >= len(paths)) or (matched and not self.column.is_numeric)


@dataclass
class Labels:
    values: np.ndarray
    keys: Sequence[_Key] = ()
    _rows: list[int] | None = field(default=None, init=False)
    """The position of each file's label, if the labels are for whole files."""
    _is_matched: bool = field(default=False, init=False)

    def take(self, item: Item, start: int, count: int) -> np.ndarray:
        """For the `count` samples of `item`, which come after `start` others."""
        if (file := item.file) and not self._is_matched:
            self._rows, self._is_matched = self._rows_by_name(file.paths), True
            if self._rows is None and item.is_recording and len(file.paths) == len(self.values):
                self._rows = list(range(len(self.values)))
        if file and self._rows is not None:
            return self.values[[self._rows[file.index]] * count]
        if start + count > len(self.values):
            raise InputError(
                f"the labels run out at {item.where}: there are only {len(self.values)}"
            )
        return self.values[start : start + count]

    def require_used(self, total: int) -> None:
        if self._rows is None and len(self.values) > total:
            is_headed = len(self.values) == total + 1 and not self.values[0].any()
            hint = ". If the first 0 is the heading that pandas writes, remove it" * is_headed
            raise InputError(f"there are {len(self.values)} labels for {total} samples{hint}")

    def _rows_by_name(self, paths: Sequence[Path]) -> list[int] | None:
        keys = sorted(
            self.keys,
            key=lambda x: (x.column.is_numeric, x.counts_rows, not _is_named_key(x.column)),
        )
        matches = [(key, key.rows_for(paths)) for key in keys]
        for key, rows in matches:
            found = [each[0] for each in rows if len(each) == 1]
            # Row numbers may match numbered files by chance, so they must match one for one.
            is_id = len(paths) > 1 and (_is_named_key(key.column) or not key.counts_rows)
            is_named = is_id or not key.column.is_numeric
            is_complete = is_named or len(key.cells) == len(paths)
            if len(set(found)) == len(paths) and is_complete:
                return found
        for key, rows in matches:
            if key.must_match(paths, any(rows)):
                counts = [(len(x) == 1, len(x), path) for x, path in zip(rows, paths, strict=True)]
                _, count, path = min(counts)
                problem = {0: "is not among them", 1: "shares its row with another file"}
                raise InputError(
                    f"the labels name their files in {key.column.name}, and {path} "
                    f"{problem.get(count, f'is named {count} times')}. If the labels are in the "
                    "order of the files, remove that column."
                )
        return None


def open_labels(labels: Any, notes: Notes) -> Labels | None:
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
    numeric = [x for x in table.columns if x.is_numeric]
    columns = (
        [x for x in table.columns if tables.is_label(x)]
        or [x for x in numeric if any(map(_CATEGORY_HEADING.fullmatch, x.headings))]
        or [x for x in numeric if not _is_key(x)]
    )
    if not (columns := [x for x in columns if x.is_numeric] or columns):
        names = ", ".join(x.name for x in table.columns[:8])
        raise InputError(f"{path} has no column of labels, only {names}. {_CLASSES}")
    if not columns[0].is_numeric:
        line, label = next(table.rows()).line, columns[0].first_cells[0][:40]
        raise InputError(f"{path}, line {line}, has the label {label!r}. {_CLASSES}")
    if len(columns) > 1 and table.count > 1:
        names = ", ".join(x.name for x in columns[:8])
        raise InputError(f"any of {names} in {path} could be the labels. Head just one label.")
    # A column of numbers with an unknown heading may name the files only if it precedes the labels.
    others = [
        x
        for x in table.columns
        if x not in columns and (not x.is_numeric or _is_key(x) or x.index < columns[0].index)
    ]
    keys = [_Key(x, [row.at(x.index) for row in table.rows()]) for x in others]
    return Labels(table.numbers(columns).ravel(), keys)


def _is_named_key(column: text_tables.TextColumn) -> bool:
    return any(_KEY_HEADING.fullmatch(x) or _FILE_HEADING.fullmatch(x) for x in column.headings)


def _is_key(column: text_tables.TextColumn) -> bool:
    return _is_named_key(column) or tables.is_position(column)


def _shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))


def _parts(name: str) -> list[str]:
    """A path's stem and then its folders, innermost first, as they are compared.

    Either slash separates them. Letter case does not count, and nor do a number's leading zeros.
    """
    *folders, stem = PureWindowsPath(name.casefold()).parts or ("",)
    stem = stem.rpartition(".")[0] if stem.endswith(SUFFIXES) else stem
    return [re.sub(r"^0+(?=\d+$)", "", stem), *reversed(folders)]
