"""Finding the arguments to export a module with."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ethosc import torch_private
from ethosc.data.items import LABEL_KEYS, Item, ItemKind, as_array, is_array, looks_like_labels
from ethosc.errors import InputError
from ethosc.importers.torch.specs import is_channels_last, tensors_in, zeros_like
from ethosc.torch_private import Arguments

HOW_TO_GIVE = "Give example_inputs, or define ModelInputs in the model's file."


def from_argument(example_inputs: object) -> Arguments:
    """Example inputs as people give them: a tensor, a sequence, or a dict of keywords."""
    tree = torch_private.map_leaves(
        lambda leaf: _tensor(leaf, "example_inputs") if isinstance(leaf, np.ndarray) else leaf,
        example_inputs,
    )
    if not tensors_in(tree):
        raise InputError(f"the example inputs hold no tensor: {example_inputs!r:.100}")
    if isinstance(tree, Mapping):
        return (), dict(tree)
    return (tuple(tree) if isinstance(tree, tuple | list) else (tree,)), {}


def from_placeholders(module: torch.nn.Module) -> Arguments | None:
    """Zeros of the shapes that a graph was captured with, if it records them."""
    if not isinstance(module, torch.fx.GraphModule):
        return None
    nodes = module.graph.find_nodes(op="placeholder")
    values = [node.meta.get("val") for node in nodes]
    if not tensors_in(values):
        return None
    flat = [
        zeros_like(node.name, value) if isinstance(value, torch.Tensor) else value
        for node, value in zip(nodes, values, strict=True)
    ]
    return torch_private.arguments_of(module, flat)


def required_count(module: torch.nn.Module) -> int:
    """How many arguments `forward` must be given."""
    required = [
        parameter
        for parameter in _parameters(module).values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return max(1, len(required))


def from_item(module: torch.nn.Module, item: Item, *, pixels: bool) -> list[Arguments]:
    """The argument lists that the first item of data could represent, the most likely first.

    With `pixels`, uint8 data will be scaled to float, so the example is float too.
    """
    call = _without_label(module, item)
    leaves = torch_private.leaves(call)
    if any(isinstance(leaf, Image.Image) for leaf in leaves):
        raise InputError(f"images do not say what input size the model takes. {HOW_TO_GIVE}")
    arrays = [leaf for leaf in leaves if is_array(leaf)]
    if not arrays:
        raise InputError(f"{item.where} holds no tensor or array")
    if any(0 in array.shape for array in arrays):
        raise InputError(f"{item.where} is empty: its shape is {tuple(arrays[0].shape)}")

    whole, first_row, first, batched = ..., slice(1), 0, None
    stacked = len({array.shape[:1] for array in arrays}) == 1 and arrays[0].ndim > 0
    indices: list[Any] = [whole, batched]
    if item.kind is ItemKind.ROW:
        indices = [batched, whole]
    elif item.kind is not ItemKind.SAMPLE and stacked:
        indices = [first_row, first]
        if max(array.ndim for array in arrays) > 4 and all(a.shape[1:2] == (1,) for a in arrays):
            indices.reverse()

    floats = (value.dtype for value in module.parameters() if value.is_floating_point())
    float_type = next(floats, torch.float32)

    def example(leaf: Any, index: Any) -> Any:
        if not is_array(leaf):
            return leaf
        tensor = _tensor(leaf[index], item.where)
        if tensor.is_floating_point() or (pixels and tensor.dtype == torch.uint8):
            tensor = tensor.to(float_type)
        if isinstance(leaf, torch.Tensor) and is_channels_last(leaf) and tensor.ndim == 4:
            return tensor.to(memory_format=torch.channels_last)
        return tensor

    return [torch_private.map_leaves(lambda x, i=i: example(x, i), call) for i in indices]


def _without_label(module: torch.nn.Module, item: Item) -> Arguments:
    parameters = _parameters(module)
    required = required_count(module)
    value = item.value
    if isinstance(value, Mapping):
        if named := {name: value[name] for name in parameters if name in value}:
            in_order = list(named) == list(parameters)[: len(named)] and all(
                parameters[name].kind != inspect.Parameter.KEYWORD_ONLY for name in named
            )
            return (tuple(named.values()), {}) if in_order else ((), named)
        unlabelled = [part for key, part in value.items() if key not in LABEL_KEYS]
        return tuple(part for part in unlabelled if is_array(part)), {}
    if not isinstance(value, tuple | list):
        return (value,), {}
    if len(value) == 2 and required > 1 and isinstance(value[0], tuple | list | Mapping):
        inner = _without_label(module, Item(value[0], item.where, item.kind))
        if len(inner[0]) + len(inner[1]) >= required:
            return inner
    variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
    too_many = len(value) > len(parameters) and not variadic
    if too_many or (len(value) > required and looks_like_labels(value[-1])):
        value = value[:-1]
    return tuple(value), {}


def _parameters(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


def _tensor(value: Any, where: str) -> torch.Tensor:
    array = as_array(value, where)
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
