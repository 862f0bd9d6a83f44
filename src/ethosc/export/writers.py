"""Which writer serves which suffix. Importing this does not import torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ethosc.errors import InputError
from ethosc.export import header, tflite
from ethosc.export.header import HeaderOptions
from ethosc.report import html

if TYPE_CHECKING:
    from ethosc.export.artifact import Artifact


def as_tflite(artifact: Artifact) -> bytes:
    if artifact.original:
        # It needs the extra that reading the original did.
        from ethosc.export import tflite_graph

        return tflite_graph.write(artifact.program, artifact.original)
    delegate = artifact.only_delegate(".tflite")
    return tflite.write(delegate.payload, delegate.metadata)


def as_header(artifact: Artifact, options: HeaderOptions) -> str:
    return header.as_header(artifact, options, lambda suffix: WRITERS[suffix](artifact, options))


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
