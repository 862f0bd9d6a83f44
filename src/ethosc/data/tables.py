"""Tables of readings: which columns are inputs, and how rows become samples."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ethosc.data import frames, numerals
from ethosc.data.text_tables import TextColumn, TextTable
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec
from ethosc.messages import note

SUFFIXES = (".csv", ".tsv")
_LABEL = re.compile(r"labels?|class(es)?|target|(class|label)[ _]?(id|index)")
_POSITION = re.compile(
    r"(t|time|timestamp|date|datetime|seconds|index|id|row|sample|unnamed: \d+)"
    r"([ _](s|ms|us|ns)| ?[(\[].*)?"
)


def is_label(column: TextColumn) -> bool:
    """Not y, which is more often an axis of a sensor."""
    return any(map(_LABEL.fullmatch, column.headings))


def is_position(column: TextColumn) -> bool:
    return any(map(_POSITION.fullmatch, column.headings))


def numbers_of(table: TextTable, columns: Sequence[TextColumn]) -> np.ndarray:
    named = [(column.name, column.cells) for column in columns]
    return numerals.to_array(named, table.lines, table.where, table.separator)


def readings(table: TextTable) -> list[TextColumn]:
    """The columns of numbers, but for labels, and for times and row numbers."""
    numeric = [x for x in table.columns if x.is_numeric and not is_label(x)]
    return [x for x in numeric if not is_position(x)] or numeric


def note_skipped(table: TextTable, notes: list[str]) -> None:
    if table.skipped:
        lines = ", ".join(map(str, table.skipped[:5])) + ", ..." * (len(table.skipped) > 5)
        note(notes, f"Lines that are not rows of their table were skipped: {lines}.")


def samples(
    table: TextTable, specs: Sequence[TensorSpec], batched: bool, notes: list[str]
) -> tuple[list[np.ndarray], Any]:
    """A stack for each input, and the labels if there are any. A frame has its last row's."""
    fits = [_fit(table, columns, spec, batched) for spec, columns in _shares(table, specs)]
    if len({layout.length for _, layout in fits}) > 1:
        raise InputError(f"the model's inputs span different numbers of rows of {table.where}")
    length, count = fits[0][1].length, len(table.lines)
    if count < length:
        raise InputError(
            f"{table.where} has {count} rows, too few for one sample: input {specs[0].name} "
            f"takes {length} in a row"
        )
    note_skipped(table, notes)
    if length > 1:
        note(notes, f"Each {length} rows of a table, in order, were one sample.")
    if count % length:
        note(notes, "The last rows of a table were left out where they did not fill a sample.")
    used = [column for columns, _ in fits for column in columns]
    label = next((x for x in table.columns if is_label(x) and x.is_numeric), None)
    if unused := [x.name for x in table.columns if not any(x is y for y in (*used, label))]:
        note(notes, f"These columns were not used: {', '.join(unused[:10])}.")
    ends = np.cumsum([len(columns) for columns, _ in fits])[:-1]
    parts = np.split(numbers_of(table, used), ends, axis=1)
    stacks = [layout.cut(part) for (_, layout), part in zip(fits, parts, strict=True)]
    return stacks, label and numbers_of(table, [label])[length - 1 :: length, 0]


def _shares(
    table: TextTable, specs: Sequence[TensorSpec]
) -> list[tuple[TensorSpec, list[list[TextColumn]]]]:
    """For each input, the sets of columns that could be its own, the likeliest first."""
    numeric = [x for x in table.columns if x.is_numeric and not is_label(x)]
    if len(specs) == 1:
        return [(specs[0], [readings(table), numeric])]
    shares: dict[str, list[TextColumn]] = {spec.name.lower(): [] for spec in specs}
    for column in numeric:
        heading = column.name.lower()
        names = (x for x in shares if re.fullmatch(rf"{re.escape(x)}([\W_\d].*)?", heading))
        if name := max(names, key=len, default=None):
            shares[name].append(column)
    if missing := [name for name, columns in shares.items() if not columns]:
        raise InputError(
            f"{table.where} has no column for input {missing[0]}. For a model of several inputs, "
            f"start each column's heading with its input's name, as in {missing[0]}_0."
        )
    return [(spec, [shares[spec.name.lower()]]) for spec in specs]


def _fit(
    table: TextTable, choices: Sequence[list[TextColumn]], spec: TensorSpec, batched: bool
) -> tuple[list[TextColumn], frames.Framing]:
    row = frames.row_shape(spec, batched)
    # A whole sample in each row is the plainer reading, so it is tried for every choice first.
    for columns in choices:
        if len(columns) == math.prod(row):
            return columns, frames.Framing(row, 1, len(columns))
    for columns in choices:
        if layout := frames.layout(row, len(columns)):
            return columns, layout
    columns = choices[0]
    names = ", ".join(x.name for x in columns[:8]) + ", ..." * (len(columns) > 8)
    message = (
        f"{table.where} has {len(columns)} columns of readings ({names}), but input {spec.name} "
        f"takes {spec.shape}: give its {math.prod(row)} values in each row, or a column for each "
        "channel. Head a column time or label to leave it out."
    )
    if row.count(len(columns)) > 1:
        message += " Two axes have that size, so either could be time."
    if text := [x for x in table.columns if not x.is_numeric]:
        message += f" {text[0].name} is not numbers: it starts with {text[0].cells[0][:40]!r}."
    if table.separator == "," and all(cell.isdigit() for x in columns[1::2] for cell in x.cells):
        message += " If its commas are decimal, quote them or use points."
    raise InputError(message)
