"""Gathering rows of data into samples of exactly the program's shapes and types."""

import itertools
import numbers
import os
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ethosc.data import tables
from ethosc.data.audio import Sound
from ethosc.data.items import Item, ItemKind, as_array, is_array, split
from ethosc.data.labels import open_labels
from ethosc.data.pixels import Normalisation, Numbers
from ethosc.data.rows import InputRows, Intake
from ethosc.data.sources import open_items
from ethosc.data.text_tables import TextTable
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec
from ethosc.messages import Notes, note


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
        notes: Notes,
        *,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        labels: Any = None,
        bgr: bool = False,
        resize: str | None = None,
        sample_rate: int | None = None,
    ) -> None:
        self._source, self._notes = source, notes
        self.normalisation, self._labels = Normalisation.of(mean, std), open_labels(labels, notes)
        self._bgr, self._resize, self._sample_rate = bgr, resize, sample_rate
        self._items: Iterator[Item] | None = None
        self._input_count = 1

    @property
    def has_pixels(self) -> bool:
        """Whether uint8 data is going to be scaled to float."""
        return self.normalisation is not None

    def peek(self, input_count: int) -> Item | None:
        """The first item, for a model that does not say what it takes. None without data."""
        first = self.first(input_count)
        if first and isinstance(table := first.value, TextTable) and input_count == 1:
            rows = table.numbers(tables.readings(table))
            return Item(rows, first.where, ItemKind.STACK)
        if first and first.is_recording:
            raise InputError(
                f"{first.where} does not say what shapes the model takes. Give example_inputs, "
                "or define ModelInputs in the model's file."
            )
        return first

    def first(self, input_count: int | None = None) -> Item | None:
        """The first item as it was read, which may be a picture, a sound or a table."""
        if self._source is None:
            return None
        items = self._opened(input_count or self._input_count)
        first = next(items)
        self._items = itertools.chain([first], items)
        return first

    def fills(self, specs: Sequence[TensorSpec]) -> bool:
        """Whether the first item has an array or a picture that fits each of these inputs."""
        first, batched = self.first(len(specs)), _share_batch_axis(specs)
        if first is None or first.is_recording:
            return False
        try:
            values = split(first, [spec.name for spec in specs], [])[0]
            for value, spec in zip(values, specs, strict=True):
                InputRows(value, Intake(spec, batched, [], resize=self._resize), first.where)
        except InputError:
            return False
        return True

    def read(self, specs: Sequence[TensorSpec], state: Container[int] = ()) -> Iterator[Sample]:
        """The inputs at the positions in `state` are taken as they are, whatever their shape."""
        if self._source is None:
            return iter(())
        batched, notes = _share_batch_axis(specs), self._notes
        is_only = sum(x.is_float and i not in state for i, x in enumerate(specs)) == 1
        options = self.normalisation, is_only, self._bgr, self._resize
        intakes = [
            Intake(spec, batched, notes, *(() if index in state else options))
            for index, spec in enumerate(specs)
        ]
        self._opened(len(specs))
        return self._gathered(intakes)

    def _opened(self, input_count: int) -> Iterator[Item]:
        """A list or a file is one item or many, depending on how many inputs it is to fill."""
        can_reopen = isinstance(self._source, str | os.PathLike | list | tuple)
        if self._items is None or (can_reopen and input_count != self._input_count):
            self._items = open_items(self._source, input_count, self._notes)
        self._input_count = input_count
        return self._items

    def _gathered(self, intakes: Sequence[Intake]) -> Iterator[Sample]:
        specs, labels, notes = [x.spec for x in intakes], self._labels, self._notes
        batch = specs[0].shape[0] if intakes[0].batched else 1
        parts: list[Sample] = []
        total, from_files = 0, False
        for item, values, own_label in self._unpacked(specs, intakes[0].batched):
            is_sound, from_files = isinstance(item.value, Sound), item.file is not None
            inputs = [
                InputRows(value, intake, item.where, is_sound=is_sound)
                for value, intake in zip(values, intakes, strict=True)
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
                if self.normalisation and not any(x.was_normalised for x in intakes):
                    raise InputError(
                        "mean and std apply to a float input that is an image, or that is the "
                        f"model's only one. None of {', '.join(x.name for x in specs)} is."
                    )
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
            note(
                notes, f"The last {total % batch} samples do not fill a batch of {batch}: not used."
            )
        if from_files or self.normalisation:
            spans = ", ".join(f"{x.spec.name} from {x.low:.5g} to {x.high:.5g}" for x in intakes)
            note(notes, f"The data gave the model {spans}.")

    def _unpacked(
        self, specs: Sequence[TensorSpec], batched: bool
    ) -> Iterator[tuple[Item, list[Any], Any]]:
        """Each item, with a value for each input and its label. A long sound comes in parts."""
        first: Sound | None = None
        first_table: TextTable | None = None
        for item in self._opened(len(specs)):
            if isinstance(item.value, TextTable):
                first_table = first_table or item.value
                table = tables.ordered_like(first_table, item.value)
                yield item, *tables.samples(table, specs, batched, self._notes)
            elif isinstance(sound := item.value, Sound):
                first = first or sound
                if sound.rate != first.rate and not self._sample_rate:
                    raise InputError(
                        f"{first.path} is sampled at {first.rate:,} Hz and {sound.path} at "
                        f"{sound.rate:,} Hz. Give the rate that the model was trained at with "
                        "--sample-rate (sample_rate= in Python)."
                    )
                if len(specs) > 1:
                    raise InputError(
                        f"{sound.path} can fill one input, and the model takes "
                        f"{', '.join(spec.name for spec in specs)}. If the others are state, tie "
                        "each to its output with --state (state= in Python)."
                    )
                rate = self._sample_rate or sound.rate
                for stack in sound.frames(specs[0], batched, rate, self._notes):
                    yield item, [stack], None
            else:
                yield item, *split(item, [spec.name for spec in specs], self._notes)


def _share_batch_axis(specs: Sequence[TensorSpec]) -> bool:
    firsts = {spec.shape[:1] for spec in specs}
    # The only axis of a vector is its features.
    return len(firsts) == 1 and any(len(spec.shape) > 1 for spec in specs)


def _common_count(inputs: list[InputRows], specs: Sequence[TensorSpec], where: str) -> int:
    if len({rows.count for rows in inputs}) > 1:
        counts = (f"{rows.count} for {s.name}" for rows, s in zip(inputs, specs, strict=True))
        raise InputError(f"{where} has different numbers of samples: {', '.join(counts)}")
    return inputs[0].count


def _label_per_row(label: Any, rows: InputRows, notes: Notes) -> np.ndarray | None:
    """Calibration needs no labels, so those of another form, such as boxes, are only noted."""
    if label is None:
        return None
    if isinstance(label, list) and all(isinstance(x, numbers.Real) for x in label):
        label = np.array(label)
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
