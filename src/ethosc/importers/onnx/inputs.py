"""Fixes the inputs' open dimensions, from the example inputs or else from the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image

from ethosc.data.items import Item, ItemKind, as_array, is_array, split
from ethosc.data.samples import SampleReader
from ethosc.errors import CompileError, InputError
from ethosc.graph.signature import TensorSpec
from ethosc.importers.builder import MAX_ELEMENTS
from ethosc.importers.onnx.values import UnsupportedNodeError, torch_type
from ethosc.ir import Shape
from ethosc.messages import Notes

_OPEN = "?"


@dataclass(frozen=True)
class GraphInput:
    name: str
    element: int
    """ONNX's number for its type."""
    declared: tuple[int | str, ...] | None
    """An open dimension is a name. None if not even the rank is declared."""
    shape: Shape | None = None
    value: np.ndarray | None = None
    """An example of it."""
    is_constant: bool = False
    """It was given as a number, and so is compiled in. The model no longer takes it."""

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.shape or (), torch_type(self.element))

    def as_stored(self, value: Any) -> np.ndarray:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self.element)
        return np.array(as_array(value, f"input {self.name}"), dtype, order="C")

    def accepts(self, shape: Shape) -> bool:
        if self.declared is None:
            return True
        pairs = zip(self.declared, shape, strict=False)
        return len(shape) == len(self.declared) and all(
            isinstance(wanted, str) or wanted == size for wanted, size in pairs
        )

    def __str__(self) -> str:
        dims = "any shape" if self.declared is None else ", ".join(map(str, self.declared))
        return f"input {self.name} ({dims})"


def resolve(
    graph: onnx.GraphProto, example_inputs: Any, data: SampleReader, notes: Notes
) -> list[GraphInput]:
    """Every input, with its shape."""
    weights = {x.name for x in graph.initializer}
    inputs = [_declared(x) for x in graph.input if x.name not in weights]
    if example_inputs is not None:
        given = _by_name(example_inputs, [x.name for x in inputs])
        inputs = [_with_example(x, given[x.name]) if x.name in given else x for x in inputs]
    if not (taken := [x.name for x in inputs if not x.is_constant]):
        raise InputError("the model takes no tensor as input")
    inputs, source = _by_shared_names(inputs), ""
    has_data = any(x.shape is None for x in inputs) and data.first(len(taken))
    try:
        if has_data and (item := data.peek(len(taken))):
            parts = dict(zip(taken, split(item, taken, notes)[0], strict=True))
            inputs = [_from_data(x, parts[x.name], item) if x.shape is None else x for x in inputs]
            source = f", as {item.where} suggests"
    except InputError:
        # A sound, or frames without their state, give no shapes. Often only the batch is open.
        if any(x.shape is None for x in _with_default_sizes(inputs)):
            raise
    inputs = _with_default_sizes(inputs)
    for x in inputs:
        _require_usable(x)
    if opened := [x for x in inputs if x.shape != x.declared and not x.is_constant]:
        shapes = ", ".join(f"{x.name} {x.shape}" for x in opened)
        notes.append(f"The file leaves dimensions open. It is compiled for {shapes}{source}.")
    return inputs


def value_in(
    data: SampleReader, inputs: Sequence[GraphInput], wanted: GraphInput
) -> np.ndarray | None:
    """The value of one input in the first sample, if there is data."""
    taken = [x.name for x in inputs if not x.is_constant]
    if (item := data.peek(len(taken))) is None:
        return None
    part = split(item, taken, [])[0][taken.index(wanted.name)]
    return np.resize(wanted.as_stored(part), wanted.spec.shape)


def example_of(inputs: Sequence[GraphInput]) -> tuple[torch.Tensor, ...] | None:
    if any(x.value is None for x in inputs):
        return None
    return tuple(torch.tensor(x.value).to(x.spec.dtype) for x in inputs)


def _declared(info: onnx.ValueInfoProto) -> GraphInput:
    kind = info.type.tensor_type
    if not info.type.HasField("tensor_type"):
        raise CompileError(f"input {info.name} is not a tensor")
    try:
        torch_type(kind.elem_type)
    except UnsupportedNodeError as error:
        raise CompileError(f"input {info.name} cannot be imported: {error}") from None
    dims = (
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else str(x.dim_param or _OPEN)
        for x in kind.shape.dim
    )
    return GraphInput(info.name, kind.elem_type, tuple(dims) if kind.HasField("shape") else None)


def _by_name(example_inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(example_inputs, Mapping):
        if unknown := [str(name) for name in example_inputs if name not in names]:
            raise InputError(
                f"the model has no input {', '.join(unknown)}; its inputs are {', '.join(names)}"
            )
        return example_inputs
    several = isinstance(example_inputs, tuple | list) and not _is_shape(example_inputs)
    given = example_inputs if several else [example_inputs]
    if len(given) != len(names):
        raise InputError(
            f"there are {len(given)} example inputs, but the model takes {len(names)}: "
            f"{', '.join(names)}"
        )
    return dict(zip(names, given, strict=True))


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(type(size) is int for size in value)


def _with_example(x: GraphInput, given: Any) -> GraphInput:
    if _is_shape(given):
        x = replace(x, shape=tuple(given))
    elif isinstance(given, int | float):
        value = x.as_stored(given).reshape([1] * len(x.declared or ()))
        x = replace(x, shape=value.shape, value=value, is_constant=True)
    else:
        x = replace(x, shape=(value := x.as_stored(given)).shape, value=value)
    if not x.accepts(x.spec.shape):
        raise InputError(f"the file's {x} cannot have the shape {x.shape}")
    return x


def _by_shared_names(inputs: Sequence[GraphInput]) -> list[GraphInput]:
    """Dimensions of one name have one size."""
    sizes = {
        name: size
        for x in inputs
        for name, size in zip(x.declared or (), x.shape or (), strict=False)
        if isinstance(name, str) and name != _OPEN
    }

    def filled(x: GraphInput) -> GraphInput:
        dims = [sizes.get(dim) if isinstance(dim, str) else dim for dim in x.declared or ()]
        if x.shape is not None or x.declared is None or None in dims:
            return x
        return replace(x, shape=tuple(dim or 0 for dim in dims))

    return list(map(filled, inputs))


def _with_default_sizes(inputs: Sequence[GraphInput]) -> list[GraphInput]:
    return _by_shared_names([_with_batch_of_one(x) for x in inputs])


def _with_batch_of_one(x: GraphInput) -> GraphInput:
    if x.shape is not None or not x.declared:
        return x
    dims = [
        1 if isinstance(dim, str) and ("batch" in dim.lower() or axis == 0 < len(x.declared) - 1)
        else dim
        for axis, dim in enumerate(x.declared)
    ]  # fmt: skip
    sizes = tuple(dim for dim in dims if isinstance(dim, int))
    return replace(x, shape=sizes) if len(sizes) == len(dims) else x


def _from_data(x: GraphInput, part: Any, item: Item) -> GraphInput:
    """The data may be one sample or a stack of them, and an image may have its channels last."""
    if isinstance(part, Image.Image):
        return x
    shape = tuple(part.shape) if is_array(part) else ()
    batch = x.declared[0] if x.declared and isinstance(x.declared[0], int) else 1
    whole, row, first_rows, first = shape, (batch, *shape), (batch, *shape[1:]), shape[1:]
    if item.kind is ItemKind.ROW:
        readings = [row, whole]
    elif item.kind is ItemKind.SAMPLE or len(shape) < 2:
        readings = [whole, row, first_rows, first]
    else:
        readings = [first_rows, first, row]
    images = [each for each in readings if len(each) == 4]
    readings += [(n, c, h, w) for n, h, w, c in images] + [(n, h, w, c) for n, c, h, w in images]
    if (found := next(filter(x.accepts, readings), None)) is None:
        raise InputError(f"{item.where} has shape {shape}, which does not fit the file's {x}")
    return replace(x, shape=found)


def _require_usable(x: GraphInput) -> None:
    if x.shape is None:
        sizes = ",".join(str(dim) if isinstance(dim, int) else "N" for dim in x.declared or "??")
        raise InputError(
            f"the file's {x} has open dimensions. Fix them with --input-shape {x.name}={sizes}, "
            "with example_inputs, or with arrays as data."
        )
    if min(x.shape, default=1) < 1:
        raise InputError(f"input {x.name} is an empty tensor: its shape is {x.shape}")
    if np.prod(x.shape, dtype=float) > MAX_ELEMENTS:
        raise InputError(
            f"input {x.name} has the shape {x.shape}; the limit is {MAX_ELEMENTS:,} elements"
        )
