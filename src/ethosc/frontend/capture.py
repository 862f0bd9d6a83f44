"""Turns an exported FX graph into a `Model`: functional, static, and in ops that have rules."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx.experimental.proxy_tensor import make_fx

from ethosc.errors import CompileError, InputError
from ethosc.frontend import expand, mutation, rules  # noqa: F401  (these register the ops)
from ethosc.frontend.expand.quantized import settle
from ethosc.frontend.model import (
    INPUT,
    PARAMETER,
    Call,
    Model,
    Scope,
    apply,
    aten,
    complete,
    describe,
    leaves,
    map_leaves,
    record,
)
from ethosc.frontend.registry import EXPANSIONS, RULES, is_pointwise, is_random
from ethosc.frontend.scopes import read_scope
from ethosc.ir import Origin, Shape, postorder

MAX_NODES = 200_000
MAX_ELEMENTS = 1 << 28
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
    return settle(_checked(Model(tuple(inputs), tuple(outputs))))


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
    return _checked(Model(inputs, tuple(tracer.graph(module, arguments)))), tracer.shapes


def run_float(program: ExportedProgram, inputs: Sequence[Tensor]) -> list[Any]:
    """The program's flat outputs, from PyTorch alone. Neither its state nor `inputs` change."""
    state, given = _stored(program), iter(inputs)
    arguments: list[Any] = []
    for spec in program.graph_signature.input_specs:
        if isinstance(spec.arg, ConstantArgument):
            arguments.append(spec.arg.value)
        elif spec.kind is InputKind.USER_INPUT:
            arguments.append(next(given).clone())
        else:
            value = state[spec.target]
            arguments.append(value.clone() if spec.kind is InputKind.BUFFER else value)
    with torch.no_grad():
        # Calling the module itself would be caught by another thread's tracing.
        results = program.graph_module.forward(*arguments)
    specs = program.graph_signature.output_specs
    return [x for x, s in zip(results, specs, strict=True) if s.kind is OutputKind.USER_OUTPUT]


def _stored(program: ExportedProgram) -> dict[Any, Any]:
    items = {**program.state_dict, **program.constants}.items()
    return {name: x.detach() if isinstance(x, Tensor) else x for name, x in items}


def input_shape(example: Tensor) -> Shape:
    return tuple(n.node.hint if isinstance(n, torch.SymInt) else n for n in example.shape)


def _input(node: fx.Node) -> Any:
    example = node.meta.get("val")
    if not isinstance(example, Tensor):
        return example
    scope = Scope(Origin(op=f"input {node.name}"))
    return Call(INPUT, shape=input_shape(example), dtype=example.dtype, name=node.name, scope=scope)


def _checked(model: Model) -> Model:
    if len(model.calls) > MAX_NODES:
        raise InputError(f"the model has {len(model.calls):,} ops; the limit is {MAX_NODES:,}")
    for call in model.calls:
        _check_size(call.numel(), str(call.origin))
    return model


def _check_size(elements: int, maker: str) -> None:
    if elements > MAX_ELEMENTS:
        raise InputError(f"{maker} makes {elements:,} elements; the limit is {MAX_ELEMENTS:,}")


class _Tracer:
    def __init__(self, *, trainable: bool, resized: bool = False) -> None:
        """If the inputs are `resized`, the shapes that the graph records do not hold."""
        self.trainable, self.resized = trainable, resized
        self.shapes: list[Shape] = []

    def graph(self, module: fx.GraphModule, arguments: Sequence[Any], inner: bool = False) -> Any:
        """`inner` is for the graph of one decomposed op, whose calls take that op's scope."""
        values: dict[fx.Node, Any] = {}
        given = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = map_leaves(
                lambda leaf: values[leaf] if isinstance(leaf, fx.Node) else leaf,
                (node.args, node.kwargs),
            )
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = self.attribute(module, node, inner)
            elif node.op == "output":
                values[node] = args[0]
            elif node.op == "call_function":
                values[node] = self.node(node, args, kwargs, None if inner else read_scope(node))
            elif node.users:
                raise InputError(f"{node.target} is not an ATen op; use torch.export.export")
        return values[module.graph.output_node()]

    def attribute(self, module: fx.GraphModule, node: fx.Node, inner: bool) -> Any:
        name = str(node.target)
        value = operator.attrgetter(name)(module)
        is_statistic = any("batch_norm" in str(user.target) for user in node.users)
        if not self.trainable or inner or not (isinstance(value, nn.Parameter) or is_statistic):
            return value
        return Call(PARAMETER, shape=tuple(value.shape), dtype=value.dtype, name=name)

    def node(self, node: fx.Node, args: Any, kwargs: Any, scope: Scope | None) -> Any:
        op = mutation.functional(node.target)
        name = getattr(op, "__name__", "")
        if name in _WRAPPERS:
            return self.graph(args[_WRAPPERS[name]], args[_WRAPPERS[name] + 1 :])
        if not node.users and node.meta.get("val") is None:
            return None
        try:
            result = self.call(op, args, kwargs, None if self.resized else node.meta.get("val"))
        except InputError as error:
            raise InputError(f"{scope.origin}: {error}" if scope else str(error)) from None
        if op is not node.target and result.dtype != args[0].dtype:
            result = apply(aten._to_copy.default, result, dtype=args[0].dtype)
        for leaf in leaves(result):
            if isinstance(leaf, Call):
                leaf.attribute(scope)
                self.shapes += [leaf.shape] if scope else []
        return result

    def call(self, op: Any, args: Any, kwargs: Any, example: Any) -> Any:
        if op is operator.getitem and not isinstance(args[0], Call):
            return args[0][args[1]]
        if isinstance(example, torch.Tensor) and _is_static(example):
            _check_size(example.numel(), str(op))
        args, kwargs = complete(op, args, kwargs)
        if not self.trainable:
            mutation.refuse_training(op, args)
        has_calls = any(isinstance(leaf, Call) for leaf in leaves((args, kwargs)))
        if not has_calls and (not is_random(op) or op in EXPANSIONS):
            return op(*args, **kwargs)
        if (
            op in EXPANSIONS
            and (result := EXPANSIONS[op](op, *args, **kwargs)) is not NotImplemented
        ):
            return result
        if not _is_static(example):
            try:
                example = describe(op, args, kwargs)
            except (RuntimeError, NotImplementedError) as error:
                raise CompileError(
                    f"the shape of the result of {op} depends on the data, and the NPU runs only "
                    "fixed shapes; keep that step outside the model, or use torch.where"
                ) from error
        if not _has_rule(op) and (result := self.decomposed(op, args, kwargs)) is not None:
            return result
        return record(op, args, kwargs, example)

    def decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """What PyTorch defines a composite op as, if all of that has rules."""
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if not isinstance(op, torch._ops.OpOverload) or not op.has_kernel_for_dispatch_key(
            composite
        ):
            return None
        calls = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Call)]

        def function(*tensors: Tensor) -> Any:
            given = iter(tensors)
            filled = map_leaves(lambda x: next(given) if isinstance(x, Call) else x, (args, kwargs))
            return op.decompose(*filled[0], **filled[1])

        with contextlib.suppress(RuntimeError, CompileError):
            examples = [torch.zeros(call.shape, dtype=call.dtype) for call in calls]
            module = make_fx(torch.func.functionalize(function))(*examples)
            result = self.graph(module, calls, inner=True)
            roots = [leaf for leaf in leaves(result) if isinstance(leaf, Call)]
            made = postorder(roots, lambda call: [] if call in calls else call.inputs)
            if all(call in calls or call.is_static or _has_rule(call.op) for call in made):
                return result
        return None


def _has_rule(op: Any) -> bool:
    return op in RULES or is_pointwise(op)


def _is_static(example: Any) -> bool:
    items = leaves(example)
    return all(isinstance(x, Tensor) and all(type(n) is int for n in x.shape) for x in items)
