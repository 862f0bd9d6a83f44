"""Maps each file suffix to its writer. Importing this does not import torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ethosc.errors import InputError
from ethosc.export.header import HeaderOptions, as_header
from ethosc.report import html

if TYPE_CHECKING:
    from ethosc.export.artifact import Artifact


WRITERS: dict[str, Callable[[Artifact, HeaderOptions], bytes]] = {
    ".pte": lambda artifact, _: artifact.pte,
    ".tflite": lambda artifact, _: artifact.tflite,
    ".h": lambda artifact, options: as_header(artifact, options).encode(),
    ".html": lambda artifact, _: html.render(artifact.report).encode(),
}


def suffix_of(path: str | os.PathLike[str], allowed: Collection[str] = tuple(WRITERS)) -> str:
    if (suffix := Path(path).suffix.lower()) not in allowed:
        raise InputError(f"cannot tell what to write to {path}: use {', '.join(allowed)}")
    return suffix
