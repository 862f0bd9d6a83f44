"""Hands `to_edge_transform_and_lower` a program whose delegates are already finished.

ExecuTorch would otherwise decompose the ops that ethosc lowers whole, and would look for the
backend by a class name that its own Arm backend has taken.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from ethosc import torch_private
from ethosc.data.samples import SampleReader
from ethosc.dropin import delegation, probes
from ethosc.dropin.spec import options_of, without_effect
from ethosc.errors import CompileError, CompileWarning, InputError
from ethosc.export import pte
from ethosc.export.intermediates import keep
from ethosc.formats.files import write_atomically
from ethosc.graph.expand.quantized import DEQUANTIZE, QUANTIZE
from ethosc.graph.model import Model
from ethosc.graph.signature import Signature, TensorSpec
from ethosc.importers import import_model
from ethosc.messages import Notes, quiet
from ethosc.pipeline import diagnostics
from ethosc.pipeline.findings import place
from ethosc.pipeline.stages import build
from ethosc.report import Report

# Where scripts look for the log of ExecuTorch's own partitioner.
_LOG = logging.getLogger("executorch.backends.arm.tosa.partitioner")


class EthosUPartitioner(Partitioner):  # type: ignore[misc]
    delegate_mutable_buffers = False
    """State is kept in the program's own buffers, whatever the spec says."""

    def __init__(self, compile_spec: Any, additional_checks: Sequence[Any] | None = None) -> None:
        """An op that any of `additional_checks` does not support stays on the CPU."""
        super().__init__()
        self._options = options_of(compile_spec)
        for check in additional_checks or ():
            if not hasattr(check, "is_node_supported"):
                raise InputError(f"expected an OperatorSupportBase, not {check!r}")
        for message in without_effect(compile_spec):
            warnings.warn(message, CompileWarning, stacklevel=2)
        self.compile_spec, self.additional_checks = compile_spec, additional_checks
        self.tosa_spec = compile_spec.tosa_spec
        self.reports: list[Report] = []
        """One report for each method that has been lowered."""
        self._unfinished = 0
        self._state: dict[str, TensorSpec] = {}

    def register_custom_partition_op(self, op: Any) -> None:
        message = (
            f"register_custom_partition_op has no effect on ethosc, which runs no TOSA visitor. "
            f"{op} is delegated if ethosc can lower it, and is reported if it cannot."
        )
        warnings.warn(message, CompileWarning, stacklevel=2)

    @torch_private.without_autocast()
    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        notes: Notes = []
        source = import_model(exported_program, None, SampleReader(None, notes), notes)
        with quiet():
            rejected = delegation.rejected_ops(exported_program, self.additional_checks or ())
        source = replace(
            source,
            model=delegation.on_cpu(source.model, list(rejected)),
            signature=_with_unsigned_edges(source.signature, exported_program),
        )
        built = build(source, (), self._options, notes)
        program, ops = built.artifact.program, delegation.delegated_ops(built.plan)
        report = _with_reasons(built.report, source.model, rejected)
        if (limit := self._options.goal.sram_budget) and report.scratch_bytes > limit:
            raise CompileError(
                f"the model needs {report.scratch_bytes} bytes of scratch, and max_scratch_size "
                f"is {limit}. Try extra_flags=['--optimise Size']"
            )
        report = replace(report, warnings=(*report.warnings, *self._shared(program.signature)))
        diagnostics.warn(report)
        # These were given as warnings when the model was converted.
        earlier = probes.warnings_in(exported_program.graph)
        report = replace(report, warnings=(*report.warnings, *earlier))

        lines = list(delegation.log_lines(ops, report))
        for line in lines:
            _LOG.info("%s", line)
        if folder := self.compile_spec.path_for_intermediates:
            keep(program.regions, Path(folder))
            write_atomically(Path(folder, "partition_report.txt"), "\n".join([*lines, ""]).encode())
        self.reports.append(report)
        print(report)
        self._unfinished += 1
        if not program.regions and not program.signature.own_state:
            return exported_program
        torch_private.clear_tracing_cache()
        with quiet():
            return pte.export(program, exported_program, ops)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if not self._unfinished:
            raise InputError(
                "to_edge(...).to_backend(...) decomposes the model before ethosc can see it. "
                "Call to_edge_transform_and_lower(program, partitioner=[partitioner]) instead"
            )
        self._unfinished -= 1
        return PartitionResult(exported_program, {})

    def _shared(self, signature: Signature) -> Iterator[str]:
        """Warns if methods quantize a state differently, since ExecuTorch may share its buffer."""
        if not self._unfinished:
            self._state.clear()
        for spec in (signature.inputs[tie.input] for tie in signature.own_state):
            if self._state.setdefault(spec.name, spec).quant != spec.quant:
                yield (
                    f"Another method stores the state {spec.name} with another scale, so the two "
                    "must not share it: leave share_mutable_buffers off."
                )


def _with_unsigned_edges(signature: Signature, program: ExportedProgram) -> Signature:
    """Marks the inputs that are quantized to uint8, and the outputs dequantized from uint8."""

    def is_unsigned(node: Any, op: Any) -> bool:
        return getattr(node, "target", None) is op and node.args[-1] == torch.uint8

    nodes, names = {node.name: node for node in program.graph.nodes}, program.graph_signature
    inputs, outputs = list(signature.inputs), list(signature.outputs)
    tensors = [
        x for x in map(nodes.get, names.user_inputs) if x and hasattr(x.meta["val"], "shape")
    ]
    for index, node in enumerate(tensors):
        unsigned = any(is_unsigned(user, QUANTIZE) for user in node.users)
        inputs[index] = replace(inputs[index], unsigned=unsigned)
    for index, name in enumerate(names.user_outputs):
        outputs[index] = replace(outputs[index], unsigned=is_unsigned(nodes.get(name), DEQUANTIZE))
    return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))


def _with_reasons(report: Report, model: Model, rejected: Mapping[str, str]) -> Report:
    """Names the check that rejected each op. Lowering knows only that the op stays on the CPU."""
    scopes = (call.scope for call in model.calls if call.scope and call.scope.node in rejected)
    reasons = {place(x.origin): f"the check {rejected[x.node]} rejected it" for x in scopes}
    fallbacks = (replace(x, reason=reasons.get(x.place, x.reason)) for x in report.fallbacks)
    return replace(report, fallbacks=tuple(fallbacks))
