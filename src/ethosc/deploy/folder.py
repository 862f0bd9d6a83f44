"""Writing a project over an earlier one, without losing anything that a person wrote."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ethosc.errors import InputError
from ethosc.formats.files import read_bounded, write_together

_RECORD = ".ethosc-files"
"""The SHA-256 of each file as ethosc generated it, one a line."""


def write(folder: Path, files: Mapping[Path, bytes], *, force: bool = False) -> None:
    """An edited file stays if ethosc has nothing new for it, and is otherwise an error."""
    record, contents, conflicts = folder / _RECORD, {}, []
    try:
        generated = read_bounded(record).split() if record.exists() else []
        for name, content in files.items():
            path = folder / name
            present = read_bounded(path) if path.exists() else content
            if force or present == content or _entry(name, present) in generated:
                contents[path] = content
            elif _entry(name, content) not in generated:
                conflicts.append(str(path))
        if conflicts:
            raise InputError(
                f"nothing was written, because ethosc did not write these files or they have been "
                f"edited: {', '.join(conflicts)}. Choose another folder, or add --force."
            )
        for path in contents:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    entries = b"".join(_entry(name, content) + b"\n" for name, content in files.items())
    write_together({**contents, record: entries})


def _entry(name: Path, content: bytes) -> bytes:
    return f"{name.as_posix()}:{hashlib.sha256(content).hexdigest()}".encode()
