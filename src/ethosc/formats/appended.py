"""The zip archive that TFLite's metadata tools append to a model, with its labels."""

from __future__ import annotations

import io
import zipfile

from ethosc.errors import InputError
from ethosc.formats.files import MAX_FILE_BYTES


def with_archive_of(original: bytes, model: bytes) -> bytes:
    """Appends the archive of `original` to `model`. A zip's offsets count from the start of the
    whole file, so the archive is rewritten rather than copied."""
    if not zipfile.is_zipfile(io.BytesIO(original)):
        return model
    result = io.BytesIO(model)
    try:
        with zipfile.ZipFile(io.BytesIO(original)) as old, zipfile.ZipFile(result, "a") as new:
            if sum(member.file_size for member in old.infolist()) > MAX_FILE_BYTES:
                raise InputError("the files appended to the .tflite are too large")
            for member in old.infolist():
                new.writestr(member, old.read(member))
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, OSError) as error:
        raise InputError(f"the files appended to the .tflite are damaged: {error}") from error
    return result.getvalue()
