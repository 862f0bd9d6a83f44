"""Imports an ONNX model, float or quantized."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from ethosc.data.samples import SampleReader
from ethosc.errors import CompileError, InputError
from ethosc.graph.expand.quantized import DEQUANTIZE, settle
from ethosc.graph.model import INPUT, Call, Model, Scope, leaves
from ethosc.graph.signature import Signature, TensorSpec
from ethosc.graph.traits import Trait
from ethosc.importers import builder
from ethosc.importers.onnx import cutting, edges, files, ops
from ethosc.importers.onnx.capture import DependsOnInputsError, NodeError, capture
from ethosc.importers.onnx.inputs import GraphInput, example_of, resolve, value_in
from ethosc.importers.onnx.reference import Reference
from ethosc.importers.onnx.values import EmptyResultError, UnsupportedNodeError, constant
from ethosc.importers.source import Source
from ethosc.ir import Origin
from ethosc.messages import Notes, quiet

__all__ = ["ops", "read"]

# An input of more elements is data, and is never taken for a setting.
MAX_SETTING = 16


def read(
    model: Path | onnx.ModelProto,
    example_inputs: Any,
    data: SampleReader,
    notes: Notes,
    end_at: Sequence[str],
) -> Source:
    original = files.load(model) if isinstance(model, Path) else model
    original = cutting.ending_at(original, end_at) if end_at else original
    prepared = files.normalized(original)
    inputs = resolve(prepared.graph, example_inputs, data, notes)
    fixed = {x.name: x.value for x in inputs if x.is_constant and x.value is not None}
    while True:
        try:
            graph = to_model(prepared, inputs, fixed)
            break
        except DependsOnInputsError as error:
            fixed |= _settings(error, inputs, data, notes)
        except NodeError as error:
            if not isinstance(error.__cause__, EmptyResultError) and _runs(original, inputs, fixed):
                raise error.as_fault from error.__cause__
            raise
    taken, names = [x for x in inputs if not x.is_constant], [x.name for x in prepared.graph.output]
    signature = Signature(
        tuple(x.spec for x in taken), tuple(map(TensorSpec.of, names, graph.outputs))
    )
    graph, signature = edges.as_real(graph, signature)
    reference = edges.on_real(Reference(original, inputs, fixed), signature)
    if example := example_of(taken):
        example = tuple(edges.converted(DEQUANTIZE, signature.inputs, example))
    return Source(
        settle(graph), signature, lambda: reference, "ONNX Runtime", example, fills_gaps=True
    )


def to_model(model: onnx.ModelProto, inputs: Sequence[GraphInput], fixed: dict[str, Any]) -> Model:
    """The inputs that are `fixed` are not read."""
    calls = {x.name: _input(x.spec) for x in inputs if not x.is_constant}
    given = calls | {name: constant(value) for name, value in fixed.items()}
    try:
        with quiet():
            outputs = capture(model.graph, files.opsets_of(model), given)
    except UnsupportedNodeError as error:
        raise CompileError(f"an output cannot be imported: {error}") from None
    for info, output in zip(model.graph.output, outputs, strict=True):
        if not isinstance(output, Call | Tensor):
            raise CompileError(f"output {info.name} is not a tensor")
    graph = builder.within_limits(Model(tuple(calls.values()), tuple(outputs)))
    _refuse_non_finite(graph)
    return graph


def _runs(model: onnx.ModelProto, inputs: Sequence[GraphInput], fixed: dict[str, Any]) -> bool:
    """Whether ONNX Runtime can run the file, on the example or else on zeros."""
    values = (fixed.get(x.name, x.value) for x in inputs)
    given = [
        np.zeros(x.spec.shape) if value is None else value
        for x, value in zip(inputs, values, strict=True)
        if not x.is_constant
    ]
    try:
        Reference(model, inputs, fixed)(given)
    except InputError:
        return False
    return True


def _input(spec: TensorSpec) -> Call:
    scope = Scope(Origin(op=f"input {spec.name}"))
    return Call(INPUT, shape=spec.shape, dtype=spec.dtype, name=spec.name, scope=scope)


def _settings(
    error: DependsOnInputsError, inputs: Sequence[GraphInput], data: SampleReader, notes: Notes
) -> dict[str, np.ndarray]:
    """Values for small inputs that decide shapes or branches, such as a sample rate."""
    if any(call.ndim > 1 or call.numel() > MAX_SETTING for call in error.inputs):
        raise error
    names, found = {call.name for call in error.inputs}, {}
    for x in (x for x in inputs if x.name in names):
        if (value := value_in(data, inputs, x) if x.value is None else x.value) is None:
            raise InputError(
                f"{error.origin} needs the value of input {x.name}. Fix it with --input-value "
                f"{x.name}=NUMBER, with example_inputs, or in the data."
            )
        found[x.name] = value
        notes.append(
            f"Input {x.name} decides what {error.origin} does, so it is fixed at "
            f"{value.tolist()}. The compiled model ignores it."
        )
    return found


def _refuse_non_finite(model: Model) -> None:
    """A constant may hold infinities, as a mask does. Weights may not."""
    for call in model.calls:
        for x in (x for x in leaves(call.args) if isinstance(x, Tensor) and x.is_floating_point()):
            if count := int((~x.isfinite() if call.has(Trait.WEIGHTED) else x.isnan()).sum()):
                raise InputError(
                    f"{call.origin} has constants that are NaN or infinite: {count:,} of "
                    f"{x.numel():,}. Did training diverge, or is the file damaged?"
                )
