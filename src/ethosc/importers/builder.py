"""Adds ATen calls to a graph, opening each up until only ops that have rules are left."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ethosc import torch_private
from ethosc.errors import CompileError, InputError
from ethosc.graph.expand.complex import COMPLEX, filled, is_complex
from ethosc.graph.expand.registry import EXPANSIONS
from ethosc.graph.model import (
    Call,
    Model,
    Pair,
    aten,
    complete,
    describe,
    leaves,
    map_leaves,
    record,
)
from ethosc.graph.traits import Trait, has_trait
from ethosc.ir import postorder
from ethosc.lower.registry import is_supported

MAX_NODES = 200_000
MAX_ELEMENTS = 1 << 28
_MAKES_COMPLEX = (
    aten.stft.default, aten._fft_r2c.default, aten.complex.default, aten.polar.default,
    aten.view_as_complex.default, aten.view_as_complex_copy.default,
)  # fmt: skip


def call(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The op's result: a `Call`, several of them, or a tensor if every argument is constant."""
    return call_like(None, op, args, kwargs)


def call_like(example: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """`call`, given tensors with the result's shape and type, which saves working them out."""
    if op is operator.getitem and not isinstance(args[0], Call):
        return args[0][args[1]]
    if isinstance(example, Tensor) and _is_static(example):
        _check_size(example.numel(), str(op))
    args, kwargs = complete(op, args, kwargs)
    given = leaves((args, kwargs))
    has_calls = any(isinstance(leaf, Call) for leaf in given)
    if not has_calls and (not has_trait(op, Trait.RANDOM) or op in EXPANSIONS):
        return op(*args, **kwargs)
    has_complex = op in _MAKES_COMPLEX or any(map(_is_or_names_complex, given))
    if has_complex and (result := _in_pairs(example, op, args, kwargs)) is not None:
        return result
    if op in EXPANSIONS and (result := EXPANSIONS[op](op, *args, **kwargs)) is not NotImplemented:
        return result
    if not _is_static(example):
        try:
            example = describe(op, args, kwargs)
        except (RuntimeError, NotImplementedError) as error:
            raise CompileError(
                f"the shape of the result of {op} depends on the data, and the NPU runs only "
                "fixed shapes; keep that step outside the model, or use torch.where"
            ) from error
    if not is_supported(op) and (result := _decomposed(op, args, kwargs)) is not None:
        return result
    return record(op, args, kwargs, example)


def within_limits(model: Model) -> Model:
    if len(model.calls) > MAX_NODES:
        raise InputError(f"the model has {len(model.calls):,} ops; the limit is {MAX_NODES:,}")
    for each in model.calls:
        _check_size(each.numel(), str(each.origin))
    return model


def replay(
    module: fx.GraphModule, arguments: Sequence[Any], step: Callable[[fx.Node, Any, Any], Any]
) -> Any:
    """The outputs of an FX graph, where `step(node, args, kwargs)` is each inner node's value."""
    values: dict[fx.Node, Any] = {}
    given = iter(arguments)
    for node in module.graph.nodes:
        args, kwargs = map_leaves(
            lambda leaf: values[leaf] if isinstance(leaf, fx.Node) else leaf,
            (node.args, node.kwargs),
        )
        if node.op == "output":
            return args[0]
        values[node] = next(given) if node.op == "placeholder" else step(node, args, kwargs)
    return ()


def _is_or_names_complex(x: Any) -> bool:
    return x.is_complex if isinstance(x, torch.dtype) else is_complex(x)


def _in_pairs(example: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """The op's result, if real calls can compute it."""
    if op not in COMPLEX:
        return _decomposed(op, args, kwargs)
    result = COMPLEX[op](op, *args, **kwargs)
    if not isinstance(result, Pair | list):
        return None if result is NotImplemented else result
    example = example if _is_static(example) else describe(op, args, kwargs)
    whole = record(op, args, kwargs, example)
    pairs = [result] if isinstance(result, Pair) else result
    for each, pair, like in zip(leaves(whole), pairs, leaves(example), strict=True):
        each.pair = filled(pair, like)
    return whole


def _decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    """What PyTorch defines a composite op as, if all of that has rules."""
    if not torch_private.is_composite(op):
        return None
    calls = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Call)]

    def function(*tensors: Tensor) -> Any:
        given = iter(tensors)
        filled = map_leaves(lambda x: next(given) if isinstance(x, Call) else x, (args, kwargs))
        return op.decompose(*filled[0], **filled[1])

    def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(module)
        if not node.users and node.meta.get("val") is None:
            return None
        return call_like(node.meta.get("val"), node.target, args, kwargs)

    with contextlib.suppress(RuntimeError, CompileError):
        module = torch_private.trace(function, [torch.zeros(x.shape, dtype=x.dtype) for x in calls])
        result = replay(module, calls, step)
        given = {*calls, *_real_calls(calls)}
        made = postorder(_real_calls(result), lambda x: [] if x in given or x.scope else x.inputs)
        known = (
            x for x in made if x.inputs and not x.scope and x.op is not aten.view_as_real.default
        )
        if all(x in given or x.is_static or is_supported(x.op) for x in known):
            return result
    return None


def _real_calls(tree: Any) -> list[Call]:
    """With the parts of a complex call in its place."""
    parts = [x.pair or x for x in leaves(tree) if isinstance(x, Call)]
    return [x for x in leaves(parts) if isinstance(x, Call)]


def _check_size(elements: int, maker: str) -> None:
    if elements > MAX_ELEMENTS:
        raise InputError(f"{maker} makes {elements:,} elements; the limit is {MAX_ELEMENTS:,}")


def _is_static(example: Any) -> bool:
    items = leaves(example)
    return all(isinstance(x, Tensor) and all(type(n) is int for n in x.shape) for x in items)
