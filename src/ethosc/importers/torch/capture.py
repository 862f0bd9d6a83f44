"""Turns an exported FX graph into a `Model`: functional, static, and in ops that have rules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from ethosc.errors import InputError
from ethosc.graph.expand.quantized import settle
from ethosc.graph.model import (
    INPUT,
    PARAMETER,
    Call,
    Model,
    Scope,
    apply,
    aten,
    complete,
    leaves,
)
from ethosc.importers import builder
from ethosc.importers.state import separated, with_state
from ethosc.importers.torch import mutation, state
from ethosc.importers.torch.scopes import read_scope
from ethosc.importers.torch.specs import shape_of
from ethosc.ir import Origin, Shape
from ethosc.torch_private import map_tensors

_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def capture(program: ExportedProgram) -> tuple[Model, list[Tensor]]:
    """Returns the model, and the initial value of each state tensor that it keeps.

    Parameters become constants. Dynamic shapes become those of the example inputs.
    """
    changed = state.changed_names(program)
    state.refuse_aliases(program, changed)
    _refuse_non_finite(program)
    if changed or mutation.needs_functionalizing(program.graph_module):
        program = state.functionalized(program)
    stored, changed = state.stored_tensors(program), state.changed_names(program)
    old = {name: state.state_input(name, x) for name, x in stored.items() if name in changed}
    inputs: list[Call] = []
    arguments: list[Any] = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if isinstance(spec.arg, ConstantArgument):
            arguments.append(spec.arg.value)
        elif spec.kind is InputKind.USER_INPUT:
            inputs.append(_input(node))
            arguments.append(inputs[-1])
        else:
            arguments.append(old[spec.target] if spec.target in old else stored[spec.target])
    with torch.no_grad():
        results = _Tracer(trainable=False).graph(program.graph_module, arguments)
    pairs = list(zip(results, program.graph_signature.output_specs, strict=True))
    outputs = [x for x, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]
    updates = {old[spec.target]: x for x, spec in pairs if spec.target in old}
    model = settle(builder.within_limits(with_state(inputs, outputs, updates)))
    initial = [stored[call.name].clone() for call in model.inputs[len(inputs) :]]
    return separated(model, len(initial)), initial


def capture_trainable(
    module: fx.GraphModule, shapes: Sequence[Shape] | None = None
) -> tuple[Model, list[Shape]]:
    """Returns the model and the shape of every node's result. `shapes` overrides the input shapes.

    Parameters and batch norm statistics become named `PARAMETER` calls, and are never folded.
    """
    arguments = [_input(node) for node in module.graph.find_nodes(op="placeholder")]
    inputs = tuple(x for x in arguments if isinstance(x, Call))
    for call, shape in zip(inputs, shapes or (), strict=False):
        call.shape = shape
    variables = mutation.state_attributes(module)
    old = {name: state.state_input(name, operator.attrgetter(name)(module)) for name in variables}
    tracer = _Tracer(trainable=True, resized=shapes is not None, variables=old)
    model = with_state(inputs, tracer.graph(module, arguments), tracer.updates)
    model = separated(model, len(model.inputs) - len(inputs))
    return builder.within_limits(model), tracer.shapes


def start_float(program: ExportedProgram) -> Callable[[Sequence[Tensor]], list[Any]]:
    """Returns a function that runs the program in PyTorch, on copies of its state and inputs."""
    signature, stored = program.graph_signature, state.stored_tensors(program)
    copied = {*state.changed_names(program), *signature.buffers}
    stored |= {name: stored[name].clone() for name in copied}

    @torch.no_grad()
    def run(inputs: Sequence[Tensor]) -> list[Any]:
        given, arguments = iter(inputs), list[Any]()
        for spec in signature.input_specs:
            if isinstance(spec.arg, ConstantArgument):
                arguments.append(spec.arg.value)
            elif spec.kind is InputKind.USER_INPUT:
                arguments.append(next(given).clone())
            else:
                arguments.append(stored[spec.target])
        # `forward` is called directly, since another thread's tracing would intercept `__call__`.
        results = map_tensors(torch.clone, program.graph_module.forward(*arguments))
        pairs = list(zip(results, signature.output_specs, strict=True))
        stored.update({spec.target: x for x, spec in pairs if spec.target in stored})
        return [x for x, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]

    return run


def _refuse_non_finite(program: ExportedProgram) -> None:
    """Refuses NaN and infinite weights. A buffer may hold infinities, since masks use them."""
    read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    stored = state.stored_tensors(program)
    for spec in program.graph_signature.input_specs:
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and spec.arg.name in read:
            x = stored[spec.target]
            bad = ~x.isfinite() if spec.kind is InputKind.PARAMETER else x.isnan()
            if count := int(bad.sum()):
                raise InputError(
                    f"{spec.target} has values that are NaN or infinite: {count:,} of "
                    f"{x.numel():,}. Did training diverge, or is the checkpoint damaged?"
                )


def _input(node: fx.Node) -> Any:
    example = node.meta.get("val")
    if not isinstance(example, Tensor):
        return example
    scope = Scope(Origin(op=f"input {node.name}"))
    return Call(
        INPUT, shape=shape_of(node.name, example), dtype=example.dtype, name=node.name, scope=scope
    )


class _Tracer:
    def __init__(
        self, *, trainable: bool, resized: bool = False, variables: Mapping[str, Call] | None = None
    ) -> None:
        """With `resized`, the input shapes have changed, so the graph's recorded shapes are stale.

        `variables` holds a state input for each attribute that the graph overwrites at its end.
        """
        self.variables, self.updates = variables or {}, dict[Call, Any]()
        self.trainable, self.resized = trainable, resized
        self.shapes: list[Shape] = []

    def graph(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
            if node.op == "get_attr":
                return self.attribute(module, node)
            if node.op == "call_function":
                return self.node(node, args, kwargs)
            if node.users:
                raise InputError(f"{node.target} is not an ATen op; use torch.export.export")
            return None

        return builder.replay(module, arguments, step)

    def attribute(self, module: fx.GraphModule, node: fx.Node) -> Any:
        name = str(node.target)
        if name in self.variables:
            return self.variables[name]
        value = operator.attrgetter(name)(module)
        is_statistic = any("batch_norm" in str(user.target) for user in node.users)
        if not self.trainable or not (isinstance(value, nn.Parameter) or is_statistic):
            return value
        return Call(PARAMETER, shape=tuple(value.shape), dtype=value.dtype, name=name)

    def node(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op, scope = mutation.functional(node.target), read_scope(node)
        name = getattr(op, "__name__", "")
        if name in _WRAPPERS:
            return self.graph(args[_WRAPPERS[name]], args[_WRAPPERS[name] + 1 :])
        if not node.users and node.meta.get("val") is None:
            return None
        try:
            if not self.trainable:
                mutation.refuse_training(op, *complete(op, args, kwargs))
            example = None if self.resized else node.meta.get("val")
            result = builder.call_like(example, op, args, kwargs)
        except InputError as error:
            raise InputError(f"{scope.origin}: {error}") from None
        if op is not node.target and any(args[0] is x for x in self.variables.values()):
            self.updates[args[0]] = result
        if op is not node.target and result.dtype != args[0].dtype:
            result = apply(aten._to_copy.default, result, dtype=args[0].dtype)
        for leaf in leaves(result):
            if isinstance(leaf, Call):
                leaf.attribute(scope)
                self.shapes.append(leaf.shape)
        return result
