"""One item of data, and which of its parts are the inputs and the label."""

import enum
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ethosc import torch_private
from ethosc.data.audio import Sound
from ethosc.data.text_tables import TextTable
from ethosc.errors import InputError
from ethosc.messages import Notes, note, summary
from ethosc.metrics import is_one_hot

LABEL_KEYS = ("labels", "label", "y")
_LABEL_KEY = re.compile(r"(.+[_ ])?(y|labels?|targets?|class(es)?)([_ ].+)?|y(train|test|val)")


class ItemKind(enum.Enum):
    """What an item's source suggests about its first axis, for a model with no example inputs."""

    SAMPLE = enum.auto()  # it is what the model takes
    ROW = enum.auto()  # it lacks the batch axis
    BATCH = enum.auto()  # it is a DataLoader's batch
    STACK = enum.auto()  # it is the whole data set


@dataclass(frozen=True)
class DataFile:
    path: Path
    index: int
    paths: Sequence[Path]
    """All files of the data, in the order in which they are read."""


@dataclass(frozen=True)
class Item:
    value: Any
    where: str
    kind: ItemKind
    file: DataFile | None = None

    @property
    def is_recording(self) -> bool:
        """It is a sound or a table, which is cut into samples once the inputs' shapes are known."""
        return isinstance(self.value, Sound | TextTable)


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def is_text(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "SU"


def as_array(value: Any, where: str) -> np.ndarray:
    """A NumPy view of real numbers, with no copy where none is needed."""
    try:
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not a plain array: {summary(error)}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{where} holds values of type {array.dtype}, not real numbers")
    return array


def looks_like_labels(value: Any) -> bool:
    """Whether `value` is one class number, or a list of them."""
    if isinstance(value, torch.Tensor):
        return value.ndim <= 1 and not value.is_floating_point() and value.dtype != torch.bool
    if isinstance(value, np.ndarray):
        return value.ndim <= 1 and value.dtype.kind in "iu"
    return isinstance(value, numbers.Integral)


def are_labels_for(inputs: Any, value: Any) -> bool:
    """Whether the array `value` holds a class for each of the `inputs`: as a list, a column or
    one-hot rows."""
    if value.ndim != 2 or inputs.ndim < 2 or len(inputs) != len(value):
        return looks_like_labels(value) and inputs.ndim > value.ndim
    if value.shape[1] == 1:
        return looks_like_labels(value[:, 0]) and inputs.shape != value.shape
    return is_one_hot(value) and not is_one_hot(inputs)


def split(item: Item, names: Sequence[str], notes: Notes) -> tuple[list[Any], Any]:
    """The item's value for each of the inputs `names`, and its label or None."""
    value = item.value
    if isinstance(value, Mapping):
        return _by_name(value, names, item.where, notes)
    if isinstance(value, tuple | list) and len(value) == 2:
        inputs, label = value
        if len(_data_in(inputs)) == len(names):
            if isinstance(inputs, Mapping):
                return _by_name(inputs, names, item.where, notes)[0], label
            return _data_in(inputs), label

    data = _data_in(value)
    leaves = torch_private.leaves(value)
    if len(data) == len(names) + 1:
        return data[:-1], data[-1]
    if len(data) == len(names):
        labelled = len(leaves) == len(names) + 1 and isinstance(leaves[-1], numbers.Real)
        return data, leaves[-1] if labelled else None
    if len(leaves) == len(names) and all(
        is_array(leaf) or isinstance(leaf, numbers.Real) for leaf in leaves
    ):
        return leaves, None
    raise InputError(
        f"the number of tensors or arrays in {item.where} ({type(value).__name__}) is {len(data)}, "
        f"but the model takes {len(names)}: {', '.join(names)}"
    )


def _data_in(value: object) -> list[Any]:
    return [x for x in torch_private.leaves(value) if is_array(x) or isinstance(x, Image.Image)]


def _named_parts(
    value: Mapping[Any, Any], wanted: list[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Name parts as torch.export names inputs: in lower case, with state[0] as state_0."""
    for key, part in value.items():
        name = f"{prefix}{key}".lower()
        holds_inputs = any(other.startswith(f"{name}_") for other in wanted)
        if holds_inputs and isinstance(part, Mapping | tuple | list):
            inner = part if isinstance(part, Mapping) else dict(enumerate(part))
            yield from _named_parts(inner, wanted, f"{name}_")
        else:
            yield name, part


def _by_name(
    value: Mapping[Any, Any], names: Sequence[str], where: str, notes: Notes
) -> tuple[list[Any], Any]:
    wanted = [name.lower() for name in names]
    parts = dict(_named_parts(value, wanted))
    spare = [key for key in parts if key not in wanted]
    label_keys = [key for key in LABEL_KEYS if key in spare]
    if not label_keys and len(parts) > len(names):
        label_keys = [key for key in spare if _LABEL_KEY.fullmatch(key)]
        # Several, such as y_train and y_test, do not say which goes with the inputs.
        label_keys = label_keys if len(label_keys) == 1 else []
    label = parts.pop(label_keys[0]) if label_keys else None
    if all(name in parts for name in wanted):
        if unused := [key for key in parts if key not in wanted]:
            note(notes, f"The data's {', '.join(unused)} is not an input, and was not used.")
        return [parts[name] for name in wanted], label

    keys = [key for key, part in parts.items() if _data_in(part) and not is_text(part)]
    positional = all(re.fullmatch(r"arr_\d+", key) for key in keys)
    if positional and len(keys) == len(names) + 1 and label is None:
        return [parts[key] for key in keys[:-1]], parts[keys[-1]]
    if len(keys) != len(names) or set(keys) & set(wanted):
        raise InputError(
            f"{where} has {', '.join(keys[:10]) or 'no arrays'}, but the model's inputs are "
            f"{', '.join(names)}. Name the arrays after the inputs, or keep just one set of them."
        )
    if len(names) > 1 and not positional:
        pairs = ", ".join(f"{key} as {name}" for key, name in zip(keys, names, strict=True))
        note(notes, f"The data's names are not the inputs', so it was taken in order: {pairs}.")
    return [parts[key] for key in keys], label
