"""Which writer serves which suffix. Importing this does not import torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ethosc.errors import InputError
from ethosc.export import c_header, tflite
from ethosc.report import html
from ethosc.sim import Simulator

if TYPE_CHECKING:
    from ethosc.export.artifact import Artifact


@dataclass(frozen=True)
class HeaderOptions:
    name: str = "model"
    wrap: str = "pte"
    section: str | None = None
    test_vector: bool = False


def as_tflite(artifact: Artifact) -> bytes:
    delegate = artifact.only_delegate(".tflite")
    return tflite.write(delegate.payload, delegate.metadata)


def as_header(artifact: Artifact, options: HeaderOptions) -> str:
    if options.wrap not in ("pte", "tflite"):
        raise InputError(f'a header wraps "pte" or "tflite", not {options.wrap!r}')
    delegate = artifact.only_delegate("header")
    inputs = delegate.test_inputs if options.test_vector else None
    return c_header.write(
        WRITERS[f".{options.wrap}"](artifact, options),
        delegate.payload,
        delegate.metadata,
        name=options.name,
        section=options.section,
        test_inputs=inputs,
        test_outputs=None if inputs is None else Simulator(delegate.payload).run(inputs),
    )


WRITERS: dict[str, Callable[[Artifact, HeaderOptions], bytes]] = {
    ".pte": lambda artifact, _: artifact.pte,
    ".tflite": lambda artifact, _: as_tflite(artifact),
    ".h": lambda artifact, options: as_header(artifact, options).encode(),
    ".html": lambda artifact, _: html.render(artifact.report).encode(),
}


def suffix_of(path: str | os.PathLike[str], allowed: Collection[str] = tuple(WRITERS)) -> str:
    if (suffix := Path(path).suffix.lower()) not in allowed:
        raise InputError(f"cannot tell what to write to {path}: use {', '.join(allowed)}")
    return suffix
