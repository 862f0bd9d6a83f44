"""What goes into a C header."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ethosc.errors import InputError
from ethosc.export import c_header
from ethosc.sim import Simulator

if TYPE_CHECKING:
    from ethosc.export.artifact import Artifact


@dataclass(frozen=True)
class HeaderOptions:
    name: str = "model"
    wrap: str = "pte"
    section: str | None = None
    test_vector: bool = False


def as_header(artifact: Artifact, options: HeaderOptions, container: Callable[[str], bytes]) -> str:
    if options.wrap not in ("pte", "tflite"):
        raise InputError(f'a header wraps "pte" or "tflite", not {options.wrap!r}')
    delegate = artifact.only_delegate("header")
    inputs = delegate.test_inputs if options.test_vector else None
    return c_header.write(
        container(f".{options.wrap}"),
        delegate.payload,
        delegate.metadata,
        name=options.name,
        section=options.section,
        test_inputs=inputs,
        test_outputs=None if inputs is None else Simulator(delegate.payload).run(inputs),
    )
