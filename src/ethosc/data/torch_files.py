"""Reading tensors that torch.save wrote, without running pickled code."""

import pickle
from pathlib import Path
from typing import Any

import torch

from ethosc.errors import InputError
from ethosc.formats.checks import MAX_ARCHIVE_BYTES, ZIP_MAGIC, check_file, open_archive, parsing
from ethosc.messages import hushed


def read_pt(path: Path) -> Any:
    zipped = check_file(path, MAX_ARCHIVE_BYTES).startswith(ZIP_MAGIC)
    if zipped:
        open_archive(path, MAX_ARCHIVE_BYTES).close()
    with parsing(path), hushed():
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} is not a file of plain tensors, and pickled objects are never loaded as "
                "data. Save tensors, or tuples, lists or dicts of them, with torch.save."
            ) from error
