"""Gives fixed values to the sizes that a .tflite leaves dynamic."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor

from ethosc.errors import InputError
from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Encoding
from ethosc.importers.torch import examples
from ethosc.importers.torch.specs import tensors_in

# The values of their operands decide the shapes of these operators' results.
_COUNTING = ("WHERE", "UNIQUE", "RANGE", "SEGMENT_SUM", "NON_MAX_SUPPRESSION")


def fix_inputs(model: Any, example_inputs: Any) -> tuple[Tensor, ...]:
    """Gives the inputs the example's shapes, and returns the example's tensors in input order.

    Returns nothing if there is no example, or if it gives only shapes.
    """
    graph = model.subgraphs[0]
    tensors = [graph.tensors[index] for index in graph.inputs]
    names = list(map(tflite_model.name_of, tensors))
    if example_inputs is None:
        for tensor, name in zip(tensors, names, strict=True):
            _require_sized(tensor, name)
        return ()
    given = _in_order(example_inputs, names)
    if len(given) != len(tensors) or any(x is None for x in given):
        raise InputError(f"the example inputs must be one tensor or shape for each of {names}")
    for tensor, name, x in zip(tensors, names, given, strict=True):
        sizes, shape = _declared(tensor), list(x if _is_shape(x) else x.shape)
        if len(sizes) != len(shape) or any(
            a not in (b, -1) for a, b in zip(sizes, shape, strict=True)
        ):
            raise InputError(f"input {name!r} has shape {sizes}, but its example has {shape}")
        _resize(tensor, shape)
    return () if any(map(_is_shape, given)) else tuple(given)


def _is_shape(x: Any) -> bool:
    return isinstance(x, tuple) and bool(x) and all(type(n) is int and n > 0 for n in x)


def _in_order(example_inputs: Any, names: list[str]) -> list[Any]:
    if _is_shape(example_inputs):
        return [example_inputs]
    if isinstance(example_inputs, Mapping) and all(map(_is_shape, example_inputs.values())):
        return [example_inputs.get(name) for name in names]
    args, by_name = examples.from_argument(example_inputs)
    return list(tensors_in(args or [by_name.get(name) for name in names]))


def fix_results(model: Any, seen: Mapping[int, np.ndarray]) -> set[int]:
    """Gives each result the shape that it had in a LiteRT run, since TFLite Micro infers no shapes.

    Returns the tensors whose shapes may differ for other input data.
    """
    graph, varying, from_data = model.subgraphs[0], set[int](), set(model.subgraphs[0].inputs)
    for operator in graph.operators:
        is_shape = tflite_model.operator_name(model, operator) in ("SHAPE", "RANK")
        if from_data.intersection(operator.inputs) and not is_shape:
            from_data.update(operator.outputs)
        made = {i: graph.tensors[i] for i in operator.outputs if i in seen}
        may_vary = any(seen[i].shape != tuple(x.shape) or _is_open(x) for i, x in made.items())
        may_vary = may_vary and _counts(model, operator, from_data)
        if may_vary or varying.intersection(operator.inputs):
            varying.update(operator.outputs)
            continue
        for index, tensor in made.items():
            _resize(tensor, seen[index].shape)
    return varying


def _declared(tensor: Any) -> list[int]:
    return tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature.tolist()


def _is_open(tensor: Any) -> bool:
    """Whether any axis but the first is dynamic. Converters routinely leave the batch dynamic."""
    return -1 in _declared(tensor)[1:]


def _require_sized(tensor: Any, name: str) -> None:
    """Refuses an input with a dynamic size, which converters store as a placeholder of 1."""
    sizes = _declared(tensor)
    if (-1, 1) in zip(sizes[1:], tensor.shape[1:], strict=False):
        shape = ", ".join("?" if size < 0 else str(size) for size in sizes)
        raise InputError(
            f"input {name!r} has shape ({shape}), and the NPU needs fixed sizes. Give them with "
            "--input-shape (example_inputs= in Python)"
        )


def _resize(tensor: Any, shape: Any) -> None:
    if list(shape) != tensor.shape or _is_open(tensor):
        tensor.shape, tensor.shapeSignature = list(shape), None


def _counts(model: Any, operator: Any, from_data: Set[int]) -> bool:
    """Whether the values in `from_data` may decide the shape of the operator's results."""
    name, tensors = tflite_model.operator_name(model, operator), model.subgraphs[0].tensors
    if tflite_model.is_custom(model, operator) or name.startswith(_COUNTING):
        return True
    types = {Encoding.of(tensors[i]).dtype for i in from_data & {*operator.inputs}}
    return not types.isdisjoint(("int32", "int64")) and not name.startswith("GATHER")
