"""The quantizer's setters: which config each part of a model gets."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from torch import fx

from ethosc.dropin.config import require_config
from ethosc.errors import CompileWarning, InputError
from ethosc.graph.model import Call
from ethosc.importers.torch.scopes import keep_identities, read_scope
from ethosc.quantize.config import setting_for, unmatched


@dataclass(frozen=True)
class _Selector:
    description: str
    find: Callable[[fx.GraphModule], Iterable[fx.Node]]
    config: Any
    order: int


class Selection:
    """In every setter, a config of None leaves that part of the model in float.

    A module's name takes precedence over its type, and an inner module over an outer one. In any
    other conflict, the latest setting wins.
    """

    def __init__(self) -> None:
        super().__init__()
        self.global_config: Any = None
        self.io_config: Any = None
        self.module_type_config: dict[type, Any] = {}
        self.module_name_config: dict[str, Any] = {}
        self._settings_made = 0
        self._module_order: dict[str | type, int] = {}
        self._selectors: list[_Selector] = []
        self._by_node: dict[str, _Selector] = {}
        self._by_input: list[Any] = []
        self._for_outputs: Any = None

    def set_global(self, quantization_config: Any) -> Self:
        self.global_config = require_config(quantization_config)
        return self

    def set_io(self, quantization_config: Any) -> Self:
        """For the model's inputs and outputs. With None, they follow the layers beside them."""
        self.io_config = require_config(quantization_config)
        return self

    def set_module_type(self, module_type: Any, quantization_config: Any) -> Self:
        return self._set_modules(self.module_type_config, module_type, quantization_config)

    def set_module_name(self, module_name: Any, quantization_config: Any) -> Self:
        return self._set_modules(self.module_name_config, module_name, quantization_config)

    def set_node_target(self, node_target: Any, quantization_config: Any) -> Self:
        """For each use of an op, such as `torch.ops.aten.linear.default`."""
        return self._set_nodes("target", node_target, quantization_config)

    def set_node_name(self, node_name: Any, quantization_config: Any) -> Self:
        """For a node, by its name in the graph that is given to `prepare_pt2e`."""
        return self._set_nodes("name", node_name, quantization_config)

    def set_node_finder(self, quantization_config: Any, node_finder: Any) -> Self:
        if not hasattr(node_finder, "find_nodes"):
            raise InputError(f"expected a NodeFinder, not {node_finder!r}")
        return self._add(repr(node_finder), node_finder.find_nodes, quantization_config)

    def _set_modules(self, settings: dict[Any, Any], keys: Any, config: Any) -> Self:
        for key in _each(keys):
            if not isinstance(key, str | type):
                raise InputError(f"expected a module's name or its class, not {key!r}")
            settings[key], self._module_order[key] = require_config(config), self._tick()
        return self

    def _set_nodes(self, attribute: str, wanted: Any, config: Any) -> Self:
        for value in _each(wanted):

            def find(model: fx.GraphModule, value: Any = value) -> list[fx.Node]:
                return [node for node in model.graph.nodes if getattr(node, attribute) == value]

            self._add(str(value), find, config)
        return self

    def _add(self, description: str, find: Callable[..., Any], config: Any) -> Self:
        order = self._tick()
        self._selectors.append(_Selector(description, find, require_config(config), order))
        return self

    def _tick(self) -> int:
        self._settings_made += 1
        return self._settings_made

    @property
    def _by_module(self) -> dict[str | type, Any]:
        return {**self.module_type_config, **self.module_name_config}  # type: ignore[dict-item]

    @property
    def _quantizes_nothing(self) -> bool:
        selected = (selector.config for selector in self._selectors)
        return not any((self.global_config, *self._by_module.values(), *selected))

    def _select_nodes(self, model: fx.GraphModule) -> None:
        """Applies the node selectors to the user's original graph, before it is rewritten."""
        graphs = [module for module in model.modules() if isinstance(module, fx.GraphModule)]
        chosen: dict[fx.Node, _Selector] = {}
        for selector in self._selectors:
            if not (found := [node for module in graphs for node in selector.find(module)]):
                _warn_unmatched(selector.description, "node")
            chosen |= dict.fromkeys(found, selector)
        for module in graphs:
            keep_identities(module.graph)
        self._by_node = {read_scope(x).node: chosen[x] for x in chosen if x.op == "call_function"}
        *self._by_input, self._for_outputs = (
            chosen[node].config if node in chosen else self.io_config
            for node in model.graph.nodes
            if node.op == "output" or (node.op == "placeholder" and _is_tensor(node))
        )

    def _check_modules(self, calls: Iterable[Call]) -> None:
        for name in unmatched(self._by_module, calls):
            _warn_unmatched(name, "module")

    def _is_chosen(self, call: Call) -> bool:
        """Whether a setting other than the global one applies to this call."""
        by_module = setting_for(call, dict.fromkeys(self._by_module, True), False)
        return by_module or (call.scope is not None and call.scope.node in self._by_node)

    def _config(self, call: Call) -> Any:
        by_module = self._by_module
        key = setting_for(call, {key: key for key in by_module}, None)
        selector = self._by_node.get(call.scope.node) if call.scope else None
        if selector and selector.order > self._module_order.get(key or "", 0):
            return selector.config
        return self.global_config if key is None else by_module[key]


def _each(keys: Any) -> list[Any]:
    return list(keys) if isinstance(keys, list | tuple | set) else [keys]


def _is_tensor(node: fx.Node) -> bool:
    return hasattr(node.meta.get("val"), "shape")


def _warn_unmatched(name: str, kind: str) -> None:
    message = f"The quantizer has a setting for {name}, but the graph has no such {kind}."
    warnings.warn(message, CompileWarning, stacklevel=5)
