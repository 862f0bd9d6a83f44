"""Numbers as they are typed: with a decimal point or comma, and perhaps with digits in groups."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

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


def value_of(cell: str) -> float | None:
    """Its likeliest value, which is enough to judge a table's layout by."""
    return next(iter(_readings(cell).values()), None)


def to_array(
    rows: Callable[[], Iterable[tuple[int, Sequence[str]]]],
    names: Sequence[str],
    count: int,
    where: str,
    separator: str,
) -> np.ndarray:
    """`count` rows by the columns `names`. Each call of `rows` gives every row's line and cells.

    A value such as 1,234 is read as the table's other values say, and is refused if they do not.
    """

    def cells() -> Iterator[str]:
        return itertools.chain.from_iterable(row for _, row in rows())

    size = count * len(names)
    if separator != ";":
        # Nearly every table holds plain numbers, and Python reads those many times faster.
        with contextlib.suppress(ValueError):
            if np.isfinite(array := np.fromiter(map(float, cells()), float, size)).all():
                return array.reshape(count, -1)
            del array
    readings = functools.lru_cache(1 << 14)(_readings)
    marks = {mark for each in map(readings, cells()) if len(each) == 1 for mark in each}

    def values() -> Iterator[float]:
        for line, row in rows():
            for name, cell in zip(names, row, strict=True):
                if not math.isfinite(value := _chosen(cell, readings(cell), marks, separator)):
                    problem = _problem(cell, readings(cell))
                    raise InputError(f"{where}, line {line}, {name}: {problem}")
                yield value

    return np.fromiter(values(), float, size).reshape(count, -1)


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
