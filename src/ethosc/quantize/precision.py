"""Settings by module name and type, as both doors take them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from ethosc.graph.model import Call, type_name
from ethosc.graph.structure import Structure
from ethosc.quantize.plan import range_owners

T = TypeVar("T")


def matches(key: str | type, path: str, kind: str) -> bool:
    """A string is a module's path, or else the name of its class."""
    if isinstance(key, type):
        return type_name(key) == kind
    return key == path or path.startswith(f"{key}.") or key == kind.rpartition(".")[2]


def setting_for(call: Call, settings: Mapping[str | type, T], default: T) -> T:
    """A name beats a type. Within each, the innermost module wins."""
    modules = call.scope.modules if call.scope else ()
    names = sorted((key for key in settings if isinstance(key, str)), key=len, reverse=True)
    for keys in names, [key for key in settings if not isinstance(key, str)]:
        for path, kind in reversed(modules):
            for key in keys:
                if matches(key, path, kind):
                    return settings[key]
    return default


def unmatched(keys: Iterable[str | type], calls: Iterable[Call]) -> list[str]:
    modules = {module for call in calls if call.scope for module in call.scope.modules}
    missing = (key for key in keys if not any(matches(key, *module) for module in modules))
    return [key if isinstance(key, str) else key.__name__ for key in missing]


def ranges_around(structure: Structure, chosen: Callable[[Call], bool]) -> set[Call]:
    """The owners of the ranges that the chosen calls read and write."""
    owner = range_owners(structure)
    calls = (call for call in structure.model.calls if call.inputs and chosen(call))
    return {owner[x] for call in calls for x in (call, *call.inputs) if x in owner}
