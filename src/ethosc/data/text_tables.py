"""Finding the columns of a table in text, as people and spreadsheets save it.

Only the text is kept. Rows are parsed again whenever they are needed, since a string for each cell
would take many times the size of the file.
"""

import csv
import io
import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ethosc.data import numerals
from ethosc.errors import InputError
from ethosc.formats.checks import GIB, check_file, parsing
from ethosc.text import decoded

MAX_BYTES = GIB // 8
# The layout is judged on this many rows at each end, or on fewer if they hold this many cells.
_SAMPLE_ROWS, _SAMPLE_CELLS = 200, 100_000
_TOTAL = re.compile(
    r"(grand )?(totals?|sum|summe|gesamt|average|mean|median|min|max|std|count|\d+%)([: ].*)?",
    re.IGNORECASE,
)
# Excel writes an error as #N/A or #DIV/0!, which is a missing value and no comment.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
# A row as print() writes a list, a tuple or an array.
_BRACKETED = re.compile(r"\s*(?:array|tensor)?[\[(][\[(\s]*([^\[\]()]*?)[\s,]*[\])][\])\s,]*")
_DECORATED = re.compile(r"\D*\d+[.,]\d+\D*")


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
    index: int
    name: str
    """Its heading, or else its number."""
    headings: tuple[str, ...]
    """What stands above it, in lower case, such as a name and then a unit."""
    first_cells: list[str]
    is_numeric: bool


@dataclass(frozen=True)
class TextTable:
    where: str
    separator: str
    rows: Callable[[], Iterator[TextRow]]
    """Goes through the rows of data from the start."""
    count: int
    columns: list[TextColumn]
    skipped: list[int]
    """The lines that are neither rows nor plainly headings."""

    def numbers(self, columns: Sequence[TextColumn]) -> np.ndarray:
        """As rows by columns."""

        def cells() -> Iterator[tuple[int, list[str]]]:
            return ((row.line, [row.at(x.index) for x in columns]) for row in self.rows())

        names = [column.name for column in columns]
        return numerals.to_array(cells, names, self.count, self.where, self.separator)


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
    content = text.removeprefix("\ufeff").removesuffix("\x1a").encode(errors="replace")

    def uncommented() -> Iterator[TextRow]:
        return (x for x in _rows(content, separator, where) if not _COMMENT.match(x.cells[0]))

    sample = _first(row for row in uncommented() if any(map(numerals.is_number, row.cells)))
    if not sample:
        last = deque(uncommented(), 1)
        example = f": line {last[0].line} is {separator.join(last[0].cells)[:60]!r}" if last else ""
        raise NoNumbers(f"{where} has no row with numbers{example}")
    lengths = Counter(len(row.cells) for row in sample)
    width = max(lengths, key=lambda length: (lengths[length], length))
    numeric = _numeric_columns(sample, width)

    def numbers_in(row: TextRow) -> int:
        return sum(numerals.is_number(row.at(index)) for index in numeric)

    def is_data(row: TextRow) -> bool:
        return len(row.cells) > numeric[-1] and 2 * numbers_in(row) >= len(numeric)

    if not numeric or not (data := list(filter(is_data, sample))):
        raise NoNumbers(f"{where} has no column of numbers")
    start = data[_heads_with_numbers(data, numeric)].line
    top = list(itertools.takewhile(lambda x: x.line < start, _rows(content, separator, where)))
    above = [x for x in top if not _COMMENT.match(x.cells[0])]
    if any(not numbers_in(x) and x.at(numeric[-1]) for x in above):
        # Below the headings, a short row of numbers has a missing value, and is no title.
        while 2 * numbers_in(above[-1]) >= len(numeric) and not is_data(above[-1]):
            start = above.pop().line
    # NumPy writes its header as a comment.
    remarks = [TextRow(x.line, [x.cells[0].lstrip("# "), *x.cells[1:]]) for x in top]
    if separator == " ":
        remarks = [TextRow(x.line, list(filter(None, x.cells))) for x in remarks]
    headings = [x for x in above or remarks if all(map(x.at, numeric[1:] or numeric))]
    width = max([width, *(len(x.cells) for x in headings)])
    # Headings that are numbers could have been a sample, so the user is told of those too.
    skipped = [x.line for x in above if x not in headings or is_data(x)]
    # Among whole numbers, a row that is the same as numbered headings may well be data.
    are_whole = all(_is_whole(x, numeric) for x in data)
    repeated = [x.cells for x in headings if not (are_whole and is_data(x))]

    def body(end: float = math.inf) -> Iterator[TextRow]:
        rows = (x for x in uncommented() if start <= x.line < end)
        return (x for x in rows if x.cells not in repeated)

    count, tail = 0, deque[TextRow](maxlen=len(sample) + 10)
    for row in body():
        count += 1
        tail.append(row)
    footer: list[int] = []
    while len(tail) > 1 and _is_footer(tail[-1], numbers_in(tail[-1]), width, data, body):
        footer.insert(0, tail.pop().line)
    end = min(footer, default=math.inf)
    table = TextTable(
        where, separator, lambda: body(end), count - len(footer), [], skipped + footer
    )
    return replace(table, columns=_columns(table, headings, width, set(numeric)))


def _first(rows: Iterable[TextRow]) -> list[TextRow]:
    found, cells = [], 0
    for row in itertools.islice(rows, _SAMPLE_ROWS):
        found.append(row)
        if (cells := cells + len(row.cells)) > _SAMPLE_CELLS and len(found) > 2:
            break
    return found


def _columns(
    table: TextTable, headings: Sequence[TextRow], width: int, numeric: set[int]
) -> list[TextColumn]:
    """Those that are not empty."""
    empty = set(range(width))
    for row in table.rows():
        if empty:
            empty = {index for index in empty if not row.at(index)}
        if any(map(numerals.is_number, row.cells[width:])):
            hint = " If its commas are decimal, quote them or use points." * (
                table.separator == ","
            )
            raise InputError(
                f"{table.where}, line {row.line}, has {len(row.cells)} values, and the table has "
                f"{width} column{'s' * (width > 1)}.{hint}"
            )
    columns, first = [], _first(table.rows())
    for index in (index for index in range(width) if index not in empty):
        names = [name for row in headings if (name := row.at(index))]
        title = names[-1 if len(numeric) == 1 else 0] if names else f"column {index + 1}"
        # A column that alone has no heading counts the rows.
        lowered = tuple(map(str.lower, names)) or ("index",) * bool(headings)
        cells = [row.at(index) for row in first]
        columns.append(TextColumn(index, title, lowered, cells, index in numeric))
    return columns


def hides_numbers(column: TextColumn) -> bool:
    """Whether a column of text is readings with something around them, such as x=1.5 or 0.2g."""
    cells = column.first_cells
    return not column.is_numeric and len(set(cells)) > 1 and all(map(_DECORATED.fullmatch, cells))


def _unbracketed(line: str) -> str:
    match = _BRACKETED.fullmatch(line)
    return match[1] if match else line


def _separator(text: str) -> str:
    """A comma or a space may be part of a value, so either must leave more numbers than none."""
    lines = [x for x in text[: 1 << 19].splitlines() if re.match(r"[^#\d]*\d", x)]
    lines = [_unbracketed(x).strip(" ") for x in lines[:_SAMPLE_ROWS]]
    # Some loggers end each row of commas with a semicolon. A single comma may be a decimal one.
    lines = [line.removesuffix(";") if line.count(",") > 1 else line for line in lines]
    for mark in "\t;|":
        if 2 * sum(mark in line for line in lines) > len(lines):
            return mark

    def share_of_numbers(mark: str) -> float:
        cells = [cell.strip('" ') for line in lines for cell in line.split(mark) if cell]
        return sum(map(numerals.is_number, cells)) / max(len(cells), 1)

    usual = [mark for mark in ", " if 2 * sum(mark in line for line in lines) > len(lines)]
    return max(usual, key=share_of_numbers, default=",")


def _rows(content: bytes, separator: str, where: str) -> Iterator[TextRow]:
    """Those that are not empty."""
    lines = map(_unbracketed, io.TextIOWrapper(io.BytesIO(content), "utf-8"))
    stripped: Iterator[str] = map(str.strip, lines) if separator == " " else lines
    if separator != ";":
        stripped = (line.replace(";\n", "\n").removesuffix(";") for line in stripped)
    reader, line = csv.reader(stripped, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            while cells and not cells[-1]:
                cells.pop()
            spans_lines = reader.line_num > line + 1
            if spans_lines and any("\n" in x and separator in x and len(x) > 200 for x in cells):
                raise csv.Error("a quotation mark is not closed")
            line = reader.line_num
            if cells:
                yield TextRow(line, cells)
    except csv.Error as error:
        raise InputError(f"{where}, after line {line}: {error}") from None


def _numeric_columns(sample: Sequence[TextRow], width: int) -> list[int]:
    columns = ([cell for row in sample if (cell := row.at(index))] for index in range(width))
    return [
        index
        for index, cells in enumerate(columns)
        if cells and 2 * sum(map(numerals.is_number, cells)) >= len(cells)
    ]


def _heads_with_numbers(rows: Sequence[TextRow], numeric: Sequence[int]) -> bool:
    """Whether the first row is headings, such as pandas's 0, 1, 2 or a spectrum's wavelengths.

    Those rise from left to right, which a row of data seldom does unless the other rows do too.
    """

    def values(row: TextRow) -> list[float]:
        return [x for x in map(numerals.value_of, map(row.at, numeric)) if x is not None]

    def rises(row: TextRow) -> bool:
        return all(a < b for a, b in itertools.pairwise(values(row)))

    first, others = rows[0], [row for row in rows if row.cells != rows[0].cells]
    if not others or not rises(first):
        return False
    count = len(values(first))
    is_counted = values(first) == list(range(count))
    if count < len(numeric):
        # The corner above the row numbers or the labels is empty, or holds a word.
        return is_counted or (count > 2 and not all(map(rises, others)))
    if count > 1 and _is_whole(first, numeric) and not any(_is_whole(x, numeric) for x in others):
        return is_counted or not all(map(rises, others))
    # By chance, one row in 720 of six values rises.
    return (count >= 6 or (is_counted and count >= 3)) and 2 * sum(map(rises, others)) < len(others)


def _is_whole(row: TextRow, numeric: Sequence[int]) -> bool:
    return not any("." in cell or "," in cell for cell in map(row.at, numeric))


def _is_footer(
    row: TextRow,
    numbers: int,
    width: int,
    first: Sequence[TextRow],
    body: Callable[[], Iterator[TextRow]],
) -> bool:
    """Whether the last row, which holds so many `numbers`, is a remark or a total."""
    if not numbers:
        return len(row.cells) < width or " " in row.cells[0] or bool(_TOTAL.fullmatch(row.cells[0]))
    if not _TOTAL.fullmatch(row.cells[0]) or row.cells[0][-1:] == first[0].cells[0][-1:] == "%":
        return False
    words = [x.cells[0] for x in first if x.line < row.line and x.cells[0][:1].isalpha()]
    if not first[0].cells[0][:1].isalpha() and all(map(_TOTAL.fullmatch, words)):
        return True
    if row.cells[0] in words:
        return False
    # In a column of words, "average" may be a class. It is a total only if the figures say so.
    index = next(i for i, cell in enumerate(row.cells) if numerals.is_number(cell))
    earlier = (x for x in body() if x.line < row.line and not _TOTAL.fullmatch(x.cells[0]))
    values = np.fromiter((numerals.value_of(x.at(index)) or 0 for x in earlier), float)
    stated, cell = numerals.value_of(row.cells[index]) or 0, row.cells[index]
    if not len(values):
        return False
    rounding = 0.51 * 10.0 ** -len(re.sub(r"^[^.,]*[.,]?", "", cell))
    is_sum = math.isclose(stated, values.sum(), abs_tol=rounding)
    # A class number is often the rounded mean of the others, so a mean must have a fraction.
    is_mean = rounding < 0.5 and math.isclose(stated, values.mean(), abs_tol=rounding)
    return is_mean if row.cells[0].lower().startswith(("average", "mean")) else is_sum
