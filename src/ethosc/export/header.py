"""From a compiled model to the C header that was asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ethosc.errors import CompileError, InputError
from ethosc.export import c_header, container_header, driver_header
from ethosc.formats.metadata import Port

if TYPE_CHECKING:
    from ethosc.export.artifact import Artifact

WRAPS = ("pte", "tflite", "driver")


@dataclass(frozen=True)
class HeaderOptions:
    name: str = "model"
    wrap: str = "pte"
    section: str | None = None
    test_vector: bool = False


def as_header(artifact: Artifact, options: HeaderOptions, container: Callable[[str], bytes]) -> str:
    if options.wrap not in WRAPS:
        raise InputError(f'a header wraps "pte", "tflite" or "driver", not {options.wrap!r}')
    if options.wrap == "driver":
        header = _for_driver(artifact, options)
    elif not artifact.program.regions:
        raise CompileError("a header describes the NPU's part of a model, and this one has none")
    else:
        signature = artifact.program.signature
        header = container_header.describe(
            container(f".{options.wrap}"),
            [spec.name for spec in signature.arguments],
            [spec.name for spec in signature.results],
            artifact.sample if options.test_vector else None,
        )
    header = replace(header, warnings=artifact.report.all_warnings)
    return c_header.write(header, options.name, options.section)


def _for_driver(artifact: Artifact, options: HeaderOptions) -> c_header.Header:
    delegate, signature = artifact.only_delegate("driver header"), artifact.program.signature
    # These types are for the inputs that the command stream does not read.
    arguments = [
        Port(spec.name, spec.shape, spec.integer.name if spec.integer else "int8", spec.order)
        for spec in signature.arguments
    ]
    tests = delegate.test_inputs if options.test_vector else None
    return driver_header.describe(
        delegate.payload, delegate.metadata, arguments, signature.images, options.name, tests
    )
