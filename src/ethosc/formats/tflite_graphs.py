"""The tensors and operators of a .tflite, as TFLite Micro sees them. This does not need LiteRT.

Field numbers follow TFLite's schema.fbs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ethosc.formats import tflite_schema as schema
from ethosc.formats.flatbuffer import Flatbuffer, FlatTable
from ethosc.formats.program import MAX_RANK

_DTYPES = {code: np.dtype(name) for name, code in schema.TENSOR_TYPES.items()}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype | None
    """None for a type that holds no numbers, such as a resource variable's handle."""
    data: bytes
    """Empty unless it is a constant."""
    is_variable: bool
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    offset: int
    """Where the file's memory plan puts it in the arena, or `UNPLANNED`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype is None else self.dtype.itemsize)


@dataclass(frozen=True)
class Operator:
    name: str
    is_custom: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: FlatTable | None
    custom_options: bytes

    @property
    def operands(self) -> tuple[int, ...]:
        return tuple(index for index in (*self.inputs, *self.outputs) if index >= 0)


@dataclass(frozen=True)
class Graph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[Operator, ...]


class Graphs:
    """The subgraphs of a .tflite, with every index checked."""

    def __init__(self, data: bytes) -> None:
        self.file = Flatbuffer(data, ".tflite")
        root = self.file.root()
        buffers = root.tables(4)
        # Operators may share their weights, so each buffer is read once.
        self._buffer = functools.cache(lambda i: self.file.pick(buffers, i, "buffer").data(0))
        self.metadata = {x.text(0): self._buffer(x.number(1, "I")) for x in root.tables(6)}
        self._kinds = list(map(_kind, root.tables(1)))
        words = self.metadata.get(schema.MEMORY_PLAN, b"")
        plan = np.frombuffer(words, "<i4", len(words) // 4)[3:].tolist()
        offsets = itertools.chain(plan, itertools.repeat(schema.UNPLANNED))
        self.all = [self._graph(table, offsets) for table in root.tables(2)]
        self.main = self.file.pick(self.all, 0, "subgraph")

    def _graph(self, table: FlatTable, offsets: Iterator[int]) -> Graph:
        tensors = tuple(map(self._tensor, table.tables(0), offsets))
        operators = tuple(map(self._operator, table.tables(3)))
        graph = Graph(tensors, table.numbers(1, "i"), table.numbers(2, "i"), operators)
        written = (*graph.outputs, *(i for x in operators for i in x.outputs))
        for index in *graph.inputs, *written, *(i for x in operators for i in x.operands):
            self.file.pick(tensors, index, "tensor")
        return graph

    def _tensor(self, table: FlatTable, offset: int) -> Tensor:
        shape, quantization = table.numbers(0, "i"), table.table(4)
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise self.file.damaged("it has a tensor of impossible shape")
        is_variable = bool(table.number(5, "B"))
        return Tensor(
            table.text(3),
            shape,
            _DTYPES.get(table.number(1, "b")),
            b"" if is_variable else self._buffer(table.number(2, "I")),
            is_variable,
            quantization.numbers(2, "f") if quantization else (),
            quantization.numbers(3, "q") if quantization else (),
            max(offset, schema.UNPLANNED),
        )

    def _operator(self, table: FlatTable) -> Operator:
        kind = self.file.pick(self._kinds, table.number(0, "I"), "operator")
        operands = table.numbers(1, "i"), table.numbers(2, "i")
        return Operator(*kind, *operands, table.table(4), table.data(5))


def _kind(table: FlatTable) -> tuple[str, bool]:
    """An operator's name, and whether it is a custom one."""
    # The schema has an old 8-bit opcode field and a newer 32-bit one. The larger value applies.
    code = max(table.number(0, "b"), table.number(3, "i"))
    if code == schema.CUSTOM_OPERATOR:
        return table.text(1), True
    from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator

    names = (name for name, value in vars(BuiltinOperator).items() if value == code)
    return next(names, f"operator {code}"), False
