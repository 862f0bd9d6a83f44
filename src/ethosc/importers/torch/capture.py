"""Turns an exported FX graph into a `Model`: functional, static, and in ops that have rules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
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
from ethosc.importers.torch import mutation
from ethosc.importers.torch.scopes import read_scope
from ethosc.importers.torch.specs import shape_of
from ethosc.ir import Origin, Shape

_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def capture(program: ExportedProgram) -> Model:
    """Parameters become constants. Dynamic shapes become those of the example inputs."""
    # Functionalizing drops a write to a lifted constant, so this must come first.
    signature = program.graph_signature
    stored = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    mutation.refuse_state(program.graph_module, stored, signature.buffers_to_mutate)
    if mutation.needs_functionalizing(program.graph_module):
        program = program.run_decompositions({})
    state = _stored(program)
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
            arguments.append(state[spec.target])
    buffers = program.graph_signature.inputs_to_buffers
    mutation.refuse_state(program.graph_module, buffers, program.graph_signature.buffers_to_mutate)
    with torch.no_grad():
        results = _Tracer(trainable=False).graph(program.graph_module, arguments)
    specs = program.graph_signature.output_specs
    outputs = [x for x, s in zip(results, specs, strict=True) if s.kind is OutputKind.USER_OUTPUT]
    return settle(builder.within_limits(Model(tuple(inputs), tuple(outputs))))


def capture_trainable(
    module: fx.GraphModule, shapes: Sequence[Shape] | None = None
) -> tuple[Model, list[Shape]]:
    """The model, at other input `shapes` if any, and the shape of every node's result.

    What training changes stays as calls that name it, and is folded into nothing.
    """
    arguments = [_input(node) for node in module.graph.find_nodes(op="placeholder")]
    inputs = tuple(x for x in arguments if isinstance(x, Call))
    for call, shape in zip(inputs, shapes or (), strict=False):
        call.shape = shape
    attributes = {node.name: str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    mutation.refuse_state(module, attributes, {})
    tracer = _Tracer(trainable=True, resized=shapes is not None)
    return builder.within_limits(
        Model(inputs, tuple(tracer.graph(module, arguments)))
    ), tracer.shapes


def start_float(program: ExportedProgram) -> Callable[[Sequence[Tensor]], list[Any]]:
    """Runs the program in PyTorch alone. Neither it nor the inputs change."""
    state = _stored(program)

    @torch.no_grad()
    def run(inputs: Sequence[Tensor]) -> list[Any]:
        given, arguments = iter(inputs), list[Any]()
        for spec in program.graph_signature.input_specs:
            if isinstance(spec.arg, ConstantArgument):
                arguments.append(spec.arg.value)
            elif spec.kind is InputKind.USER_INPUT:
                arguments.append(next(given).clone())
            else:
                value = state[spec.target]
                arguments.append(value.clone() if spec.kind is InputKind.BUFFER else value)
        # Calling the module itself would be caught by another thread's tracing.
        results = program.graph_module.forward(*arguments)
        specs = program.graph_signature.output_specs
        return [x for x, s in zip(results, specs, strict=True) if s.kind is OutputKind.USER_OUTPUT]

    return run


def _stored(program: ExportedProgram) -> dict[Any, Any]:
    items = {**program.state_dict, **program.constants}.items()
    return {name: x.detach() if isinstance(x, Tensor) else x for name, x in items}


def _input(node: fx.Node) -> Any:
    example = node.meta.get("val")
    if not isinstance(example, Tensor):
        return example
    scope = Scope(Origin(op=f"input {node.name}"))
    return Call(
        INPUT, shape=shape_of(node.name, example), dtype=example.dtype, name=node.name, scope=scope
    )


class _Tracer:
    def __init__(self, *, trainable: bool, resized: bool = False) -> None:
        """If the inputs are `resized`, the shapes that the graph records do not hold."""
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
        if op is not node.target and result.dtype != args[0].dtype:
            result = apply(aten._to_copy.default, result, dtype=args[0].dtype)
        for leaf in leaves(result):
            if isinstance(leaf, Call):
                leaf.attribute(scope)
                self.shapes.append(leaf.shape)
        return result
