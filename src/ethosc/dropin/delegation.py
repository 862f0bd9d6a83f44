"""Tracks which of the model's ops were delegated or rejected, for ExecuTorch's log and tools."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import ExportedProgram

from ethosc.graph.model import Call, Model, Scope, aten
from ethosc.importers.torch.scopes import keep_identities, read_scope
from ethosc.ir import postorder
from ethosc.pipeline.regions import Plan
from ethosc.report import Report

# ExecuTorch's partitioner passes these ops to the user's checks without decomposing them.
_KEPT_WHOLE = [
    aten.linear.default,
    aten.hardsigmoid.default,
    aten.hardswish.default,
    aten.silu.default,
]


def delegated_ops(plan: Plan) -> list[list[Scope]]:
    """The model's ops in each delegate, in execution order."""
    found = []
    for region in plan.regions:
        outside = {x.call for x in region.region.inputs}
        ends = [x.call for x in region.outputs]
        calls = postorder(ends, lambda x, outside=outside: [] if x in outside else x.inputs)  # type: ignore[misc]
        scopes = (x.scope for x in calls if x not in outside and x.scope and _is_own(x.scope))
        found.append(list({scope.node: scope for scope in scopes}.values()))
    return found


def _is_own(scope: Scope) -> bool:
    return "." in scope.target and not scope.target.startswith("quantized_decomposed.")


def log_lines(ops: Sequence[Sequence[Scope]], report: Report) -> Iterator[str]:
    system = report.system
    yield f"Partitioned by ethosc for {system.chip}, {system.system_config}, {system.memory_mode}"
    for index, inside in enumerate(ops):
        for scope in inside:
            yield f"Delegated {scope.target} to delegate {index}: {scope.origin}"
    for fallback in report.fallbacks:
        yield f"Rejected {fallback.place}: {fallback.reason}"
    if not report.fallbacks:
        yield "No op was rejected."


def rejected_ops(program: ExportedProgram, checks: Sequence[Any]) -> dict[str, str]:
    """Maps each node to the name of a check that rejects one of the edge ops that it becomes."""
    if not checks:
        return {}
    program = copy.deepcopy(program)
    keep_identities(program.graph)
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=_KEPT_WHOLE)
    module = to_edge(program, compile_config=config).exported_program().graph_module
    submodules = dict(module.named_modules())
    return {
        read_scope(node).node: type(check).__name__
        for node in module.graph.nodes
        if node.op == "call_function" and "quantize_per_" not in node.name
        for check in checks
        if not check.is_node_supported(submodules, node)
    }


def on_cpu(model: Model, nodes: Sequence[str]) -> Model:
    def rule(old: Call, call: Call) -> Call | None:
        if old.scope and old.scope.node in nodes:
            return replace(call, scope=replace(old.scope, stays_float=True))
        return None

    return model.rewrite(rule)
