"""Finds the tensors that a program writes and keeps: buffers, parameters and lifted constants."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind

from ethosc.errors import InputError
from ethosc.graph.model import INPUT, Call, Scope, aten
from ethosc.importers.torch import mutation
from ethosc.ir import Origin


def stored_tensors(program: ExportedProgram) -> dict[Any, Any]:
    items = {**program.state_dict, **program.constants}.items()
    return {name: x.detach() if isinstance(x, Tensor) else x for name, x in items}


def changed_names(program: ExportedProgram) -> set[str]:
    """The names of the stored tensors that the program changes, in place or through an output."""
    signature, written = program.graph_signature, mutation.written(program.graph_module)
    stored = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    returned = {spec.target for spec in signature.output_specs}
    return {name for node, name in stored.items() if node in written or name in returned}


def refuse_aliases(program: ExportedProgram, changed: set[str]) -> None:
    """Export treats two views of one tensor as separate, so a write would reach only one."""
    read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    stored, owners = stored_tensors(program), dict[int, str]()
    for spec in program.graph_signature.input_specs:
        if spec.target and spec.arg.name in read and isinstance(x := stored[spec.target], Tensor):
            other = owners.setdefault(x.untyped_storage().data_ptr(), spec.target)
            if other != spec.target and x.numel() and changed & {other, spec.target}:
                raise InputError(
                    f"the model keeps state in {other!r} and {spec.target!r}, which share their "
                    "memory. Keep one tensor, and slice it in forward()"
                )


@torch.no_grad()
def functionalized(program: ExportedProgram) -> ExportedProgram:
    """The program with no in-place ops, and each changed tensor's new value as an output."""
    # PyTorch functionalizes only buffers, so constants are relabelled as non-persistent buffers,
    # which are stored in the same way.
    signature = program.graph_signature
    inputs = [
        replace(x, kind=InputKind.BUFFER, persistent=False)
        if x.kind is InputKind.CONSTANT_TENSOR else x
        for x in signature.input_specs
    ]  # fmt: skip
    # PyTorch fails on a tensor that also has an unused name, as in a Hugging Face cache.
    read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    unread = {x.target for x in inputs if x.kind is InputKind.BUFFER and x.arg.name not in read}
    state_dict, constants = (
        {name: x.clone() if name in unread else x for name, x in stored.items()}
        for stored in (program.state_dict, program.constants)
    )
    return ExportedProgram(
        program.graph_module,
        _with_own_sources(program.graph),
        ExportGraphSignature(inputs, signature.output_specs),
        state_dict,
        program.range_constraints,
        program.module_call_graph,
        program.example_inputs,
        constants,
        verifiers=program.verifiers,
    ).run_decompositions({})


def _with_own_sources(graph: fx.Graph) -> fx.Graph:
    """Clones a value that is copied into two buffers, or PyTorch would miscount the outputs."""
    graph, sources = copy.deepcopy(graph), set()
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        source = given = node.args[1]
        while isinstance(source, fx.Node) and source.target is aten.copy_.default:
            source = source.args[1]
        if isinstance(given, fx.Node) and source in sources:
            with graph.inserting_before(node):
                clone = graph.call_function(aten.clone.default, (given,))
            clone.meta = node.meta | {"val": given.meta["val"]}
            node.update_arg(1, clone)
        sources.add(source)
    return graph


def state_input(name: str, value: Tensor) -> Call:
    scope = Scope(Origin(op=f"state {name}"))
    return Call(INPUT, shape=tuple(value.shape), dtype=value.dtype, name=name, scope=scope)
