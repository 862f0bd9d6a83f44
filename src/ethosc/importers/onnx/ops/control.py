"""Branches, loops and sequences. Loops are unrolled, and a sequence is a list."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from ethosc.graph.model import Call, aten, leaves
from ethosc.importers.builder import call
from ethosc.importers.onnx.ops.common import axis_of, reshape
from ethosc.importers.onnx.ops.shapes import pieces, sizes_of
from ethosc.importers.onnx.registry import (
    NotConstantError,
    OnnxNode,
    converts,
    known,
    number,
    numbers,
)
from ethosc.importers.onnx.values import UnsupportedNodeError
from ethosc.ir import postorder


@converts("If", takes_constants=True)
def _if(node: OnnxNode, condition: Any, *, then_branch: Any, else_branch: Any) -> Any:
    """If the condition depends on the data, both branches are computed."""
    if not isinstance(condition, Call) or _is_setting(condition):
        return tuple(node.run(then_branch if number(condition) else else_branch, []))
    pairs = list(zip(node.run(then_branch, []), node.run(else_branch, []), strict=True))
    if any(isinstance(a, list) or a.shape != b.shape for a, b in pairs):
        raise NotConstantError(condition)
    return tuple(call(aten.where.self, reshape(condition), a, b) for a, b in pairs)


def _is_setting(x: Call) -> bool:
    """Whether it comes only from inputs that are single integers, such as a sample rate."""
    inputs = (each for each in postorder([x], lambda each: each.inputs) if not each.inputs)
    return all(each.numel() == 1 and not each.is_float for each in inputs)


def _stacked(steps: list[Any], axis: int = 0) -> Any:
    if not steps:
        raise UnsupportedNodeError("it makes no step, so its results have no shape")
    return call(aten.stack.default, steps, axis)


@converts("Loop", takes_constants=True)
def _loop(node: OnnxNode, limit: Any = None, condition: Any = None, *state: Any, body: Any) -> Any:
    """The number of steps must not depend on the data."""
    count, carried, rows = number(limit), list(state), []
    going = torch.tensor(True) if condition is None else condition
    for step in itertools.count() if count is None else range(count):
        if condition is not None and not number(going):
            break
        going, *results = node.run(body, [torch.tensor(step), going, *carried])
        carried = results[: len(state)]
        rows.append(results[len(state) :])
    return *carried, *(_stacked([row[i] for row in rows]) for i in range(node.outputs - len(state)))


@converts("Scan", takes_constants=True)
def _scan(
    node: OnnxNode, *inputs: Any, body: Any, num_scan_inputs: int, scan_input_axes: Any = (),
    scan_input_directions: Any = (), scan_output_axes: Any = (), scan_output_directions: Any = (),
) -> Any:  # fmt: skip
    count = len(inputs) - num_scan_inputs
    carried, rows = list(inputs[:count]), []
    scanned = itertools.zip_longest(inputs[count:], scan_input_axes, scan_input_directions)
    columns = [call(aten.unbind.int, x, at or 0)[:: -1 if back else 1] for x, at, back in scanned]
    for elements in zip(*columns, strict=True):
        results = node.run(body, [*carried, *elements])
        carried = results[:count]
        rows.append(results[count:])
    made = itertools.zip_longest(zip(*rows, strict=True), scan_output_axes, scan_output_directions)
    return *carried, *(_stacked(list(x)[:: -1 if back else 1], at or 0) for x, at, back in made)


@converts("SequenceConstruct", "SequenceEmpty", takes_constants=True)
def _sequence(node: OnnxNode, *items: Any, dtype: int = 0) -> Any:
    return list(items)


@converts("SequenceAt")
def _sequence_at(node: OnnxNode, items: list[Any], position: Any) -> Any:
    return items[number(position)]


@converts("SequenceLength")
def _sequence_length(node: OnnxNode, items: list[Any]) -> Any:
    return torch.tensor(len(items))


@converts("SequenceInsert")
def _sequence_insert(node: OnnxNode, items: list[Any], x: Any, position: Any = None) -> Any:
    at = number(position, len(items))
    return [*items[:at], x, *items[at:]]


@converts("SequenceErase")
def _sequence_erase(node: OnnxNode, items: list[Any], position: Any = None) -> Any:
    at = axis_of(number(position, -1), len(items))
    return [*items[:at], *items[at + 1 :]]


@converts("SplitToSequence")
def _split_to_sequence(
    node: OnnxNode, x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    if split is None and not keepdims:
        return list(call(aten.unbind.int, x, axis))
    if split is None or not known(split).ndim:
        return pieces(x, axis, sizes_of(x.shape[axis], number(split, 1)))
    return pieces(x, axis, numbers(split))


@converts("ConcatFromSequence")
def _concat_from_sequence(node: OnnxNode, items: list[Any], *, axis: int, new_axis: int = 0) -> Any:
    return call(aten.stack.default if new_axis else aten.cat.default, leaves(items), axis)
