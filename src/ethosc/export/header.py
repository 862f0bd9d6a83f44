"""Builds the requested kind of C header from a compiled model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ethosc.errors import CompileError, InputError
from ethosc.export import c_header, container_header
from ethosc.target.runtimes import WRAPS, Runtime

if TYPE_CHECKING:
    from ethosc.export.artifact import Artifact


@dataclass(frozen=True)
class HeaderOptions:
    name: str = "model"
    wrap: str = "pte"
    section: str | None = None
    test_vector: bool = False


def as_header(artifact: Artifact, options: HeaderOptions) -> str:
    if options.wrap not in WRAPS:
        raise InputError(f'a header wraps "pte", "tflite" or "driver", not {options.wrap!r}')
    if options.wrap == "driver":
        artifact.require_fits(Runtime.DRIVER)
        header = artifact.files.driver_header(options.name, test_vector=options.test_vector)
    elif not artifact.program.regions:
        raise CompileError("a header describes the NPU's part of a model, and this one has none")
    else:
        signature = artifact.program.signature
        header = container_header.describe(
            artifact.pte if options.wrap == "pte" else artifact.tflite,
            [spec.name for spec in signature.arguments],
            [spec.name for spec in signature.results],
            artifact.sample if options.test_vector else None,
        )
    header = replace(header, warnings=artifact.report.all_warnings)
    return c_header.write(header, options.name, options.section)
