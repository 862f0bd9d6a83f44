"""The graph: nodes that each hold one op and stand for the one tensor it makes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from ethosc.ir.types import DType, Origin, Shape, require


@dataclass(frozen=True, eq=False)
class Op:
    """A type rule and an exact meaning. Calling an op on nodes makes a node."""

    def infer(self, *inputs: Any) -> tuple[Shape, DType]:
        """The result's shape and type, from the input nodes'."""
        raise NotImplementedError

    def evaluate(self, *inputs: Any) -> np.ndarray:
        raise NotImplementedError

    def __call__(self: OpT, *inputs: Node) -> Node[OpT]:
        shape, dtype = self.infer(*inputs)
        require(all(size > 0 for size in shape), f"{self} makes an empty tensor")
        return Node(self, inputs, tuple(map(int, shape)), dtype)

    def __str__(self) -> str:
        def show(value: object) -> str:
            return f"<{value.shape}>" if isinstance(value, np.ndarray) else repr(value)

        parts = (f"{field.name}={show(getattr(self, field.name))}" for field in fields(self))
        return f"{type(self).__name__}[{', '.join(parts)}]"


OpT = TypeVar("OpT", bound=Op)
OpT_co = TypeVar("OpT_co", bound=Op, covariant=True)


@dataclass(eq=False, repr=False)
class Node(Generic[OpT_co]):
    op: OpT_co
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    origin: Origin | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def match(self, kind: type[OpT]) -> Node[OpT] | None:
        """This node, if its op is of that kind."""
        return self if isinstance(self.op, kind) else None  # type: ignore[return-value]

    def attribute(self, origin: Origin | None) -> Node:
        """Gives `origin` to this node and the ones before it that have none yet."""
        pending: list[Node] = [self] if origin else []
        while pending:
            if (node := pending.pop()).origin is None:
                node.origin = origin
                pending += node.inputs
        return self

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)} {self.op}"


@dataclass(frozen=True, eq=False)
class Input(Op):
    shape: Shape
    dtype: DType

    def infer(self) -> tuple[Shape, DType]:
        return self.shape, self.dtype


@dataclass(frozen=True, eq=False)
class Const(Op):
    value: np.ndarray

    def infer(self) -> tuple[Shape, DType]:
        return self.value.shape, DType[self.value.dtype.name]

    def evaluate(self) -> np.ndarray:
        return self.value


T = TypeVar("T")


def postorder(roots: Iterable[T], inputs: Callable[[T], Sequence[T]]) -> list[T]:
    """Everything reachable, each after its inputs. Not recursive: graphs can be very deep."""
    order: list[T] = []
    seen: set[int] = set()
    stack: list[tuple[T, bool]] = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, ready = stack.pop()
        if ready:
            order.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            stack.append((item, True))
            stack += [(source, False) for source in reversed(inputs(item))]
    return order


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return postorder([*self.inputs, *self.outputs], lambda node: node.inputs)

    @cached_property
    def uses(self) -> Counter[Node]:
        return Counter([*self.outputs, *(x for node in self.nodes for x in node.inputs)])

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """In the order of `nodes`, once for each time that they read it."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for x in node.inputs:
                found[x].append(node)
        return found

    def trace(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Node, np.ndarray]]:
        """Every node with its exact value. A value is kept only until its last use."""
        values = {
            node: np.asarray(x, node.dtype.numpy).reshape(node.shape)
            for node, x in zip(self.inputs, inputs, strict=True)
        }
        waiting = self.uses.copy()
        for node in self.nodes:
            if node not in values:
                values[node] = np.asarray(node.op.evaluate(*(values[x] for x in node.inputs)))
            value = values[node]
            require(
                (value.shape, value.dtype) == (node.shape, node.dtype.numpy), "wrong result type"
            )
            yield node, value
            for x in node.inputs:
                waiting[x] -= 1
                if not waiting[x]:
                    del values[x]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        wanted = set(self.outputs)
        values = {node: value for node, value in self.trace(inputs) if node in wanted}
        return [values[node] for node in self.outputs]

    def verify(self) -> Graph:
        for node in self.nodes:
            require(not node.match(Input) or node in self.inputs, "an input is not declared")
            shape, dtype = node.op.infer(*node.inputs)
            require((tuple(shape), dtype) == (node.shape, node.dtype), "a node has the wrong type")
        return self

    def __str__(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        lines = [
            f"{names[node]} = {node!r}({', '.join(names[x] for x in node.inputs)})"
            + (f"  # {node.origin}" if node.origin else "")
            for node in self.nodes
        ]
        return "\n".join([*lines, "return " + ", ".join(names[node] for node in self.outputs)])
