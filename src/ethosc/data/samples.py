"""Gathering rows of data into samples of exactly the program's shapes and types."""

import itertools
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ethosc.data import tables
from ethosc.data.audio import Sound
from ethosc.data.items import Item, ItemKind, as_array, is_array, split
from ethosc.data.labels import Labels, open_labels
from ethosc.data.pixels import Normalisation, Numbers
from ethosc.data.rows import InputRows
from ethosc.data.sources import open_items
from ethosc.data.text_tables import TextTable
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec
from ethosc.messages import note


@dataclass(frozen=True)
class Sample:
    """One call of the program. A label's first axis runs over the batch."""

    inputs: tuple[torch.Tensor, ...]
    label: torch.Tensor | None = None


class SampleReader:
    """Streams the samples in `source`, once. What the user should know is appended to `notes`."""

    def __init__(
        self,
        source: Any,
        notes: list[str],
        *,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        labels: Any = None,
    ) -> None:
        self._source, self._notes = source, notes
        self._normalisation, self._labels = Normalisation.of(mean, std), open_labels(labels, notes)
        self._items: Iterator[Item] | None = None

    @property
    def has_pixels(self) -> bool:
        """Whether uint8 data is going to be scaled to float."""
        return self._normalisation is not None

    def peek(self, input_count: int) -> Item | None:
        """The first item, for a model that does not say what it takes. None without data."""
        first = self._first(input_count)
        if first and isinstance(table := first.value, TextTable) and input_count == 1:
            rows = tables.numbers_of(table, tables.readings(table))
            return Item(rows, first.where, ItemKind.STACK)
        if first and isinstance(first.value, Sound | TextTable):
            raise InputError(
                f"{first.where} does not say what shapes the model takes. Give example_inputs, "
                "or define ModelInputs in the model's file."
            )
        return first

    def is_recording(self, input_count: int) -> bool:
        """Whether the data is sound or a table, neither of which holds a model's state."""
        first = self._first(input_count)
        return first is not None and isinstance(first.value, Sound | TextTable)

    def _first(self, input_count: int) -> Item | None:
        if self._source is None:
            return None
        items = self._items or open_items(self._source, input_count, self._notes)
        first = next(items)
        self._items = itertools.chain([first], items)
        return first

    def read(self, specs: Sequence[TensorSpec]) -> Iterator[Sample]:
        if self._source is None:
            return iter(())
        items = self._items or open_items(self._source, len(specs), self._notes)
        return _gathered(items, specs, self._normalisation, self._labels, self._notes)


def _gathered(
    items: Iterator[Item],
    specs: Sequence[TensorSpec],
    normalisation: Normalisation | None,
    labels: Labels | None,
    notes: list[str],
) -> Iterator[Sample]:
    batched = _share_batch_axis(specs)
    batch = specs[0].shape[0] if batched else 1
    parts: list[Sample] = []
    total = 0
    for item, values, own_label in _unpacked(items, specs, batched, notes):
        inputs = [
            InputRows(
                value, spec, item.where, batched=batched, normalisation=normalisation, notes=notes
            )
            for value, spec in zip(values, specs, strict=True)
        ]
        count = _common_count(inputs, specs, item.where)
        if labels is None:
            label = _label_per_row(own_label, inputs[0], notes)
        else:
            label = labels.take(item, total, count)

        start = 0
        while start < count:
            stop = min(count, start + batch - total % batch)
            tensors = tuple(rows.take(start, stop) for rows in inputs)
            parts.append(Sample(tensors, None if label is None else _tensor(label[start:stop])))
            total += stop - start
            start = stop
            if total % batch == 0:
                yield _join(parts, specs)
                parts = []

    if labels is not None:
        labels.require_used(total)
    if total < batch:
        raise InputError(
            f"the data has {total} samples, too few for one batch: "
            f"input {specs[0].name} takes {specs[0].shape}"
        )
    if parts:
        note(notes, f"The last {total % batch} samples do not fill a batch of {batch}: not used.")


def _unpacked(
    items: Iterator[Item], specs: Sequence[TensorSpec], batched: bool, notes: list[str]
) -> Iterator[tuple[Item, list[Any], Any]]:
    """Each item, with a value for each input and with its label. A long sound comes in parts."""
    first: Sound | None = None
    for item in items:
        if isinstance(item.value, TextTable):
            yield item, *tables.samples(item.value, specs, batched, notes)
        elif isinstance(sound := item.value, Sound):
            first = first or sound
            if sound.rate != first.rate:
                raise InputError(
                    f"{first.path} is sampled at {first.rate:,} Hz and {sound.path} at "
                    f"{sound.rate:,} Hz. Resample them to the rate that the model was trained at."
                )
            if len(specs) > 1:
                raise InputError(
                    f"{sound.path} can fill one input, and the model takes "
                    f"{', '.join(spec.name for spec in specs)}. If the others are state, tie each "
                    "to its output with --state (state= in Python)."
                )
            yield from ((item, [stack], None) for stack in sound.frames(specs[0], batched, notes))
        else:
            yield item, *split(item, [spec.name for spec in specs], notes)


def _share_batch_axis(specs: Sequence[TensorSpec]) -> bool:
    firsts = {spec.shape[:1] for spec in specs}
    # The only axis of a vector is its features.
    return len(firsts) == 1 and any(len(spec.shape) > 1 for spec in specs)


def _common_count(inputs: list[InputRows], specs: Sequence[TensorSpec], where: str) -> int:
    if len({rows.count for rows in inputs}) > 1:
        counts = (f"{rows.count} for {s.name}" for rows, s in zip(inputs, specs, strict=True))
        raise InputError(f"{where} has different numbers of samples: {', '.join(counts)}")
    return inputs[0].count


def _label_per_row(label: Any, rows: InputRows, notes: list[str]) -> np.ndarray | None:
    """Calibration needs no labels, so those of another form, such as boxes, are only noted."""
    if label is None:
        return None
    is_text = isinstance(label, np.ndarray) and label.dtype.kind not in "biuf"
    if (is_array(label) and not is_text) or isinstance(label, numbers.Real):
        array = as_array(label, "a label")
        rank = len(rows.leading)
        if array.shape[:rank] == rows.leading and (rank or array.shape != (1,)):
            return array.reshape(rows.count, *array.shape[rank:])
        if array.shape[:1] == (rows.count,):
            return array
        if rows.count == 1:
            return array[np.newaxis]
    note(notes, "The data's labels were not used: they are not numbers, one for each sample.")
    return None


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _join(parts: list[Sample], specs: Sequence[TensorSpec]) -> Sample:
    inputs = []
    for index, spec in enumerate(specs):
        tensor = torch.cat([part.inputs[index] for part in parts]).reshape(spec.shape)
        layout = torch.channels_last if spec.channels_last else torch.contiguous_format
        inputs.append(tensor.clone(memory_format=layout))
    labels = [part.label for part in parts if part.label is not None]
    complete = len(labels) == len(parts) and len({label.shape[1:] for label in labels}) == 1
    return Sample(tuple(inputs), torch.cat(labels) if complete else None)
