"""Turns a .tflite's main graph into a float `Model`, with its state as the last inputs."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ethosc.importers.tflite.operators  # noqa: F401  (registers the converters)
from ethosc.errors import CompileError, InputError
from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Encoding
from ethosc.formats.tflite_schema import StateKind
from ethosc.graph.model import INPUT, Call, Model, Scope, aten, record
from ethosc.graph.signature import Signature, State, TensorSpec, output_name
from ethosc.graph.traits import Trait
from ethosc.importers import builder
from ethosc.importers.state import with_state
from ethosc.importers.tflite import exact
from ethosc.importers.tflite.kept import KeptOperator, Operand, run_kept
from ethosc.importers.tflite.node import (
    CONVERTERS,
    ON_LEVELS,
    NotConverted,
    TfliteNode,
    qparams,
    rounded,
)
from ethosc.importers.tflite.sizes import fix_results
from ethosc.importers.tflite.tensors import (
    constant_of,
    described,
    is_offset,
    is_plain,
    is_unsigned,
    real_dtype,
)
from ethosc.importers.tflite.witness import Witness
from ethosc.ir import Origin
from ethosc.messages import short_name, summary

MAX_OPERATORS = 20_000
"""The most operators that unrolled loops and other subgraphs may add."""
_VARIABLE_OPERATORS = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")
_RANDOM = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL")


class Importer:
    """Imports the file when constructed. The results are `model`, `signature` and `storage`."""

    def __init__(
        self, file: Any, witness: Witness, kept: Mapping[int, str], tables: exact.Tables | None
    ) -> None:
        """With `tables`, quantized operators keep the reference kernels' own arithmetic."""
        self.exact, self._tables = tables is not None, tables
        self.unwitnessed: set[str] = set()
        """Operators that were converted without exact arithmetic, since LiteRT cannot run them."""
        self.kept = dict(kept)
        """Why each operator stays on the CPU unchanged, by its position in the main graph."""
        self.positions: dict[Origin, int] = {}
        self.tensors: dict[Call, int] = {}
        """For each call that computes a tensor of the main graph, that tensor's index."""
        self._file, self._main, self._witness = file, file.subgraphs[0], witness
        self._seen, self._values = witness.calls[0], dict[int, Any]()
        self._uses = Counter(i for x in self._main.operators for i in set(x.inputs))
        self._uses.update(self._main.outputs)
        self._first: dict[Hashable, Tensor] = {}
        self._old: dict[Hashable, tuple[Call, StateKind]] = {}
        self._current: dict[Hashable, Any] = {}
        self._exposed: dict[int, Any] = {}
        self._open = fix_results(file, self._seen)
        """Tensors whose shapes may depend on the data."""
        self._unranged: dict[int, str] = {}
        """Maps each unquantized tensor after an operator that LiteRT cannot run to that op's name.
        """
        self._scope, self._count = Scope(Origin()), 0

        main = self._main
        names = _distinct([self._name(i) or f"input{n}" for n, i in enumerate(main.inputs)])
        for index, name in zip(main.inputs, names, strict=True):
            self._values[index] = self._entering(main.tensors[index], name, "input")
        for position, name in enumerate(_distinct(list(map(self._label, main.operators)))):
            self._add(position, name)
        self._finish([self._values[index] for index in main.inputs])

    def _finish(self, inputs: list[Call]) -> None:
        main = self._main
        outputs = [self._leaving(index) for index in main.outputs]
        updates = {old: _copy(self._current[key], old) for key, (old, _) in self._old.items()}
        self.model = builder.within_limits(with_state(inputs, outputs, updates))
        held = self.model.inputs[len(inputs) :]
        keys = {old: key for key, (old, _) in self._old.items()}
        self.storage = tuple(self._old[keys[old]][1] for old in held)
        names = _distinct([self._name(i) or output_name(n) for n, i in enumerate(main.outputs)])
        first = [
            self._first.get(keys[old], torch.zeros(old.shape, dtype=old.dtype)) for old in held
        ]
        self.signature = Signature(
            (
                *(self._spec(i, x.name, x) for i, x in zip(main.inputs, inputs, strict=True)),
                *(TensorSpec.of(old.name, old) for old in held),
            ),
            (
                *map(self._spec, main.outputs, names, outputs),
                *(TensorSpec.of(f"{old.name}.next", old) for old in held),
            ),
            tuple(
                State(len(inputs) + n, len(outputs) + n, x.reshape(old.shape).to(old.dtype))
                for n, (old, x) in enumerate(zip(held, first, strict=True))
            ),
            is_nhwc=True,
        )

    def _spec(self, index: int, name: str, x: Any) -> TensorSpec:
        encoding, spec = Encoding.of(self._main.tensors[index]), TensorSpec.of(name, x)
        if not (quant := qparams(encoding)):
            return spec
        return replace(spec, integer=quant.dtype, quant=quant, unsigned=encoding.dtype == "uint8")

    def _name(self, index: int) -> str:
        return tflite_model.name_of(self._main.tensors[index])

    def _label(self, operator: Any) -> str:
        """Operators have no names in a .tflite, so one is labelled by its first output tensor."""
        if not operator.outputs:
            return "no result"
        return short_name(self._name(operator.outputs[0])) or f"tensor {operator.outputs[0]}"

    def _entering(self, tensor: Any, name: str, role: str) -> Call:
        encoding, scope = Encoding.of(tensor), Scope(Origin(op=f"{role} {name}"))
        shape, dtype = tuple(tensor.shape), real_dtype(encoding)
        return Call(
            INPUT, (), {}, shape, dtype, name, scope, qparams(encoding),
            unsigned=role == "input" and is_unsigned(encoding),
        )  # fmt: skip

    def _leaving(self, index: int) -> Any:
        """The value that an output or a CPU operator reads, encoded as the file's tensor is."""
        x, tensor = self._value(self._main, self._values, index), self._main.tensors[index]
        encoding = Encoding.of(tensor)
        if isinstance(x, Tensor) and not tflite_model.is_constant(self._file, tensor):
            tflite_model.make_constant(self._file, tensor, encoding.encode(x.numpy()))
        if isinstance(x, Call) and encoding.dtype == "int64":
            x.stays_int64 = True
        if not isinstance(x, Call) or not encoding.scale or _is_on_cpu(x):
            return x
        if index not in self._exposed:
            self._exposed[index] = replace(_copy(x, x), unsigned=is_unsigned(encoding))
        return self._exposed[index]

    def _value(self, graph: Any, values: dict[int, Any], index: int) -> Any:
        if index < 0:
            return None
        tensor = graph.tensors[index]
        if tensor.isVariable:
            if graph is not self._main or self._uses[index] > 1:
                raise InputError(
                    f"variable {tflite_model.name_of(tensor)!r} must be used by only one operator, "
                    "in the main graph"
                )
            return self._state(index, tensor, self._name(index), StateKind.VARIABLE)
        if index not in values:
            if not tflite_model.is_constant(self._file, tensor):
                if 0 in tensor.shape:
                    return None
                raise InputError(
                    f"nothing computes {tflite_model.name_of(tensor)!r} before its use"
                )
            values[index] = constant_of(tensor, tflite_model.levels(self._file, tensor))
        return values[index]

    def _state(self, key: Hashable, tensor: Any, name: str, storage: StateKind) -> Any:
        if key not in self._current:
            name = _distinct([*(old.name for old, _ in self._old.values()), name or "state"])[-1]
            self._current[key] = self._entering(tensor, name, "state")
            self._old[key] = self._current[key], storage
        return self._current[key]

    def _add(self, position: int, label: str) -> None:
        main = self._main
        operator = main.operators[position]
        name = tflite_model.operator_name(self._file, operator)
        self._scope = Scope(Origin(label, name), ((label, name),), double_round="CONV" in name)
        if name not in _VARIABLE_OPERATORS:
            self.positions[self._scope.origin] = position
        if position not in self._witness.unknown and self._fold(name, operator):
            return
        self._follow_unknown(position)
        if position not in self.kept:
            before = dict(self._current), dict(self._old)
            try:
                self._convert(main, operator, self._values)
                return
            except NotConverted as error:
                self.kept[position], (self._current, self._old) = str(error), before
        self._keep(position)
        if position in self._witness.unknown:
            self._mark_unranged(operator, name)

    def _follow_unknown(self, position: int) -> None:
        """Keeps an operator on the CPU if an unknown operator leaves its input with no range."""
        operator = self._main.operators[position]
        if source := next(filter(None, map(self._unranged.get, operator.inputs)), None):
            reason = f"LiteRT cannot run the {source} before it, so it has no range"
            if position not in self._witness.unknown:
                self.kept[position] = reason
            self._mark_unranged(operator, source)

    def _mark_unranged(self, operator: Any, source: str) -> None:
        for index in operator.outputs:
            if Encoding.of(self._main.tensors[index]).scale is None:
                self._unranged[index] = source

    def _fold(self, name: str, operator: Any) -> bool:
        """If an operator's inputs are all constant, replaces it with LiteRT's results."""
        tensors = [self._main.tensors[i] for i in operator.inputs if i >= 0]
        is_pure = not tflite_model.is_custom(self._file, operator) and name not in _RANDOM
        is_pure &= not tflite_model.subgraph_fields(operator)
        constant = all(tflite_model.is_constant(self._file, tensor) for tensor in tensors)
        if not (is_pure and constant and tensors and self._seen.keys() >= set(operator.outputs)):
            return False
        for index in operator.outputs:
            tflite_model.make_constant(self._file, self._main.tensors[index], self._seen[index])
        return True

    def _run(self, subgraph: int, arguments: Sequence[Any]) -> list[Any]:
        graph = self._file.subgraphs[subgraph]
        values = dict(zip(graph.inputs, arguments, strict=True))
        self._count += 1
        for operator in graph.operators:
            self._convert(graph, operator, values)
        return [self._value(graph, values, index) for index in graph.outputs]

    def _convert(self, graph: Any, operator: Any, values: dict[int, Any]) -> None:
        node, is_main = self._node(graph, operator, values), graph is self._main
        if not is_main and (count := self._count + 1) > MAX_OPERATORS:
            raise NotConverted(f"it has over {MAX_OPERATORS:,} operators when unrolled")
        self._count = self._count if is_main else count
        operands = [self._value(graph, values, index) for index in operator.inputs]
        if is_main and self._open.intersection(operator.inputs):
            raise NotConverted("the shape of its input depends on the data")
        if node.name in _VARIABLE_OPERATORS:
            try:
                return self._access_variable(node, operands, values)
            except (AttributeError, LookupError, TypeError) as error:
                raise InputError(f"a {node.name} is damaged ({summary(error)})") from error
        if is_main and node.name == "QUANTIZE" and self._quantize_in_place(node, operands[0]):
            values[operator.outputs[0]] = operands[0]
            return None
        results = self._results(node, operands, self._tables)
        for index, x in zip(operator.outputs, results, strict=True):
            if is_main and index in self._seen and self._seen[index].shape != tuple(x.shape):
                raise NotConverted(
                    "ethosc's conversion of it gives a different shape from LiteRT's"
                )
        for index, x in zip(operator.outputs, results, strict=True):
            if is_main and isinstance(x, Call) and x.scope is None:
                self.tensors[x] = index
        for index, x in zip(operator.outputs, results, strict=True):
            values[index] = x.attribute(self._scope) if isinstance(x, Call) else x
        for position, x in node.updates.items():
            self._current[operator.inputs[position]] = x.attribute(self._scope)
        return None

    def _node(self, graph: Any, operator: Any, values: dict[int, Any]) -> TfliteNode:
        return TfliteNode(
            self._file, graph, operator, self._run, partial(self._value, graph, values)
        )

    def _results(
        self, node: TfliteNode, operands: list[Any], tables: exact.Tables | None
    ) -> list[Any]:
        operator, tensors = node.operator, node.graph.tensors
        if tflite_model.is_custom(self._file, operator):
            raise NotConverted("it is a custom operator")
        if node.name not in CONVERTERS:
            raise NotConverted("it has no lowering to the NPU")
        for index, x in zip(operator.inputs, operands, strict=True):
            if x is NotImplemented or (isinstance(x, Call) and not is_plain(tensors[index])):
                raise NotConverted(f"the NPU cannot read {described(tensors[index])}")
        if odd := [tensors[i] for i in operator.outputs if not is_plain(tensors[i])]:
            raise NotConverted(f"the NPU cannot write {described(odd[0])}")
        encodings = [Encoding.of(tensors[i]) for i in operator.outputs]
        try:
            inspect.signature(CONVERTERS[node.name]).bind(node, *operands)
            results = self._exactly(node, operands, tables)
            results = _by_meaning(node, operands) if results is None else results
            results = list(results) if isinstance(results, list | tuple) else [results]
            return [_as_stored(x, each) for x, each in zip(results, encodings, strict=True)]
        except (
            ArithmeticError, AssertionError, AttributeError, CompileError, LookupError,
            RuntimeError, TypeError, ValueError,
        ) as error:  # fmt: skip
            # The operator is valid, since LiteRT has run it, but the converter does not know this
            # form.
            raise NotConverted(
                f"ethosc does not know this form of it ({summary(error)})"
            ) from error

    def _exactly(self, node: TfliteNode, operands: list[Any], tables: exact.Tables | None) -> Any:
        """The results in the reference kernel's arithmetic, or None to use the float converter."""
        tensors = [node.graph.tensors[i] for i in (*node.operator.inputs, *node.operator.outputs)]
        if any(map(is_offset, tensors)) and node.name not in ("DEQUANTIZE", "RESHAPE"):
            if node.name != "SOFTMAX" or is_offset(tensors[0]):
                raise NotConverted("the NPU cannot compute with int16 that has a zero point")
            return exact.EXACT_CONVERTERS[node.name](node, *operands)
        try:
            return exact.convert(node, operands, tables) if tables else None
        except exact.Inexact:
            if self.positions.get(self._scope.origin) not in self._witness.unknown:
                raise
            self.unwitnessed.add(node.name)
            return None

    def _quantize_in_place(self, node: TfliteNode, x: Any) -> bool:
        """Folds a QUANTIZE into the call or input before it, if nothing else reads the float."""
        is_float = Encoding.of(node.tensor(0)).dtype == "float32" and isinstance(x, Call)
        if not is_float or x.quant or not node.out.scale or self._uses[node.operator.inputs[0]] > 1:
            return False
        if x.op != INPUT and self.tensors.get(x) != node.operator.inputs[0]:
            return False
        if self.exact and x.op != INPUT:
            return False
        x.quant = qparams(node.out)
        self.tensors[x] = node.operator.outputs[0]
        return True

    def _access_variable(
        self, node: TfliteNode, operands: list[Any], values: dict[int, Any]
    ) -> None:
        options, outputs = node.options, node.operator.outputs
        if node.name == "VAR_HANDLE":
            values[outputs[0]] = options.container or b"", options.sharedName or b""
        elif node.name == "CALL_ONCE":
            current, self._current = self._current, {}
            try:
                self._run(options.initSubgraphIndex, [])
                self._first |= self._current
            finally:
                self._current = current
            if not all(isinstance(x, Tensor) for x in self._first.values()):
                raise NotConverted("it gives a variable an initial value that is not constant")
        elif node.name == "ASSIGN_VARIABLE":
            self._current[operands[0]] = operands[1]
        else:
            tensor, name = node.graph.tensors[outputs[0]], operands[0][1].decode(errors="replace")
            if node.graph is self._main and outputs[0] in self._seen:
                tensor.shape = list(self._seen[outputs[0]].shape)
            values[outputs[0]] = self._state(operands[0], tensor, name, StateKind.RESOURCE)

    def _keep(self, position: int) -> None:
        main, reason = self._main, self.kept[position]
        operator, scope = main.operators[position], replace(self._scope, cpu_reason=reason)
        read = [
            i for i in dict.fromkeys(operator.inputs) if i >= 0 and 0 not in main.tensors[i].shape
        ]
        called = [self._file.subgraphs[getattr(*x)] for x in tflite_model.subgraph_fields(operator)]
        touched = [main.tensors[i] for i in (*read, *operator.outputs)]
        touched = [x for x in touched if not tflite_model.is_constant(self._file, x)]
        inner = (Encoding.of(tensor) for graph in called for tensor in graph.tensors)
        if not all(Encoding.of(x).is_numeric for x in touched) or Encoding("resource") in inner:
            raise CompileError(
                f"{scope.origin} cannot run on the NPU, since {reason}. It cannot stay on the CPU "
                "either, since it uses resource variables, strings or lists"
            )
        values = {index: self._leaving(index) for index in read}
        given = {i: x for i, x in values.items() if isinstance(x, Call)}
        variables = [index for index in given if main.tensors[index].isVariable]
        alone, places = tflite_model.single_operator(self._file, position)
        inputs, outputs = (
            tuple(Operand(places[i], Encoding.of(main.tensors[i]), self._shape(i)) for i in side)
            for side in (given, (*operator.outputs, *variables))
        )
        runnable = None if position in self._witness.unknown else alone
        scope = replace(scope, is_opaque=runnable is None)
        equivalent = self._equivalent(operator, given)
        kept = KeptOperator(position, tuple(given), runnable, inputs, outputs, equivalent)
        examples = [
            torch.empty(x.shape, dtype=real_dtype(x.encoding), device="meta") for x in outputs
        ]
        results = record(run_kept, (kept, *given.values()), {}, examples)
        for index, x, operand in zip(
            (*operator.outputs, *variables), results, outputs, strict=True
        ):
            x.quant, x.unsigned = qparams(operand.encoding), is_unsigned(operand.encoding)
            x.attribute(scope)
            if index in variables:
                self._current[index], self._old[index] = (
                    x,
                    (self._old[index][0], StateKind.OPERATOR),
                )
            else:
                self._values[index], self.tensors[x] = x, index

    def _shape(self, index: int) -> tuple[int, ...]:
        return tuple(
            self._seen[index].shape if index in self._seen else self._main.tensors[index].shape
        )

    def _equivalent(self, operator: Any, given: Mapping[int, Call]) -> Model | None:
        fresh = {
            index: Call(INPUT, (), {}, x.shape, x.dtype, scope=self._scope, quant=x.quant)
            for index, x in given.items()
        }
        node = self._node(self._main, operator, self._values)
        operands = [
            fresh.get(i) or self._value(self._main, self._values, i) for i in operator.inputs
        ]
        try:
            results = self._results(node, operands, None)
        except NotConverted:
            return None
        updates = {operator.inputs[position]: x for position, x in node.updates.items()}
        variables = (
            updates.get(i, x) for i, x in fresh.items() if self._main.tensors[i].isVariable
        )
        return Model(tuple(fresh.values()), (*results, *variables))


def _by_meaning(node: TfliteNode, operands: list[Any]) -> Any:
    first, *rest = operands or [None]
    if node.name in ON_LEVELS and (old := node.quant(0)) and (new := qparams(node.out)) != old:
        assert new
        shift = (old.zero_point - new.zero_point) * new.scale
        operands = [rounded(first * (new.scale / old.scale) + shift, new), *rest]
    return CONVERTERS[node.name](node, *operands)


def _as_stored(x: Any, encoding: Encoding) -> Any:
    quant = qparams(encoding)
    if x.dtype != real_dtype(encoding):
        x = builder.call(aten._to_copy.default, x, dtype=real_dtype(encoding))
    is_new = isinstance(x, Call) and x.scope is None and x.quant is None
    if quant and is_new and x.has(Trait.POINTWISE) and len(set(x.inputs)) == 1:
        # Lowering may turn a function that only scales into a change of scale, which never
        # saturates. The clamp keeps the saturation that the file's tensor has.
        x = builder.call(aten.clamp.default, x, quant.low, quant.high)
    return rounded(x, quant)


def _copy(x: Any, like: Call) -> Any:
    """A separate copy of x for an output, with the quantization of `like` if that has any."""
    if not isinstance(x, Call) or not x.is_float:
        return x
    quant = like.quant or x.quant
    return Call(aten.clone.default, (x,), {}, x.shape, x.dtype, scope=x.scope, quant=quant)


def _is_on_cpu(x: Call) -> bool:
    return x.op == INPUT or bool(x.cpu_reason)


def _distinct(names: list[str]) -> list[str]:
    seen, found = Counter[str](), []
    for name in names:
        seen[name] += 1
        found.append(f"{name} #{seen[name]}" if seen[name] > 1 else name)
    return found
