"""Numbers as they are typed: with a decimal point or comma, and perhaps with digits in groups."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from ethosc.errors import InputError

_PLAIN = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--", "'\N{RIGHT SINGLE QUOTATION MARK}")
_GAP = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
_FLAGS = {"true": "1", "false": "0"}


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_WITH_POINT, _WITH_COMMA = _pattern(".", ","), _pattern(",", ".")
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)


def _plain(cell: str) -> str:
    return _FLAGS.get(cell.lower()) or _GAP.sub("", cell.translate(_PLAIN))


def is_number(cell: str) -> bool:
    return any(
        pattern.fullmatch(text)
        for text in (cell, _plain(cell))
        for pattern in (_WITH_POINT, _WITH_COMMA, _NOT_FINITE)
    )


def to_array(
    columns: Sequence[tuple[str, Sequence[str]]], lines: Sequence[int], where: str, separator: str
) -> np.ndarray:
    """Rows by columns, from each column's name and cells.

    A value such as 1,234 is read as the table's other values say, and is refused if they do not.
    """
    readings = {cell: _readings(cell) for _, cells in columns for cell in set(cells)}
    marks = {mark for each in readings.values() if len(each) == 1 for mark in each}
    values = {cell: _chosen(cell, each, marks, separator) for cell, each in readings.items()}
    array = np.array([[values[cell] for cell in cells] for _, cells in columns]).T
    if not (valid := np.isfinite(array)).all():
        row, column = np.argwhere(~valid)[0]
        name, cell = columns[column][0], columns[column][1][row]
        raise InputError(f"{where}, line {lines[row]}, {name}: {_problem(cell, readings[cell])}")
    return array


def _readings(cell: str) -> dict[str, float]:
    """Its value by each decimal mark that it could have."""
    text, found = _plain(cell), {}
    if _WITH_POINT.fullmatch(text):
        found["."] = float(text.replace(",", ""))
    if _WITH_COMMA.fullmatch(text):
        found[","] = float(text.replace(".", "").replace(",", "."))
    return found


def _chosen(cell: str, readings: Mapping[str, float], marks: set[str], separator: str) -> float:
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if len(marks) == 1 and readings:
        return readings[next(iter(marks))]
    # Semicolons are what spreadsheets write where the comma is decimal.
    is_usual = "." in cell and "," not in marks and separator != ";"
    return readings["."] if readings and is_usual else np.nan


def _problem(cell: str, readings: Mapping[str, float]) -> str:
    if len(set(readings.values())) > 1:
        low, high = sorted(readings.values())
        return (
            f"{cell} could be {low:g} or {high:g}. Save the table with commas between its "
            "columns, decimal points, and no thousands separator."
        )
    return f"{cell[:40]!r} is not a finite number" if cell else "the value is missing"
