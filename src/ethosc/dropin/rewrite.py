"""Writes a captured model back into the FX graph that it came from, for torchao to observe.

Capturing fixes every shape, but people calibrate and train with other batch sizes than they
export with. So the graph is captured at two more batch sizes, and each size that differs between
those is written as a function of the batch size.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from ethosc import torch_private
from ethosc.errors import Error
from ethosc.graph.model import INPUT, PARAMETER, Call, Model, aten, leaves, map_leaves
from ethosc.importers.torch import mutation, state
from ethosc.importers.torch.capture import capture_trainable
from ethosc.importers.torch.scopes import scope_meta
from ethosc.importers.torch.specs import shape_of


class _Fixed(Exception):
    """The graph's sizes cannot be written as linear functions of the batch size."""


def _examples(module: fx.GraphModule) -> list[Any]:
    values = {x.name: x.meta.get("val") for x in module.graph.find_nodes(op="placeholder")}
    return [
        torch.zeros(shape_of(name, x), dtype=x.dtype) if isinstance(x, Tensor) else x
        for name, x in values.items()
    ]


def functional(module: fx.GraphModule) -> fx.GraphModule:
    """Removes in-place ops, except for final writes to the module's own copies of its state."""
    if not mutation.needs_functionalizing(module) and not mutation.state_attributes(module):
        return module
    args, kwargs = torch_private.arguments_of(module, _examples(module))
    program = torch.export.export(module, args, kwargs)
    state.refuse_aliases(program, state.changed_names(program))
    module = state.functionalized(program).module()
    for write in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        # A node with no users and no value would be taken for an assertion.
        write.meta["val"] = write.args[1].meta["val"]
    for name in mutation.state_attributes(module):
        owner, _, attribute = name.rpartition(".")
        parent = module.get_submodule(owner)
        value = getattr(parent, attribute).detach().clone()
        delattr(parent, attribute)
        parent.register_buffer(attribute, value)
    return module


class Rewriter:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        arguments = module.graph.find_nodes(op="placeholder")
        self._placeholders = [x for x in arguments if isinstance(x.meta.get("val"), Tensor)]
        self.model, shapes = capture_trainable(module)
        self._larger: Model | None = None
        self._batch, self._axes = self._batch_axes()
        try:
            self.model, self._larger = self._at_other_batches(shapes)
        except (_Fixed, Error, RuntimeError, IndexError, ValueError):
            self._larger = None

    @property
    def state(self) -> tuple[Call, ...]:
        """The model's inputs that are its own buffers."""
        return self.model.inputs[len(self._placeholders) :]

    @property
    def results(self) -> tuple[Any, ...]:
        """The outputs that the caller gets."""
        return self.model.outputs[: len(self.model.outputs) - len(self.state)]

    @property
    def updates(self) -> list[tuple[Call, Call]]:
        """The old and the new value of each state."""
        return list(zip(self.state, self.model.outputs[len(self.results) :], strict=True))

    @property
    def parameters(self) -> dict[Call, Tensor]:
        calls = (call for call in self.model.calls if call.op == PARAMETER)
        return {x: operator.attrgetter(x.name)(self.module).detach().cpu() for x in calls}

    def _batch_axes(self) -> tuple[int, list[list[int]]]:
        """The batch size (the first dynamic size, or else axis 0), and its axes in each input."""
        shapes = [node.meta["val"].shape for node in self._placeholders]
        if dynamic := [n for shape in shapes for n in shape if not isinstance(n, int)]:
            axes = [[i for i, n in enumerate(s) if str(n) == str(dynamic[0])] for s in shapes]
            return torch_private.size_hint(dynamic[0]) or 1, axes
        size = shapes[0][0] if shapes and shapes[0] else 1
        return size, [[0] if s[:1] == (size,) else [] for s in shapes]

    def _at_other_batches(self, shapes: list[Any]) -> tuple[Model, Model]:
        if self.state:
            raise _Fixed

        def at(batch: int) -> tuple[Model, list[Any]]:
            pairs = zip(self.model.inputs, self._axes, strict=False)
            sizes = [
                tuple(batch if i in axes else n for i, n in enumerate(x.shape)) for x, axes in pairs
            ]
            return capture_trainable(self.module, sizes)

        (first, near), (second, far) = at(self._batch + 1), at(self._batch + 2)
        expected = [2 * a - b for a, b in zip(leaves(near), leaves(far), strict=True)]
        ranks = [list(map(len, each)) for each in (shapes, near)]
        if not any(self._axes) or expected != leaves(shapes) or ranks[0] != ranks[1]:
            raise _Fixed
        for a, b in zip(first.calls, second.calls, strict=True):
            if a.op != b.op:
                raise _Fixed
            for x, y in zip(leaves((a.args, a.kwargs)), leaves((b.args, b.kwargs)), strict=True):
                if isinstance(x, Tensor):
                    if not torch.equal(_one_row(x, y).expand_as(y), y):
                        raise _Fixed
                elif not isinstance(x, Call) and type(x) is not int and x != y:
                    raise _Fixed
        return first, second

    def write(self) -> dict[Call, fx.Node]:
        graph = self.module.graph
        old = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        (output,) = graph.find_nodes(op="output")
        nodes = dict(zip(self.model.inputs, self._placeholders, strict=False))
        names = {id(tensor): name for name, tensor in self.module.named_buffers()}
        other = self._larger or self.model

        def argument(x: Any, y: Any) -> Any:
            if isinstance(x, Call):
                return nodes[x]
            if isinstance(x, Tensor | fx.GraphModule):
                return self._constant(x, y, names)
            return self._size(x, y) if type(x) is int else x

        with graph.inserting_before(output):
            for call, twin in zip(self.model.calls, other.calls, strict=True):
                if call.op == PARAMETER or call in self.state:
                    nodes[call] = graph.get_attr(call.name)
                elif call.op != INPUT:
                    args, kwargs = _zip_leaves(
                        argument, (call.args, call.kwargs), (twin.args, twin.kwargs)
                    )
                    nodes[call] = graph.call_function(call.op, args, kwargs)
                    nodes[call].meta.update(scope_meta(call.scope) if call.scope else {})
            results = _zip_leaves(argument, self.model.outputs, other.outputs)
            count = len(results) - len(self.state)
            for held, new in zip(self.state, results[count:], strict=True):
                # Gradients must not flow back into the previous step.
                detached = graph.call_function(aten.detach.default, (new,))
                graph.call_function(aten.copy_.default, (nodes[held], detached))
            output.args = (results[:count],)
        for node in reversed(old):
            graph.erase_node(node)
        self.module.recompile()
        self._describe_tensors()
        return nodes

    def _size(self, near: int, far: int) -> Any:
        if near == far:
            return near
        graph, slope = self.module.graph, far - near
        source, axes = next(
            pair for pair in zip(self._placeholders, self._axes, strict=True) if pair[1]
        )
        batch = graph.call_function(aten.sym_size.int, (source, axes[0]))
        scaled = graph.call_function(operator.mul, (batch, slope))
        return graph.call_function(operator.add, (scaled, near - slope * (self._batch + 1)))

    def _constant(self, value: Any, twin: Any, names: dict[int, str]) -> fx.Node:
        graph = self.module.graph
        if isinstance(value, Tensor) and value.shape != twin.shape:
            row = _one_row(value, twin).clone()
            sizes = list(map(self._size, value.shape, twin.shape))
            return graph.call_function(aten.expand.default, (self._constant(row, row, {}), sizes))
        if not (name := names.get(id(value))):
            name = f"_ethosc_constant{len(graph.nodes)}"
            register = (
                self.module.register_buffer if isinstance(value, Tensor) else self.module.add_module
            )
            register(name, value)
        return graph.get_attr(name)

    def _describe_tensors(self) -> None:
        """torchao observes only the nodes whose metadata says that they are tensors."""
        inputs = {
            node: node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")
        }
        mode = torch_private.fake_mode()
        with torch.no_grad():
            FakeTensorProp(self.module, mode).propagate(*_examples(self.module))
        for node, value in inputs.items():
            node.meta["val"] = value


def _one_row(x: Tensor, other: Tensor) -> Tensor:
    """Slices `x` to length 1 along each axis where its size differs from that of `other`."""
    return x[tuple(slice(None if a == b else 1) for a, b in zip(x.shape, other.shape, strict=True))]


def _zip_leaves(function: Callable[[Any, Any], Any], tree: Any, twin: Any) -> Any:
    others = iter(leaves(twin))
    return map_leaves(lambda leaf: function(leaf, next(others)), tree)
