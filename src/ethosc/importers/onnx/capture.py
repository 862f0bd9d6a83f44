"""Turns an ONNX graph into calls, node by node.

Shapes are static here, so all that is computed from them is constant. ONNX's reference evaluator
folds each node whose inputs are constant, and only the branches that are taken are ever read.
"""

from __future__ import annotations

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ethosc.errors import CompileError, InputError
from ethosc.graph.model import Call, Scope, leaves
from ethosc.importers import ends
from ethosc.importers.builder import MAX_ELEMENTS, MAX_NODES
from ethosc.importers.onnx import values
from ethosc.importers.onnx.cutting import in_order, reads, tensors_before
from ethosc.importers.onnx.files import nodes_in
from ethosc.importers.onnx.ops.quantized import on_levels
from ethosc.importers.onnx.registry import CONVERTERS, NotConstantError, OnnxNode
from ethosc.importers.onnx.values import UnsupportedNodeError
from ethosc.ir import Origin, postorder
from ethosc.messages import summary

_RANDOM = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip
_SHAPED_BY_DATA = "Compress", "NonMaxSuppression", "NonZero", "Unique"
# Shape inference is shown the values of constants up to this size.
_SMALL = 64

Values = ChainMap[str, Any]
"""By name: calls, arrays, and lists of those for sequences."""


class DependsOnInputsError(CompileError):
    """A node needs a constant, and is given what is computed from these inputs."""

    def __init__(self, origin: Origin, inputs: list[Call], advice: str) -> None:
        names = ", ".join(x.name for x in inputs)
        super().__init__(
            f"{origin} takes a shape, an axis or a setting from the values of {names}, and the "
            f"NPU runs only fixed shapes. {advice}"
        )
        self.origin, self.inputs = origin, inputs


class NodeError(InputError):
    """A converter raised. That is the file's fault only if ONNX Runtime refuses the file too."""

    def __init__(self, origin: Origin, shapes: str, reason: str) -> None:
        super().__init__(f"{origin} cannot take inputs of shapes {shapes}, or is damaged: {reason}")
        self.as_fault = CompileError(
            f"ethosc failed to import {origin}, with inputs of shapes {shapes} ({reason}). ONNX "
            "Runtime runs the file, so this is a fault in ethosc; please report it."
        )


class NoConverterError(Exception):
    """The node's op cannot be imported in any form."""


def capture(graph: onnx.GraphProto, opsets: Mapping[str, int], inputs: Mapping[str, Any]) -> Any:
    """The graph's outputs, as calls or tensors. An input may be a call or an array."""
    results = _Walker(opsets, itertools.count(), graph).graph(graph, ChainMap(dict(inputs)))
    return values.as_tensors(results)


def scope_of(node: onnx.NodeProto) -> Scope:
    """Exporters write a module's path with slashes, so each prefix of the name is a module."""
    name = node.name or next(filter(None, node.output), "")
    around = [(name[:end], "") for end, letter in enumerate(name) if end and letter == "/"]
    return Scope(Origin(name, node.op_type), (*around, (name, node.op_type)))


class _Walker:
    def __init__(
        self,
        opsets: Mapping[str, int],
        steps: Iterator[int],
        main: onnx.GraphProto,
        scope: Scope | None = None,
    ) -> None:
        """Inside an op's definition, every call gets the `scope` of the node that is defined."""
        self.opsets, self.steps, self.main, self.scope = opsets, steps, main, scope

    def graph(self, graph: onnx.GraphProto, known: Values) -> list[Any]:
        sparse = ((x.values.name, x) for x in graph.sparse_initializer)
        for name, tensor in *((x.name, x) for x in graph.initializer), *sparse:
            try:
                known.maps[0].setdefault(name, values.stored(tensor))
            except (ValueError, TypeError, KeyError, IndexError, MemoryError) as error:
                raise InputError(f"the tensor {name} is damaged: {summary(error)}") from error
        return self.nodes(graph.node, [x.name for x in graph.output], known)

    def nodes(self, nodes: Sequence[Any], outputs: Sequence[str], known: Values) -> list[Any]:
        self.count()
        needed = in_order(nodes, outputs)
        readers = defaultdict(set, {name: {""} for name in outputs})
        for node in needed:
            for name in reads(node):
                readers[name].add(node.op_type)
        for node in needed:
            results = self.node(node, [readers[x] if x else set() for x in node.output], known)
            known.update(zip(node.output, results, strict=False))
        return [_look_up(name, known, "the graph returns") for name in outputs]

    def advice(self, node: onnx.NodeProto) -> str:
        """Where to end the model so that it does without this node, and any others like it."""
        return ends.advice(
            tensors_before(self.main, lambda x: x == node or x.op_type in _SHAPED_BY_DATA)
        )

    def count(self) -> None:
        if next(self.steps) > MAX_NODES:
            raise InputError(f"the model has more than {MAX_NODES:,} ops once it is unrolled")

    def node(self, node: onnx.NodeProto, readers: list[set[str]], known: Values) -> Sequence[Any]:
        self.count()
        scope = self.scope or scope_of(node)
        inputs = [_look_up(name, known, f"{scope.origin} reads") for name in node.input]

        def run(graph: onnx.GraphProto, arguments: Sequence[Any]) -> list[Any]:
            names = (x.name for x in graph.input)
            given = dict(zip(names, values.as_constants(list(arguments)), strict=True))
            return values.as_tensors(self.graph(graph, known.new_child(given)))

        try:
            context = OnnxNode(node.op_type, self.opsets.get("", 0), readers, inputs, run)
            if len(results := self.results(node, context)) < context.outputs:
                name = node.output[context.outputs - 1]
                raise UnsupportedNodeError(f"its output {name} is not supported")
            for call in leaves(results):
                if isinstance(call, Call):
                    call.attribute(scope)
                    _require_small(call.numel(), scope.origin)
            return values.as_constants(results)
        except NotConstantError as error:
            sources = [x for x in postorder([error.value], lambda x: x.inputs) if not x.inputs]
            raise DependsOnInputsError(scope.origin, sources, self.advice(node)) from None
        except NoConverterError as error:
            advice = self.advice(node)
            raise CompileError(f"{scope.origin} cannot be imported: {error}. {advice}") from None
        except UnsupportedNodeError as error:
            raise CompileError(f"{scope.origin} cannot be imported: {error}") from None
        except (CompileError, InputError):
            raise
        except Exception as error:
            # PyTorch, NumPy and onnx each have their own ways to say that arguments do not fit.
            shapes = ", ".join(str(tuple(x.shape)) for x in leaves(inputs) if x is not None)
            raise NodeError(scope.origin, shapes or "()", summary(error)) from error

    def results(self, node: onnx.NodeProto, context: OnnxNode) -> Sequence[Any]:
        domain = "" if node.domain == "ai.onnx" else node.domain
        converter, inputs = CONVERTERS.get((domain, node.op_type)), context.given
        has_schema = domain in self.opsets and onnx.defs.has(
            node.op_type, self.opsets[domain], domain
        )
        schema = has_schema and onnx.defs.get_schema(node.op_type, self.opsets[domain], domain)
        if node.op_type in _RANDOM:
            raise UnsupportedNodeError("it draws random numbers. Make them an input of the model.")
        is_constant = all(x is None or isinstance(x, np.ndarray) for x in inputs)
        if schema and not (converter and converter.takes_constants):
            if is_constant:
                _require_small(_inferred_size(schema, node, inputs), scope_of(node).origin)
                return self.folded(node, inputs)
            if not converter and (body := _definition(schema, node, inputs, self.opsets[domain])):
                return self.defined(body, schema, node, inputs)
        if not converter:
            if node.op_type in _SHAPED_BY_DATA:
                raise NoConverterError("the shape of its result depends on the data")
            name = f"{domain}.{node.op_type}".lstrip(".")
            raise NoConverterError(f"the op {name} is not supported")
        has_words = any(isinstance(x, Call) and x.dtype == torch.uint16 for x in inputs)
        if has_words and not converter.moves_levels and node.op_type != "DequantizeLinear":
            raise UnsupportedNodeError("tensors of type uint16 can only be dequantized")
        attributes = {x.name: _attribute(x) for x in node.attribute if not x.name.startswith("_")}

        def convert(*arguments: Any) -> tuple[Any, ...]:
            results = converter.convert(context, *arguments, **attributes)
            return results if isinstance(results, tuple) else (results,)

        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        call: Callable[..., Any] = on_levels(convert) if converter.moves_levels else convert
        return call(*values.as_tensors(given))

    def folded(self, node: onnx.NodeProto, inputs: Sequence[Any]) -> Sequence[Any]:
        feeds = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
        graph = helper.make_graph(
            [node],
            "constant",
            [helper.make_value_info(name, _type_of(x)) for name, x in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        with np.errstate(all="ignore"):
            results = iter(ReferenceEvaluator(graph, dict(self.opsets)).run(None, feeds))
        return [name and _as_arrays(next(results)) for name in node.output]

    def defined(
        self, body: onnx.FunctionProto, schema: Any, node: onnx.NodeProto, inputs: Sequence[Any]
    ) -> Sequence[Any]:
        """By the op's definition in the standard, in terms of other ops."""
        given = {name: x.default_value for name, x in schema.attributes.items()}
        given |= {x.name: x for x in node.attribute}
        for inner in nodes_in(body):
            for attribute in [x for x in inner.attribute if x.ref_attr_name]:
                name, value = attribute.name, given[attribute.ref_attr_name]
                attribute.CopyFrom(value)
                attribute.name = name
                if not value.type:
                    inner.attribute.remove(attribute)
        opsets = {**self.opsets, **{x.domain: x.version for x in body.opset_import}}
        walker = _Walker(opsets, self.steps, self.main, self.scope or scope_of(node))
        wanted = [name and inner for name, inner in zip(node.output, body.output, strict=False)]
        known = ChainMap(dict(itertools.zip_longest(body.input, inputs)))
        return walker.nodes(body.node, wanted, known)


def _look_up(name: str, known: Values, reader: str) -> Any:
    if name and name not in known:
        raise InputError(f"the graph is damaged: {reader} {name}, which nothing makes")
    return known[name] if name else None


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return values.stored(value)
    if isinstance(value, list):
        return [x.decode() if isinstance(x, bytes) else x for x in value]
    return value.decode() if isinstance(value, bytes) else value


def _as_arrays(result: Any) -> Any:
    return list(map(np.asarray, result)) if isinstance(result, list) else np.asarray(result)


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    like = torch.empty(0, dtype=value.dtype).numpy() if isinstance(value, Call) else value
    return helper.make_tensor_type_proto(values.element_type(like), value.shape)


def _definition(
    schema: Any, node: onnx.NodeProto, inputs: Sequence[Any], opset: int
) -> onnx.FunctionProto | None:
    """It may be written in a later opset than the op's own."""
    if versions := schema.context_dependent_function_opset_versions:
        types = [_type_of(x).SerializeToString() for x in inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            max(opset, min(versions)), node.SerializeToString(), types
        )
    elif versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(max(opset, min(versions)))
    else:
        return None
    return onnx.FunctionProto.FromString(body) if body else None


def _inferred_size(schema: Any, node: onnx.NodeProto, inputs: Sequence[Any]) -> int:
    """The elements in a constant node's largest result, or 0 if onnx cannot tell."""
    named = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    small = {name: numpy_helper.from_array(x) for name, x in named.items() if x.size <= _SMALL}
    try:
        given = {name: _type_of(x) for name, x in named.items()}
        types = onnx.shape_inference.infer_node_outputs(schema, node, given, small)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        # It is stricter than runtimes are, and exporters rely on those.
        return 0
    shapes = (each.tensor_type.shape.dim for each in types.values())
    return max((math.prod(dim.dim_value for dim in shape) for shape in shapes), default=0)


def _require_small(elements: int, origin: Origin) -> None:
    if elements > MAX_ELEMENTS:
        raise InputError(f"{origin} makes {elements:,} elements; the limit is {MAX_ELEMENTS:,}")
