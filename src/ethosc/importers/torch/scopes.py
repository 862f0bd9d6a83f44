"""Reads where an FX node came from, and writes that so that it survives another export."""

from __future__ import annotations

import functools
import re
from dataclasses import astuple
from pathlib import PurePath
from typing import Any

import torch

from ethosc.graph.model import Scope, type_name
from ethosc.ir import Origin

KEY = "ethosc"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def read_scope(node: torch.fx.Node) -> Scope:
    stack = node.meta.get("nn_module_stack") or {}
    modules = tuple((_module_path(path), type_name(kind)) for path, kind in stack.values())
    custom = node.meta.get("custom") or {}
    if KEY in custom:
        *origin, stays_float = custom[KEY]
        return Scope(Origin(*origin), modules, stays_float)
    name = getattr(node.target, "overloadpacket", node.target)
    op = str(getattr(name, "__name__", name))
    place = _source_line(node.meta.get("stack_trace") or "")
    module = modules[-1][0] if modules else ""
    # With no path and no line, only the node's own name tells one layer from another.
    return Scope(Origin(module, op if module or place[0] else node.name, *place), modules)


def scope_meta(scope: Scope) -> dict[str, Any]:
    return {
        "custom": {KEY: [*astuple(scope.origin), scope.stays_float]},
        "nn_module_stack": {f"L__self__{path}": (path, kind) for path, kind in scope.modules},
    }


def _module_path(path: str) -> str:
    return path.removeprefix("L['self']").removeprefix(".")


@functools.lru_cache(maxsize=4096)
def _source_line(stack_trace: str) -> tuple[str, int]:
    """The innermost frame that is the user's own code, if there is one."""
    frames = [(PurePath(file), int(line)) for file, line in _FRAME.findall(stack_trace)]
    own = [frame for frame in frames if "torch" not in frame[0].parts[:-1]]
    return next(((path.name, line) for path, line in reversed(own or frames)), ("", 0))
