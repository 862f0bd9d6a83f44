"""Gathering rows of data into samples of exactly the program's shapes and types."""

import itertools
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ethosc.data.items import Item, as_array, is_array, split
from ethosc.data.pixels import Normalisation, Numbers
from ethosc.data.rows import InputRows
from ethosc.data.sources import open_items, open_labels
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
        self._normalisation, self._labels = Normalisation.of(mean, std), open_labels(labels)
        self._items: Iterator[Item] | None = None

    @property
    def has_pixels(self) -> bool:
        """Whether uint8 data is going to be scaled to float."""
        return self._normalisation is not None

    def peek(self, input_count: int) -> Item | None:
        """The first item, for a model that does not say what it takes. None without data."""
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
    labels: np.ndarray | None,
    notes: list[str],
) -> Iterator[Sample]:
    batched = _share_batch_axis(specs)
    batch = specs[0].shape[0] if batched else 1
    parts: list[Sample] = []
    total = 0
    for item in items:
        values, own_label = split(item, [spec.name for spec in specs], notes)
        inputs = [
            InputRows(
                value, spec, item.where, batched=batched, normalisation=normalisation, notes=notes
            )
            for value, spec in zip(values, specs, strict=True)
        ]
        count = _common_count(inputs, specs, item.where)
        if labels is None:
            label = _label_per_row(own_label, inputs[0], notes)
        elif len(label := labels[total : total + count]) < count:
            raise InputError(f"the labels run out at {item.where}: there are only {len(labels)}")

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

    if labels is not None and len(labels) > total:
        raise InputError(f"there are {len(labels)} labels for {total} samples")
    if total < batch:
        raise InputError(
            f"the data has {total} samples, too few for one batch: "
            f"input {specs[0].name} takes {specs[0].shape}"
        )
    if parts:
        note(notes, f"The last {total % batch} samples do not fill a batch of {batch}: not used.")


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
