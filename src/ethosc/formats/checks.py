"""Checks made on a file before it is parsed."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ethosc.errors import InputError
from ethosc.messages import summary

GIB = 1 << 30
MAX_ARCHIVE_BYTES = 8 * GIB
ZIP_MAGIC = b"PK\x03\x04"


def check_file(path: Path, limit: int) -> bytes:
    """Refuse a missing, empty or oversized file, and return its first bytes."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a file")
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not head:
        raise InputError(f"{path} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    _check_size(path, size, limit)
    return head


def open_archive(path: Path, limit: int, file: IO[bytes] | None = None) -> zipfile.ZipFile:
    """Open a zip file that unpacks to at most `limit` bytes, from `file` if that is given."""
    try:
        archive = zipfile.ZipFile(file or path)
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        raise InputError(f"{path} is truncated or damaged") from None
    members = archive.infolist()
    try:
        # A .pt2 holds other zip files. If it is cut short, zipfile opens the last of those.
        if members and min(member.header_offset for member in members) > 0:
            raise InputError(f"{path} is truncated or damaged")
        _check_size(path, sum(member.file_size for member in members), limit)
    except InputError:
        archive.close()
        raise
    return archive


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{path} holds {size / GIB:,.1f} GiB; the limit for such a file is {limit / GIB:g} GiB"
        )


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns the many exception types that parsers raise for a damaged file into InputError."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:
        raise InputError(f"{path} is truncated or damaged ({summary(error)})") from error
