"""Which ONNX ops have a converter. Registering a function is what makes an op supported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from torch import Tensor

from ethosc.graph.expand.quantized import QUANTIZE
from ethosc.graph.expand.registry import Function
from ethosc.graph.model import Call

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class OnnxNode:
    """What a converter knows of its node, beside the arguments."""

    op: str
    opset: int
    """That of ONNX's own domain."""
    readers: Sequence[set[str]]
    """For each output, the ops that read it. An empty name stands for the graph's caller."""
    given: Sequence[Any]
    """The inputs, with each constant as an array of the file's own type."""
    run: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]
    """Gives the outputs of a branch or of a loop's body."""

    @property
    def outputs(self) -> int:
        """How many there are, up to the last that is read."""
        return max(count for count, ops in enumerate(self.readers, 1) if ops)

    @property
    def zero(self) -> float:
        """For an op that `moves_levels`: what the file's 0 stands for in its first input."""
        x = self.given[0]
        return -x.args[2] * x.args[1] if isinstance(x, Call) and x.op is QUANTIZE else 0


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    takes_constants: bool
    """It is called even if every input is constant, when onnx would otherwise evaluate the node."""
    moves_levels: bool
    """It only picks or compares elements, so levels mean the same before and after."""


CONVERTERS: dict[tuple[str, str], Converter] = {}


class NotConstantError(Exception):
    """A value that decides shapes or control flow depends on the model's inputs."""

    def __init__(self, value: Call) -> None:
        self.value = value


def converts(
    *ops: str, domain: str = "", takes_constants: bool = False, moves_levels: bool = False
) -> Callable[[Function], Function]:
    """Registers `function(node, *inputs, **attributes)`, which returns a result or a tuple of them.

    Inputs arrive as `Call`s, as tensors if constant, or as None if left out. So one parameter
    serves for what was an attribute in old opsets and is an input in new ones.
    """

    def register(function: Function) -> Function:
        converter = Converter(function, takes_constants, moves_levels)
        CONVERTERS.update({(domain, op): converter for op in ops})
        return function

    return register


def known(value: Any) -> Any:
    """An argument that must be constant."""
    if isinstance(value, Call):
        raise NotConstantError(value)
    return value


def numbers(value: Any) -> list[Any]:
    """A constant input or an attribute as a flat list, which is empty if it was left out."""
    if isinstance(known(value), Tensor):
        return value.flatten().tolist()
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def number(value: Any, default: Any = None) -> Any:
    (only,) = numbers(value) or [default]
    return only
