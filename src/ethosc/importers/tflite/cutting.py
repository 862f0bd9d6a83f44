"""Ends a .tflite's main graph at named tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ethosc.formats import tflite_model
from ethosc.importers.ends import require_known
from ethosc.messages import short_name

# These write a variable, so an output may depend on them without reading a result of theirs.
_WRITES_STATE = ("ASSIGN_VARIABLE", "CALL_ONCE")
_DESCRIBES_OUTPUTS = "TFLITE_METADATA"


def end_at(model: Any, names: Sequence[str]) -> None:
    """Makes these tensors the outputs, and removes whatever they do not need."""
    graph = model.subgraphs[0]
    made = (index for operator in reversed(graph.operators) for index in operator.outputs)
    tensors = {tflite_model.name_of(graph.tensors[index]): index for index in made}
    # Reports show only the first of a fused tensor's names, so that name is accepted too.
    tensors = {short_name(name): index for name, index in tensors.items()} | tensors
    require_known(names, tensors)
    graph.outputs = [tensors[name] for name in names]
    needed, kept = set(graph.outputs), []
    for operator in reversed(graph.operators):
        writes_state = tflite_model.operator_name(model, operator) in _WRITES_STATE
        if writes_state or needed.intersection(operator.outputs):
            kept.append(operator)
            needed.update(operator.inputs)
    graph.operators = kept[::-1]
    graph.inputs = [index for index in graph.inputs if index in needed]
    model.signatureDefs = []
    model.metadata = [x for x in model.metadata if tflite_model.name_of(x) != _DESCRIBES_OUTPUTS]
