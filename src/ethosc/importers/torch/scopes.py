"""Reads an FX node's module path and source line, and stores them to survive another export."""

from __future__ import annotations

import functools
import re
from dataclasses import astuple
from pathlib import PurePath
from typing import Any

import torch

from ethosc.graph.model import Scope, type_name
from ethosc.ir import Origin
from ethosc.torch_private import is_overload

KEY, NODE_KEY = "ethosc", "ethosc_node"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def read_scope(node: torch.fx.Node) -> Scope:
    stack = node.meta.get("nn_module_stack") or {}
    modules = tuple((_module_path(path), type_name(kind)) for path, kind in stack.values())
    custom = node.meta.get("custom") or {}
    identity = custom.get(NODE_KEY) or (node.name, _target_name(node.target))
    if KEY in custom:
        *origin, stays_float = custom[KEY]
        return Scope(Origin(*origin), modules, stays_float, *identity)
    name = getattr(node.target, "overloadpacket", node.target)
    op = str(getattr(name, "__name__", name))
    place = _source_line(node.meta.get("stack_trace") or "")
    module = modules[-1][0] if modules else ""
    # With no path and no line, only the node's own name tells one layer from another.
    origin = Origin(module, op if module or place[0] else node.name, *place)
    return Scope(origin, modules, False, *identity)


def scope_meta(scope: Scope) -> dict[str, Any]:
    return {
        "custom": {
            KEY: [*astuple(scope.origin), scope.stays_float],
            NODE_KEY: [scope.node, scope.target],
        },
        "nn_module_stack": {f"L__self__{path}": (path, kind) for path, kind in scope.modules},
    }


def keep_identities(graph: torch.fx.Graph) -> None:
    """Records each node's name and op, which another export or a decomposition would change."""
    for node in graph.nodes:
        if node.op == "call_function":
            scope, custom = read_scope(node), node.meta.get("custom", {})
            node.meta["custom"] = {**custom, NODE_KEY: [scope.node, scope.target]}


def _target_name(target: Any) -> str:
    return str(target if is_overload(target) else getattr(target, "__name__", target))


def _module_path(path: str) -> str:
    return path.removeprefix("L['self']").removeprefix(".")


@functools.lru_cache(maxsize=4096)
def _source_line(stack_trace: str) -> tuple[str, int]:
    """The innermost frame that is the user's own code, if there is one."""
    frames = [(PurePath(file), int(line)) for file, line in _FRAME.findall(stack_trace)]
    own = [frame for frame in frames if "torch" not in frame[0].parts[:-1]]
    return next(((path.name, line) for path, line in reversed(own or frames)), ("", 0))
