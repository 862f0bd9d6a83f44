"""Tables of readings: which columns are inputs, and how rows become samples."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ethosc.data import frames, numerals, text_tables
from ethosc.data.text_tables import TextColumn, TextTable
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec
from ethosc.messages import Notes, note

SUFFIXES = (".csv", ".tsv")
_LABEL = re.compile(r"labels?|class(es)?|target|(class|label)[ _]?(id|index)")
_UNIT = r"([ _]?(s|sec|ms|us|ns)| ?[(\[].*)?"
_POSITION = re.compile(
    rf"(time|time[ _]?stamp|date|datetime|seconds|index|(.*[ _])?id|row|unnamed: \d+){_UNIT}"
)
# These may also name a reading, such as a temperature or a reaction time.
_PERHAPS_POSITION = re.compile(
    rf"(t|ts|n|m?s|secs?|sample|frame|step|seq|epoch|millis|micros|ticks?){_UNIT}|.*(time|elapsed).*"
    r"|(sample|frame|row)[ _]?(idx|index|no|nr|num|number)|idx|counter"
)


def is_label(column: TextColumn) -> bool:
    """Not y, which is more often an axis of a sensor."""
    return any(map(_LABEL.fullmatch, column.headings))


def is_position(column: TextColumn) -> bool:
    """Whether it holds times or row numbers."""
    if any(map(_POSITION.fullmatch, column.headings)):
        return True
    if not any(map(_PERHAPS_POSITION.fullmatch, column.headings)):
        return False
    values = [x for x in map(numerals.value_of, column.first_cells) if x is not None]
    return values == sorted(values) and len(set(values)) > 1


def readings(table: TextTable) -> list[TextColumn]:
    """The columns of numbers, apart from labels, times and row numbers."""
    kept = [x for x in table.columns if not is_label(x) and not is_position(x)]
    if hidden := next(filter(text_tables.hides_numbers, kept), None):
        raise InputError(
            f"{table.where}, {hidden.name}, has text around its numbers, as in "
            f"{hidden.first_cells[0][:40]!r}. Keep just the numbers, or remove that column."
        )
    found = [x for x in kept if x.is_numeric]
    if not found:
        names = ", ".join(x.name for x in table.columns[:8])
        raise InputError(
            f"{table.where} has no column of readings, only labels, times or text ({names}). "
            "If one of them holds readings, give it another heading."
        )
    return found


def ordered_like(first: TextTable, table: TextTable) -> TextTable:
    """`table`, with its readings in the order in which the `first` table of the data has them."""
    wanted, found = (
        {x.name.lower(): x for x in each.columns if x.headings and _is_reading(x)}
        for each in (first, table)
    )
    if [name for name in wanted if name in found] == [name for name in found if name in wanted]:
        return table
    if found.keys() != wanted.keys():
        raise InputError(
            f"{table.where} has the columns {', '.join(found)}, but {first.where} has "
            f"{', '.join(wanted)}. Give all tables the same headings."
        )
    others = [x for x in table.columns if x not in found.values()]
    return replace(table, columns=[*map(found.__getitem__, wanted), *others])


def _is_reading(column: TextColumn) -> bool:
    return column.is_numeric and not is_label(column) and not is_position(column)


def note_skipped(table: TextTable, notes: Notes) -> None:
    if table.skipped:
        lines = ", ".join(map(str, table.skipped[:5])) + ", ..." * (len(table.skipped) > 5)
        note(notes, f"Lines that are not rows of their table were skipped: {lines}.")


def samples(
    table: TextTable, specs: Sequence[TensorSpec], batched: bool, notes: Notes
) -> tuple[list[np.ndarray], Any]:
    """A stack for each input, and the labels if there are any. A frame has its last row's."""
    shares = zip(specs, _shares(table, specs), strict=True)
    fits = [(columns, _fit(table, columns, spec, batched)) for spec, columns in shares]
    if len({layout.length for _, layout in fits}) > 1:
        raise InputError(f"the model's inputs span different numbers of rows of {table.where}")
    length, count = fits[0][1].length, table.count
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
    taken = {x.index for x in (*used, label) if x}
    if unused := [x.name for x in table.columns if x.index not in taken]:
        note(notes, f"These columns were not used: {', '.join(unused[:10])}.")
    ends = np.cumsum([len(columns) for columns, _ in fits])[:-1]
    parts = np.split(table.numbers(used), ends, axis=1)
    stacks = [layout.cut(part) for (_, layout), part in zip(fits, parts, strict=True)]
    return stacks, label and table.numbers([label])[length - 1 :: length, 0]


def _shares(table: TextTable, specs: Sequence[TensorSpec]) -> list[list[TextColumn]]:
    """The columns of each input."""
    if len(specs) == 1:
        return [readings(table)]
    shares: dict[str, list[TextColumn]] = {spec.name.lower(): [] for spec in specs}
    for column in (x for x in table.columns if x.is_numeric and not is_label(x)):
        heading = column.name.lower()
        names = (x for x in shares if re.fullmatch(rf"{re.escape(x)}([\W_\d].*)?", heading))
        if name := max(names, key=len, default=None):
            shares[name].append(column)
    if missing := [name for name, columns in shares.items() if not columns]:
        raise InputError(
            f"{table.where} has no column for input {missing[0]}. For a model of several inputs, "
            f"start each column's heading with its input's name, as in {missing[0]}_0."
        )
    return [shares[spec.name.lower()] for spec in specs]


def _fit(
    table: TextTable, columns: list[TextColumn], spec: TensorSpec, batched: bool
) -> frames.Framing:
    row = frames.row_shape(spec, batched)
    if len(columns) == math.prod(row):
        return frames.Framing(row, 1, len(columns))
    if layout := frames.layout(row, len(columns)):
        return layout
    names = ", ".join(x.name for x in columns[:8]) + ", ..." * (len(columns) > 8)
    message = (
        f"{table.where} has {len(columns)} columns of readings ({names}), but input {spec.name} "
        f"takes {spec.shape}: give its {math.prod(row)} values in each row, or a column for each "
        "channel. A column headed time, id or label is left out."
    )
    if row.count(len(columns)) > 1:
        message += " Two axes have that size, so either could be time."
    if text := [x for x in table.columns if not x.is_numeric]:
        message += f" {text[0].name} is not numbers: it has {text[0].first_cells[0][:40]!r}."
    fractions = [cell for x in columns[1::2] for cell in x.first_cells]
    if table.separator == "," and fractions and all(map(str.isdigit, fractions)):
        message += " If its commas are decimal, quote them or use points."
    raise InputError(message)
