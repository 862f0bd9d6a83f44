"""Any .tflite as LiteRT's schema objects: unpacked with checks, copied piece by piece, and packed.

Importing this needs the `tflite` extra.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ethosc.errors import InputError
from ethosc.formats import tflite_schema
from ethosc.formats.flatbuffer import Flatbuffer, FlatTable
from ethosc.formats.program import MAX_RANK
from ethosc.messages import summary

MAX_TABLES = 200_000
MAX_ELEMENTS = 1 << 28
_BUILTINS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_NUMBERS = {
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
    "float32", "float64", "complex64", "complex128",
}  # fmt: skip


@dataclass(frozen=True)
class Encoding:
    """How a tensor's elements are stored. With a scale, real = (level - zero_point) * scale."""

    dtype: str
    scale: float | None = None
    zero_point: int = 0

    @classmethod
    def of(cls, tensor: Any) -> Encoding:
        """A tensor's encoding. Only per-tensor quantization of 8 or 16 bits gives it a scale."""
        dtype, (scales, zero_points) = _TYPES[tensor.type], quantization(tensor)
        if dtype in ("int8", "uint8", "int16") and len(scales) == 1 and scales[0]:
            limits, zero_point = np.iinfo(dtype), int(zero_points[0])
            if limits.min <= zero_point <= limits.max:
                return cls(dtype, float(scales[0]), zero_point)
        return cls(dtype)

    @property
    def is_numeric(self) -> bool:
        return self.dtype in _NUMBERS

    def encode(self, real: np.ndarray) -> np.ndarray:
        if self.scale is None:
            return np.asarray(real, self.dtype, order="C")
        limits = np.iinfo(self.dtype)
        levels = np.rint(np.nan_to_num(real.astype(np.float64)) / self.scale) + self.zero_point
        return np.asarray(np.clip(levels, limits.min, limits.max), self.dtype, order="C")

    def decode(self, stored: np.ndarray) -> np.ndarray:
        if self.scale is None:
            return stored
        return np.asarray((stored.astype(np.float32) - self.zero_point) * np.float32(self.scale))

    def tensor(self, name: str, shape: Sequence[int]) -> Any:
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name.encode(errors="replace"), list(shape)
        tensor.type = getattr(schema.TensorType, self.dtype.upper())
        if self.scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = [self.scale]
            tensor.quantization.zeroPoint = [self.zero_point]
        return tensor


def quantization(tensor: Any) -> tuple[np.ndarray, np.ndarray]:
    """Its scales and a zero point for each. There are none if it is not quantized."""
    given = tensor.quantization
    scales = np.asarray([] if given is None or given.scale is None else given.scale, np.float64)
    zero_points = np.asarray(_listed(given.zeroPoint) if len(scales) else [], np.int64)
    return scales, np.resize(zero_points, len(scales))


def name_of(item: Any) -> str:
    return (item.name or b"").decode(errors="replace")


def operator_name(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    if is_custom(model, operator):
        return (code.customCode or b"").decode(errors="replace")
    return _BUILTINS.get(_number(code), f"operator {_number(code)}")


def is_custom(model: Any, operator: Any) -> bool:
    return _number(model.operatorCodes[operator.opcodeIndex]) == tflite_schema.CUSTOM_OPERATOR


def is_constant(model: Any, tensor: Any) -> bool:
    return model.buffers[tensor.buffer].data is not None and not tensor.isVariable


def levels(model: Any, tensor: Any) -> np.ndarray | None:
    """A constant's elements as stored. None if it is sparse, or not of numbers."""
    data, dtype = model.buffers[tensor.buffer].data, _TYPES[tensor.type]
    if tensor.sparsity is not None or dtype not in (*_NUMBERS, "int4"):
        return None
    if dtype == "int4":
        data, dtype = np.stack([data << 4, data], 1).view(np.int8) >> 4, "int8"
    return np.frombuffer(data, dtype, math.prod(tensor.shape)).reshape(tensor.shape).copy()


def make_constant(model: Any, tensor: Any, content: np.ndarray) -> None:
    tensor.buffer, tensor.shape = _add_buffer(model, content.tobytes()), list(content.shape)


def add_metadata(model: Any, name: str, data: Any) -> None:
    entry = schema.MetadataT()
    entry.name, entry.buffer = name, _add_buffer(model, data)
    model.metadata.append(entry)


def subgraph_fields(operator: Any) -> list[tuple[Any, str]]:
    """An (options, field name) pair for each field that holds the index of a called subgraph."""
    return [
        (options, field)
        for options in filter(None, (operator.builtinOptions, operator.builtinOptions2))
        for field in vars(options)
        if field.lower().endswith(("subgraph", "subgraphindex"))
    ]


def unpack(data: bytes) -> Any:
    """Parses a .tflite, checks every index, and replaces absent lists with empty ones."""
    if data[4:8] != tflite_schema.IDENTIFIER:
        raise InputError("this is not a .tflite file")
    file = Flatbuffer(data, ".tflite")
    _require_modest(file)
    try:
        model = schema.ModelT.InitFromPackedBuf(data, 0)
    except Exception as error:
        raise file.damaged(summary(error)) from error
    for field in "operatorCodes", "subgraphs", "buffers", "metadata", "signatureDefs":
        setattr(model, field, getattr(model, field) or [])
    file.pick(model.subgraphs, 0, "subgraph")
    for buffer in model.buffers:
        # Some converters put the data after the FlatBuffer.
        if buffer.offset > 1:
            buffer.data = np.frombuffer(file.copy(buffer.offset, buffer.size), np.uint8)
        buffer.data = buffer.data if buffer.data is not None and len(buffer.data) else None
        buffer.offset = buffer.size = 0
    for entry in model.metadata:
        file.pick(model.buffers, entry.buffer, "buffer")
    for graph in model.subgraphs:
        _check_graph(file, model, graph)
    return model


def pack(model: Any) -> bytes:
    builder = _Builder()
    builder.Finish(model.Pack(builder), tflite_schema.IDENTIFIER)
    return bytes(builder.Output())


class _Builder(flatbuffers.Builder):  # type: ignore[misc]
    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:
            self.Prep(tflite_schema.ALIGNMENT, x.size)
        return super().CreateNumpyVector(x)


def _require_modest(file: Flatbuffer) -> None:
    """Limits the table count. The schema's reader trusts counts and duplicates shared tables."""
    root, count = file.root(), 0

    def walk(parent: FlatTable, field: int, name: int | None = None) -> list[FlatTable]:
        nonlocal count
        if (count := count + parent.length(field)) > MAX_TABLES:
            file.view(0, 4 * parent.length(field))
            raise InputError(f"the file has over {MAX_TABLES:,} tensors, operators and buffers")
        tables = parent.tables(field)
        for table in tables if name is not None else ():
            table.data(name or 0)
        return tables

    # By field number: codes, buffers, metadata, and the groups and list of external buffers.
    for field, name in (1, 1), (4, None), (6, 0), (8, 0), (9, None):
        walk(root, field, name)
    for graph in walk(root, 2, 4):
        walk(graph, 3)
        for tensor in walk(graph, 0, 3):
            walk(tensor, 9)
    for signature in walk(root, 7, 2):
        walk(signature, 0, 0)
        walk(signature, 1, 0)


def _check_graph(file: Flatbuffer, model: Any, graph: Any) -> None:
    graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
    graph.inputs, graph.outputs = _listed(graph.inputs), _listed(graph.outputs)
    used = [*graph.inputs, *graph.outputs]
    for operator in graph.operators:
        file.pick(model.operatorCodes, operator.opcodeIndex, "operator code")
        for field in "inputs", "outputs", "intermediates":
            setattr(operator, field, _listed(getattr(operator, field)))
        used += [i for i in operator.inputs if i != -1] + operator.outputs + operator.intermediates
        if len(used) > 8 * MAX_TABLES:
            raise file.damaged("its operators have far too many operands")
        if (offset := operator.largeCustomOptionsOffset) > 1:
            options = file.copy(offset, operator.largeCustomOptionsSize)
            operator.customOptions = np.frombuffer(options, np.uint8)
        operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
        for options, field in subgraph_fields(operator):
            file.pick(model.subgraphs, getattr(options, field), "subgraph")
    for index in used:
        file.pick(graph.tensors, index, "tensor")
    for tensor in graph.tensors:
        _check_tensor(file, model, tensor)


def _check_tensor(file: Flatbuffer, model: Any, tensor: Any) -> None:
    name, data = repr(name_of(tensor)[:80]), file.pick(model.buffers, tensor.buffer, "buffer").data
    shape = tensor.shape = _listed(None if tensor.shape is None else tensor.shape[: MAX_RANK + 1])
    if tensor.type not in _TYPES or len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise file.damaged(f"tensor {name} has an impossible type or shape")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise InputError(f"tensor {name} of shape {shape} is over {MAX_ELEMENTS:,} elements")
    if tensor.externalBuffer:
        raise InputError(f"tensor {name} is kept in another file, which TFLite Micro cannot read")
    dtype, count = _TYPES[tensor.type], math.prod(shape)
    size = np.dtype(dtype).itemsize if dtype in _NUMBERS else 0.5 * (dtype == "int4")
    if data is not None and tensor.sparsity is None and len(data) < count * size:
        raise file.damaged(f"tensor {name} has too little data")
    scales = quantization(tensor)[0]
    if "int" in dtype and not np.all((scales == 0) | ((scales > 1e-36) & (scales < 1e30))):
        raise file.damaged(f"tensor {name} has an impossible scale")
    if len(scales) and len(shape) == 1:
        # Old converters give a bias its weights' axis. TFLite Micro takes that; LiteRT does not.
        tensor.quantization.quantizedDimension = 0


def _number(code: Any) -> int:
    # The schema has an old 8-bit opcode field and a newer 32-bit one. The larger value applies.
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def _listed(vector: Any) -> list[int]:
    return [] if vector is None else np.asarray(vector).tolist()


def _add_buffer(model: Any, data: Any) -> int:
    model.buffers.append(schema.BufferT())
    model.buffers[-1].data = np.frombuffer(data, np.uint8) if len(data) else None
    return len(model.buffers) - 1


class Assembly:
    """Builds a model from new parts and parts of `source`, copying only what they refer to."""

    def __init__(self, source: Any) -> None:
        self.source, self.model = source, schema.ModelT()
        self.model.version, self.model.buffers = tflite_schema.VERSION, [schema.BufferT()]
        self.model.operatorCodes, self.model.subgraphs, self.model.metadata = [], [], []
        self.main = self.add_subgraph(b"main")
        self._buffers: dict[int, int] = {}
        self._subgraphs: dict[int, int] = {}

    def add_subgraph(self, name: bytes | None) -> Any:
        graph = schema.SubGraphT()
        graph.name, graph.tensors, graph.operators = name, [], []
        graph.inputs, graph.outputs = [], []
        self.model.subgraphs.append(graph)
        return graph

    def add_tensor(self, tensor: Any, data: bytes = b"", graph: Any = None) -> int:
        tensors = (graph or self.main).tensors
        tensor.buffer = _add_buffer(self.model, data) if data else tensor.buffer
        tensors.append(tensor)
        return len(tensors) - 1

    def add_metadata(self, name: str, data: Any) -> None:
        add_metadata(self.model, name, data)

    def add_operator(
        self, name: str, inputs: list[int], outputs: list[int], graph: Any = None, **options: Any
    ) -> Any:
        """A builtin, or else a custom operator. `options` are the fields of its options table."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, tflite_schema.CUSTOM_OPERATOR)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if name in _BUILTINS.values() else name.encode()
        operator.opcodeIndex, operator.inputs, operator.outputs = self._code(code), inputs, outputs
        if options:
            table = f"{name.title().replace('_', '')}Options"
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, f"{table}T")()
            vars(operator.builtinOptions).update(options)
        (graph or self.main).operators.append(operator)
        return operator

    def copied(self, tensor: Any) -> Any:
        """A copy of a source tensor, with its buffer copied into the new model."""
        tensor, data = copy.copy(tensor), self.source.buffers[tensor.buffer].data
        if tensor.buffer not in self._buffers:
            self._buffers[tensor.buffer] = 0 if data is None else _add_buffer(self.model, data)
        tensor.buffer = self._buffers[tensor.buffer]
        return tensor

    def copy_operator(self, operator: Any, tensors: dict[int, int], graph: Any = None) -> None:
        """`tensors` maps old tensor indices to new. Missing operands are copied and added to it."""
        operator = copy.deepcopy(operator)
        operator.debugMetadataIndex = -1
        operator.opcodeIndex = self._code(self.source.operatorCodes[operator.opcodeIndex])
        for indices in operator.inputs, operator.outputs, operator.intermediates:
            for index in indices:
                if index >= 0 and index not in tensors:
                    old = self.source.subgraphs[0].tensors[index]
                    tensors[index] = self.add_tensor(self.copied(old))
            indices[:] = [tensors.get(index, -1) for index in indices]
        (graph or self.main).operators.append(operator)
        for options, field in subgraph_fields(operator):
            setattr(options, field, self._copy_subgraph(getattr(options, field)))

    def _copy_subgraph(self, index: int) -> int:
        if index not in self._subgraphs:
            self._subgraphs[index], old = len(self.model.subgraphs), self.source.subgraphs[index]
            graph = self.add_subgraph(old.name)
            graph.inputs, graph.outputs = old.inputs, old.outputs
            graph.tensors = list(map(self.copied, old.tensors))
            same = {i: i for i in range(len(old.tensors))}
            for operator in old.operators:
                self.copy_operator(operator, same, graph)
        return self._subgraphs[index]

    def _code(self, code: Any) -> int:
        known = [vars(each) for each in self.model.operatorCodes]
        if vars(code) in known:
            return known.index(vars(code))
        self.model.operatorCodes.append(code)
        return len(known)


def single_operator(model: Any, position: int) -> tuple[bytes, dict[int, int]]:
    """A model with just one of the main graph's operators, and its old-to-new tensor indices."""
    assembly, graph, tensors = Assembly(model), model.subgraphs[0], dict[int, int]()
    operator = graph.operators[position]
    assembly.copy_operator(operator, tensors)
    read = [(i, graph.tensors[i]) for i in dict.fromkeys(operator.inputs) if i >= 0]
    assembly.main.inputs = [
        tensors[i] for i, x in read if not is_constant(model, x) and not x.isVariable
    ]
    assembly.main.outputs = [tensors[i] for i in operator.outputs]
    return pack(assembly.model), tensors
