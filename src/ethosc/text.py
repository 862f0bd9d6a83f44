"""Decodes a user's text file, detecting its encoding."""

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def decoded(data: bytes) -> str | None:
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    return None if match is None else str(match)
