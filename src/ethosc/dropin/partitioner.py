"""Hands `to_edge_transform_and_lower` a program whose delegates are already finished.

ExecuTorch would otherwise decompose the ops that ethosc lowers whole, and would look for the
backend by a class name that its own Arm backend has taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from ethosc import torch_private
from ethosc.data.samples import SampleReader
from ethosc.dropin.spec import EthosUCompileSpec
from ethosc.errors import InputError
from ethosc.export import pte
from ethosc.export.intermediates import keep
from ethosc.importers import import_model
from ethosc.pipeline import diagnostics
from ethosc.pipeline.stages import build
from ethosc.report import Report


class EthosUPartitioner(Partitioner):  # type: ignore[misc]
    def __init__(
        self, compile_spec: EthosUCompileSpec, additional_checks: Sequence[Any] | None = None
    ) -> None:
        if not isinstance(compile_spec, EthosUCompileSpec):
            raise InputError("the partitioner needs an EthosUCompileSpec imported from ethosc")
        if additional_checks:
            raise InputError(
                "additional_checks is not supported; to keep a module on the CPU, give the "
                "quantizer set_module_name(name, None)"
            )
        super().__init__()
        self._compile_spec = compile_spec
        self.reports: list[Report] = []
        """One for each method that has been lowered."""

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        spec, notes = self._compile_spec, list[str]()
        source = import_model(exported_program, None, SampleReader(None, notes), notes)
        artifact = build(source, (), spec._options, notes).artifact
        if spec._keep:
            keep(artifact.program.regions, spec._keep)
        self.reports.append(artifact.report)
        print(artifact.report)
        diagnostics.warn(artifact.report)
        if not artifact.program.regions:
            return exported_program
        torch_private.clear_tracing_cache()
        return pte.export(artifact.program, like=exported_program)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if not self.reports:
            raise InputError(
                "to_edge(...).to_backend(...) decomposes the model before ethosc can see it. "
                "Call to_edge_transform_and_lower(program, partitioner=[partitioner]) instead"
            )
        return PartitionResult(exported_program, {})
