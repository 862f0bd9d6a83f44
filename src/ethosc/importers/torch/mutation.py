"""Handles what keeps a graph from being a pure function: in-place ops, state and training mode."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ethosc.errors import InputError
from ethosc.graph.model import aten
from ethosc.torch_private import is_mutable, is_overload, named_arguments, schema

_TRAINING_ARGUMENTS = ("train", "training")
# These ops return their input itself, and not a copy, when they have nothing to do.
_MAY_RETURN_INPUT = {
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.type_as.default,
    aten.einsum.default,
}


@functools.cache
def functional(op: Any) -> Any:
    """The op that returns what an in-place op would have stored."""
    if not is_mutable(op):
        return op
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    wanted = [str(argument.type) for argument in schema(op).arguments]
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        if not is_mutable(other) and [str(a.type) for a in schema(other).arguments] == wanted:
            return other
    return op


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])  # type: ignore[arg-type]
    if not is_overload(node.target) or is_mutable(node.target):
        return False
    returns = schema(node.target).returns
    return node.target in _MAY_RETURN_INPUT or any(value.alias_info for value in returns)


def _aliases(node: fx.Node) -> list[fx.Node]:
    """`node`, and the tensors before it whose memory it shares."""
    chain = [node]
    while (_is_view(node) or is_mutable(node.target)) and node.all_input_nodes:
        chain.append(node := node.all_input_nodes[0])
    return chain


def _writes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if is_mutable(node.target)]


def needs_functionalizing(module: fx.GraphModule) -> bool:
    """Whether any in-place write is visible other than through that op's own result.

    If none is, each in-place op can be replaced by its functional version, which is far quicker
    than asking PyTorch to functionalize the graph.
    """
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    for write in _writes(module):
        target = write.args[0]
        if functional(write.target) is write.target or not isinstance(target, fx.Node):
            return True
        pending, seen = _aliases(target), {write}
        while pending:
            if (alias := pending.pop()) not in seen:
                seen.add(alias)
                if any(order[user] > order[write] for user in alias.users):
                    return True
                pending += [
                    user for user in alias.users if _is_view(user) or is_mutable(user.target)
                ]
    children = (child for child in module.children() if isinstance(child, fx.GraphModule))
    return any(_writes(child) for child in children)


def written(module: fx.GraphModule) -> set[str]:
    """The names of the nodes whose memory is changed in place."""
    targets = (write.args[0] for write in _writes(module))
    return {_aliases(target)[-1].name for target in targets if isinstance(target, fx.Node)}


def state_attributes(module: fx.GraphModule) -> list[str]:
    """The names of the tensors that the module changes, except batch norm's batch counter."""
    changed = written(module)
    nodes = (node for node in module.graph.find_nodes(op="get_attr") if node.name in changed)
    return [
        name for node in nodes if not (name := str(node.target)).endswith("num_batches_tracked")
    ]


def unwritten_inputs(program: ExportedProgram) -> list[str]:
    """A note for each input that the model changes."""
    signature = program.graph_signature
    changed = {*written(program.graph_module), *signature.user_inputs_to_mutate.values()}
    return [
        f"The model changes its input {name} in place, and the compiled one does not write that "
        "back. If it is state, return its new value and tie the two with --state."
        for name in signature.user_inputs
        if name in changed
    ]


def refuse_training(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    given = named_arguments(op, args, kwargs)
    training = any(given.get(name) is True for name in _TRAINING_ARGUMENTS)
    harmless = given.get("p", given.get("dropout")) == 0 or given.get("running_mean", 0) is None
    if (training and not harmless) or given.get("dropout_p"):
        raise InputError(
            "the model is in training mode; call model.eval() before exporting it, or "
            "move_exported_model_to_eval() after convert_pt2e"
        )
