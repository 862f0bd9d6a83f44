"""The only module that uses torch's private and experimental APIs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # defines the ops that a PT2E program names
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword arguments."""


def leaves(tree: object) -> list[Any]:
    """The values in nested containers, in the order that torch.export flattens them."""
    return _pytree.tree_leaves(tree)


def map_tensors(function: Any, tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def map_leaves(function: Any, tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


def arguments_of(module: torch.fx.GraphModule, flat: list[Any]) -> Arguments:
    """The arguments that give a graph module's placeholders the values `flat`."""
    info = getattr(module.graph._codegen, "pytree_info", None)
    if info is None:
        return tuple(flat), {}
    tree = _pytree.tree_unflatten(flat, info.in_spec)
    if len(tree) == 2 and isinstance(tree[0], tuple) and isinstance(tree[1], dict):
        return tree[0], tree[1]
    return tuple(tree), {}


def is_overload(op: object) -> bool:
    """Whether `op` is one overload, such as `aten.add.Tensor`."""
    return isinstance(op, torch._ops.OpOverload)


def is_packet(op: object) -> bool:
    """Whether `op` is a set of overloads, such as `aten.add`."""
    return isinstance(op, torch._ops.OpOverloadPacket)


def schema(overload: Any) -> Any:
    return overload._schema


def is_mutable(op: Any) -> bool:
    return is_overload(op) and op._schema.is_mutable


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments given to an ATen operator, by their names in its schema."""
    if not is_overload(op):
        return {}
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def is_composite(op: Any) -> bool:
    """Whether PyTorch defines the op in terms of others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return is_overload(op) and op.has_kernel_for_dispatch_key(key)


def trace(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """The ATen ops that a function runs, with none of them in place."""
    return make_fx(torch.func.functionalize(function))(*examples)


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Disables autocast. As a decorator, torch.autocast shares its saved state between threads."""
    with torch.autocast("cpu", enabled=False):
        yield


@functools.cache
def start_autograd() -> None:
    """Runs autograd once before torch.export registers a fake GPU. Otherwise autograd starts a
    thread for that GPU, and then refuses to run in any process that is forked from this one."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), requires_grad=True)
        torch.autograd.grad(x * x, x)


def fake_mode() -> Any:
    """A fake tensor mode in which sizes are static, except those that depend on the data."""
    # This imports SymPy, which only tracing needs.
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
    )


def clear_tracing_cache() -> None:
    """Frees the modules, such as delegates, that torch caches as arguments of traced ops."""
    torch._subclasses.FakeTensorMode.cache_clear()


def size_hint(size: int | torch.SymInt) -> int | None:
    """The example's value of a size. Unlike int(), this adds no guard to the program."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)
