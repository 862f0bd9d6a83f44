"""Reading files of bounded size, and writing them whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from ethosc.errors import InputError

MAX_FILE_BYTES = 512 << 20


def read_bounded(path: str | os.PathLike[str]) -> bytes:
    path = Path(path)
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A pipe or a device has no size, so the read is limited too.
            data = b"" if size > MAX_FILE_BYTES else file.read(size or MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """After any failure or interrupt, the old file is intact and nothing else is left."""
    write_together({Path(path): data})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replaces no file until every one is on the disk, so a full disk cannot mix old and new."""
    renames: dict[Path, tuple[Path, Path]] = {}
    # Renaming over a pipe or a device would destroy it, so those are written in place.
    streams = []
    try:
        for path, data in contents.items():
            if path.exists() and not path.is_file():
                streams.append(path)
                continue
            real = Path(os.path.realpath(path))
            renames[path] = real.with_name(f".ethosc-{secrets.token_hex(8)}.tmp"), real
            _stage(*renames[path], data)
        for path in streams:
            path.write_bytes(contents[path])
        for path in renames:
            Path.replace(*renames[path])
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for temporary, _ in renames.values():
            with contextlib.suppress(OSError):
                temporary.unlink()


def _stage(temporary: Path, path: Path, data: bytes) -> None:
    with temporary.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(path, temporary)
