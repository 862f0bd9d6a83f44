"""Finding the columns of a table in text, as people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ethosc.data import numerals
from ethosc.errors import InputError
from ethosc.formats.checks import GIB, check_file, parsing
from ethosc.text import decoded

MAX_BYTES = GIB // 8
# The layout is judged on so many rows.
_SAMPLE = 200
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean)\b", re.IGNORECASE)


class NoNumbers(InputError):
    """The text may be a table, but of words."""


class TextRow(NamedTuple):
    line: int
    cells: list[str]
    """Up to the last that is not empty."""

    def at(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


@dataclass(frozen=True)
class TextColumn:
    name: str
    """Its heading, or else its number."""
    headings: tuple[str, ...]
    """What stands above it, in lower case, such as a name and then a unit."""
    cells: list[str]
    is_numeric: bool


@dataclass(frozen=True)
class TextTable:
    where: str
    columns: list[TextColumn]
    lines: list[int]
    """Of each row, in the file."""
    skipped: list[int]
    """The lines that are neither headings nor rows."""
    separator: str


def read(path: Path) -> TextTable:
    if check_file(path, MAX_BYTES).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save the sheet as CSV.")
    with parsing(path):
        text = decoded(path.read_bytes())
    if text is None:
        raise InputError(f"{path} is not text that can be decoded. Save it as CSV in UTF-8.")
    return parse(text, str(path))


def parse(text: str, where: str) -> TextTable:
    separator = _separator(text)
    rows = _rows(text, separator, where)
    comments = [row for row in rows if row.cells[0].startswith("#")]
    rows = [row for row in rows if not row.cells[0].startswith("#")]
    sample = [row for row in rows if any(map(numerals.is_number, row.cells))][:_SAMPLE]
    if not sample:
        example = (
            f": line {rows[-1].line} is {separator.join(rows[-1].cells)[:60]!r}" if rows else ""
        )
        raise NoNumbers(f"{where} has no row with numbers{example}")
    lengths = Counter(len(row.cells) for row in sample)
    width = max(lengths, key=lambda length: (lengths[length], length))
    numeric = _numeric_columns(sample, width)

    def numbers_in(row: TextRow) -> int:
        return sum(numerals.is_number(row.at(index)) for index in numeric)

    def is_data(row: TextRow) -> bool:
        return 2 * numbers_in(row) >= len(numeric) and len(row.cells) > numeric[-1]

    if not numeric or (start := next((i for i, x in enumerate(rows) if is_data(x)), None)) is None:
        raise NoNumbers(f"{where} has no column of numbers")
    start += _numbers_the_columns(rows[start : start + 2])
    # NumPy writes its header as a comment.
    remarks = [TextRow(x.line, [x.cells[0].lstrip("# "), *x.cells[1:]]) for x in comments]
    above = rows[:start] or [x for x in remarks if x.line < rows[0].line]
    headings = [x for x in above if all(x.at(index) for index in numeric[1:] or numeric)]
    width = max([width, *(len(x.cells) for x in headings)])

    repeated = [x.cells for x in headings]
    body = [x for x in rows[start:] if x.cells not in repeated or is_data(x)]
    while len(body) > 1 and _is_footer(body[-1], numbers_in(body[-1]), width):
        body.pop()
    if long := next((x for x in body if any(map(numerals.is_number, x.cells[width:]))), None):
        hint = " If its commas are decimal, quote them or use points." * (separator == ",")
        raise InputError(
            f"{where}, line {long.line}, has {len(long.cells)} values, and the table has {width} "
            f"column{'s' * (width > 1)}.{hint}"
        )
    columns = []
    for index in range(width):
        names = [name for row in headings if (name := row.at(index))]
        if any(cells := [row.at(index) for row in body]):
            title = names[-1 if len(numeric) == 1 else 0] if names else f"column {index + 1}"
            # A column that alone has no heading counts the rows.
            lowered = tuple(map(str.lower, names)) or ("index",) * bool(headings)
            columns.append(TextColumn(title, lowered, cells, index in numeric))
    used = {row.line for row in (*headings, *body)}
    skipped = [row.line for row in rows if row.line not in used]
    return TextTable(where, columns, [row.line for row in body], skipped, separator)


def _separator(text: str) -> str:
    """A comma or a space may be part of a value, so either must leave more numbers than none."""
    lines = [x.strip(" ") for x in text[: 1 << 22].splitlines() if re.match(r"[^#\d]*\d", x)]
    lines = lines[:_SAMPLE]
    for mark in "\t;|":
        if 2 * sum(mark in line for line in lines) > len(lines):
            return mark

    def share_of_numbers(mark: str) -> float:
        cells = [cell.strip('" ') for line in lines for cell in line.split(mark) if cell]
        return sum(map(numerals.is_number, cells)) / max(len(cells), 1)

    usual = [mark for mark in ", " if 2 * sum(mark in line for line in lines) > len(lines)]
    return max(usual, key=share_of_numbers, default=",")


def _rows(text: str, separator: str, where: str) -> list[TextRow]:
    """Those that are not empty."""
    source = io.StringIO(text.removeprefix("\ufeff").removesuffix("\x1a"), newline=None)
    lines = map(str.strip, source) if separator == " " else source
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if any("\n" in cell and separator in cell and len(cell) > 200 for cell in cells):
                raise csv.Error("a quotation mark is not closed")
            if cells:
                rows.append(TextRow(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{where}, after line {rows[-1].line if rows else 0}: {error}") from None
    return rows


def _numeric_columns(sample: Sequence[TextRow], width: int) -> list[int]:
    columns = ([cell for row in sample if (cell := row.at(index))] for index in range(width))
    return [
        index
        for index, cells in enumerate(columns)
        if cells and 2 * sum(map(numerals.is_number, cells)) >= len(cells)
    ]


def _numbers_the_columns(rows: Sequence[TextRow]) -> bool:
    """pandas heads columns that have no names with 0, 1, 2 and so on."""
    if len(rows) < 2:
        return False
    first, second = (row.cells for row in rows)
    counted = first[not first[0] :]
    if counted != [str(index) for index in range(len(counted))]:
        return False
    has_fractions = not all(cell.lstrip("-").isdigit() for cell in second)
    return bool(second[0] and not first[0]) or (len(counted) > 1 and has_fractions)


def _is_footer(row: TextRow, numbers: int, width: int) -> bool:
    is_remark = not numbers and (len(row.cells) < width or " " in row.cells[0])
    return is_remark or any(_TOTAL.match(cell) for cell in row.cells[:1])
