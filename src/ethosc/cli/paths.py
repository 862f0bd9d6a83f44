"""The files that a command reads. A mistyped path fails here, before torch is loaded."""

import re
from pathlib import Path

from ethosc.errors import InputError


def model_file(model: str) -> Path:
    """The file that a MODEL argument names, without the `:name` that may follow a .py."""
    return Path(re.sub(r"(?i)(?<=\.py):[^:]*$", "", model))


def require_existing(*paths: Path | None) -> None:
    for path in filter(None, paths):
        try:
            path.expanduser().stat()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
