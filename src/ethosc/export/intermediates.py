"""Writes each delegate's IR, TOSA and Vela's results, for viewers and for bug reports."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ethosc.errors import InputError
from ethosc.export.delegate import Delegate
from ethosc.formats.files import write_atomically


def keep(delegates: Sequence[Delegate], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}") from error
    for index, delegate in enumerate(delegates):
        files = {
            **{name: f"{text}\n".encode() for name, text in delegate.listings.items()},
            "tosa": delegate.tosa,
            "vela-flags.txt": f"{' '.join(delegate.vela_flags)}\n".encode(),
            "commands.bin": delegate.payload.commands,
            "weights.bin": delegate.payload.weights,
        }
        for name, content in files.items():
            write_atomically(folder / f"delegate{index}.{name}", content)
